"""A lane's state in the form that the session format defines for its reducer."""

from perdure.plain import JsonObject, to_plain
from perdure.session.calls import Batch, Call
from perdure.session.fold import SessionFold
from perdure.session.operation import Operation

DEFAULTS: JsonObject = {"model": None, "thinkingLevel": "off", "activeToolNames": None}


def reduce(fold: SessionFold, name: str, defaults: JsonObject = DEFAULTS) -> JsonObject:
    lane = fold.lanes[name]
    operation = lane.operation
    taken = {each["id"] for each in operation.pending("initial")} if operation else set()
    failure = operation.failure if operation else None
    reduction: JsonObject = to_plain(
        {
            "laneState": {
                "lane": name,
                "leafId": lane.leaf,
                "operation": operation and _operation(operation),
                "pendingNextRun": [each for id, each in lane.next_run.items() if id not in taken],
            },
            "effectiveConfiguration": defaults | lane.settings,
            "terminalFailure": failure if failure and failure["source"] else None,
        }
    )
    return reduction


def _operation(operation: Operation) -> JsonObject:
    step, targets = None, {}
    if (last := operation.step) and not last.has_landed:
        step = {"kind": last.kind, "attempts": last.attempt, "resultEntryId": last.result_id}
        step |= {"compactionReason": last.reason} if last.reason else {}
    if operation.kind == "compaction":
        targets = {"result": operation.has_result}
    elif operation.kind == "navigation" and operation.intent.get("summaryEntryId"):
        targets = {"summary": operation.has_result}
    return {
        "id": operation.id,
        "kind": operation.kind,
        "intent": operation.intent,
        "aborting": operation.aborting,
        "step": step,
        "toolBatch": operation.batch and _batch(operation.batch),
        "missingInitialMessages": operation.pending("initial"),
        "pendingSteer": [] if operation.aborting else operation.pending("steer"),
        "pendingFollowUp": [] if operation.aborting else operation.pending("followUp"),
        "pendingWrites": operation.pending("write"),
        "deferred": operation.deferred,
        "overflowRecoveryUsed": operation.overflow_used,
        "newestOwn": operation.newest,
        "targets": targets,
    }


def _batch(batch: Batch) -> JsonObject:
    return {
        "assistantEntryId": batch.assistant_id,
        "calls": [_call(call) for call in batch.calls],
        "truncated": batch.truncated,
        "unresolved": bool(batch.unanswered),
    }


def _call(call: Call) -> JsonObject:
    reduced = {"toolIndex": call.index, "toolCall": call.block, "resultExists": call.has_result}
    if call.started:
        reduced["started"] = {k: v for k, v in call.started.items() if k not in ("kind", "_landed")}
    return reduced | {"terminate": True} if call.terminates else reduced
