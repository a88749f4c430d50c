"""What a driven run spends, and whether its budget or that of an ancestor allows more."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from perdure.ids import now_ms
from perdure.plain import JsonObject
from perdure.workflows.budget import Spent
from perdure.workflows.errors import RunFailedError

if TYPE_CHECKING:
    from perdure.workflows.replay.driver import Driver


def lineage(driver: "Driver") -> Iterator["Driver"]:
    """From the root down, so that the widest budget that is spent takes the blame."""
    if driver.parent:
        yield from lineage(driver.parent.driver)
    yield driver


def is_limited(driver: "Driver") -> bool:
    budgets = [each.fold.budget for each in lineage(driver)]
    return any(budget.tokens is not None or budget.cost is not None for budget in budgets)


def deadlines(driver: "Driver") -> list[JsonObject]:
    deadline = driver.fold.budget.deadline(driver.fold.started)
    return [] if deadline is None else [{"kind": "deadline", "until": deadline}]


def charge(driver: "Driver", place: str, spent: Spent) -> None:
    """Say what the call at `place` has spent in all. It goes with the next commit."""
    if spent != driver.fold.spending.get(place, Spent()):
        record = {"type": "usage", "place": place, "tokens": spent.tokens, "cost": spent.cost}
        driver.recorder.pending.append(record)


def commit_charges(driver: "Driver") -> None:
    """Make them durable here and in each ancestor, where other branches will see them."""
    driver.recorder.commit()
    if call := driver.parent:
        charge(call.driver, call.place, driver.fold.spent)
        commit_charges(call.driver)


def overrun(driver: "Driver", spending: bool, is_priced: bool) -> RunFailedError | None:
    budget = driver.fold.budget
    if any(need["until"] <= now_ms() for need in deadlines(driver)):
        reason, what = "time", f"has outlasted its budget of {budget.seconds:g} s"
    elif spending and (exceeded := budget.exceeded_by(driver.fold.spent)):
        reason, what = "budget", exceeded
    elif budget.cost is not None and not is_priced:
        reason, what = "budget", "uses a model with no known price, so limit tokens, not cost"
    else:
        return None
    message = f"Run {driver.id!r} {what}. Run it again with another budget to go on."
    return RunFailedError(message, reason=reason, run_id=driver.id)
