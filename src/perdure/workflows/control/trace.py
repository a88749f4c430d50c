"""What a run's records say, arranged for people. Times are milliseconds since the epoch."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from perdure.log import Log, Record, Summary
from perdure.plain import Json, JsonObject
from perdure.workflows.fold import DRIVER, FINISHED, RUNS


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    """A run that cannot be read has the status "damaged", with the cause as its `reason`."""

    id: str
    workflow: str | None
    status: str
    reason: str | None
    created: int
    updated: int
    finished: int | None
    steps: int
    tokens: int
    cost: float
    needs: list[JsonObject]  # what it waits for, or is blocked on
    session_id: str | None
    parent_id: str | None


class RunInfo(RunSummary, frozen=True, kw_only=True):
    input: JsonObject
    result: Json
    error: JsonObject | None  # with `type`, `message` and `traceback`
    budget: JsonObject


class StepInfo(msgspec.Struct, kw_only=True):
    place: str
    kind: str  # step, child, agent, sleep or wait
    name: str
    state: str  # started, retrying, unknown, pending, completed or failed
    attempts: int = 1
    began: int | None = None
    ended: int | None = None
    input: Json = None
    preview: str | None = None  # the start of an input that was too large to keep
    result: Json = None
    error: JsonObject | None = None
    run_id: str | None = None  # of a child
    session_id: str | None = None  # of an agent


class RunEvent(msgspec.Struct, frozen=True):
    """`type` is status, crash, step, signal, log, budget, rewind, torn or lost."""

    seq: int
    at: int
    type: str
    text: str
    record: Record


class LogLine(msgspec.Struct, frozen=True):
    at: int
    level: str
    message: str
    step: str | None  # the place of the step that wrote it


_SHOWN_KINDS = ("step", "child", "agent", "sleep", "wait")


def summarise(log: Log, summary: Summary) -> RunSummary:
    status, details = summary.status, summary.details
    if status == "running" and not log.stream(RUNS, summary.id).is_leased(DRIVER):
        # It may have ended since it was read, so only a second look can tell.
        view = log.journal(RUNS, summary.id).read()
        if view.position:
            summary = view.fold.summary(view.header)
        status, details = summary.status, summary.details
        if status == "running" and not view.stream.is_leased(DRIVER):
            status = "interrupted"
    return RunSummary(
        id=summary.id,
        workflow=summary.metadata.get("workflow"),
        status=status,
        reason=details.get("reason") or details.get("error"),
        created=summary.created,
        updated=summary.updated,
        finished=details["since"] if status in FINISHED else None,
        steps=details.get("steps", 0),
        tokens=details.get("tokens", 0),
        cost=details.get("cost", 0),
        needs=details.get("needs", []),
        session_id=summary.metadata.get("session"),
        parent_id=summary.metadata.get("parent"),
    )


def steps_in(records: Iterable[Record]) -> list[StepInfo]:
    steps: dict[str, StepInfo] = {}
    for record in records:
        if record["type"] != "step" or record["kind"] not in _SHOWN_KINDS:
            continue
        place, state, get = record["place"], record["state"], record.get
        step = steps.get(place)
        if step is None or (step.kind, step.name) != (record["kind"], record["name"]):
            step = StepInfo(place=place, kind=record["kind"], name=record["name"], state=state)
            step.began, steps[place] = get("began", get("at")), step
        step.state, step.attempts = state, get("attempt", step.attempts)
        step.ended = get("at") if state in ("completed", "failed") else None
        step.input, step.preview = get("input", step.input), get("preview", step.preview)
        step.result, step.error = get("result"), get("error")
        step.run_id, step.session_id = get("run", step.run_id), get("session", step.session_id)
    return list(steps.values())


def logs_in(records: Iterable[Record]) -> list[LogLine]:
    logs = (record for record in records if record["type"] == "log")
    return [LogLine(r.get("at", 0), r["level"], r["message"], r.get("step")) for r in logs]


def events_in(records: Iterable[Record]) -> Iterator[RunEvent]:
    at, status = 0, None
    for record in records:
        kind, seq = record["type"], record["seq"]
        if kind == "status":
            if status == "running" and (record.get("claim") or record.get("reason") == "crashes"):
                yield RunEvent(seq, at, "crash", "the process died", record)
            text = _status_text(record, is_first=status in (None, "queued") and seq <= 3)
            status = record["status"]
        elif kind == "step" and record["kind"] in _SHOWN_KINDS:
            text = _step_text(record)
        elif kind in _TEXTS:
            text = _TEXTS[kind].format_map(record)
        else:
            continue
        at = record.get("at", at)
        yield RunEvent(seq, at, kind, text, record)


_TEXTS = {
    "signal": "signal {name} arrived",
    "log": "{level}: {message}",
    "budget": "budget set to {budget}",
    "rewind": "retried from the step that failed",
    "torn": "a write was cut short, and may have held the start of a step",
    "lost": "a record was lost to damage",
}


def _status_text(record: Record, *, is_first: bool) -> str:
    text: str = record["status"]
    if text == "running":
        return ("started" if is_first else "resumed") if record.get("claim") else text
    if reason := record.get("reason"):
        text += f" ({reason})"
    if needs := [need_text(need) for need in record.get("needs", ())[:5]]:
        text += " on " + ", ".join(needs)
    return text + _error_text(record)


def need_text(need: JsonObject) -> str:
    kind = "the unknown outcome of" if need["kind"] == "unknown" else need["kind"]
    return f"{kind} {need.get('name', '')}".strip()


def _step_text(record: Record) -> str:
    name = "" if record["kind"] == "sleep" else f" {record['name']}"
    notes: dict[str, Any] = {
        f"attempt {record.get('attempt')}": record.get("attempt", 1) > 1,
        "recovered": record.get("recovered"),
        "decided by a person": record.get("decided"),
        record.get("why", ""): record.get("why"),
    }
    noted = ", ".join(text for text, applies in notes.items() if applies)
    text = f"{record['kind']}{name} {record['state']}" + (f" ({noted})" if noted else "")
    return text + _error_text(record)


def _error_text(record: Record) -> str:
    error = record.get("error")
    return f": {error['type']}: {error['message']}" if error else ""
