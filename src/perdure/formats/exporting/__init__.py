"""Writes a session in another format, a page of its log at a time."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import msgspec

from perdure.errors import InvalidValueError, StorageError
from perdure.formats.exporting.markdown import write_markdown
from perdure.formats.exporting.pi import write_pi
from perdure.formats.exporting.source import Source
from perdure.formats.exporting.v4 import write_v4
from perdure.session.handle import Session
from perdure.waiting import twin

__all__ = ["FORMATS", "ExportReport", "aexport_session", "export_session"]

_WRITERS = {"pi": write_pi, "v4": write_v4, "markdown": write_markdown}
FORMATS = tuple(_WRITERS)


class ExportReport(msgspec.Struct, frozen=True):
    """`notes` has a sentence for each thing that the format could not hold as it was."""

    format: str
    entries: int
    bytes: int
    notes: list[str]


def export_session(
    session: Session,
    format: str,
    out: BinaryIO,
    *,
    branch_only: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> ExportReport:
    """Write the session as it is now, or with `branch_only` just the branch of its lane.

    `progress` is called now and then with the number of entries written and their total.
    """
    if format not in FORMATS:
        raise InvalidValueError(
            f"`format` must be one of {', '.join(FORMATS)}, not {format!r:.80}."
        )
    if not (progress is None or callable(progress)):
        raise InvalidValueError(f"`progress` must be a function, not {progress!r:.80}.")
    source = Source(session, branch_only, progress)
    size = write_all(_WRITERS[format](source), out)
    return ExportReport(format, source.finish(), size, source.notes())


def write_all(chunks: Iterable[bytes], out: BinaryIO) -> int:
    """Returns the number of bytes."""
    try:
        out.write(b"")
    except (AttributeError, TypeError, ValueError):
        raise InvalidValueError('`out` must be a file that was opened with "wb".') from None
    size = 0
    try:
        for chunk in chunks:
            out.write(chunk)
            size += len(chunk)
        out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"The export is not complete: {error.strerror or error}.") from error
    return size


aexport_session = twin(export_session)
