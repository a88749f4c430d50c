"""A session's branches. Adding an entry takes constant time, however the tree is shaped."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure.errors import NotFoundError
from perdure.log import Record
from perdure.session.branch import SessionView
from perdure.session.readable import readable
from perdure.viewer.chart import Spending


class Strand:
    """Entries that each follow the one before. Other strands fork from it."""

    __slots__ = ("forks", "ids", "origin")

    def __init__(self, origin: "Place | None") -> None:
        self.origin = origin
        self.ids: list[str] = []
        self.forks: dict[int, list[Strand]] = {}


class Place(NamedTuple):
    strand: Strand
    offset: int


class Stretch(NamedTuple):
    """A part of a strand with no fork inside: one row of the tree."""

    strand: Strand
    start: int
    stop: int
    depth: int


class Row(NamedTuple):
    depth: int
    first: str
    title: str
    text: str
    entries: int
    lanes: list[str]
    is_shown: bool


class Outline(Spending):
    def __init__(self) -> None:
        super().__init__()
        self._roots: list[Strand] = []
        self._places: dict[str, Place] = {}
        self._seqs: dict[str, int] = {}

    def add(self, record: Record) -> None:
        if record["kind"] != "entry":
            return super().add(record)
        parent = self._places.get(record["parentId"])
        if parent and parent.offset == len(parent.strand.ids) - 1:
            strand = parent.strand
        else:
            strand = Strand(parent)
            siblings = parent.strand.forks.setdefault(parent.offset, []) if parent else self._roots
            siblings.append(strand)
        self._places[record["id"]] = Place(strand, len(strand.ids))
        self._seqs[record["id"]] = record["seq"]
        strand.ids.append(record["id"])
        return None

    def onward(self, id: str, leaf: str | None, steps: int) -> tuple[str, str]:
        """The entry some steps after `id`, and the leaf that it is on the way to.

        That is `leaf` if `id` is on its branch, and otherwise the end of the branch of `id`.
        """
        strand, offset = self._place(id)
        path = self._path(leaf)
        if leaf is None or path.get(strand, -1) < offset:
            path = self._path(leaf := strand.ids[-1])
        strands, ids = list(reversed(path)), [id]
        for each in strands[strands.index(strand) :]:
            start = offset + 1 if each is strand else 0
            ids += each.ids[start : min(path[each] + 1, start + steps + 1 - len(ids))]
        return ids[-1], leaf

    def stretches(self) -> Iterator[Stretch]:
        """Depth first, and older branches before newer ones."""
        ends: dict[Strand, Iterator[int]] = {}
        todo = [(strand, 0, 0) for strand in reversed(self._roots)]
        while todo:
            strand, start, depth = todo.pop()
            if not start:
                ends[strand] = iter(sorted(strand.forks))
            last = next(ends[strand], len(strand.ids) - 1)
            yield Stretch(strand, start, last + 1, depth)
            if forks := strand.forks.get(last):
                todo += [(fork, 0, depth + 1) for fork in reversed(forks)]
                todo.append((strand, last + 1, depth + 1))

    def rows(self, view: SessionView, leaf: str | None, stretches: list[Stretch]) -> list[Row]:
        path, rows = self._path(leaf), []
        lanes = [(n, self._places[x.leaf]) for n, x in view.fold.lanes.whole().items() if x.leaf]
        for strand, start, stop, depth in stretches:
            first = strand.ids[start]
            shown = readable(view.record(self._seqs[first]))
            text = view.fold.labels.get(first) or shown.text[:120] or shown.detail
            here = [n for n, at in lanes if at.strand is strand and start <= at.offset < stop]
            is_shown = path.get(strand, -1) >= start
            rows.append(Row(depth, first, shown.title, text, stop - start, here, is_shown))
        return rows

    def _path(self, leaf: str | None) -> dict[Strand, int]:
        """How far a branch goes along each strand, from its leaf to its root."""
        path, place = {}, None if leaf is None else self._place(leaf)
        while place:
            path[place.strand], place = place.offset, place.strand.origin
        return path

    def _place(self, id: str) -> Place:
        if id not in self._places:
            raise NotFoundError(f"This session has no entry {id!r:.200}.", code="entry_not_found")
        return self._places[id]
