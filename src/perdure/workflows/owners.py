"""Which step began an agent's operation or a child, and whether it will come back to it."""

from perdure.log import Log, Record, View
from perdure.session.operation import Operation
from perdure.workflows.fold import DRIVER, FINISHED, RUNS, RunFold
from perdure.workflows.sessions import prompt_id

UNDER_WAY = ("started", "pending")


def begun(view: View[RunFold], kind: str) -> dict[str, Record]:
    """By place, the last `started` record of each step of this kind, with the state it has now."""
    found: dict[str, Record] = {}
    for record in view.records():
        if record["type"] == "step":
            place, state = record["place"], record["state"]
            if record["kind"] != kind:
                found.pop(place, None)
            elif state == "started":
                found[place] = record
            elif place in found:
                found[place] = found[place] | {"state": state}
    return found


def owner_of(operation: Operation) -> str | None:
    """The run whose step began it."""
    data = operation.intent.get("resumeData")
    run = data.get("run") if isinstance(data, dict) else None
    return run if isinstance(run, str) else None


def will_resume(log: Log, operation: Operation) -> bool:
    """Whether a step of a run that can still go on is in the middle of it."""
    if (run := owner_of(operation)) is None:
        return False
    view, id = log.journal(RUNS, run).read(), prompt_id(operation.intent)
    return _goes_on(log, view) and any(
        step.get("id") == id and step["state"] in UNDER_WAY and "given_up" not in step
        for step in begun(view, "agent").values()
    )


def undriven_owner(log: Log, operation: Operation) -> str | None:
    """The outermost run that will go on with it, if no process is driving that run now."""
    run = owner_of(operation) if will_resume(log, operation) else None
    while run and (parent := log.journal(RUNS, run).read().header.get("parent")):
        run = parent
    return None if run is None or log.journal(RUNS, run).stream.is_leased(DRIVER) else run


def _goes_on(log: Log, view: View[RunFold]) -> bool:
    """A child goes on only with its parents, and an import never does."""
    if view.position is None or view.fold.status in FINISHED:
        return False
    if parent := view.header.get("parent"):
        return _goes_on(log, log.journal(RUNS, parent).read())
    return not view.fold.passive
