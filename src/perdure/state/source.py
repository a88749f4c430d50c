"""One version of a state, and the way to the histories and cold values that it refers to.

Both are numbered entries in the log. A cold value's first entry is the value, and each later
one is a patch to it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from perdure import plain
from perdure.errors import DamagedError, NotFoundError
from perdure.log import Journal, Moved, Record, View, lines
from perdure.plain import Json
from perdure.state.fold import BLOCK, StateFold, block_key
from perdure.state.layout import Layout, Reference, shape_of
from perdure.state.patch import Stored, patched

NEAR = 16  # records this close together are worth reading as one page
PAGE_BYTES = 128 << 10


class Cold(NamedTuple):
    value: Stored
    length: int
    size: int  # of its first entry
    edits_size: int


class Source:
    """`pending` records are part of `fold` but not of the log: the next commit writes them."""

    __slots__ = ("fold", "journal", "layout", "pending", "shape", "unwritten", "view")

    def __init__(
        self,
        journal: Journal[StateFold],
        view: View[StateFold],
        fold: StateFold | None = None,
        pending: Sequence[Record] = (),
    ) -> None:
        self.journal, self.view, self.pending = journal, view, pending
        self.fold = fold = fold or view.fold
        self.layout: Layout = view.header.get("layout", {}) if fold.layout is None else fold.layout
        self.shape = shape_of(self.layout)
        self.unwritten: dict[str, tuple[int, list[Json]]] = {}  # first number, and entries
        for record in pending:
            if record["type"] == "entries":
                _, items = self.unwritten.setdefault(record["ref"], (record["start"], []))
                items += record["items"]

    def after(self, records: Sequence[Record]) -> "Source":
        """The state as it would be with these records committed."""
        fold = self.fold.copy()
        for record in records:
            fold.apply(record)
        return Source(self.journal, self.view, fold, [*self.pending, *records])

    def cold(self, reference: Reference) -> Cold:
        ref, length = reference["ref"], reference["length"]
        known: Cold | None = self.fold.loaded.get(ref)
        if known is None or known.length > length:
            (value,) = self.entries(ref, 0, 1)
            known = Cold(value, 1, len(plain.encode(value)), 0)
        elif known.length == length:
            return known
        value, edits = known.value, list(self.entries(ref, known.length, length))
        for edit in edits:
            value = patched(value, edit)
        known = Cold(value, length, known.size, known.edits_size + len(plain.encode(edits)))
        if ref not in self.unwritten:
            self.fold.loaded.put(ref, known, known.size + known.edits_size)
        return known

    def entries(self, ref: str, start: int, stop: int, *, salvage: bool = False) -> Iterator[Json]:
        """Entries `start` to `stop`. One that is missing raises, or with `salvage` is None."""
        first, items = self.unwritten.get(ref, (stop, []))
        yield from self._written(ref, start, min(stop, first), salvage)
        yield from items[max(0, start - first) : max(0, stop - first)]

    def _written(self, ref: str, start: int, stop: int, salvage: bool) -> Iterator[Json]:
        if start >= stop:
            return
        view = self.stored_view()
        while start < stop:
            end = min(stop, (start // BLOCK + 1) * BLOCK)
            try:
                for record in self._records(view, ref, start):
                    if record["start"] > start:
                        end = min(stop, record["start"])
                        break
                    items = record["items"][start - record["start"] : stop - record["start"]]
                    yield from items
                    start += len(items)
                    if start == stop:
                        return
            except Moved:
                view = self.successor(view)
                continue
            if start < end:
                if view.fold.oldest > self.fold.version:
                    self._gone(
                        f"This value belongs to version {self.fold.version} of "
                        f"{view.stream.where}, which has been pruned.",
                        "pruned",
                    )
                if not salvage:
                    raise _missing(view, ref, start, end)
                yield from [None] * (end - start)
                start = end

    def _records(self, view: View[StateFold], ref: str, start: int) -> Iterator[Record]:
        """In order, the records of the block that holds entry `start`, from the one with it."""
        assert view.position
        seqs = list(view.stream.find(view.position, block_key(ref, start // BLOCK)))
        low, high = 0, len(seqs) if start % BLOCK else 0
        while high - low > 1:
            middle = (low + high) // 2
            record = self._record(view, seqs[middle])
            if record.get("ref") != ref or not _touches(record, start // BLOCK):
                del seqs[middle]  # another key with the same hash
                high -= 1
            elif record["start"] <= start:
                low = middle
            else:
                high = middle
        first, page = 0, list[bytes]()
        for place in range(low, len(seqs)):
            seq = seqs[place]
            is_dense = low < place < len(seqs) - 2 and seqs[place + 2] - seq < NEAR
            if is_dense and seq >= first + len(page):
                first, page = seq, view.stream.page(view.position, seq, PAGE_BYTES)
            in_page = seq < first + len(page)
            record = lines.unpack(page[seq - first]) if in_page else self._record(view, seq)
            if record.get("ref") == ref and _touches(record, start // BLOCK):
                yield record

    def _record(self, view: View[StateFold], seq: int) -> Record:
        record: Record | None = view.fold.loaded.get(seq)
        if record is None:
            assert view.position
            line = view.stream.page(view.position, seq, 0)[0]
            record = lines.unpack(line)
            view.fold.loaded.put(seq, record, len(line))
        return record

    def stored_view(self) -> View[StateFold]:
        """The log that holds this version's entries and receipts."""
        if self.view.position is None:
            self._replaced()
        return self.view

    def successor(self, view: View[StateFold]) -> View[StateFold]:
        """Pruning rewrites the log, and keeps the entries that are in use under their names."""
        latest = self.journal.read()
        if not is_rewrite(view, latest):
            self._replaced()
        return latest

    def _replaced(self) -> NoReturn:
        where = self.view.stream.where
        self._gone(f"{where} was deleted or replaced since this snapshot was taken.", "not_found")

    def _gone(self, why: str, code: str) -> NoReturn:
        raise NotFoundError(f"{why} Read the state again.", code=code)


def _missing(view: View[StateFold], ref: str, start: int, stop: int) -> DamagedError:
    where = view.stream.where
    return DamagedError(
        f"{where} lacks entries {start} to {stop - 1} of the history or cold value {ref} "
        "(missing_entries). An export with salvage=True saves the rest.",
        stream=where,
        code="missing_entries",
    )


def _touches(record: Record, block: int) -> bool:
    first: int = record["start"]
    return first // BLOCK <= block <= (first + len(record["items"]) - 1) // BLOCK


def origin_of(view: View[StateFold]) -> Any:
    """Names a state from its creation on, through every pruning and repair."""
    return view.header.get("origin")


def is_rewrite(old: View[StateFold], new: View[StateFold]) -> bool:
    return origin_of(old) == origin_of(new) and old.header.get("perdure") != new.header.get(
        "perdure"
    )
