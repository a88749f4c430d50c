"""A person's decisions on calls. The first one wins, and `resume` acts on it."""

from getpass import getuser
from typing import Self

import msgspec

from perdure.errors import BusyError, ConflictError, InvalidValueError, NotFoundError
from perdure.ids import MAX_ID_LENGTH
from perdure.plain import Json, JsonObject, checked, encode, to_plain
from perdure.session import keys
from perdure.session.calls import Call
from perdure.session.handle.base import Handle, lease_name
from perdure.session.handle.family import callers_of, open_work, operation_of, wake_callers
from perdure.session.writer import Writer
from perdure.waiting import twin


class PendingCall(msgspec.Struct, frozen=True):
    """`reason` is approval, unknown_outcome or torn_log if it waits; else started or ready."""

    id: str  # a sub-agent's ends in `@` and its session's id, since two models may choose alike
    tool: str
    arguments: JsonObject
    reason: str
    session_id: str  # a sub-agent's, if the call is a sub-agent's


class Deciding(Handle):
    def pending(self) -> list[PendingCall]:
        """The calls that wait for a decision, and then those of sub-agents."""
        return [
            described(call, owner.id, "" if owner is self else f"@{owner.id}")
            for owner, operation in open_work(self, operation_of(self))
            for call in operation.open_calls()
            if call.is_waiting and not call.child_id
        ]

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

    def _decide(self, given_id: str, choice: JsonObject, by: str | None) -> None:
        (owner, call_id), by = self._owner(given_id), checked(by or _user(), "by")
        is_driven = owner.journal.stream.is_leased(lease_name(owner.lane_name))

        def decide(writer: Writer) -> None:
            operation = writer.lane.operation
            calls = operation.open_calls() if operation and not operation.aborting else []
            call = next((call for call in calls if call.block["id"] == call_id), None)
            if call and call.held and not call.decision:
                settles = {"settlesDoubt": True} if call.held["reason"] == "torn_log" else {}
                writer.note("decision", call, **choice, by=by, **settles)
            elif call and call.started and choice["verdict"] == "resolve" and not call.is_resolved:
                if is_driven:
                    raise BusyError(
                        f"Call {call_id!r} may still be running. Wait for it, or abort."
                    )
                writer.note("decision", call, **choice, by=by)
            elif earlier := writer.find(keys.DECIDED + call_id):
                _require_same(earlier["data"], choice)
            else:
                raise NotFoundError(
                    f"No call {given_id!r} waits for a decision in session {self.id!r}."
                )

        owner.commit(decide)
        wake_callers(owner)

    def _owner(self, given_id: str) -> tuple[Self, str]:
        """The session whose call is meant, this one or a sub-agent's, and the call's id there."""
        if not isinstance(given_id, str):
            raise InvalidValueError(f"A call is named by its `id`, not by {given_id!r:.80}.")
        call_id, is_qualified, session_id = given_id.rpartition("@")
        if is_qualified and 0 < len(session_id) <= MAX_ID_LENGTH:
            (named := self.linked(session_id)).journal.read()
            if any(each.id == self.id for each in (named, *callers_of(named))):
                return named, call_id
        owners = [
            owner
            for owner, operation in open_work(self, operation_of(self))
            if any(call.block["id"] == given_id for call in operation.open_calls())
        ]
        if not owners or owners[0] is self or self.journal.view.find(keys.DECIDED + given_id):
            return self, given_id
        if len(owners) > 1:
            raise ConflictError(
                f"Several sub-agents have a call {given_id!r}. Give the id that `pending` shows."
            )
        return owners[0], given_id

    apending = twin(pending)
    aapprove = twin(approve)
    adeny = twin(deny)
    aresolve = twin(resolve)


def described(call: Call, session_id: str, suffix: str = "") -> PendingCall:
    block, reason = call.block, "started" if call.started else "ready"
    if call.held and not call.decision:
        reason = call.held["reason"]
    arguments = to_plain(block.get("arguments") or {})
    return PendingCall(block["id"] + suffix, block["name"], arguments, reason, session_id)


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
