"""The planner's cases for the tool calls of one reply.

| the call has       | and                              | so it                               |
| ------------------ | -------------------------------- | ----------------------------------- |
| a person's result  |                                  | gets that result                    |
| started, no result | its tool is safe                 | runs again, a few times at most     |
|                    | its tool has `recover`           | asks the outside world              |
|                    | neither                          | is told to the model as unknown     |
| not started        | it was denied, blocked or is bad | gets an error                       |
|                    | it needs approval                | waits                               |
|                    | it may repeat an unknown call    | waits, unless safe or recoverable   |
|                    | none of these                    | starts, when there is room          |
"""

from typing import Any

from perdure.agent.actions import Action, Known, Plan, Rules, Run, Verdict, Vet
from perdure.agent.entries import call_print, told, write_result, write_unknown
from perdure.agent.tools import Tool
from perdure.effects.policy import MAX_CRASHES
from perdure.plain import JsonObject
from perdure.session.operation import Call
from perdure.session.writer import Writer

TRUNCATED = "The reply was cut off by the output limit, so this call was not run. Make it again."


def plan_calls(writer: Writer, rules: Rules, known: Known) -> Plan:
    batch, actions = writer.operation.batch, list[Action]()
    room = rules.max_parallel_tools - len(known.running)
    for call in batch.open_calls() if batch else ():
        if call.index in known.running or _decided(writer, call):
            continue
        action: Action | None = None
        if call.started:
            action = _restart(writer, rules, known, call) if room > 0 else None
        elif batch and batch.truncated:
            write_result(writer, call, told(TRUNCATED))
        elif call.is_waiting:
            pass
        elif verdict := known.verdicts.get((call.index, call.decision is not None)):
            action = _start(writer, rules, call, verdict, has_room=room > 0)
        else:
            action = Vet(call)
        if action:
            actions.append(action)
        # One at a time means in order, so then a call that waits holds up those after it.
        if action or (rules.max_parallel_tools == 1 and _now(writer, call).is_waiting):
            room -= 1
    return actions if writer.operation.open_calls() else None


def close_calls(writer: Writer, rules: Rules) -> Plan:
    """Give every call a result, once the sub-agents among them have ended."""
    actions = list[Action]()
    for call in writer.operation.open_calls():
        tool = rules.tools.get(call.block["name"])
        if _decided(writer, call):
            continue
        if not call.started:
            write_result(writer, call, told("The run was aborted, so this call was not run."))
        elif tool and tool.agent and "childSessionId" in call.started:
            actions.append(Run(call.index, "close"))
        else:
            write_unknown(writer, call, "the call was interrupted")
    return actions or None


def arguments_of(call: Call) -> JsonObject:
    if call.started:
        arguments: JsonObject = call.started["effectiveArgs"]
        return arguments
    return (call.decision or {}).get("arguments", call.block.get("arguments")) or {}


def _now(writer: Writer, call: Call) -> Call:
    batch = writer.operation.batch
    return batch.calls[call.index] if batch else call


def _decided(writer: Writer, call: Call) -> bool:
    """Land the result that a person's decision gives, if it gives one."""
    decision = call.decision
    if decision is None or decision["verdict"] == "approve":
        return False
    if decision["verdict"] == "resolve":
        write_result(writer, call, told(decision["result"], is_error=False))
    else:
        reason = f": {decision['reason']}" if decision["reason"] else "."
        write_result(writer, call, told(f"A person denied this call, so it was not run{reason}"))
    return True


def _restart(writer: Writer, rules: Rules, known: Known, call: Call) -> Run | None:
    tool, started = rules.tools.get(call.block["name"]), call.started or {}
    if tool and tool.agent and "childSessionId" in started:  # a child always resumes
        if call.child_waits:
            if call.index in known.visited:
                return None
            writer.note("child", call, waits=False)
        return Run(call.index, "run")
    then = tool.policy.after_unknown(started.get("replay", "never")) if tool else "stop"
    if then == "stop":
        write_unknown(writer, call, "the call was interrupted before it returned")
    elif call.reruns >= MAX_CRASHES:
        write_unknown(writer, call, f"the process died in this call {call.reruns + 1} times")
    else:
        writer.note("rerun", call)
        return Run(call.index, "run" if then == "rerun" else "recover")
    return None


def _start(
    writer: Writer, rules: Rules, call: Call, verdict: Verdict, *, has_room: bool
) -> Run | None:
    block, arguments = call.block, arguments_of(call)
    if verdict.result:
        write_result(writer, call, verdict.result)
        return None
    tool, unknown = rules.tools[block["name"]], writer.fold.unknown
    same = call_print(tool.name, arguments) if unknown else ""
    earlier_key = unknown.get(same)
    if not call.decision:
        in_doubt = call.in_doubt or writer.lane.in_doubt
        if reason := _why_wait(tool, verdict.needs_approval, bool(earlier_key), in_doubt):
            writer.note("held", call, reason=reason, **({"repeats": same} if earlier_key else {}))
            return None
    if not has_room or not (batch := writer.operation.batch):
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
    writer.progress("tool_started", **fields)
    must_ask = earlier_key and tool.policy.after_unknown(tool.policy.replay) == "recover"
    return Run(call.index, "recover" if must_ask else "run")


def _why_wait(
    tool: Tool[..., Any], needs_approval: bool, repeats: bool, in_doubt: bool
) -> str | None:
    then = tool.policy.after_unknown(tool.policy.replay)
    if in_doubt and (then != "rerun" or tool.agent):  # the key was lost too, so nobody can be asked
        return "torn_log"
    if repeats and (then == "stop" or tool.agent):
        return "unknown_outcome"
    return "approval" if needs_approval else None
