"""The log in JSONL files."""

from perdure.log.files.log import FileLog

__all__ = ["FileLog"]
