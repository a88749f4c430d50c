"""Forking, erasing and deleting. Each happens whole or not at all."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, Self

from perdure import plain
from perdure.errors import BusyError, ConflictError, DamagedError, InvalidValueError, NotFoundError
from perdure.ids import new_id, now_ms
from perdure.log import Moved, Record, TakeLease, with_leases
from perdure.session import keys
from perdure.session.branch import (
    SessionView,
    checked_entry_id,
    entries_of,
    find_entry,
    places,
    read_at,
    settings_at,
    walk,
)
from perdure.session.copying import copied, shared_header
from perdure.session.erasing import Eraser
from perdure.session.fold import SESSIONS, Lane
from perdure.session.handle.base import Handle, checked_metadata, lease_name
from perdure.waiting import twin

TRIES = 5


class Rewriting(Handle):
    def fork(
        self,
        id: str | None = None,
        *,
        at: str | None = None,
        before: str | None = None,
        tree: bool = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> Self:
        """Copy this lane's branch into a new session, or with `tree` every branch and lane.

        `at` ends the copy with that message, and `before` just ahead of it. The fork inherits
        the name, labels, working folder and metadata, to which `metadata` adds. It is idle.
        """
        if type(tree) is not bool or (at is not None) + (before is not None) + tree > 1:
            raise InvalidValueError("A fork takes at most one of `at`, `before` and `tree=True`.")
        journal = self.journal.log.journal(SESSIONS, new_id() if id is None else id)
        view, lane = self._read()
        if view.position is None:
            raise self._absent()
        header = shared_header(view)
        header.update(createdAt=now_ms(), parentSessionId=self.id)
        header.pop("legacyParentSessionPath", None)
        if metadata is not None:
            header["metadata"] = (header.get("metadata") or {}) | checked_metadata(metadata)
        if tree:
            lines = copied(view, entries_of(view), view.fold.lanes, view.fold.name)
        else:
            end = _fork_point(view, lane, at, before)
            entries = read_at(view, places(view, end.leaf, end.leaf_by))
            lines = copied(view, entries, {"main": end}, view.fold.name)
        try:
            journal.create(header, lines)
        except Moved:
            if journal.stream.stamp() is None:  # it is the source that was replaced
                raise
            raise ConflictError(
                f"There is already a session {journal.stream.id!r}. Fork to another id."
            ) from None
        return type(self)(journal, self.lane_name if tree else "main", projectors=self.projectors)

    def delete(self) -> None:
        """Remove the session for good, even a damaged one. Its forks and sub-agents stay."""
        self.rewrite(self.journal.delete)

    def erase(self, entry_id: str) -> None:
        """Remove an entry's content for good, with each copy in this session's log and caches.

        The entry stays in the tree and reads "[erased]". A queued or withdrawn message can be
        erased too. Forks, sub-agents, exports and other messages that quote it are not changed.
        """
        checked_entry_id(entry_id)

        def replace(stamp: str) -> None:
            view = self.journal.read()
            entry = _entry_or_target(view, entry_id)
            _require_no_call_to_run(view, entry_id)
            framework = (view.header.get("metadata") or {}).get("framework")
            eraser = Eraser(entry, _reply_to(view, entry), framework, self.projectors)
            # The torn bytes go too, so the doubt that they raise has to be written down.
            notes = view.fold.after_tear(now_ms()) if view.position and view.position.torn else []
            self.journal.replace(
                stamp, view.header, chain(map(eraser.scrub, view.records()), notes)
            )

        self.rewrite(replace)

    def rewrite(self, replace: Callable[[str], object]) -> None:
        """Call `replace` with the stream's stamp, while nobody can drive any of its lanes."""
        stream = self.journal.stream

        def attempt(take: TakeLease) -> None:
            if (stamp := stream.stamp()) is None:
                raise self._absent()
            self._keep_drivers_out(take)
            replace(stamp)

        for tries_left in reversed(range(TRIES)):
            if stream.stamp() is None:  # asked before the lock, which would create the store
                raise self._absent()
            try:
                with self.journal.mutex:
                    stream.in_turn(lambda: with_leases(self.journal, attempt))
                return
            except Moved:
                if not tries_left:
                    raise

    def _keep_drivers_out(self, take: TakeLease) -> None:
        for lane, may_have_work in self._lanes().items():
            if (lease := take(lease_name(lane))) is None:
                raise BusyError(
                    f"A live process is driving lane {lane!r} of session {self.id!r}. "
                    "Wait for it to finish, or abort it."
                )
            # A new driver has to write before it acts, and thousands of locks are slow.
            if not may_have_work:
                lease.release()

    def _lanes(self) -> dict[str, bool]:
        with suppress(DamagedError):
            lanes = self.journal.read().fold.lanes.whole()
            return {name: bool(lane.operations) for name, lane in lanes.items()}
        names = {"main": True}  # a driver that opened the log before the damage may be at work
        for raw in self.journal.stream.raw_lines():
            with suppress(ValueError, LookupError, TypeError):
                names[str(plain.decode(raw)["lane"])] = True
        return names

    def _absent(self) -> NotFoundError:
        return NotFoundError(f"There is no session {self.id!r} in {self.journal.log.location}.")

    afork = twin(fork)
    adelete = twin(delete)
    aerase = twin(erase)
    arewrite = twin(rewrite)


def _fork_point(view: SessionView, lane: Lane, at: str | None, before: str | None) -> Lane:
    if (id := before if at is None else at) is None:
        return lane
    entry = find_entry(view, id)
    if entry["type"] != "message":
        raise InvalidValueError(
            f"Entry {id!r} is a {entry['type']}. Fork at a message, or at the end of a lane.",
            code="fork_target_not_message",
        )
    leaf = entry["parentId"] if at is None else at
    return Lane() if leaf is None else Lane(leaf, settings=settings_at(view, leaf, lane))


def _entry_or_target(view: SessionView, id: str) -> Record:
    if not view.find(keys.ID + id) and (carrier := view.find(keys.PROVISIONED + id)):
        return keys.target_in(carrier, id)
    return find_entry(view, id)


def _reply_to(view: SessionView, entry: Record) -> str | None:
    if entry["type"] != "message" or entry["message"]["role"] != "toolResult":
        return None
    earlier = (node for node, _ in walk(view, entry.get("parentId")) if node.type == "message")
    return next((node.id for node in earlier if node.message["role"] == "assistant"), None)


def _require_no_call_to_run(view: SessionView, id: str) -> None:
    for name, operation in view.fold.open_operations().items():
        batch = operation.batch
        if batch and batch.assistant_id == id and batch.unanswered and not operation.aborting:
            raise ConflictError(
                f"Entry {id!r} has calls that lane {name!r} has yet to finish, and they would run "
                "with no arguments. Resume the run or abort it first."
            )
