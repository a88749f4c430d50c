"""How a run stands when its driver lets go of it."""

from typing import Any, Literal, TypeAlias

import msgspec

from perdure.agent.output import Output
from perdure.log import Record
from perdure.session import keys
from perdure.session.branch import SessionView
from perdure.session.handle.deciding import PendingCall
from perdure.session.messages import Message
from perdure.session.totals import Usage

Status: TypeAlias = Literal["completed", "waiting", "aborted", "failed", "queued"]


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """`queued` comes only from `submit` and `if_busy`: another driver has the message."""

    status: Status
    session_id: str
    operation_id: str | None = None
    message: Message | None = None  # the model's last reply
    output: Any = None  # the typed output, if the agent asks for one
    pending: list[PendingCall] = []
    poll_ms: int | None = None  # how soon to resume, if it waits for a deferred reply
    error: str | None = None
    error_code: str | None = None
    turns: int = 0
    usage: Usage = Usage()

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""


def reply_at(view: SessionView, id: str | None) -> Message | None:
    entry = view.find(keys.ID + id) if id else None
    return Message(entry["message"]) if entry else None


def finished(
    view: SessionView, finish: Record, reply: Message | None, output: Output | None
) -> Result:
    outcome, error = finish["outcome"], finish.get("error") or {}
    if outcome == "interrupted":
        error = {"code": outcome, "message": "The run was cut off, and a later prompt closed it."}
    values = output.values(reply.__plain__()) if output and reply and outcome == "completed" else []
    return Result(
        status=outcome if outcome in ("completed", "failed") else "aborted",
        session_id=view.stream.id,
        operation_id=finish["runId"],
        message=reply,
        output=values[-1] if values else None,
        error=error.get("message"),
        error_code=error.get("code"),
        turns=finish.get("turns", 0),
        usage=Usage().plus(finish.get("spent", {})),
    )
