"""Durable sleeps and waits for signals."""

import time
from datetime import timedelta
from typing import Any, TypeVar, overload

from perdure.effects.values import Codec
from perdure.errors import PerdureError
from perdure.ids import checked_id, now_ms
from perdure.waiting import Work, block
from perdure.workflows import failures
from perdure.workflows.budget import checked_amount
from perdure.workflows.calls.steps import UNTYPED
from perdure.workflows.errors import TimedOutError
from perdure.workflows.replay.branch import Branch, current_branch, refuse_on_event_loop
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.needs import hold

T = TypeVar("T")


def seconds_in(duration: float | timedelta, name: str) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    is_past = isinstance(duration, int | float) and duration < 0
    return 0 if is_past else checked_amount(duration, name)


def sleep(seconds: float | timedelta) -> None:
    """Sleep, counting from when the run first got here, however often it restarts."""
    seconds = seconds_in(seconds, "A sleep")
    if branch := current_branch():
        refuse_on_event_loop("sleep", "asleep")
        block(_sleep(Call(branch, "sleep", "sleep"), seconds))
    else:
        time.sleep(seconds)


async def asleep(seconds: float | timedelta) -> None:
    import asyncio

    seconds = seconds_in(seconds, "A sleep")
    if branch := current_branch():
        call = Call(branch, "sleep", "sleep")
        await call.awaited(_sleep(call, seconds))
    else:
        await asyncio.sleep(seconds)


def _sleep(call: Call, seconds: float) -> Work[None]:
    call.recall()
    if not call.is_over:
        if call.state != "started":
            call.write("started", until=now_ms() + int(1000 * seconds) + 1)
        need = {"kind": "sleep", "place": call.place, "until": call.last["until"]}
        yield from hold(call.branch, [need])
        call.write("completed")
    call.outcome(UNTYPED)


@overload
def wait(name: str, *, timeout: float | timedelta | None = None) -> Any: ...
@overload
def wait(name: str, type: type[T], *, timeout: float | timedelta | None = None) -> T: ...
def wait(name: str, type: Any = Any, *, timeout: float | timedelta | None = None) -> Any:
    """The value of the run's next signal of this name, or TimedOutError, a TimeoutError."""
    refuse_on_event_loop("wait", "await_signal")
    return block(_wait(Call(_in_workflow(), "wait", checked_id(name, "name")), type, timeout))


@overload
async def await_signal(name: str, *, timeout: float | timedelta | None = None) -> Any: ...
@overload
async def await_signal(
    name: str, type: type[T], *, timeout: float | timedelta | None = None
) -> T: ...
async def await_signal(
    name: str, type: Any = Any, *, timeout: float | timedelta | None = None
) -> Any:
    """The twin of `wait`, whose regular name Python has taken."""
    call = Call(_in_workflow(), "wait", checked_id(name, "name"))
    return await call.awaited(_wait(call, type, timeout))


def _in_workflow() -> Branch:
    if branch := current_branch():
        return branch
    raise PerdureError(
        "A signal can be waited for only in a workflow's own code, not in a step. "
        "Start the workflow with store.run() or store.submit()."
    )


def _wait(call: Call, annotation: Any, timeout: float | timedelta | None) -> Work[Any]:
    seconds = None if timeout is None else seconds_in(timeout, "timeout")
    call.recall()
    if call.state in (None, "pending"):
        limit = {} if seconds is None else {"until": now_ms() + int(1000 * seconds)}
        call.write_later("started", **limit)
    need = {"kind": "signal", "place": call.place, "name": call.name}
    if "until" in call.last:
        need["until"] = call.last["until"]
    while not call.is_over:
        if not _take(call, need.get("until"), seconds):  # type: ignore[arg-type]
            yield from hold(call.branch, [need])
    try:
        return Codec(annotation).load(call.outcome(UNTYPED), f"The signal {call.name!r}")
    except ValueError as error:
        failures.blame(error, [call.place])  # so that a retry waits for a better one
        raise


def _take(call: Call, until: int | None, seconds: float | None) -> bool:
    """End the wait if it can. A signal that came after the timeout is left for a later wait."""
    with call.driver.recorder.mutex, call.driver.own_faults():
        view = call.driver.journal.read()
        for seq in view.fold.signals.get(call.name, ())[:1]:
            signal = view.record(seq)
            if until is None or signal["at"] <= until:
                call.write("completed", result=signal.get("value"), signal=seq)
                return True
        if until is not None and until <= now_ms():
            within = "in time" if seconds is None else f"within {seconds:g} s"
            call.fail(TimedOutError(f"No signal {call.name!r} came {within}."))
        return call.is_over
