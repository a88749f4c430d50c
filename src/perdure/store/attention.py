"""All that waits for a person, and what would settle it. It only reads."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import replace

from perdure.agent.entries import key_of
from perdure.errors import DamagedError, NotFoundError, VersionError
from perdure.log import Query, Summary, View, lines
from perdure.plain import JsonObject, to_plain
from perdure.session import keys
from perdure.session.branch import find_lane
from perdure.session.fold import SESSIONS
from perdure.session.handle import Session
from perdure.session.operation import Operation
from perdure.state.fold import STATES
from perdure.workflows.control.run import Run
from perdure.workflows.control.trace import summarise
from perdure.workflows.fold import RUNS

if TYPE_CHECKING:
    from perdure.store import Store

Reason: TypeAlias = Literal[
    "damaged", "unknown_outcome", "approval", "blocked", "interrupted", "signal", "failed"
]
Action: TypeAlias = Literal[
    "approve", "deny", "resolve", "resume", "abort", "retry", "signal", "cancel", "repair", "show",
    "accept_losses",
]  # fmt: skip

_URGENCY: tuple[Reason, ...] = get_args(Reason)
_GUARD = "langgraph.guard"


class Item(msgspec.Struct, frozen=True, kw_only=True):
    """One thing to settle. `what` and the fields after `actions` hold stored text.

    Most actions are methods of the session's `lane` or of the run. `resume` needs the user's
    code, and `show` is for what only their next message can settle.
    """

    kind: Literal["session", "run", "state"]
    id: str
    reason: Reason
    what: str
    updated: int
    tokens: int = 0
    cost: float | None = None  # of the whole session or run; None if it is not known
    actions: tuple[Action, ...] = ()
    lane: str = "main"
    call_id: str | None = None
    step: str | None = None  # its place in the run
    name: str | None = None  # of the tool, the step or the signal
    arguments: JsonObject | None = None
    key: str | None = None  # the idempotency key, by which to ask the outside world
    agent: str | None = None
    module: str | None = None  # where the workflow was defined: a hint, never to be imported


def attention(store: "Store") -> list[Item]:
    """The most urgent reasons first, and within each the newest first.

    It knows the damage that opening a stream meets. Only `check` reads every byte.
    """
    items: list[Item] = []
    for name, kind, statuses, explain in (
        ("session", SESSIONS, ["running", "waiting", "failed"], of_session),
        (
            "run",
            RUNS,
            ["queued", "running", "interrupted", "waiting", "blocked", "failed"],
            of_run,
        ),
        ("state", STATES, ["repaired"], _of_state),
    ):
        for summary in store.log.summaries(kind, Query(statuses=[*statuses, "damaged"])):
            try:
                if summary.status == "damaged":
                    items.append(_damaged(name, summary, summary.details["error"]))
                else:
                    items += explain(store, summary)
            except (DamagedError, VersionError) as error:
                items.append(_damaged(name, summary, str(error)))
            except NotFoundError:  # it was deleted since it was listed
                continue
    return sorted(items, key=lambda item: (_URGENCY.index(item.reason), -item.updated))


def _about(kind: Any, summary: Summary) -> Item:
    tokens, cost = summary.details.get("tokens", 0), summary.details.get("cost")
    fields: Any = {"id": summary.id, "updated": summary.updated, "tokens": tokens, "cost": cost}
    return Item(kind=kind, reason="interrupted", what="", **fields)


def _damaged(kind: str, summary: Summary, error: str) -> Item:
    what, can_be_repaired, _ = error.partition(" `perdure check`")
    actions = ("repair",) if can_be_repaired else ()
    return replace(_about(kind, summary), reason="damaged", what=what, actions=actions)


def of_session(store: "Store", summary: Summary) -> Iterator[Item]:
    session, item = store.session(summary.id), _about("session", summary)
    view = session.journal.read()
    # A sub-agent, or a workflow's agent, goes on with whatever started it.
    is_own = "caller" not in view.header and "run" not in summary.metadata
    for name, operation in view.fold.open_operations().items():
        about = replace(item, lane=name, agent=operation.agent)
        for each in _of_lane(session.lane(name), operation, about):
            if is_own or each.reason != "interrupted":
                yield each
    finish = view.fold.lanes["main"].last_finish
    if is_own and not view.fold.busy and finish and finish["outcome"] == "failed":
        cause = (finish.get("error") or {}).get("message") or "no cause was recorded"
        item = replace(item, reason="failed", what=f"The agent failed: {cause}", actions=("show",))
        run = failed_run(session)
        yield replace(item, agent=run.agent, actions=("resume",)) if run else item


def failed_run(session: Session) -> Operation | None:
    """The lane's last operation as it began, if that was an agent's run and it failed."""
    view = session.journal.read()
    finish = find_lane(view, session.lane_name).last_finish
    start = finish and finish["outcome"] == "failed" and view.find(keys.ID + finish["runId"])
    if not start or start["intent"]["kind"] != "run":
        return None
    return Operation(start["id"], start["intent"], start.get("sourceLeafId"), start["timestamp"])


_WHY_HELD = {
    "approval": "waits for approval.",
    "unknown_outcome": "may have run already, and the model wants to repeat it.",
    "torn_log": "may have run already: a write to the log was cut short.",
}


def _of_lane(session: Session, operation: Operation, item: Item) -> Iterator[Item]:
    flight = session.in_flight()
    if flight is None or flight.aborting:
        return
    is_dead = flight.status == "interrupted"
    for call in operation.open_calls():
        block, started = call.block, call.started
        arguments = to_plain(block.get("arguments") or {})
        about = replace(item, call_id=block["id"], name=block["name"], arguments=arguments)
        if call.held and not call.decision:
            why, repeats = call.held["reason"], call.held.get("repeats")
            earlier = keys.outcome_of(repeats, session.journal.view.find) if repeats else None
            yield replace(
                about,
                key=earlier.get("key") if earlier else None,
                reason="approval" if why == "approval" else "unknown_outcome",
                what=f"{block['name']} {_WHY_HELD.get(why, _WHY_HELD['approval'])}",
                actions=("approve", "deny")
                if why == "approval"
                else ("resolve", "approve", "deny"),
            )
        elif is_dead and started and started.get("replay", "never") == "never":
            is_resolved = call.decision and call.decision["verdict"] == "resolve"
            if not (is_resolved or started.get("childSessionId")):
                what = f"{block['name']} was cut off, and may or may not have had its effect."
                about = replace(about, key=key_of(started))
                yield replace(about, reason="unknown_outcome", what=what, actions=("resolve",))
    if is_dead:
        calls = ", ".join(call.tool for call in flight.calls)
        what = f"No process is driving this agent, which stopped at {calls or 'a model request'}."
        yield replace(item, what=what, actions=("resume", "abort"))


def of_run(store: "Store", summary: Summary) -> Iterator[Item]:
    run = summarise(store.log, summary)
    was_settled = run.status == "queued" and run.reason in ("resolved", "retry")
    if run.status in ("queued", "running") and not was_settled:
        return
    if run.status == "waiting" and all(need["kind"] != "signal" for need in run.needs):
        return
    view = store.log.journal(RUNS, run.id).read()
    fold, item = view.fold, replace(_about("run", summary), module=view.header.get("module"))
    inputs = _inputs(view, {need["place"] for need in fold.needs if need["kind"] == "unknown"})
    for need in fold.needs:
        about = replace(item, name=need.get("name"), step=need.get("place"), key=need.get("key"))
        if need["kind"] == "unknown" and not fold.has(need):
            about = replace(about, arguments=inputs.get(need["place"]))
            what = f"Step {need['name']} may or may not have had its effect: {need['why']}."
            yield replace(about, reason="unknown_outcome", what=what, actions=("resolve", "cancel"))
        elif need["kind"] == "signal" and not fold.has(need):
            what = f"{run.workflow} waits for the signal {need['name']}."
            yield replace(about, reason="signal", what=what, actions=("signal", "cancel"))
    if fold.passive:  # a child goes on with its parent, and an import never does
        return
    if run.workflow == _GUARD:
        yield from _of_guard(store.get_run(run.id), item)
    elif run.status == "failed":
        error = store.get_run(run.id).info().error
        cause = f"{error['type']}: {error['message']}" if error else run.reason
        what = f"{run.workflow} failed: {cause}"
        yield replace(item, reason="failed", what=what, actions=("resume", "retry"))
    elif run.reason == "crashes":
        what = f"{run.workflow} keeps killing its process. Remove the cause first."
        yield replace(item, reason="blocked", what=what, actions=("resume", "retry", "cancel"))
    elif run.status == "interrupted" or was_settled:
        what = f"No process is driving {run.workflow}, which has finished {run.steps} of its steps."
        yield replace(item, what=what, actions=("resume", "cancel"))


def _of_guard(run: Run[Any], item: Item) -> Iterator[Item]:
    """Only its graph can drive a guarded call, so a person has just its outcome to settle."""
    for step in run.steps():
        if step.state == "started":
            what = f"Step {step.name} was cut off, and may or may not have had its effect."
            arguments = _inputs(run.journal.read(), {step.place}).get(step.place)
            about = replace(item, name=step.name, step=step.place, arguments=arguments)
            yield replace(about, reason="unknown_outcome", what=what, actions=("resolve", "cancel"))


def _inputs(view: View[Any], places: set[str]) -> dict[str, JsonObject]:
    """The arguments of these steps. They were cut off, so they are near the end of the run."""
    found: dict[str, Any] = {}
    for page in view.pages(view.seq, backwards=True) if places else ():
        for record in map(lines.unpack, reversed(page)):
            if record.get("place") in places and record.keys() & {"input", "preview"}:
                found.setdefault(record["place"], record.get("input"))
        if len(found) == len(places):
            break
    return {place: given for place, given in found.items() if isinstance(given, dict)}


def _of_state(_: "Store", summary: Summary) -> Iterator[Item]:
    what = "A repair lost some of its records, so it takes no new commands. Check its document."
    yield replace(_about("state", summary), reason="blocked", what=what, actions=("accept_losses",))
