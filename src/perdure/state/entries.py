"""The entries that one commit adds to histories and cold values."""

from collections.abc import Iterator
from os import urandom

from perdure import plain
from perdure.log import Record
from perdure.plain import Json
from perdure.state.draft import Editing
from perdure.state.layout import Reference, Shape, references
from perdure.state.patch import Stored

CHUNK_BYTES = 64 << 10


class Entries:
    """Only one place in a document may add to a reference's entries.

    So a reference that turns up in a new place is settled last, when it is known whether it has
    left its old one. If it has, that is a move and costs nothing. If not, its entries are copied.
    """

    __slots__ = ("_arrived", "_left", "_stayed", "editing", "records", "version")

    def __init__(self, editing: Editing, version: int) -> None:
        self.editing, self.version = editing, version
        self.records: list[Record] = []
        self._left: set[str] = set()
        self._stayed: set[str] = set()
        self._arrived: list[tuple[Reference, Reference, list[Json]]] = []

    def settle(self) -> None:
        for placed, old, more in self._arrived:
            if old["ref"] in self._left and old["ref"] not in self._stayed:
                self._stayed.add(old["ref"])
                placed.update(self._grown(old, more))
            else:
                entries = self.editing.source.entries(old["ref"], 0, old["length"])
                placed.update(self._fresh([*entries, *more]))

    def leaves(self, stored: Stored, shape: Shape | None) -> None:
        if shape:
            self._left.update(reference["ref"] for reference in references(stored, shape))

    def _placed(self, reference: Reference, more: list[Json], old: Stored) -> Reference:
        if reference == old:
            self._stayed.add(reference["ref"])
            return self._grown(reference, more)
        placed: Reference = {}
        self._arrived.append((placed, reference, more))
        return placed

    def _fresh(self, entries: list[Json]) -> Reference:
        return self._grown({"ref": urandom(8).hex(), "length": 0}, entries)

    def _grown(self, reference: Reference, entries: list[Json]) -> Reference:
        ref, start = reference["ref"], reference["length"]
        for items in _chunks(entries):
            place = {"type": "entries", "version": self.version, "ref": ref, "start": start}
            self.records.append(place | {"items": items})
            start += len(items)
        return {"ref": ref, "length": start}


def _chunks(entries: list[Json]) -> Iterator[list[Json]]:
    start = size = 0
    for index, entry in enumerate(entries if len(entries) > 1 else ()):
        weight = len(plain.encode(entry))
        if size and size + weight > CHUNK_BYTES:
            yield entries[start:index]
            start, size = index, 0
        size += weight
    if entries:
        yield entries[start:]
