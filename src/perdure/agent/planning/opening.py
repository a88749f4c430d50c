"""What a prompt means for a lane: start, resume, queue, or answer from the log.

Decided inside a commit, so that it is atomic with a run's end and with other prompts.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec

from perdure.agent.options import IfBusy, Owner
from perdure.errors import BusyError, ConflictError, InvalidValueError
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.branch import find_entry
from perdure.session.handle.control import require_not_withdrawn, takes_messages
from perdure.session.operation import Operation
from perdure.session.writer import Writer

# Drive the open operation; close it and ask again; ask again soon; another driver has the
# message; or the `operation_finished` record of the run that already dealt with it.
Opening: TypeAlias = Literal["drive", "close", "again", "queued"] | Record

QUEUES = {"queue": "followUp", "steer": "steer"}


class Prompt(msgspec.Struct, frozen=True):
    target: JsonObject | None
    has_id: bool
    if_busy: IfBusy
    intent: JsonObject  # the run's own instructions, and the agent's name
    awaited_by: Callable[[Operation], str | None]  # what a new prompt must not drop, if anything
    owner: Owner | None = None

    def open(self, writer: Writer, *, may_drive: bool) -> Opening:
        """With `may_drive` false, another process holds the lane."""
        operation, target = writer.lane.operation, self.target
        if target and self.has_id and writer.sent_before(target):
            run_id = _run_of(writer, target["id"])
            if run_id and (finish := writer.find(keys.FINISHED + run_id)):
                return finish
            target = None
            if run_id is None and operation and may_drive and not self.awaited_by(operation):
                return self._close(writer, operation)
        elif target and operation and may_drive and self._repeats(operation, target):
            target = None
        if not may_drive and self.if_busy == "raise":
            raise busy(writer)
        if operation is None:
            if not may_drive:
                return "again"
            self.start(writer, target)
        elif target and self.if_busy != "raise" and takes_messages(operation):
            writer.progress("queue_enqueued", queue=QUEUES[self.if_busy], target=target)
        elif target and not may_drive:
            return "again"
        elif target:
            if awaited := self.awaited_by(operation):
                raise busy(writer, f"has a run that waits for {awaited}, and then `resume`")
            return self._close(writer, operation)
        return "drive" if may_drive else "queued"

    def _close(self, writer: Writer, operation: Operation) -> Opening:
        if self.owner and not operation.aborting and self.owner.waits_for(operation):
            raise busy(writer, "has a run that a workflow will go on with")
        return "close"

    def _repeats(self, operation: Operation, target: JsonObject) -> bool:
        """With no id, the same words mean the same run."""
        if self.has_id or operation.aborting:
            return False
        first = (operation.intent.get("originalPrompt") or [{}])[-1]
        return isinstance(first, dict) and first.get("content") == target["message"].get("content")

    def submit(self, writer: Writer) -> Opening:
        """Leave the run, or the message, for a worker."""
        if writer.lane.operations:
            return self.open(writer, may_drive=False)
        opening = self.open(writer, may_drive=True)
        return "queued" if opening == "drive" else opening

    def start(self, writer: Writer, target: JsonObject | None) -> None:
        lane, prompts = writer.lane, [target] if target else []
        if not (prompts or lane.next_run or lane.leaf):
            raise InvalidValueError("The session is empty, so the run needs a prompt.")
        messages = {
            "originalPrompt": [each["message"] for each in prompts],
            "initialMessages": [*lane.next_run.values(), *prompts],
        }
        _begin(writer, {"kind": "run"} | messages | self.intent)


def open_resume(writer: Writer, *, may_drive: bool) -> Opening:
    if not may_drive:
        raise busy(writer)
    if writer.lane.operations:
        return "drive"
    return writer.lane.last_finish or {"outcome": "completed", "runId": None}


def open_resume_if(
    is_meant: Callable[[Operation], bool], writer: Writer, *, may_drive: bool
) -> Opening:
    operation = writer.lane.operation
    return (
        "drive"
        if may_drive and operation and is_meant(operation)
        else {"outcome": "completed", "runId": None}
    )


def open_compaction(intent: JsonObject, writer: Writer, *, may_drive: bool) -> Opening:
    if not _continues(writer, "compaction", may_drive):
        _begin(writer, {"kind": "compaction", "resultEntryId": writer.new_id()} | intent)
    return "drive"


def open_navigation(intent: JsonObject, writer: Writer, *, may_drive: bool) -> Opening:
    target = intent["targetId"]
    if _continues(writer, "navigation", may_drive):
        return "drive" if writer.operation.intent.get("targetId") == target else "close"
    if target is not None:
        find_entry(writer.draft.view, target)
    if target == writer.lane.leaf:
        return {"outcome": "completed", "runId": None}
    summary = {"summaryEntryId": writer.new_id()} if intent["summarize"] else {}
    _begin(writer, {"kind": "navigation"} | intent | summary)
    return "drive"


def busy(
    writer: Writer, why: str = "is being driven by another process, thread or task"
) -> BusyError:
    return BusyError(
        f"Lane {writer.name!r} of session {writer.draft.view.stream.id!r} {why}. Wait for it, "
        'abort it, or send your message with if_busy="queue" or "steer".'
    )


def _begin(writer: Writer, intent: JsonObject) -> None:
    writer.record("operation_started", sourceLeafId=writer.lane.leaf, intent=intent)


def _continues(writer: Writer, kind: str, may_drive: bool) -> bool:
    operation = writer.lane.operation
    if not may_drive:
        raise busy(writer)
    if operation and operation.kind != kind:
        raise busy(writer, f"has an unfinished {operation.kind}, which `resume` would finish")
    return operation is not None


def _run_of(writer: Writer, entry_id: str) -> str | None:
    """The run that took a message. None while it still waits for the next."""
    require_not_withdrawn(writer, entry_id)
    carrier = writer.find(keys.PROVISIONED + entry_id)
    if carrier is None or carrier["lane"] != writer.name or carrier["type"] == "write_deferred":
        raise ConflictError(
            f"The id {entry_id!r} is that of an entry, not of a prompt on this lane."
        )
    return keys.taker_of(carrier)
