"""What an open operation does next. No I/O and no clock: the writer hands in time and ids.

There is no separate recovery code. A fresh start and a restart both ask `plan`, which adds to
the commit all that can be written now and returns the effects to start once it is durable.
"""

from perdure.agent.entries import write_ending
from perdure.agent.planning.actions import (
    Action,
    Ask,
    BackOff,
    Fetch,
    Interrupt,
    Known,
    Plan,
    Rules,
)
from perdure.agent.planning.batch import close_calls, plan_calls
from perdure.plain import JsonObject
from perdure.session.operation import Operation, Step
from perdure.session.writer import Writer

OUTAGE_MS = 3_600_000
ASK_FOR_OUTPUT = "Give your answer by calling the tool `final_result`."


def plan(writer: Writer, rules: Rules, known: Known) -> list[Action]:
    """No actions, with the operation still open, means that it waits."""
    for zombie in writer.lane.operations[:-1]:
        writer.record("operation_finished", runId=zombie.id, outcome="interrupted")
    while operations := writer.lane.operations:
        if (actions := _next(writer, rules, known, operations[-1])) is not None:
            return actions
    return []


def _next(writer: Writer, rules: Rules, known: Known, operation: Operation) -> Plan:
    if "initial" in operation.queues:
        return _land(writer, "initial")
    if operation.aborting or known.closing:
        return _close(writer, rules, known)
    if (kind := operation.kind) == "compaction":
        return _compaction(writer, rules, known)
    if kind == "navigation":
        return _navigation(writer, rules, known)
    if operation.deferred:
        return _fetch(writer, rules, known, operation.deferred)
    if operation.batch and operation.batch.unanswered:
        return plan_calls(writer, rules, known, operation.batch)
    if operation.step and not operation.step.has_landed:
        return _retry(writer, rules, known, operation.step)
    return _checkpoint(writer, rules, known, operation)


def _fetch(writer: Writer, rules: Rules, known: Known, handle: JsonObject) -> Plan:
    """A reply that was paid for gets one more look before any limit gives it up."""
    if not known.fetched:
        return [Fetch(handle)]
    error = rules.limits.overdue(operation := writer.operation, writer.now)
    if (outage := operation.outage) and outage.count >= rules.max_attempts:
        if writer.now - outage.since >= OUTAGE_MS:
            error = {"code": "model_error", "message": outage.message}
    if error and not known.cancelled_deferred:
        return [Fetch(handle, cancel=True)]
    return _finish(writer, "failed", error) if error else []


def _checkpoint(writer: Writer, rules: Rules, known: Known, operation: Operation) -> Plan:
    """The safe point between turns."""
    failure = operation.failure if operation.failure and operation.failure["source"] else None
    if failure and not operation.queues.keys() & {"steer", "followUp"}:
        message = failure["message"].get("errorMessage") or "The model failed."
        return _finish(writer, "failed", {"code": "model_error", "message": message})
    if "write" in operation.queues or "steer" in operation.queues:
        return _land(writer, "write", "steer")
    if operation.needs_reply:
        just_compacted = operation.newest is not None and operation.newest["type"] == "compaction"
        if not just_compacted and known.is_too_long(writer):
            return _ask(writer, rules, "compaction", reason="threshold")
        return _ask(writer, rules, "assistant")
    if "followUp" in operation.queues:
        return _land(writer, "followUp")
    return _conclude(writer, rules, operation)


def _conclude(writer: Writer, rules: Rules, operation: Operation) -> Plan:
    was_told_to_end = (
        operation.batch is not None and operation.batch.assistant_id == operation.answer_id
    )
    if was_told_to_end or operation.answer_id is None:
        return _finish(writer, "completed")
    if operation.answer_stop == "aborted":
        return _finish(writer, "aborted")
    if operation.answer_stop == "length":
        message = "The reply was cut off by the output limit. Raise it in model_settings."
        return _finish(writer, "failed", {"code": "length", "message": message})
    if rules.output_retries is not None and not operation.has_output:
        reminder = {"role": "user", "content": ASK_FOR_OUTPUT, "timestamp": writer.now}
        writer.entry(
            {"type": "message", "id": writer.new_id(), "message": reminder, "output": "invalid"}
        )
        return None
    return _finish(writer, "completed")


def _ask(
    writer: Writer,
    rules: Rules,
    kind: str,
    *,
    attempt: int = 1,
    result_id: str | None = None,
    reason: str | None = None,
) -> Plan:
    operation = writer.lane.operations[-1]
    if error := rules.limits.exceeded(operation, writer.now):
        return _finish(writer, "failed", error)
    if rules.output_retries is not None and operation.output_errors > rules.output_retries:
        message = f"The model gave no valid output in {operation.output_errors} tries."
        return _finish(writer, "failed", {"code": "invalid_output", "message": message})
    result_id = result_id or writer.new_id()
    fields = {"step": kind, "attempt": attempt, "resultEntryId": result_id}
    writer.progress("step_attempt", fields | {"compactionReason": reason} if reason else fields)
    return [Ask(kind, result_id, attempt, reason)]


def _retry(writer: Writer, rules: Rules, known: Known, step: Step) -> Plan:
    """The last attempt failed or was cut off. The count is in the log, so it survives restarts."""
    operation, tries = writer.operation, step.attempt - step.forgiven
    error = step.error or {"message": "The process ended during the request.", "retry": True}
    if reached := rules.limits.exceeded(operation, writer.now):
        return _finish(writer, "failed", reached)
    if error.get("overflow") and step.kind == "assistant" and not operation.overflow_used:
        return _ask(writer, rules, "compaction", reason="overflow")
    if error.get("retry") and tries < rules.max_attempts:
        if step.error and known.waited_for != (step.result_id, step.attempt):
            doubled = min(rules.retry_delay * 2 ** min(tries - 1, 30), 60)
            seconds = max(error.get("after") or 0, doubled)
            return [BackOff(seconds, (step.result_id, step.attempt))]
        same = None if step.kind == "assistant" else step.result_id
        return _ask(
            writer, rules, step.kind, attempt=step.attempt + 1, result_id=same, reason=step.reason
        )
    if step.kind == "assistant":
        write_ending(writer, step.result_id, "error", error["message"])
        return None
    return _finish(writer, "failed", {"code": f"{step.kind}_failed", "message": error["message"]})


def _compaction(writer: Writer, rules: Rules, known: Known) -> Plan:
    operation = writer.operation
    if operation.has_result:
        return _finish(writer, "completed")
    if operation.step:
        return _retry(writer, rules, known, operation.step)
    return _ask(
        writer, rules, "compaction", result_id=operation.intent["resultEntryId"], reason="manual"
    )


def _navigation(writer: Writer, rules: Rules, known: Known) -> Plan:
    operation = writer.operation
    intent, target = operation.intent, operation.intent.get("targetId")
    is_summarised = operation.has_result or (operation.step and operation.step.has_landed)
    if intent["summarize"] and not is_summarised:
        if operation.step:
            return _retry(writer, rules, known, operation.step)
        return _ask(writer, rules, "branch_summary", result_id=intent.get("summaryEntryId"))
    if not is_summarised and writer.lane.leaf != target:  # a summary lands only after the move
        writer.move(writer.name, target)
    if intent.get("label") and target:
        writer.fact("label", targetId=target, label=intent["label"])
    return _finish(writer, "completed")


def _close(writer: Writer, rules: Rules, known: Known) -> Plan:
    """End an operation that was aborted, or that a new prompt has overtaken."""
    operation = writer.operation
    if known.running:
        return [Interrupt()]
    if operation.deferred and not known.cancelled_deferred:
        return [Fetch(operation.deferred, cancel=True)]
    if operation.open_calls():
        return close_calls(writer, rules, known)
    if not operation.aborting:
        return _finish(writer, "interrupted")
    _land(writer, "write")
    if operation.kind == "run" and (writer.operation.newest or {}).get("stopReason") != "aborted":
        write_ending(writer, writer.new_id(), "aborted")
    return _finish(writer, "aborted")


def _land(writer: Writer, *queues: str) -> Plan:
    for queue in queues:
        for target in writer.operation.pending(queue):
            writer.entry(target)
    return None


def _finish(writer: Writer, outcome: str, error: JsonObject | None = None) -> Plan:
    """Messages that were accepted land even so, and the next run's model sees them."""
    _land(writer, *(("write",) if writer.operation.aborting else ("write", "steer", "followUp")))
    operation = writer.operation
    fields = {"error": error, "answerId": operation.answer_id, "turns": operation.turns}
    fields = {name: value for name, value in fields.items() if value}
    writer.progress("operation_finished", outcome=outcome, spent=operation.usage.stored(), **fields)
    return None
