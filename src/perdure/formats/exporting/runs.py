"""A session's runs as `workflow-record` entries, which import turns into runs to inspect."""

from collections.abc import Iterator

from perdure.display import iso
from perdure.errors import DamagedError, NotFoundError, VersionError
from perdure.formats.exporting.source import Source
from perdure.formats.importing.snapshots import VERSION
from perdure.log import Query
from perdure.plain import JsonObject, encode
from perdure.workflows.control.run import Run
from perdure.workflows.control.trace import RunInfo, StepInfo
from perdure.workflows.fold import RUNS

_REASONS = {"budget": "budget_limited", "time": "time_limited"}
_LEVELS = {"debug": "log", "warning": "warn"}


def run_entries(source: Source) -> Iterator[JsonObject]:
    """Without an id or a place in the tree. An imported run's entry is in the session already."""
    log = source.session.journal.log
    for summary in reversed(log.summaries(RUNS, Query(metadata={"session": source.session.id}))):
        run = Run[object](log, summary.id)
        try:
            header = run.journal.read().header
            if "imported" in header or (
                source.branch_only and header.get("lane", "main") != source.session.lane_name
            ):
                continue
            data = {"v": 1, "snapshot": _snapshot(run), "updatedAt": iso(summary.updated)}
        except (DamagedError, NotFoundError, VersionError):
            source.lost["Runs that cannot be read are left out: {}."] += 1
            continue
        source.lost["Runs can be inspected from it, but not resumed: {}."] += 1
        yield {"type": "custom", "customType": "workflow-record", "data": data}


def _snapshot(run: Run[object]) -> JsonObject:
    info = run.info()
    calls = [_call(index, step, info.created) for index, step in enumerate(run.steps())]
    state: JsonObject = {
        **_ending(info),
        "budget": _budget(info, len(calls)),
        "calls": calls,
        "trace": [call["traceNode"] for call in calls],
        "errorLogs": [
            {"level": _LEVELS.get(line.level, line.level), "message": line.message}
            for line in run.logs()
        ],
    }
    spec = {"scriptSource": "", "args": info.input, "scriptName": info.workflow, "scriptPath": ""}
    meta = _times(info.created, info.finished)
    return {"v": VERSION, "runId": info.id, "spec": spec, "state": state, "meta": meta}


def _ending(info: RunInfo) -> JsonObject:
    if info.finished is None:
        return {"status": "running"}
    ending = {"status": "done", "reason": _REASONS.get(info.reason or "", info.status)}
    if info.status == "completed":
        return ending | {"scriptResult": info.result}
    return ending | _error(info.error)


def _budget(info: RunInfo, calls: int) -> JsonObject:
    limits = {
        "maxTokens": info.budget.get("tokens"),
        "maxCost": info.budget.get("cost"),
        "maxTimeMs": 1000 * info.budget.get("seconds", 0),
    }
    used = {"usedTokens": info.tokens, "usedCost": info.cost, "totalCallCount": calls}
    return {name: limit for name, limit in limits.items() if limit} | used


def _call(index: int, step: StepInfo, created: int) -> JsonObject:
    task = step.preview or encode(step.input).decode()
    is_over = step.state in ("completed", "failed")
    status = step.state if is_over or step.state == "pending" else "running"
    node = {"stepIndex": index, "agent": step.name, "task": task, "model": "", "status": status}
    call = {"id": index, "opts": {"prompt": task}, "status": status, "attempts": step.attempts}
    if is_over:
        outcome = _error(step.error) or {"parsedOutput": step.result}
        call |= {"status": "done", "result": {"content": "", **outcome}}
    if step.session_id:
        call["sessionId"] = step.session_id
    return call | {"traceNode": node | _times(step.began or created, step.ended)}


def _times(began: int, ended: int | None) -> JsonObject:
    return {"startedAt": iso(began)} | ({"completedAt": iso(ended)} if ended else {})


def _error(error: JsonObject | None) -> JsonObject:
    return {"error": f"{error['type']}: {error['message']}"} if error else {}
