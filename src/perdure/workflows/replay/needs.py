"""What a run can wait for, and the waiting itself.

A need is plain data with a `kind`: "sleep", "retry", "signal", "unknown", "child", "approval" or
"deadline". Any of them is also met when its `until` has come.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from perdure.ids import now_ms
from perdure.log import Log
from perdure.plain import JsonObject
from perdure.waiting import Bell, Work, pause
from perdure.workflows.errors import Halt
from perdure.workflows.fold import PARKED, REMOTE_NEEDS, RUNS, RunFold
from perdure.workflows.replay import spend
from perdure.workflows.sessions import is_decided

if TYPE_CHECKING:
    from perdure.workflows.replay.branch import Branch
    from perdure.workflows.replay.driver import Driver

REMOTE_POLL_SECONDS = 0.1
GLANCE_SECONDS = 0.02
GLANCES = 3  # async code between two calls looks idle, but not this often in a row


def is_met(log: Log, fold: RunFold, need: JsonObject, now: int) -> bool:
    if need.get("until", now + 1) <= now:
        return True
    if need["kind"] == "child":
        child = log.journal(RUNS, need["run"]).read().fold
        return child.status not in PARKED or can_go_on(log, child)
    if need["kind"] == "approval":
        return is_decided(log, need)
    return fold.has(need)


def can_go_on(log: Log, fold: RunFold) -> bool:
    now = now_ms()
    return any(is_met(log, fold, need, now) for need in fold.needs)


def is_blocked(need: JsonObject) -> bool:
    return need["kind"] == "unknown" or "blocked" in need


def is_timer(need: JsonObject) -> bool:
    return need["kind"] in ("sleep", "retry") or "timer" in need


def seconds_to_next_look(needs: Sequence[JsonObject]) -> float:
    """Signals and cancellation ring a bell. The limit is for a clock that is set meanwhile."""
    remote = sum(need["kind"] in REMOTE_NEEDS for need in needs)
    limit = REMOTE_POLL_SECONDS * (1 + remote / 100) if remote else 10
    now = now_ms()
    return max(0, min([limit, *((n["until"] - now) / 1000 for n in needs if "until" in n)]))


def hold(branch: "Branch", needs: list[JsonObject]) -> Work[None]:
    """Go on once one of `needs` is met, or raise Halt to give up the thread until then."""
    driver, bell = branch.driver, Bell()
    if driver.can_meet(needs):
        return
    if branch.unwinds:
        branch.needs = needs
        raise Halt
    driver.recorder.commit()
    driver.holders[bell] = needs
    driver.bells.add(bell)
    glances = 0
    try:
        while True:
            bell.rung = False
            driver.check_limits()
            if driver.can_meet(needs):
                driver.wake()
                return
            timeout = seconds_to_next_look([*needs, *spend.deadlines(driver)])
            if list(driver.holders)[0] is bell and not driver.is_resting:  # noqa: RUF015
                glances = glances + 1 if _is_idle(driver) else 0
                if glances >= (GLANCES if driver.tasks else 1):
                    driver.rest()
                timeout = min(timeout, GLANCE_SECONDS)
            yield from pause(timeout, bell)
    finally:
        del driver.holders[bell]
        driver.bells.discard(bell)
        for successor in list(driver.holders)[:1]:  # the first holder watches for idleness
            successor.ring()


def _is_idle(driver: "Driver") -> bool:
    if driver.active or driver.is_ending:
        return False
    return bool(driver.unknown) or not any(map(_will_wake, list(driver.tasks)))


def _will_wake(task: Any) -> bool:
    """Whether the task is in a plain asyncio wait that ends by itself."""
    awaited = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        is_asyncio = frame.f_globals.get("__package__") == "asyncio"
        if is_asyncio and frame.f_code.co_name in ("sleep", "to_thread", "wait_for"):
            return True
        awaited = awaited.cr_await
    return False
