"""An agent that runs inside a step, such as a tool's delegate. Its calls are not recorded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID, uuid5
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from perdure.effects.current import running
from perdure.effects.values import fingerprint
from perdure.plain import Json
from perdure.waiting import offload
from perdure.workflows import Spent
from perdure.workflows.calls.steps import in_step
from perdure.workflows.replay import spend
from perdure.workflows.replay.call import Call

_KEYS = UUID(int=0)

_made: WeakKeyDictionary[object, Counter[tuple[str, int, str]]] = WeakKeyDictionary()


@contextmanager
def own_key(name: str, arguments: Json) -> Iterator[None]:
    """Give a tool's call a key of its own, derived from that of the step around it.

    A step that runs again asks its model anew, which gives other ids and maybe another order.
    So a call is known by what it asks for, and by how often the step has asked for that.
    """
    step, outer = in_step.get(), running.get()
    if step is None or outer is None:
        yield
        return
    call, made = fingerprint([outer.key, name, arguments]), _made.setdefault(step.driver, Counter())
    made[alike := (step.place, outer.attempt, call)] += 1
    token = running.set(replace(outer, name=name, key=str(uuid5(_KEYS, f"{call}/{made[alike]}"))))
    try:
        yield
    finally:
        running.reset(token)


def check_budget() -> None:
    """Stop the run, and so cut the step off, if its model must not be asked any more."""
    if step := _open_step():
        step.driver.check_limits(spending=True)


async def charge(tokens: int) -> None:
    """Count a model's reply against the budget, as part of the step around it."""
    if step := _open_step():
        await offload(_charge, step, tokens)


def _charge(step: Call, tokens: int) -> None:
    driver = step.driver
    with driver.recorder.mutex:  # a step's total is read and written, maybe by several agents
        before = driver.fold.spending.get(step.place, Spent())
        spend.charge(driver, step.place, Spent(before.tokens + tokens, before.cost))
        driver.recorder.commit()
    spend.commit_charges(driver)


def _open_step() -> Call | None:
    """A task that a step has started may outlive it."""
    step = in_step.get()
    return step if step and running.get() and not (step.is_over or step.driver.has_left) else None
