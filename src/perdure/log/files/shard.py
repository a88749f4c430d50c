"""One file of the catalogue: a line for each stream, framed like the lines of a log.

Writers add lines at the end, so the last line with a name counts. Lines that fail their checksum
are ignored, which makes writing in place, with no lock and no sync, harmless.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from typing import Self, TypeAlias

import msgspec

from perdure import plain
from perdure.log import lines
from perdure.log.contract import Summary
from perdure.log.files.disk import Disk
from perdure.log.files.system import pread

Stamp: TypeAlias = tuple[int, int, int, int]

UNTIDY_BYTES = 64 << 10


def stamp_of(stat: os.stat_result) -> Stamp:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class Row(msgspec.Struct, frozen=True, gc=False):
    name: str
    stamp: Stamp
    summary: Summary

    def line(self) -> bytes:
        return lines.pack(msgspec.structs.asdict(self), 0, 0, True)


_decode_rows = msgspec.json.Decoder(Row).decode_lines


class Shard:
    """Stays on the file that it opened, so it cannot bring back what was erased since."""

    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self._path = disk, path
        self._fd: int | None = None
        self.is_tidy = True  # when last read, no line was bad and most were current

    def __enter__(self) -> Self:
        try:
            self._fd = self._disk.open_cache(self._path)
        except OSError:
            with suppress(OSError):
                self._fd = self._disk.open(self._path, os.O_RDONLY)
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def read(self) -> dict[str, Row]:
        data = b""
        if self._fd is not None:
            with suppress(OSError):
                data = pread(self._fd, os.fstat(self._fd).st_size, 0)
        found = BytesIO(data).readlines()
        if lines.are_intact(found):
            with suppress(ValueError):  # also for a lone surrogate, which `plain` can read
                return self._latest(_decode_rows(data), len(found))
        rows = []
        for line in found:
            if lines.are_intact([line]):
                with suppress(ValueError):
                    rows.append(msgspec.convert(plain.decode(line), Row))
        return self._latest(rows, len(found))

    def _latest(self, rows: list[Row], line_count: int) -> dict[str, Row]:
        latest = {row.name: row for row in rows}
        self.is_tidy = len(rows) == line_count <= 2 * len(latest)
        return latest

    def write(self, rows: Iterable[Row]) -> None:
        if self._fd is not None:
            with suppress(OSError, ValueError):
                data = b"".join(map(Row.line, rows))
                self._disk.write(self._fd, data, 0)
                self._disk.truncate(self._fd, len(data))

    def add(self, rows: Iterable[Row]) -> None:
        if self._fd is not None:
            with suppress(OSError, ValueError):
                size, data = os.fstat(self._fd).st_size, b"".join(map(Row.line, rows))
                self._disk.write(self._fd, data, size)
                has_doubled = (size + len(data)).bit_length() > size.bit_length()
                if has_doubled and size > UNTIDY_BYTES:
                    latest = self.read()
                    if not self.is_tidy:
                        self.write(latest.values())
