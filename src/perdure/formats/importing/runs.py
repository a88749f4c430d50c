"""A snapshot of an xyz-agent run as the header and the records of a run to inspect."""

from collections.abc import Iterator

from xxhash import xxh3_128_hexdigest

from perdure import plain
from perdure.formats.importing.snapshots import object_in
from perdure.formats.importing.v3 import milliseconds
from perdure.log import Record
from perdure.plain import Json, JsonObject
from perdure.store.repair.damage import Problem

# The status and the reason that each way of being done implies.
_ENDINGS = {
    "completed": ("completed", None),
    "failed": ("failed", "error"),
    "aborted": ("aborted", None),
    "budget_limited": ("failed", "budget"),
    "time_limited": ("failed", "time"),
}
_LEVELS = {"log": "info", "warn": "warning"}


def header_of(snapshot: JsonObject, session_id: str) -> JsonObject:
    """`imported` keeps what the records do not hold, unknown fields included."""
    spec, state = snapshot["spec"], snapshot["state"]
    in_records = ("calls", "trace", "errorLogs", "scriptResult")
    rest = {name: value for name, value in state.items() if name not in in_records}
    return {
        "createdAt": _began(snapshot),
        "workflow": str(spec.get("scriptName") or "imported"),
        "key": xxh3_128_hexdigest(plain.encode(snapshot["runId"])),
        "session": session_id,
        "input": object_in(spec, "args"),
        "imported": snapshot | {"state": rest},
    }


def records_of(snapshot: JsonObject, line: int, problems: list[Problem]) -> Iterator[Record]:
    state, at = snapshot["state"], _began(snapshot)
    budget = state["budget"]
    limits = {
        "tokens": int(_amount(budget.get("maxTokens"))),
        "cost": _amount(budget.get("maxCost")),
        "seconds": _amount(budget.get("maxTimeMs")) / 1000,
    }
    if limits := {name: limit for name, limit in limits.items() if limit}:
        yield {"type": "budget", "at": at, "budget": limits}
    yield {"type": "status", "status": "running", "claim": True, "passive": True, "at": at}
    nodes = {node["stepIndex"]: node for node in state["trace"] if _has_number(node, "stepIndex")}
    for id, call in _calls(snapshot, line, problems).items():
        step = _step(call, nodes.get(id) or call["traceNode"], at)
        at = max(at, step["at"])
        yield step
    for item in logs if isinstance(logs := state.get("errorLogs"), list) else ():
        log = item if isinstance(item, dict) else {"message": item}
        level = str(log.get("level", "error"))
        text = {"level": _LEVELS.get(level, level), "message": str(log.get("message", ""))}
        yield {"type": "log", "at": at, **text, "imported": item}
    tokens, cost = round(_amount(budget.get("usedTokens"))), _amount(budget.get("usedCost"))
    yield {"type": "usage", "at": at, "place": "", "tokens": tokens, "cost": cost}
    yield _ending(snapshot, milliseconds(snapshot["meta"].get("completedAt")) or at)


def _calls(snapshot: JsonObject, line: int, problems: list[Problem]) -> dict[float, JsonObject]:
    calls = {}
    for index, call in enumerate(snapshot["state"]["calls"]):
        if _has_number(call, "id") and isinstance(call.get("traceNode"), dict):
            calls[call["id"]] = call
        else:
            detail = f"Call {index} of run {snapshot['runId']!r} has no numeric `id`, or no trace"
            problems.append(Problem(line, "skipped_call", detail, "It is skipped", False))
    return calls


def _step(call: JsonObject, node: JsonObject, at: int) -> Record:
    options, result = object_in(call, "opts"), object_in(call, "result")
    began = milliseconds(node.get("startedAt")) or at
    step: Record = {
        "type": "step",
        "kind": "step",
        "place": str(call["id"]),
        "name": str(node.get("agent") or options.get("description") or "agent"),
        "state": "pending" if call.get("status") == "pending" else "started",
        "attempt": int(_amount(call.get("attempts"))) or 1,
        "began": began,
        "at": milliseconds(node.get("completedAt")) or began,
        "input": options,
        "imported": {k: v for k, v in call.items() if k != "opts"} | {"traceNode": node},
    }
    if call.get("status") != "done":
        return step
    if result.get("error"):
        return step | {"state": "failed", "error": _error(result["error"])}
    return step | {
        "state": "completed",
        "result": result.get("parsedOutput", result.get("content")),
    }


def _ending(snapshot: JsonObject, at: int) -> Record:
    state, ending = snapshot["state"], {"type": "status", "at": at}
    if state["status"] == "running":
        return ending | {"status": "interrupted"}
    status, reason = _ENDINGS.get(state["reason"], ("failed", state["reason"]))
    ending |= {"status": status} | ({"reason": reason} if reason else {})
    if "scriptResult" in state:
        ending["result"] = state["scriptResult"]
    return ending | {"error": _error(state["error"])} if state.get("error") else ending


def _error(message: Json) -> JsonObject:
    return {"type": "RuntimeError", "message": str(message), "fields": {}, "traceback": ""}


def _began(snapshot: JsonObject) -> int:
    return milliseconds(snapshot["meta"].get("startedAt")) or 0


def _amount(value: Json) -> float:
    return value if type(value) in (int, float) and 0 < value < 2**53 else 0


def _has_number(value: Json, name: str) -> bool:
    return isinstance(value, dict) and type(value.get(name)) in (int, float)
