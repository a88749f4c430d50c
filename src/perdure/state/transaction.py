"""From taking a turn to the commit: the one path by which a state is changed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, MutableMapping, Sequence
from os import urandom
from types import TracebackType
from typing import Any, NamedTuple

from perdure.effects.values import Codec
from perdure.errors import ConflictError
from perdure.ids import now_ms
from perdure.log import Draft, Journal, Position, Record, View
from perdure.plain import JsonObject
from perdure.state import schema
from perdure.state.draft import DraftDict, Editing, committing
from perdure.state.fold import StateFold
from perdure.state.layout import Layout, extended, shape_of
from perdure.state.patch import Stored, pieces, same
from perdure.state.plan import Plan
from perdure.state.source import Source
from perdure.state.turn import Turn
from perdure.waiting import Work, block, offload, wait


class DataLossWarning(UserWarning):
    """A repair gave up on some of a state's records, so its document may lack changes."""


class Options(NamedTuple):
    initial: JsonObject
    layout: Layout
    schema: Codec | None
    timeout: float
    hold: float


def latest(journal: Journal[StateFold]) -> View[StateFold]:
    view = journal.read()
    if view.fold.lost:
        warnings.warn(
            f"A repair of {view.stream.where} lost {view.fold.lost} of its records, so the "
            "document may lack changes. Check it, then call accept_losses().",
            DataLossWarning,
            stacklevel=2,
        )
    return view


def seeded(
    journal: Journal[StateFold], view: View[StateFold], document: Any, layout: Layout
) -> Source:
    """A state that is not stored yet, with the records that would create it pending."""
    empty = Source(journal, view, StateFold(layout=layout))
    plan = Plan(Editing(empty), 0)
    stored = plan.stored(document, empty.shape, ())
    return empty.after([*plan.records, *base_records(stored, 0, now_ms())])


def base_records(document: Stored, version: int, at: int) -> list[Record]:
    return [{"type": "base", "version": version, "at": at, "patch": p} for p in pieces(document)]


def new_header(layout: Layout) -> JsonObject:
    return {"origin": urandom(8).hex(), "layout": layout}


def _with_layout(source: Source, layout: Layout) -> Source:
    """`source` with a pending change that moves out what the new patterns match."""
    editing, old = Editing(source), source.fold.document
    plan = Plan(editing, source.fold.version + 1)
    plan.leaves(old, source.shape)
    new = plan.stored(DraftDict(old, source.shape, editing), shape_of(layout), ())
    plan.settle()
    patch = {"set": {key: value for key, value in new.items() if not same(old[key], value)}}
    change = {"type": "change", "version": plan.version, "at": now_ms(), "patch": patch}
    return source.after([*plan.records, change | {"layout": layout}])


class Transaction:
    """Gives a draft to a `with` or `async with` block, and commits it when the block ends."""

    def __init__(self, journal: Journal[StateFold], options: Options, timeout: float) -> None:
        self._journal, self._options, self._timeout = journal, options, timeout
        self._turn: Turn | None = None
        self._editing: Editing | None = None

    def __enter__(self) -> MutableMapping[str, Any]:
        turn = self.new_turn()
        try:
            turn.enter()
            return block(self.begin(turn))
        except BaseException:
            self.end()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                block(self.commit())
        finally:
            self.end()

    async def __aenter__(self) -> MutableMapping[str, Any]:
        turn = self.new_turn()
        turn.enter(in_task=True)
        try:
            return await wait(self.begin(turn))
        except BaseException:
            await offload(self.end)
            raise

    async def __aexit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                await wait(self.commit())
        finally:
            if self._turn:
                await offload(self.end)

    def new_turn(self) -> Turn:
        if self._turn:
            raise ConflictError("This transaction is open already. Begin another one.")
        self._turn = Turn(self._journal, self._timeout)
        return self._turn

    def begin(self, turn: Turn) -> Work[DraftDict]:
        yield from turn.take()
        journal, options = self._journal, self._options
        view = latest(journal)
        if view.position is None:
            source = seeded(journal, view, options.initial, options.layout)
        else:
            source = Source(journal, view)
            if options.layout and not options.layout.items() <= source.layout.items():
                layout = extended(source.layout, options.layout)
                source = source if layout == source.layout else _with_layout(source, layout)
        self._editing = Editing(source)
        self._draft = DraftDict(source.fold.document, source.shape, self._editing)
        turn.limit(options.hold)
        return self._draft

    def commit(
        self, command: str | None = None, receipt: Callable[[Plan], Record] | None = None
    ) -> Work[Sequence[Record]]:
        """Store the draft's changes, and the receipt if there is one, and end the transaction."""
        turn, editing = self._turn, self._editing
        assert turn and editing
        source = editing.source
        is_kept = turn.keep()
        plan = Plan(editing, source.fold.version + 1)
        last: list[Record] = []
        token = committing.set(editing)
        try:
            patch = plan.patch(self._draft, ())
            plan.settle()
            if patch:
                change = {"type": "change", "version": plan.version, "at": now_ms(), "patch": patch}
                last.append(change if command is None else change | {"command": command})
            else:
                plan.version -= 1
            if receipt:
                last.append(receipt(plan))
        finally:
            committing.reset(token)
        records = plan.records + last
        if last:
            if self._options.schema and (patch or source.pending):
                schema.check(self._options.schema, source.after(records))
            if not is_kept:
                yield from turn.take()
            self._write(source, records, turn, is_kept)
        self.end()
        return last

    def _write(self, source: Source, records: list[Record], turn: Turn, is_kept: bool) -> None:
        base = source.view

        def decide(draft: Draft[StateFold]) -> None:
            if draft.view is not base and _place(draft.view.position) != _place(base.position):
                raise self._overtaken(is_kept)
            for record in (*source.pending, *records):
                draft.add(record)

        header = None if base.position else new_header(source.layout)
        self._journal.commit(decide, lease=turn.lease, header=header)

    def end(self) -> None:
        """Harmless to repeat, and a repeat finishes what Ctrl-C cut short."""
        if editing := self._editing:
            editing.close()
        if turn := self._turn:
            turn.leave()
        self._turn = self._editing = None

    def __del__(self) -> None:
        """Ctrl-C can strike between the end of a block and the first line that would clean up."""
        if turn := getattr(self, "_turn", None):
            turn.is_open, turn.expires = False, 0  # no lock here: the watching thread does the rest

    def _overtaken(self, is_kept: bool) -> ConflictError:
        where = self._journal.stream.where
        if is_kept:
            return ConflictError(
                f"{where} was replaced or changed during this transaction, which committed "
                "nothing. Run it again."
            )
        return ConflictError(
            f"This transaction held {where} for more than {self._options.hold:g} s, so another "
            "writer went ahead, and it committed nothing. Do slow work before the transaction, "
            "or open the state with a longer hold=."
        )


def _place(at: Position | None) -> object:
    return at and (at.generation, at.seq, at.checksum)
