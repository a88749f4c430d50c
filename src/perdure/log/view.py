"""A stream as it stood at one position."""

from collections.abc import Iterator
from typing import Generic

import msgspec

from perdure.log import lines
from perdure.log.contract import F, Position, Record, Stream
from perdure.plain import JsonObject

FIRST_PAGE_BYTES = 32 << 10
PAGE_BYTES = 256 << 10


class View(msgspec.Struct, Generic[F], frozen=True):
    """The fold, and the records behind it. `position` is None if the stream does not exist."""

    stream: Stream
    header: JsonObject
    fold: F
    position: Position | None

    @property
    def seq(self) -> int:
        return self.position.seq if self.position else 0

    def pages(self, seq: int, *, backwards: bool = False) -> Iterator[list[bytes]]:
        """Lines from number `seq` on, or back from it. Within a page they are oldest first."""
        size = FIRST_PAGE_BYTES
        while self.position and 1 <= seq <= self.position.seq:
            page = self.stream.page(self.position, seq, size, backwards=backwards)
            seq += -len(page) if backwards else len(page)
            yield page[1:] if seq < 0 else page  # line 0 is the header
            size = min(2 * size, PAGE_BYTES)

    def records(self, first: int = 1) -> Iterator[Record]:
        for page in self.pages(first):
            yield from map(lines.unpack, page)

    def record(self, seq: int) -> Record:
        if self.position is None or not 1 <= seq <= self.position.seq:
            raise IndexError(seq)
        return lines.unpack(self.stream.page(self.position, seq, 0)[0])

    def find_all(self, key: str, *, backwards: bool = False) -> Iterator[Record]:
        found = self.stream.find(self.position, key) if self.position else []
        for seq in reversed(found) if backwards else found:
            record = self.record(seq)
            if key in self.stream.kind.keys(record):
                yield record

    def find(self, key: str) -> Record | None:
        """The newest record with this key."""
        return next(self.find_all(key, backwards=True), None)
