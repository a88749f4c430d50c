"""What users' code makes of a call before it runs, and of its result before that is stored."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from perdure.agent.driving.scene import Scene
from perdure.agent.entries import key_of, storable, told
from perdure.agent.models import describe
from perdure.agent.output import TOOL_NAME
from perdure.agent.planning.actions import Verdict
from perdure.agent.planning.batch import arguments_of
from perdure.agent.tools import Tool
from perdure.errors import InvalidValueError, ToolError
from perdure.plain import JsonObject, checked
from perdure.session.calls import Call, call_print, print_of
from perdure.session.handle import Session
from perdure.session.handle.family import callers_of, cut_off_elsewhere
from perdure.session.keys import outcome_of
from perdure.session.messages import Message, ToolCall, blocks
from perdure.session.shapes import check_message
from perdure.waiting import Work


def vet(scene: Scene, call: Call) -> Work[Verdict]:
    agent, name, tools = scene.agent, call.block["name"], scene.active_tools()
    arguments, is_approved = arguments_of(call), call.decision is not None
    if "malformedArguments" in call.block and not is_approved:
        return Verdict(told("The arguments were not a valid JSON object, so nothing was run."))
    if agent.output and name == TOOL_NAME:
        return Verdict(agent.output.judge(arguments))
    if name not in tools:
        names = ", ".join(tools) or "none"
        return Verdict(told(f"There is no tool {name!r}. The tools are: {names}."))
    tool = tools[name]
    try:
        bound, needs_approval = tool.signature.bind(arguments), tool.approval
        if hook := agent.hooks.before_tool:
            asked = ToolCall(call.block | {"arguments": arguments})
            yield from scene.consult(scene.current(name), hook, asked)
        if callable(tool.approval) and not is_approved:
            named = _by_name(tool, arguments)
            needs_approval = yield from scene.consult(scene.current(name), tool.approval, **named)
    except Exception as error:  # a guard that fails blocks the call
        is_plain = isinstance(error, ToolError | InvalidValueError)
        return Verdict(told(f"The call was not run. {describe(error, with_type=not is_plain)}"))
    view = scene.session.journal.view
    is_alone = len(view.fold.busy) < 2 and "caller" not in view.header
    elsewhere = None if is_alone else _known_elsewhere(scene.session, call_print(name, arguments))
    return Verdict(None, bound, bool(needs_approval), elsewhere)


def _known_elsewhere(session: Session, same: str) -> JsonObject | None:
    """What other lanes, and the sessions that called this one, know of this very call's outcome."""
    for each in (session, *callers_of(session)):
        recorded = outcome_of(same, each.journal.view.find)
        for started in cut_off_elsewhere(each):
            if print_of(started) == same:
                if not (recorded and recorded.get("key") in (None, key_of(started))):
                    return {"call": same, "key": key_of(started), "known": False}
        if recorded:
            return recorded
    return None


def _by_name(tool: Tool[..., Any], arguments: JsonObject) -> dict[str, Any]:
    """A predicate sees what the tool would see, its defaults included."""
    parameters = signature(tool.fn).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | tool.signature.bind(arguments).keywords


def reviewed(
    scene: Scene, call: Call, fields: JsonObject, hook: Callable[..., Any]
) -> Work[JsonObject]:
    block = call.block | {"arguments": arguments_of(call)}
    names = {"role": "toolResult", "toolCallId": block["id"], "toolName": block["name"]}
    current = scene.current(call.block["name"], key_of(call.started or {}))
    try:
        changed = yield from scene.consult(current, hook, ToolCall(block), Message(names | fields))
        if changed is None:
            return fields
        if isinstance(changed, str):
            changed = fields | {"content": blocks([changed])}
            changed.pop("details", None)  # they may hold what the hook is taking out
        check_message(message := checked(changed, "result") | names)
        return storable(message)
    except Exception as error:  # what could not be reviewed must not be stored
        why = f"a hook raised {type(error).__name__}"
        return told(f"The call ran, but its result was withheld: {why}.")
