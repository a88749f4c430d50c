"""How a run comes to be, is driven by its caller, and hands back its outcome."""

from collections.abc import Callable, Iterator
from os import urandom
from typing import TYPE_CHECKING, Any

import msgspec

from perdure import plain
from perdure.effects.current import running
from perdure.effects.policy import MAX_CRASHES
from perdure.effects.values import fingerprint
from perdure.errors import BusyError, ConflictError, NotFoundError, UnknownOutcomeError
from perdure.ids import now_ms
from perdure.log import Draft, Journal, Lease, Moved, Record, View, holding
from perdure.plain import JsonObject
from perdure.waiting import Work
from perdure.workflows import failures
from perdure.workflows.budget import Budget
from perdure.workflows.errors import RunFailedError
from perdure.workflows.fold import DRIVER, FINISHED, RUNS, RunFold
from perdure.workflows.replay.branch import current_branch
from perdure.workflows.replay.driver import Driver
from perdure.workflows.replay.needs import can_go_on
from perdure.workflows.sessions import tell_session

if TYPE_CHECKING:
    from perdure.workflows.definitions import Workflow

# A worker holds a lease for a moment just to look at a run.
LEASE_PATIENCE_SECONDS = 0.5


def existing(journal: Journal[RunFold]) -> View[RunFold]:
    view = journal.read()
    if view.position is None:
        raise NotFoundError(f"There is no run {journal.stream.id!r} in {journal.log.location}.")
    return view


def begin(
    journal: Journal[RunFold],
    workflow: "Workflow",
    input: JsonObject,
    budget: Budget | None,
    *,
    claimed: bool,
    **links: Any,
) -> bool:
    """Create the run, or check the one that exists and return False.

    A caller who has its lease creates it `claimed`.
    """
    header: JsonObject = {"workflow": workflow.name, "module": workflow.signature.fn.__module__}
    header |= {"key": urandom(16).hex(), **links, "input": input}
    if "parent" not in links and (caller := _caller()):
        header["caller"] = caller
    status: Record = {"type": "status", "status": "queued", "at": (now := now_ms())}
    status |= {"status": "running", "claim": True} if claimed else {}
    status |= {"passive": True} if "parent" in links else {}
    limits = budget or workflow.budget
    is_new = not (journal.view.position and journal.read().position)
    try:
        if is_new:  # most are, and trying is cheaper than looking first
            journal.create(header, [_budget_record(now, limits), status] if limits else [status])
    except Moved:
        is_new = False
    if not is_new:
        check_same(existing(journal), workflow, input)
    if journal.view.fold.status not in FINISHED:
        tell_session(journal, "started")
    return is_new


def _caller() -> str | None:
    """The run whose code or step is starting another, and would start it anew if it were pruned."""
    if branch := current_branch():
        return branch.driver.id
    return call.run_id if (call := running.get()) else None


def check_same(view: View[RunFold], workflow: "Workflow", input: JsonObject) -> None:
    was = view.header.get("workflow"), view.header.get("input", {})
    if was[0] != workflow.name or fingerprint(was[1]) != fingerprint(input):
        calls = [
            f"{n} with {plain.encode(i).decode()[:300]}" for n, i in (was, (workflow.name, input))
        ]
        raise ConflictError(
            f"Run {view.stream.id!r} is {calls[0]}, not {calls[1]}. "
            "Use another id for another call."
        )


def _budget_record(now: int, budget: Budget) -> Record:
    return {"type": "budget", "at": now, "budget": msgspec.to_builtins(budget)}


def set_budget(journal: Journal[RunFold], budget: Budget | None) -> None:
    """Put an existing run under `budget`. One that a budget had stopped goes on."""
    fold = journal.view.fold
    if budget is None or budget == fold.budget:
        return
    if fold.status == "failed" and fold.reason in ("budget", "time"):
        reopen(journal, budget)
    elif fold.status not in FINISHED:
        journal.commit(lambda draft: draft.add(_budget_record(draft.now, budget)))


def reopen(journal: Journal[RunFold], budget: Budget | None) -> bool:
    """Queue a run that failed or kept crashing, so that it goes on from where that happened."""

    def decide(draft: Draft[RunFold]) -> bool:
        fold, view = draft.fold, draft.view
        if fold.status != "failed" and fold.reason != "crashes":
            return False
        if budget and budget != fold.budget:
            draft.add(_budget_record(draft.now, budget))
        places = set(view.record(fold.status_seq).get("places", ()))
        steps = (r for r in view.records() if r["type"] == "step" and r["place"] in places)
        if failed := {record["place"]: record for record in steps}:
            first = min(record["seq"] for record in failed.values())
            draft.add({"type": "rewind", "at": draft.now, "from": first})
        for record in failed.values():
            draft.add(decision(record, draft.now, "pending"))
        draft.add({"type": "status", "at": draft.now, "status": "queued", "reason": "retry"})
        return True

    return journal.commit(decide)


def decision(step: Record, now: int, state: str, **fields: Any) -> Record:
    """The record of what a person decided about a step."""
    same = ("type", "place", "kind", "name", "digest", "replaces")
    record = {name: step[name] for name in same if name in step}
    if state == "pending":
        fields["attempt"] = fields["first"] = step.get("attempt", 1) + 1
    return record | {"at": now, "state": state, "decided": True, **fields}


def drive(
    journal: Journal[RunFold], workflow: "Workflow", prepare: Callable[[], bool]
) -> Work[Any]:
    """Drive a run until it ends or needs a person, and return or raise what came of it.

    `prepare` is called once the lease is held, and says whether it has created the run.
    """

    def to_its_end(lease: Lease | None) -> Work[Any]:
        if lease is None:
            raise BusyError(
                f"Run {journal.stream.id!r} is being driven by another live process or thread. "
                "To wait for it, use store.get_run(id).result()."
            )
        driver, is_new = None, prepare()
        while (fold := journal.view.fold).status not in FINISHED and fold.reason != "crashes":
            if driver and fold.status == "blocked" and not can_go_on(journal.log, fold):
                break
            driver = Driver(journal, lease, workflow, parks=False)
            yield from driver.drive(is_new=is_new)
            is_new = False
        if driver and driver.error and fold.status == "failed":
            raise driver.error
        return outcome(journal, workflow, driver)

    return holding(journal, DRIVER, to_its_end, LEASE_PATIENCE_SECONDS)


def ending(journal: Journal[RunFold], driver: Driver | None = None) -> Record:
    """The run's latest status record."""
    view = journal.view
    if driver and driver.ending and driver.ending.get("seq") == view.fold.status_seq:
        return driver.ending
    return view.record(view.fold.status_seq) if view.fold.status_seq else {"status": "queued"}


def failure(journal: Journal[RunFold], status: Record) -> JsonObject:
    """The error of a run that failed or was cancelled."""
    if "error" in status:
        return status["error"]  # type: ignore[no-any-return]
    id, reason = journal.stream.id, status.get("reason") or status["status"]
    what = "was cancelled" if status["status"] == "aborted" else f"failed ({reason})"
    return failures.describe(RunFailedError(f"Run {id!r} {what}.", reason=reason, run_id=id))


def outcome(
    journal: Journal[RunFold], workflow: "Workflow | None", driver: Driver | None = None
) -> Any:
    """The result of a run that has finished or is blocked, or else why it has none."""
    status, id = ending(journal, driver), journal.stream.id
    if status["status"] == "completed":
        result = status.get("result")
        return workflow.signature.returns.load(result, "The result") if workflow else result
    if status["status"] in FINISHED:
        raise failures.rebuild(failure(journal, status))
    for run_id, need in unknown_steps(journal):
        raise UnknownOutcomeError(
            f"Run {run_id!r} is blocked: step {need['name']!r} at place {need['place']} may or may "
            f"not have had its effect, because {need['why']}. Its key is {need['key']}. Find out, "
            f"then say so with `perdure run resolve` or store.get_run({id!r}).resolve()."
        )
    raise RunFailedError(
        f"Run {id!r} is blocked: its process died {MAX_CRASHES} times with no step finished in "
        f"between. Remove the cause, then use `perdure run resume` or store.resume({id!r}).",
        reason="crashes",
        run_id=id,
    )


def unknown_steps(journal: Journal[RunFold]) -> Iterator[tuple[str, JsonObject]]:
    """The steps that a run and its children are blocked on, each with the id of its run."""
    fold = journal.read().fold
    for need in fold.needs:
        if need["kind"] == "unknown" and not fold.has(need):
            yield journal.stream.id, need
        elif need["kind"] == "child":
            yield from unknown_steps(journal.log.journal(RUNS, need["run"]))
