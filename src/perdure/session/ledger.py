"""Checks a whole session, line by line, before any of it is stored."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from perdure import plain
from perdure.errors import StorageError
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.checks import admit
from perdure.session.fold import SessionFold, setting_of

MEMORY_BYTES = 4 << 20
_USAGE = b'{"kind":"record","type":"usage"}\n'


class Ledger:
    """A fold and its `Past`. Memory holds the keys, and the lines go to a file with no name."""

    def __init__(self) -> None:
        self.fold = SessionFold()
        self.last_entry: Record | None = None
        self._settings: dict[str | None, JsonObject] = {None: {}}  # of each entry's branch
        self._offsets: dict[str, int] = {}
        self._lines = SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        self._size = 0

    def add(self, line: Record) -> None:
        """Number the line and take it in, or raise InvalidValueError and change nothing."""
        fold = self.fold
        admit(line, fold, self)
        line["seq"] = fold.seq + 1
        fold.apply(line)
        is_usage = line["kind"] == "record" and line["type"] == "usage"
        for key in keys.keys_of(line):
            self._offsets[key] = self._size
        try:  # no check reads more of a usage record than that it is there
            self._size += self._lines.write(_USAGE if is_usage else plain.encode(line) + b"\n")
        except OSError as error:
            raise StorageError(f"Could not write a temporary file: {error.strerror}.") from error
        if line["kind"] == "entry":
            settings, change = self._settings[line["parentId"]], setting_of(line)
            if change and settings.get(change[0]) != change[1]:
                settings = {**settings, change[0]: change[1]}
            self._settings[line["id"]], self.last_entry = settings, line

    def find(self, key: str) -> Record | None:
        if key not in self._offsets:
            return None
        self._lines.seek(self._offsets[key])
        line: Record = plain.decode(self._lines.readline())
        self._lines.seek(self._size)
        return line

    def has_landed(self, entry_id: str) -> bool:
        return entry_id in self._settings

    def settings_at(self, entry_id: str) -> JsonObject:
        return self._settings[entry_id]

    def branch(self, leaf: str | None) -> Iterator[Record]:
        """The entries from `leaf` to its root."""
        while leaf is not None and (entry := self.find(keys.ID + leaf)):
            yield entry
            leaf = entry["parentId"]

    def close(self) -> None:
        self._lines.close()
