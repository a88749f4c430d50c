"""Parallel work. Each item is a branch of its own, so it may make any number of calls."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from inspect import iscoroutine
from typing import Any, Literal, TypeVar, overload

from perdure.errors import InvalidValueError
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.waiting import Bell, Job, Wait, Work, block, is_async, wait
from perdure.workflows import failures
from perdure.workflows.errors import Halt
from perdure.workflows.replay.branch import Branch, current_branch, refuse_on_event_loop
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.needs import hold, seconds_to_next_look

A = TypeVar("A")
T = TypeVar("T")

LIMIT = 16

Item = Callable[[], Any] | Awaitable[Any]


@overload
def map(
    fn: Callable[[A], Awaitable[T]] | Callable[[A], T],
    items: Iterable[A],
    *,
    limit: int = ...,
    return_exceptions: Literal[False] = ...,
) -> list[T]: ...
@overload
def map(
    fn: Callable[[A], Awaitable[T]] | Callable[[A], T],
    items: Iterable[A],
    *,
    limit: int = ...,
    return_exceptions: bool,
) -> list[T | Exception]: ...
def map(
    fn: Any, items: Iterable[Any], *, limit: int = LIMIT, return_exceptions: bool = False
) -> list[Any]:
    """`fn(item)` for each item, `limit` at a time, with the results in order.

    Every item runs to its end. Then the first failure is raised, or each is put in its place.
    """
    refuse_on_event_loop("map", "amap")
    return block(_start("map", _calls(fn, items), limit, return_exceptions))


@overload
async def amap(
    fn: Callable[[A], Awaitable[T]] | Callable[[A], T],
    items: Iterable[A],
    *,
    limit: int = ...,
    return_exceptions: Literal[False] = ...,
) -> list[T]: ...
@overload
async def amap(
    fn: Callable[[A], Awaitable[T]] | Callable[[A], T],
    items: Iterable[A],
    *,
    limit: int = ...,
    return_exceptions: bool,
) -> list[T | Exception]: ...
async def amap(
    fn: Any, items: Iterable[Any], *, limit: int = LIMIT, return_exceptions: bool = False
) -> list[Any]:
    return await wait(_start("map", _calls(fn, items), limit, return_exceptions))


def gather(*calls: Item, limit: int = LIMIT, return_exceptions: bool = False) -> list[Any]:
    """As `map`, for different calls: functions without arguments, or coroutines."""
    refuse_on_event_loop("gather", "agather")
    return block(_start("gather", list(calls), limit, return_exceptions))


async def agather(*calls: Item, limit: int = LIMIT, return_exceptions: bool = False) -> list[Any]:
    return await wait(_start("gather", list(calls), limit, return_exceptions))


def _calls(fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Item]:
    if isinstance(items, set | frozenset) and current_branch():
        raise InvalidValueError("A set has another order after a restart. Pass sorted(items).")
    return [partial(fn, item) for item in items]


def _start(name: str, items: list[Item], limit: int, return_exceptions: bool) -> Work[list[Any]]:
    if type(limit) is not int or limit < 1:
        raise InvalidValueError(f"limit must be a whole number from 1 up, not {limit!r}.")
    for item in items:
        if not callable(item) and not iscoroutine(item):
            raise InvalidValueError(
                f"gather takes calls that are yet to be made, not a {type(item).__name__}. "
                "Write `lambda: step(x)` for `step(x)`."
            )
    branch = current_branch()
    if branch and not all(callable(item) for item in items):
        branch.pin()
    call = Call(branch, "group", name, {"items": len(items)}) if branch else None
    return _Group(call, items, limit).finish(return_exceptions)


class _Group:
    def __init__(self, call: Call | None, items: list[Item], limit: int) -> None:
        self.call, self.items, self.limit = call, items, limit
        self.ready = deque(range(len(items)))
        self.running: dict[Job, tuple[int, Branch | None]] = {}
        self.parked: dict[int, tuple[list[JsonObject], dict[str, Record] | None]] = {}
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, Exception] = {}
        self.past_gaps = 0

    def finish(self, return_exceptions: bool) -> Work[list[Any]]:
        try:
            if self.call:
                yield from self._run_branches(self.call)
            while self.ready or self.running:
                yield from self._advance(None, None)
        finally:
            for item in self.items:
                if iscoroutine(item) and not item.cr_suspended and not item.cr_running:
                    item.close()  # or Python would warn that it was never awaited
        if self.errors and not return_exceptions:
            first = self.errors[min(self.errors)]
            failures.blame(first, [p for e in self.errors.values() for p in failures.blamed(e)])
            raise first
        return self.results

    def _run_branches(self, call: Call) -> Work[None]:
        driver, bell = call.driver, Bell()
        call.mark()
        driver.bells.add(bell)
        try:
            while self.ready or self.running or self.parked:
                if driver.stop or driver.recorder.failure:
                    self.ready.clear()
                    self.parked.clear()
                if self.ready:  # parked items are looked at once the others have had their turn
                    yield from self._advance(None, None)
                    continue
                bell.rung = False
                self.ready += (i for i, (needs, _) in self.parked.items() if driver.can_meet(needs))
                needs = [need for needs, _ in self.parked.values() for need in needs]
                if self.running and not self.ready:
                    yield from self._advance(seconds_to_next_look(needs), bell)
                elif needs and not self.ready:
                    yield from hold(call.branch, needs)
        except (KeyboardInterrupt, SystemExit) as interruption:
            driver.halt(interruption, interrupt=True)
            raise
        finally:
            driver.bells.discard(bell)
            for _, branch in self.running.values():
                driver.active.discard(branch.prefix if branch else "")
        if driver.stop or driver.recorder.failure:
            raise Halt
        if self.past_gaps:
            call.branch.cleared = len(driver.gaps)

    def _advance(self, timeout: float | None, bell: Bell | None) -> Work[None]:
        while self.ready and len(self.running) < self.limit:
            self._launch(self.ready.popleft())
        yield Wait(list(self.running), timeout, bell)
        for job in [job for job in self.running if job.done]:
            self._collect(job)

    def _launch(self, index: int) -> None:
        item, branch = self.items[index], None
        fn = item if callable(item) else lambda: item
        awaits = is_async(fn) or not callable(item)
        if call := self.call:
            branch = Branch(call.driver, f"{call.place}.{index}.", call.branch)
            branch.unwinds = callable(item)  # a coroutine cannot be run a second time
            trail = self.parked.pop(index)[1] if index in self.parked else branch.trail
            branch.trail = {} if trail is None else trail
            if self.past_gaps >= self.limit:  # so this item cannot have begun before the gap
                branch.cleared = len(call.driver.gaps)
            if branch.unwinds:
                call.driver.active.add(branch.prefix)
        job = branch.job(fn, awaits=awaits) if branch else Job(fn, awaits=awaits)
        self.running[job] = index, branch

    def _collect(self, job: Job) -> None:
        index, branch = self.running.pop(job)
        if branch:
            branch.driver.active.discard(branch.prefix)
            self.past_gaps += bool(branch.driver.gaps) and not branch.is_in_doubt
            if branch.needs:
                self.parked[index] = branch.needs, branch.trail
            if branch.needs or branch.driver.stop or branch.driver.recorder.failure:
                return
        if isinstance(job.error, Exception):
            self.results[index] = self.errors[index] = job.error
        else:
            self.results[index] = job.result()
