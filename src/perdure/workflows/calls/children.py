"""A workflow that another calls: a run of its own, which its parent's driver drives."""

from typing import TYPE_CHECKING, Any

from perdure.log import Journal, Lease, holding
from perdure.plain import JsonObject
from perdure.waiting import Work
from perdure.workflows import launch
from perdure.workflows.budget import Budget
from perdure.workflows.errors import Halt, Leave
from perdure.workflows.fold import DRIVER, FINISHED, RUNS, RunFold
from perdure.workflows.replay import spend
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.driver import Driver
from perdure.workflows.replay.needs import hold, is_timer

if TYPE_CHECKING:
    from perdure.workflows.definitions import Workflow


def run_child(call: Call, workflow: "Workflow", budget: Budget | None) -> Work[Any]:
    call.recall()
    driver, cause = call.driver, None
    if not call.is_over:
        id = f"{workflow.name[:100]}-{call.key}"
        journal = driver.journal.log.journal(RUNS, id)
        if call.state == "pending":  # the parent is being retried from here
            with driver.own_faults():
                launch.reopen(journal, budget)
        if call.state != "started":
            call.write("started", run=id)
        while True:
            child = yield from _drive(call, journal, workflow, budget)
            spend.charge(driver, call.place, journal.view.fold.spent)
            if journal.view.fold.status in FINISHED:
                break
            driver.check_limits()
            yield from hold(call.branch, [_need(call, journal)])
        with driver.own_faults():
            ending, cause = launch.ending(journal, child), child.error if child else None
        if ending["status"] == "completed":
            call.write("completed", result=ending.get("result"), run=id)
        else:
            call.write("failed", error=launch.failure(journal, ending), run=id)
    return call.outcome(workflow.signature.returns, cause)


def _drive(
    call: Call, journal: Journal[RunFold], workflow: "Workflow", budget: Budget | None
) -> Work[Driver | None]:
    parent, child = call.driver, None

    def attempt(lease: Lease | None) -> Work[bool]:
        nonlocal child
        if lease is None:  # that of a process that has just died may take a moment to end
            parent.check_limits()
            return False
        is_new = launch.begin(journal, workflow, call.input, budget, claimed=True, parent=parent.id)
        if journal.view.fold.status not in FINISHED:
            child = Driver(journal, lease, workflow, parks=True, parent=call)
            parent.children.add(child)
            if parent.stop:
                child.halt(Leave("interrupted"))
            yield from child.drive(is_new=is_new)
        return True

    parent.active.add(call.place)
    try:
        parent.check_limits()
        while not (yield from holding(journal, DRIVER, attempt, 0.2)):
            pass
    except Exception as error:  # no failure of the child, but the parent cannot go on either
        parent.halt(error)
        raise Halt from None
    finally:
        parent.active.discard(call.place)
        parent.children.discard(child)
    return child


def _need(call: Call, journal: Journal[RunFold]) -> JsonObject:
    fold = journal.view.fold
    need: JsonObject = {"kind": "child", "place": call.place, "name": call.name}
    need["run"] = journal.stream.id
    if fold.status == "blocked":
        need["blocked"] = True
    if any(map(is_timer, fold.needs)):
        need["timer"] = True
    if times := [each["until"] for each in fold.needs if "until" in each]:
        need["until"] = min(times)
    return need
