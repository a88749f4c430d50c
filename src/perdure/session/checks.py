"""Whether a line may follow the lines before it. Every line passes here before it is written."""

from collections.abc import Container
from typing import Protocol

from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.fold import Lane, SessionFold, promised_by
from perdure.session.messages import calls_of
from perdure.session.operation import Operation
from perdure.session.shapes import CALL_NOTES, EXTENSIONS, check_shape, refuse, unknown_extension

_POSITION_FIELDS = ("kind", "lane", "seq", "parentId", "timestamp")


class Past(Protocol):
    """The lines before this one, which the fold does not hold."""

    def find(self, key: str) -> Record | None:
        """The newest line that has this key; see `keys.keys_of`."""

    def has_landed(self, entry_id: str) -> bool: ...

    def settings_at(self, entry_id: str) -> JsonObject:
        """The settings of the branch that ends there; see `fold.setting_of`."""


def admit(line: Record, fold: SessionFold, past: Past, fresh: Container[str] = ()) -> None:
    """Raise InvalidValueError with its code, or else note on the line what the fold will need.

    `fresh` holds ids that need no look-up, since no earlier line can have them.
    """
    check_shape(line)
    kind = line["kind"]
    if kind == "entry":
        _admit_entry(line, fold, past, fresh)
    elif kind == "record":
        _admit_record(line, fold, past, fresh)
    elif kind == "lane":
        line.pop("_settings", None)
        if (leaf := line.get("leafId")) is not None:
            _require_landed(leaf, past, "references_missing_lane_target")
            if settings := past.settings_at(leaf):
                line["_settings"] = settings
    elif line["fact"] == "label":
        _require_landed(line["targetId"], past, "references_missing_label_target")


def _admit_entry(entry: Record, fold: SessionFold, past: Past, fresh: Container[str]) -> None:
    id, name, parent = entry["id"], entry.get("lane"), entry.setdefault("parentId", None)
    if id not in fresh:
        _require_unused(id, past)
    if name is not None:
        if parent != _lane(name, fold).leaf:
            raise refuse(
                "does_not_chain_to_lane_leaf", f"Entry {id!r} does not follow lane {name!r}"
            )
    elif parent is not None:
        _require_landed(parent, past, "references_missing_parent")
    check_handle(entry)
    if id in fold.promised:
        for record in fold.promised[id]:
            _require_match(record, entry)
    elif id not in fresh and (carrier := past.find(keys.PROVISIONED + id)):
        _require_match(carrier, entry)  # it was cancelled, or left by a finished run
        if past.find(keys.CANCELLED + id):
            raise refuse("invalid_queue_cancellation", f"Entry {id!r} was cancelled in its queue")


def check_handle(entry: Record) -> None:
    if entry["type"] == "message" and (message := entry["message"]).get("stopReason") == "deferred":
        if message["role"] == "assistant" and not isinstance(message.get("deferred"), dict):
            raise refuse("invalid_deferred_handle", "A deferred reply needs its `deferred` handle")


def _admit_record(record: Record, fold: SessionFold, past: Past, fresh: Container[str]) -> None:
    lane = _lane(record["lane"], fold)
    if record["id"] not in fresh:
        _require_unused(record["id"], past)
    operation = None if record.get("runId") is None else _operation(record, lane, past)
    match record["type"]:
        case "step_attempt" if operation:
            _check_attempt(record, operation)
        case "tool_started" if operation:
            _check_tool_start(record, operation, past)
        case "queue_enqueued" if operation and operation.aborting and record["queue"] != "nextRun":
            raise refuse("queue_after_abort", f"Operation {operation.id!r} is being aborted")
        case "extension" if operation:
            _check_note(record["name"], record["data"], operation)
        case "queue_cancelled":
            _check_cancellation(record, lane, past)
        case record_type if record_type in keys.CARRIERS:
            for target in keys.targets_of(record):
                check_handle(target)  # or it could never land, and its lane would be stuck
    record.pop("_landed", None)
    for id in promised_by(record):
        if id not in fresh and past.has_landed(id) and (entry := past.find(keys.ID + id)):
            _require_match(record, entry)
            record.setdefault("_landed", []).append(id)


def _lane(name: str, fold: SessionFold) -> Lane:
    lane: Lane | None = fold.lanes.get(name)
    if lane is None:
        raise refuse("references_missing_lane", f"There is no lane {name!r}")
    return lane


def _require_unused(id: str, past: Past) -> None:
    if past.find(keys.ID + id):
        raise refuse("duplicate_id", f"The id {id!r} is in use")


def _require_landed(id: str, past: Past, code: str) -> None:
    if not past.has_landed(id):
        raise refuse(code, f"There is no entry {id!r}")


def _operation(record: Record, lane: Lane, past: Past) -> Operation:
    id = record["runId"]
    for operation in lane.operations:
        if operation.id == id:
            return operation
    finish = past.find(keys.FINISHED + id)
    if finish and finish["lane"] == record["lane"]:
        raise refuse("record_after_finish", f"Operation {id!r} has finished")
    raise refuse("unknown_operation", f"Lane {record['lane']!r} has no operation {id!r}")


def _check_attempt(record: Record, operation: Operation) -> None:
    kind, attempt, reason = record["step"], record["attempt"], record.get("compactionReason")
    reasons = ("manual", "threshold", "overflow") if kind == "compaction" else (None,)
    if reason not in reasons:
        raise refuse(
            "invalid_compaction_reason", f"A {kind} step cannot have the reason {reason!r}"
        )
    before = operation.step if operation.step and operation.step.kind == kind else None
    if attempt == 1 and (before is None or before.has_landed):
        return
    if before is None or attempt != before.attempt + 1:
        raise refuse("non_consecutive_attempt", f"Attempt {attempt} does not follow the one before")
    if kind != "assistant" and (before.result_id, before.reason) != (
        record["resultEntryId"],
        reason,
    ):
        raise refuse(
            "inconsistent_step", f"Attempts at one {kind} must share a result and a reason"
        )


def _check_tool_start(record: Record, operation: Operation, past: Past) -> None:
    assistant_id, index, batch = record["assistantEntryId"], record["toolIndex"], operation.batch
    if batch and batch.assistant_id == assistant_id and 0 <= index < len(batch.calls):
        is_repeat, block = bool(batch.calls[index].started), batch.calls[index].block
    else:
        is_repeat, entry = bool(past.find(keys.tool_key(record))), past.find(keys.ID + assistant_id)
        is_message = entry and entry["kind"] == "entry" and entry["type"] == "message"
        blocks = calls_of(entry["message"]) if entry and is_message else []
        block = blocks[index] if 0 <= index < len(blocks) else {"id": None, "name": None}
    if is_repeat:
        raise refuse("duplicate_tool_invocation", f"Call {index} of {assistant_id!r} started twice")
    if (block["id"], block["name"]) != (record["toolCallId"], record["toolName"]):
        raise refuse("tool_call_mismatch", f"Entry {assistant_id!r} has no such call at {index}")


def _check_note(name: str, data: JsonObject, operation: Operation) -> None:
    if name not in EXTENSIONS:
        raise unknown_extension(name)
    batch = operation.batch
    if name in CALL_NOTES and batch and batch.assistant_id == data["assistantEntryId"]:
        if not 0 <= data["toolIndex"] < len(batch.calls):
            raise refuse("invalid_record", f"The reply has no call at {data['toolIndex']}")


def _check_cancellation(record: Record, lane: Lane, past: Past) -> None:
    id = record["entryId"]
    queued = past.find(keys.QUEUED + id) or {}
    is_queued = all(queued.get(field) == record.get(field) for field in ("lane", "runId"))
    # An open run that took it has to land it, which it could not do after this.
    is_taken = any(id in each.queues.get("initial", ()) for each in lane.operations)
    if not is_queued or is_taken or past.has_landed(id):
        raise refuse("invalid_queue_cancellation", f"Entry {id!r} is not waiting in that queue")


def _require_match(record: Record, entry: Record) -> None:
    """An entry must be what the record that named its id said it would be."""
    message = entry["message"] if entry["type"] == "message" else {}
    if record["type"] == "step_attempt":
        step = record["step"]
        matches = step == (message.get("role") if step == "assistant" else entry["type"])
    elif record["type"] == "tool_started":
        found = message.get("role"), message.get("toolCallId"), message.get("toolName")
        matches = found == ("toolResult", record["toolCallId"], record["toolName"])
    elif targets := keys.targets_of(record):
        matches = all(
            payload(each) == payload(entry) for each in targets if each["id"] == entry["id"]
        )
    else:
        is_compaction = record["intent"]["kind"] == "compaction"
        matches = entry["type"] == ("compaction" if is_compaction else "branch_summary")
    if not matches:
        detail = f"Entry {entry['id']!r} is not what record {record['id']!r} said it would be"
        raise refuse("provisioned_entry_mismatch", detail)


def payload(entry: Record) -> JsonObject:
    """An entry as it was provisioned."""
    return {name: value for name, value in entry.items() if name not in _POSITION_FIELDS}
