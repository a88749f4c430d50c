"""What anyone may do to a run without driving it: cancel, signal, resolve and retry."""

from collections.abc import Iterator
from itertools import pairwise

from perdure.errors import ConflictError, InvalidValueError
from perdure.log import Draft, Journal, Lease, Record, View
from perdure.plain import Json
from perdure.workflows import launch
from perdure.workflows.budget import Budget
from perdure.workflows.fold import FINISHED, RUNS, RunFold
from perdure.workflows.leases import with_lease
from perdure.workflows.owners import UNDER_WAY, begun
from perdure.workflows.sessions import abort_agent, tell_session


def lineage(journal: Journal[RunFold]) -> Iterator[Journal[RunFold]]:
    """The run, its parent, and so on up."""
    yield journal
    if parent := launch.existing(journal).header.get("parent"):
        yield from lineage(journal.log.journal(RUNS, parent))


def cancel(journal: Journal[RunFold]) -> bool:
    def decide(draft: Draft[RunFold]) -> bool:
        if is_open := draft.fold.status not in FINISHED:
            draft.add({"type": "status", "at": draft.now, "status": "aborted"})
        return is_open

    launch.existing(journal)
    was_open = journal.commit(decide)
    if journal.view.fold.status != "aborted":
        return False
    # Repeated even for a run that was cancelled before: that caller may have died here.
    tell_session(journal, "aborted")
    for step in begun(journal.view, "agent").values():
        if step["state"] != "completed":  # one that raised may have left its operation open
            abort_agent(journal.log, step)
    for step in _open_steps(journal.view):
        if step["kind"] == "child":
            child = journal.log.journal(RUNS, step["run"])
            if child.read().position:
                cancel(child)
    return was_open


def signal(journal: Journal[RunFold], name: str, value: Json, id: str | None) -> None:
    def decide(draft: Draft[RunFold]) -> None:
        run = f"Run {journal.stream.id!r}"
        if id is not None and (earlier := draft.find(f"signal:{id}")):
            if (earlier["name"], earlier["value"]) != (name, value):
                raise ConflictError(f"{run} has another signal with the id {id!r}.")
            return
        if draft.fold.status in ("completed", "aborted"):
            raise ConflictError(f"{run} is {draft.fold.status}, so nothing would take the signal.")
        record = {"type": "signal", "at": draft.now, "name": name, "value": value}
        draft.add(record if id is None else record | {"id": id})

    launch.existing(journal)
    journal.commit(decide)


def resolve(journal: Journal[RunFold], which: str | None, state: str, **fields: Json) -> None:
    def settle(lease: Lease | None) -> Journal[RunFold]:
        candidates = list(_unresolved(journal, is_driven=lease is None))
        owner, step = _chosen(journal.stream.id, candidates, which)

        def decide(draft: Draft[RunFold]) -> None:
            later = draft.view.records(step["seq"] + 1)
            if any(r["type"] == "step" and r["place"] == step["place"] for r in later):
                raise ConflictError(f"Step {step['name']!r} has just changed. Look at it again.")
            draft.add(launch.decision(step, draft.now, state, **fields))
            _unblock(draft)

        owner.commit(decide)
        return owner

    owner = with_lease(list(lineage(journal))[-1], settle)
    for ancestor in list(lineage(owner))[1:]:
        if not any(launch.unknown_steps(ancestor)):
            ancestor.commit(_unblock)


def _unblock(draft: Draft[RunFold]) -> None:
    fold = draft.fold
    if fold.status == "blocked" and fold.needs and not fold.unknown:
        draft.add({"type": "status", "at": draft.now, "status": "queued", "reason": "resolved"})


def _unresolved(
    journal: Journal[RunFold], *, is_driven: bool
) -> Iterator[tuple[Journal[RunFold], Record]]:
    """With nobody driving, a step that has started is as unknown as one that says so."""
    view = journal.read()
    if view.fold.status in ("completed", "aborted"):
        return
    for step in _open_steps(view):
        if step["kind"] == "child":
            yield from _unresolved(journal.log.journal(RUNS, step["run"]), is_driven=is_driven)
        elif step["kind"] == "step" and (step["place"] in view.fold.unknown or not is_driven):
            yield journal, step


def _open_steps(view: View[RunFold]) -> list[Record]:
    found: dict[str, Record] = {}
    for record in view.records():
        if record["type"] == "step":
            found.pop(record["place"], None)
            if record["state"] in ("started", "unknown"):
                found[record["place"]] = record
    return list(found.values())


def _chosen(
    id: str, steps: list[tuple[Journal[RunFold], Record]], which: str | None
) -> tuple[Journal[RunFold], Record]:
    if not steps:
        raise ConflictError(f"Run {id!r} has no step whose outcome is unknown.")
    found = [each for each in steps if which in (None, each[1]["place"], each[1]["name"])]
    if len(found) == 1:
        return found[0]
    choices = ", ".join(
        f"{step['name']} at {step['place']}"
        + ("" if owner.stream.id == id else f" of run {owner.stream.id}")
        for owner, step in steps[:20]
    )
    raise InvalidValueError(f"Say which step of run {id!r} you mean, by its place: {choices}.")


def retry(journal: Journal[RunFold], budget: Budget | None) -> bool:
    """A child goes on only with its parents, so those that failed are retried too."""
    if list(lineage(journal))[-1].view.fold.passive:
        raise ConflictError(f"Run {journal.stream.id!r} was imported, so it can only be inspected.")
    if journal.view.fold.status == "failed":
        for child, parent in pairwise(lineage(journal)):
            if not _comes_back_to(parent, child):
                raise ConflictError(
                    f"Run {journal.stream.id!r} cannot be retried: it goes on only with run "
                    f"{parent.stream.id!r}, which will not come back to it. Start a new run."
                )
    if not launch.reopen(journal, budget):
        launch.set_budget(journal, budget)
        return False
    for ancestor in list(lineage(journal))[1:]:
        launch.reopen(ancestor, None)
    return True


def _comes_back_to(parent: Journal[RunFold], child: Journal[RunFold]) -> bool:
    """A failure that the parent's code has dealt with is replayed from the parent's own record."""
    view = launch.existing(parent)
    if view.fold.status in ("completed", "aborted"):
        return False
    blamed = launch.ending(parent).get("places", ())
    return any(
        step["run"] == child.stream.id and (step["state"] in UNDER_WAY or place in blamed)
        for place, step in begun(view, "child").items()
    )
