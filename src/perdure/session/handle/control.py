"""Talking to an agent at work, from any thread, process or host."""

from typing import Any, Literal

import msgspec

from perdure.errors import ConflictError, NotFoundError
from perdure.ids import checked_id, new_id
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.handle.base import Handle, as_message, lease_name
from perdure.session.handle.deciding import PendingCall, described
from perdure.session.handle.family import wake_callers
from perdure.session.messages import Message
from perdure.session.operation import Operation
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
            [described(call, self.id) for call in operation.open_calls()],
        )

    def spent(self, *, without: str | None = None) -> Usage:
        """By the open operation or else the last, and its sub-agents but for the session named."""
        lane = self._read()[1]
        if lane.operation:
            return self._spent_in(lane.operation, without)
        return Usage().plus(lane.last_finish.get("spent", {})) if lane.last_finish else Usage()

    def _spent_in(self, operation: Operation, without: str | None = None) -> Usage:
        """A sub-agent is charged to its parent as it ends. Until then its own log tells."""
        children = (self.linked(call.child_id) for call in operation.open_calls() if call.child_id)
        return sum((child.spent() for child in children if child.id != without), operation.usage)

    def queued(self) -> list[Queued]:
        """What was accepted and has not landed yet."""
        lane = self._read()[1]
        found = [_queued(target, "nextRun") for target in lane.next_run.values()]
        if operation := lane.operation:
            found += _waiting(operation, ("write",) if operation.aborting else (*_QUEUES, "write"))
        return found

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
        wake_callers(self)
        return withdrawn

    ain_flight = twin(in_flight)
    aspent = twin(spent)
    aqueued = twin(queued)
    asteer = twin(steer)
    afollow_up = twin(follow_up)
    anext_run = twin(next_run)
    acancel_queued = twin(cancel_queued)
    aabort = twin(abort)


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
