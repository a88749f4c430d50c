"""`State`, the handle that users hold."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, TypeVar

from perdure import plain
from perdure.effects.body import body
from perdure.errors import ConflictError, InvalidValueError
from perdure.ids import checked_id
from perdure.log import Journal, Moved, Record, View
from perdure.plain import JsonObject
from perdure.state import receipts, replay, results, transfer, upkeep
from perdure.state.feed import Feed
from perdure.state.fold import StateFold
from perdure.state.plan import Plan
from perdure.state.snapshot import Snapshot, shared_snapshot
from perdure.state.source import Source, origin_of
from perdure.state.transaction import Options, Transaction, latest, seeded
from perdure.state.turn import Turn
from perdure.state.versions import (
    Change,
    Difference,
    changes_from,
    differences,
    last_seq_of,
    source_at,
)
from perdure.waiting import Work, block, call, twin, wait

T = TypeVar("T")
Handler = Callable[[Any, Any], Any]


class State:
    """One JSON document that threads, tasks, processes and hosts change safely."""

    def __init__(self, journal: Journal[StateFold], options: Options) -> None:
        self._journal, self._options = journal, options
        self._unwritten: Snapshot | None = None

    @property
    def name(self) -> str:
        return self._journal.stream.id

    def __repr__(self) -> str:
        return f"State({self.name!r})"

    # Reading

    def read(self, version: int | None = None) -> Snapshot:
        """The document now, or at a past version. It is the same object until something changes."""
        if body.get() is None:
            return self._snapshot(version)
        return block(self._reading(version))

    async def aread(self, version: int | None = None) -> Snapshot:
        return await wait(self._reading(version))

    def _snapshot(self, version: int | None) -> Snapshot:
        view = latest(self._journal)
        if version is not None and version != view.fold.version:
            return Snapshot(self._steadily(partial(source_at, version=version)))
        return shared_snapshot(self._journal, view) if view.position else self._initial(view)

    def _initial(self, view: View[StateFold]) -> Snapshot:
        if self._unwritten is None:
            initial, layout = self._options.initial, self._options.layout
            self._unwritten = Snapshot(seeded(self._journal, view, initial, layout))
        return self._unwritten

    def _reading(self, version: int | None) -> Work[Snapshot]:
        workflow, taken = body.get(), []

        def read() -> Work[Snapshot]:
            yield from ()
            return self._snapshot(version)

        def note() -> Work[JsonObject]:
            taken.append((yield from read()))
            return replay.noted(taken[0]._source)

        def recall(step: Work[JsonObject]) -> Work[Snapshot]:
            noted = yield from step
            if taken:
                return taken[0]
            if noted["origin"] is None:
                return self._initial(self._journal.read())
            return Snapshot(self._steadily(partial(replay.recalled, note=noted)))

        if workflow is None:
            return read()
        return recall(workflow.record("state.read", {"state": self.name, "version": version}, note))

    def _steadily(self, use: Callable[[Journal[StateFold], View[StateFold]], T]) -> T:
        """Begin again if the log is pruned while `use` reads it."""
        while True:
            view = self._journal.read()
            try:
                return use(self._journal, view)
            except Moved:
                if self._journal.read() is view:
                    raise

    def exists(self) -> bool:
        """Whether the state has been stored, which its first commit does."""
        return self._journal.read().position is not None

    def versions(self) -> range:
        """The versions that can be read."""
        fold = self._journal.read().fold
        return range(fold.oldest, fold.version + 1)

    def changes(self, after: int = 0, limit: int | None = None) -> list[Change]:
        """The commits that followed version `after`, oldest first."""
        _check_version(after, "after")
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidValueError(f"limit must be a whole number from 0 up, not {limit!r:.80}.")

        def listed(_: object, view: View[StateFold]) -> list[Change]:
            first = last_seq_of(view, after) + 1
            return list(islice(changes_from(view, first), limit and min(limit, view.seq)))

        return self._steadily(listed)

    def diff(self, version: int) -> list[Difference]:
        """What a version changed, with the values before and after."""
        _check_version(version, "version")
        return self._steadily(partial(differences, version=version))

    aexists, aversions, achanges, adiff = twin(exists), twin(versions), twin(changes), twin(diff)

    def subscribe(self, listener: Callable[[Change], Any]) -> Callable[[], None]:
        """Call `listener` on a thread of its own for each commit. Returns the way to stop."""
        return Feed(self._journal, listener).start_thread()

    async def asubscribe(self, listener: Callable[[Change], Any]) -> Callable[[], None]:
        """As `subscribe`, but an `async def` listener runs on the caller's event loop."""
        return (await twin(Feed)(self._journal, listener)).start_task()

    # Writing

    def transaction(
        self, *, timeout: float | None = None
    ) -> AbstractContextManager[MutableMapping[str, Any], None]:
        """A draft of the document. It is committed when the block ends, unless that raises."""
        _refuse_in_workflow("transaction")
        return self._transaction(timeout)

    def atransaction(
        self, *, timeout: float | None = None
    ) -> AbstractAsyncContextManager[MutableMapping[str, Any], None]:
        _refuse_in_workflow("transaction")
        return self._transaction(timeout)

    def _transaction(self, timeout: float | None) -> Transaction:
        seconds = self._options.timeout if timeout is None else checked_seconds(timeout, "timeout")
        return Transaction(self._journal, self._options, seconds)

    def execute(
        self, id: str, command: Any, handler: Handler, *, timeout: float | None = None
    ) -> Any:
        """Run `handler(draft, command)` once for this id. Each repeat returns the first result."""
        return block(self._executing(id, command, handler, timeout))

    async def aexecute(
        self, id: str, command: Any, handler: Handler, *, timeout: float | None = None
    ) -> Any:
        return await wait(self._executing(id, command, handler, timeout))

    def _executing(
        self, id: str, command: Any, handler: Handler, timeout: float | None
    ) -> Work[Any]:
        id, digest = checked_id(id, "command's id"), receipts.digest_of(command)
        codec, transaction = results.result_codec(handler), self._transaction(timeout)
        turn, workflow = transaction.new_turn(), body.get()

        def outcome() -> Work[JsonObject]:
            try:
                turn.enter()
                draft = yield from resumably(transaction.begin(turn))
                receipt = receipts.earlier_receipt(draft._editing.source, id, digest)
                if receipt is None:
                    result = yield from call(handler, draft, command)
                    commit = transaction.commit(id, partial(issue, result))
                    *_, receipt = yield from resumably(commit)
                else:
                    transaction.end()  # as a commit does, since Ctrl-C may strike in `finally`
            finally:
                transaction.end()
            if "histories" not in receipt:
                return {"result": receipt["result"]}
            origin = origin_of(self._journal.view)
            return {key: receipt[key] for key in ("result", "histories")} | {"origin": origin}

        def resumably(work: Work[T]) -> Work[T]:
            return work if workflow is None else replay.stopping_if_busy(work, workflow)

        def issue(result: Any, plan: Plan) -> Record:
            outcome = results.outcome_of(result, codec, plan)
            return receipts.receipt_of(id, digest, plan.version, outcome)

        def answer(step: Work[JsonObject]) -> Work[Any]:
            stored = yield from step
            view = self._journal.read() if "histories" in stored else self._journal.view
            if workflow is None:
                source = Source(self._journal, view)
            else:
                source = replay.Recorded(self._journal, view, stored.get("origin", origin_of(view)))
            return results.result_of(stored, codec, source)

        if workflow is None:
            return answer(outcome())
        called = {"state": self.name, "id": id, "command": digest}
        return answer(workflow.record("state.execute", called, outcome))

    # Export and upkeep

    def export(
        self, *, version: int | None = None, receipts: bool = False, salvage: bool = False
    ) -> JsonObject:
        """The whole document as plain data, with `receipts` under the key "$receipts"."""
        return block(self._exporting(version, receipts, salvage, _parsed))

    async def aexport(
        self, *, version: int | None = None, receipts: bool = False, salvage: bool = False
    ) -> JsonObject:
        return await wait(self._exporting(version, receipts, salvage, _parsed))

    def _exporting(
        self,
        version: int | None,
        receipts: bool,
        salvage: bool,
        use: Callable[[Iterator[bytes]], T],
    ) -> Work[T]:
        reading = self._reading(version)

        def export() -> Work[T]:
            return use(transfer.exported((yield from reading)._source, receipts, salvage))

        return export()

    def export_to(
        self,
        file: str | os.PathLike[str] | BinaryIO,
        *,
        version: int | None = None,
        receipts: bool = False,
        salvage: bool = False,
    ) -> None:
        """Write what `export` returns as JSON, a part at a time."""
        parts = transfer.exported(self._snapshot(version)._source, receipts, salvage)
        if isinstance(file, str | os.PathLike):
            transfer.write_file(file, parts)
        elif hasattr(file, "writelines") and not hasattr(file, "encoding"):
            file.writelines(parts)
        else:
            raise InvalidValueError(
                f"file must be a path or a binary file, not {type(file).__name__}. "
                "Open a file with 'wb'."
            )

    aexport_to = twin(export_to)

    def prune(self, keep: int = 1, *, dry_run: bool = False) -> int:
        """Drop all but the last `keep` versions, and return how many went. Receipts stay."""
        return block(self._alone("prune", upkeep.prune, keep, dry_run))

    async def aprune(self, keep: int = 1, *, dry_run: bool = False) -> int:
        return await wait(self._alone("prune", upkeep.prune, keep, dry_run))

    def delete(self) -> None:
        """Erase the document, its past and its receipts."""
        block(self._alone("delete", upkeep.delete))

    async def adelete(self) -> None:
        await wait(self._alone("delete", upkeep.delete))

    def accept_losses(self) -> int:
        """After a repair that lost records: go on with what was saved. Returns their number."""
        return block(self._alone("accept_losses", upkeep.accept_losses))

    async def aaccept_losses(self) -> int:
        return await wait(self._alone("accept_losses", upkeep.accept_losses))

    def _alone(self, name: str, action: Callable[..., T], *args: Any) -> Work[T]:
        _refuse_in_workflow(name)
        turn = Turn(self._journal, self._options.timeout)
        try:
            yield from turn.take()
            result = action(self._journal, *args)
            turn.leave()  # Ctrl-C may strike in `finally`
            return result
        finally:
            turn.leave()


def _parsed(parts: Iterator[bytes]) -> JsonObject:
    document: JsonObject = plain.decode(b"".join(parts))
    return document


def checked_seconds(value: float, name: str) -> float:
    if not isinstance(value, int | float) or not value >= 0:
        raise InvalidValueError(f"{name} must be a number of seconds from 0 up, not {value!r}.")
    return min(value, 1e9)


def _check_version(value: object, name: str) -> None:
    if type(value) is not int:
        raise InvalidValueError(f"{name} must be a version's number, not {value!r:.80}.")


def _refuse_in_workflow(name: str) -> None:
    if body.get() is not None:
        raise ConflictError(
            f"A workflow's own body cannot call {name}(), which every replay would repeat. "
            "Use state.execute(id, command, handler), or move this into a step."
        )
