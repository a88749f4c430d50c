"""The planner's cases for the tool calls of one reply.

| the call has       | and                              | so it                               |
| ------------------ | -------------------------------- | ----------------------------------- |
| a person's result  |                                  | gets that result                    |
| started, no result | it never began, or still runs    | runs, or is waited for              |
|                    | its tool is safe                 | runs again, a few times at most     |
|                    | its tool has `recover`           | asks the outside world              |
|                    | neither                          | is told to the model as unknown     |
| not started        | it was denied, blocked or is bad | gets an error                       |
|                    | it needs approval                | waits                               |
|                    | it may repeat an unknown call    | waits, unless safe or recoverable   |
|                    | none of these                    | starts, when there is room          |
"""

from typing import Any

from perdure.agent.entries import told, write_result, write_unknown
from perdure.agent.planning.actions import Action, Known, Plan, Rules, Run, Verdict, Vet
from perdure.agent.tools import Tool
from perdure.effects.policy import MAX_CRASHES
from perdure.plain import JsonObject
from perdure.session.calls import Batch, Call, call_print
from perdure.session.keys import outcome_of
from perdure.session.writer import Writer

TRUNCATED = "The reply was cut off by the output limit, so this call was not run. Make it again."


def plan_calls(writer: Writer, rules: Rules, known: Known, batch: Batch) -> Plan:
    actions: list[Action] = []
    is_held_up = False
    for call in batch.open_calls():
        if len(known.running) + len(actions) >= rules.max_parallel_tools:
            break
        if call.index in known.running or (call.decision and _decided(writer, call)):
            continue
        if is_held_up and not (call.started or call.decision):
            continue
        if action := _plan_call(writer, rules, known, call, batch):
            actions.append(action)
        # One at a time means in order, so then a call that waits holds up those after it.
        elif rules.max_parallel_tools == 1 and batch.calls[call.index].is_waiting:
            is_held_up = True
    return actions if batch.unanswered else None


def _plan_call(
    writer: Writer, rules: Rules, known: Known, call: Call, batch: Batch
) -> Action | None:
    if call.started:
        return _restart(writer, rules, known, call)
    if batch.truncated:
        write_result(writer, call, told(TRUNCATED))
    elif not call.is_waiting:
        verdict = known.verdicts.get((call.index, call.decision is not None))
        return _start(writer, rules, batch, call, verdict) if verdict else Vet(call)
    return None


def close_calls(writer: Writer, rules: Rules, known: Known) -> Plan:
    """Give every call a result, once the sub-agents and the strays among them have ended."""
    actions = list[Action]()
    for call in writer.operation.open_calls():
        tool = rules.tools.get(call.block["name"])
        if _decided(writer, call):
            continue
        if call.child_id:
            actions.append(Run(call.index, "close"))
        elif not call.started or (call.is_untouched and "key" not in call.started):
            write_result(writer, call, told("The run was aborted, so this call was not run."))
        elif tool and known.is_stray(call.started["resultEntryId"]):
            actions.append(Run(call.index, "rejoin"))
        else:
            write_unknown(writer, call, "the call was interrupted")
    return actions or None


def arguments_of(call: Call) -> JsonObject:
    if call.started:
        arguments: JsonObject = call.started["effectiveArgs"]
        return arguments
    changed = call.decision.get("arguments") if call.decision else None
    return (call.block.get("arguments") if changed is None else changed) or {}


def _decided(writer: Writer, call: Call) -> bool:
    """Land the result that a person's decision gives, unless a sub-agent must be closed first."""
    decision = call.decision
    if decision is None or decision["verdict"] == "approve" or call.child_id:
        return False
    if decision["verdict"] == "resolve":
        write_result(writer, call, told(decision["result"], is_error=False))
    else:
        reason = f": {decision['reason']}" if decision.get("reason") else "."
        write_result(writer, call, told(f"A person denied this call, so it was not run{reason}"))
    return True


def _restart(writer: Writer, rules: Rules, known: Known, call: Call) -> Run | None:
    tool, started = rules.tools.get(call.block["name"]), call.started or {}
    if call.child_id:  # a child always resumes
        if call.is_waiting and call.index in known.visited:
            return None
        if call.child_waits or writer.operation.parked_at:
            writer.note("child", call, waits=False)
        return Run(call.index, "run" if tool and tool.agent and not call.is_resolved else "close")
    if tool is None or tool.agent:
        write_unknown(writer, call, "the call was interrupted, and cannot be taken up again")
        return None
    if known.is_stray(started["resultEntryId"]):
        return Run(call.index, "rejoin")
    if call.is_untouched:
        writer.note("rerun", call)
        return Run(call.index, "run", is_first=True)
    then = tool.policy.after_unknown(started.get("replay", "never"))
    if then == "stop":
        write_unknown(writer, call, "the call was interrupted before it returned")
    elif call.reruns >= MAX_CRASHES:
        write_unknown(writer, call, f"the process died in this call {call.reruns + 1} times")
    else:
        writer.note("rerun", call)
        return Run(call.index, "run" if then == "rerun" else "recover")
    return None


def _start(writer: Writer, rules: Rules, batch: Batch, call: Call, verdict: Verdict) -> Run | None:
    block, arguments = call.block, arguments_of(call)
    if verdict.result:
        write_result(writer, call, verdict.result)
        return None
    tool = rules.tools[block["name"]]
    earlier = verdict.outcome
    if writer.fold.has_unknown:
        own = outcome_of(call_print(tool.name, arguments), writer.find)
        earlier = own if own and not _is_other_doubt(earlier, own) else earlier
    earlier_key = earlier["key"] if earlier and not earlier["known"] else None
    if not call.decision:
        in_doubt = call.in_doubt or writer.lane.in_doubt
        if reason := _why_wait(tool, verdict.needs_approval, bool(earlier_key), in_doubt):
            repeats = {"repeats": call_print(tool.name, arguments)} if earlier_key else {}
            writer.note("held", call, reason=reason, **repeats)
            return None
    fields = {
        "assistantEntryId": batch.assistant_id,
        "toolIndex": call.index,
        "toolCallId": block["id"],
        "toolName": tool.name,
        "effectiveArgs": arguments,
        "resultEntryId": writer.new_id(),
        "replay": tool.policy.replay,
    }
    if tool.agent:
        fields["childSessionId"] = fields["resultEntryId"]
    elif earlier_key:
        fields["key"] = earlier_key
    writer.progress("tool_started", fields)
    if earlier_key and tool.policy.after_unknown(tool.policy.replay) == "recover":
        return Run(call.index, "recover")
    return Run(call.index, "run", is_first=True)


def _is_other_doubt(elsewhere: JsonObject | None, own: JsonObject) -> bool:
    """Settling one call says nothing of a like one that has another key."""
    if elsewhere is None or elsewhere["known"] or not own["known"]:
        return False
    return own.get("key") not in (None, elsewhere["key"])


def _why_wait(
    tool: Tool[..., Any], needs_approval: bool, repeats: bool, in_doubt: bool
) -> str | None:
    policy = tool.policy
    if in_doubt and (policy.replay != "safe" or tool.agent):  # the key was lost, so none can ask
        return "torn_log"
    if repeats and (policy.after_unknown(policy.replay) == "stop" or tool.agent):
        return "unknown_outcome"
    return "approval" if needs_approval else None
