"""Talking to an agent at work, from any thread, process or host."""

from collections.abc import Iterator
from getpass import getuser
from typing import Any, Literal

import msgspec

from perdure.errors import BusyError, ConflictError, NotFoundError
from perdure.ids import checked_id, new_id
from perdure.plain import Json, JsonObject, checked, encode, to_plain
from perdure.session import keys
from perdure.session.handle.base import Handle, as_message, lease_name
from perdure.session.messages import Message
from perdure.session.operation import Call, Operation
from perdure.session.shapes import check_provisioned
from perdure.session.totals import Usage
from perdure.session.writer import Writer
from perdure.waiting import twin

_QUEUES = ("steer", "followUp")


class Queued(msgspec.Struct, frozen=True):
    """A message that was accepted. `queue` is steer, followUp, nextRun or write."""

    id: str
    queue: str
    message: Message | None


class PendingCall(msgspec.Struct, frozen=True):
    """`reason` is approval, unknown_outcome or torn_log if it waits; else started or ready."""

    id: str
    tool: str
    arguments: JsonObject
    reason: str
    session_id: str  # a sub-agent's, if the call is a sub-agent's


class InFlight(msgspec.Struct, frozen=True):
    """A lane's open operation. It is `interrupted` if no live process drives it."""

    id: str
    kind: str
    status: Literal["running", "waiting", "interrupted"]
    agent: str | None
    started: int
    aborting: bool
    turns: int
    usage: Usage
    calls: list[PendingCall]  # every call that has no result yet


class Control(Handle):
    def in_flight(self) -> InFlight | None:
        is_driven = self.journal.stream.is_leased(lease_name(self.lane_name))
        operation = self._read()[1].operation
        if operation is None:
            return None
        waits = operation.is_waiting() or operation.deferred
        return InFlight(
            operation.id,
            operation.kind,
            "running" if is_driven else "waiting" if waits else "interrupted",
            operation.agent,
            operation.started_at,
            operation.aborting,
            operation.turns,
            self._spent_in(operation),
            [self._describe(call) for call in operation.open_calls()],
        )

    def spent(self, *, without: str | None = None) -> Usage:
        """By the open operation or else the last, and its sub-agents but for the session named."""
        lane = self._read()[1]
        if lane.operation:
            return self._spent_in(lane.operation, without)
        return Usage().plus(lane.last_finish.get("spent", {})) if lane.last_finish else Usage()

    def _spent_in(self, operation: Operation, without: str | None = None) -> Usage:
        """A sub-agent is charged to its parent as it ends. Until then its own log tells."""
        children = filter(None, map(self._child, operation.open_calls()))
        return sum((child.spent() for child in children if child.id != without), operation.usage)

    def pending(self) -> list[PendingCall]:
        """The calls that wait for a decision, those of sub-agents included."""
        operation, found = self._read()[1].operation, []
        for call in operation.open_calls() if operation and not operation.aborting else ():
            if child := self._child(call):
                found += child.pending()
            elif call.is_waiting:
                found.append(self._describe(call))
        return found

    def queued(self) -> list[Queued]:
        """What was accepted and has not landed yet."""
        lane = self._read()[1]
        found = [_queued(target, "nextRun") for target in lane.next_run.values()]
        if operation := lane.operation:
            found += _waiting(operation, ("write",) if operation.aborting else (*_QUEUES, "write"))
        return found

    def _describe(self, call: Call) -> PendingCall:
        block, reason = call.block, "started" if call.started else "ready"
        if call.held and not call.decision:
            reason = call.held["reason"]
        return PendingCall(
            block["id"], block["name"], to_plain(block.get("arguments") or {}), reason, self.id
        )

    def _child(self, call: Call) -> "Control | None":
        return self.linked(call.child_id) if call.child_id else None

    # Messages

    def steer(self, message: Any, *, id: str | None = None) -> Queued:
        """The model sees this at its next turn. With no run open, the next run takes it."""
        return self._enqueue("steer", message, id)

    def follow_up(self, message: Any, *, id: str | None = None) -> Queued:
        """The run goes on with this when it would have ended. Otherwise like `steer`."""
        return self._enqueue("followUp", message, id)

    def next_run(self, message: Any, *, id: str | None = None) -> Queued:
        """The next run begins with this, before its own prompt."""
        return self._enqueue("nextRun", message, id)

    def _enqueue(self, queue: str, message: Any, id: str | None) -> Queued:
        target = provision(message, id)

        def decide(writer: Writer) -> Queued:
            if id is not None and (earlier := writer.sent_before(target)):
                require_not_withdrawn(writer, id)
                return _queued(
                    earlier, (writer.find(keys.PROVISIONED + id) or {}).get("queue", queue)
                )
            if queue != "nextRun" and takes_messages(writer.lane.operation):
                return _queued(
                    target, writer.progress("queue_enqueued", queue=queue, target=target)["queue"]
                )
            writer.record("queue_enqueued", queue="nextRun", target=target)
            return _queued(target, "nextRun")

        return self.commit(decide)

    def cancel_queued(self, id: str) -> bool:
        """Take back a queued message. False means too late: it has left the queue."""

        def decide(writer: Writer) -> bool:
            operation = writer.lane.operation
            if operation and any(item.id == id for item in _waiting(operation, _QUEUES)):
                writer.progress("queue_cancelled", entryId=id)
            elif id in writer.lane.next_run:
                writer.record("queue_cancelled", entryId=id)
            elif writer.find(keys.PROVISIONED + id):
                return False
            else:
                raise NotFoundError(f"No message {id!r} was queued in session {self.id!r}.")
            return True

        return self.commit(decide)

    def abort(self) -> list[Queued]:
        """Ask the open operation to stop. Returns the queued messages that this withdraws.

        Its driver closes it: a live one at once, or else the next `run` or `resume`.
        """

        def decide(writer: Writer) -> list[Queued]:
            operation = writer.lane.operation
            if operation is None or operation.aborting:
                return []
            withdrawn = _waiting(operation, _QUEUES)
            for item in withdrawn:
                writer.progress("queue_cancelled", entryId=item.id)
            writer.progress("abort_requested")
            return withdrawn

        withdrawn = self.commit(decide)
        self._wake_parent()
        return withdrawn

    # Decisions. The first one wins, and `resume` acts on it.

    def approve(
        self, call_id: str, *, arguments: JsonObject | None = None, by: str | None = None
    ) -> None:
        """Let a waiting call run, with other arguments if you give them."""
        changed = {} if arguments is None else {"arguments": checked(dict(arguments), "arguments")}
        self._decide(call_id, {"verdict": "approve"} | changed, by)

    def deny(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse a waiting call. The model is told the reason."""
        self._decide(call_id, {"verdict": "deny", "reason": checked(reason, "reason")}, by)

    def resolve(self, call_id: str, result: Json, *, by: str | None = None) -> None:
        """Give the real result of a call that was cut off or that waits. It does not run."""
        text = result if isinstance(result, str) else encode(checked(result, "result")).decode()
        self._decide(call_id, {"verdict": "resolve", "result": text}, by)

    def _decide(self, call_id: str, choice: JsonObject, by: str | None) -> None:
        owners, by = list(self._owners(call_id)), checked(by or _user(), "by")
        # Two sub-agents' models may have chosen one id, and then the call that waits is meant.
        owner = min(owners, key=lambda pair: not pair[1].is_waiting)[0] if owners else self
        is_driven = owner.journal.stream.is_leased(lease_name(owner.lane_name))

        def decide(writer: Writer) -> None:
            operation = writer.lane.operation
            calls = operation.open_calls() if operation and not operation.aborting else []
            call = next((call for call in calls if call.block["id"] == call_id), None)
            if call and call.held and not call.decision:
                settles = {"settlesDoubt": True} if call.held["reason"] == "torn_log" else {}
                writer.note("decision", call, **choice, by=by, **settles)
            elif (
                call and call.started and choice["verdict"] == "resolve" and not _is_resolved(call)
            ):
                if is_driven:
                    raise BusyError(
                        f"Call {call_id!r} may still be running. Wait for it, or abort."
                    )
                writer.note("decision", call, **choice, by=by)
            elif earlier := writer.find(keys.DECIDED + call_id):
                _require_same(earlier["data"], choice)
            else:
                raise NotFoundError(
                    f"No call {call_id!r} waits for a decision in session {self.id!r}."
                )

        owner.commit(decide)
        owner._wake_parent()

    def _owners(self, call_id: str) -> Iterator[tuple["Control", Call]]:
        """The open calls with this id, each with its session: this one or a sub-agent's."""
        operation = self._read()[1].operation
        for call in operation.open_calls() if operation else ():
            if child := self._child(call):
                yield from child._owners(call_id)
            elif call.block["id"] == call_id:
                yield self, call

    def _wake_parent(self) -> None:
        """A parent that waits for this sub-agent has work to do again."""
        link = self.journal.view.header.get("caller")
        if not isinstance(link, dict) or not link.keys() >= {"sessionId", "lane"}:
            return

        def decide(writer: Writer) -> None:
            for call in writer.operation.open_calls() if writer.lane.operations else ():
                if call.child_waits and call.child_id == self.id:
                    writer.note("child", call, waits=False)

        parent = self.linked(link["sessionId"], link["lane"])
        if link["lane"] in parent.journal.read().fold.lanes:
            parent.commit(decide)
            parent._wake_parent()

    ain_flight = twin(in_flight)
    aspent = twin(spent)
    apending = twin(pending)
    aqueued = twin(queued)
    asteer = twin(steer)
    afollow_up = twin(follow_up)
    anext_run = twin(next_run)
    acancel_queued = twin(cancel_queued)
    aabort = twin(abort)
    aapprove = twin(approve)
    adeny = twin(deny)
    aresolve = twin(resolve)


def provision(message: Any, id: str | None) -> JsonObject:
    id = new_id() if id is None else checked_id(id)
    check_provisioned(target := {"type": "message", "id": id, "message": as_message(message)})
    return target


def takes_messages(operation: Operation | None) -> bool:
    return operation is not None and operation.kind == "run" and not operation.aborting


def require_not_withdrawn(writer: Writer, id: str) -> None:
    if writer.find(keys.CANCELLED + id):
        raise ConflictError(f"The message {id!r} was withdrawn. To send it again, use a new id.")


def _queued(target: JsonObject, queue: str) -> Queued:
    return Queued(target["id"], queue, Message(target["message"]) if "message" in target else None)


def _waiting(operation: Operation, queues: tuple[str, ...]) -> list[Queued]:
    return [_queued(target, queue) for queue in queues for target in operation.pending(queue)]


def _is_resolved(call: Call) -> bool:
    return call.decision is not None and call.decision["verdict"] == "resolve"


def _require_same(decision: JsonObject, choice: JsonObject) -> None:
    fields = ("verdict", "arguments", "reason", "result")
    if any(decision.get(field) != choice.get(field) for field in fields):
        raise ConflictError(
            f"Call {decision['toolCallId']!r} was already decided: {decision.get('by')} chose to "
            f"{decision['verdict']} it, and the first decision stands."
        )


def _user() -> str:
    try:
        return getuser()
    except (KeyError, OSError):  # a container whose user has no name
        return "unknown"
