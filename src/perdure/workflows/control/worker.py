"""A worker: picks up the runs and agents that are due. Any number may share a store."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from random import Random
from time import monotonic
from typing import TYPE_CHECKING, Self

from perdure.errors import DivergedError, InvalidValueError, PerdureError
from perdure.ids import now_ms
from perdure.log import Summary
from perdure.waiting import Bell, Job, Wait, Work, block, wait
from perdure.workflows.budget import checked_amount
from perdure.workflows.control.chores import Chores, Key

if TYPE_CHECKING:
    from asyncio import Task

POLL_SECONDS = 0.05
POLL_SHARE = 0.1  # of the time, at most, goes to looking for work
RECHECK_SECONDS = 0.25  # for what another holds, or what waits on another stream
MAX_BACKOFF_SECONDS = 60
DIVERGED_SECONDS = 3600
CONTESTED = 256  # how far from the head of the queue rival workers may pick


def _recheck_seconds(key: Key, summary: Summary) -> float:
    """A waiting session is written to when there is news, unless that writer is killed first."""
    is_parked = key[1] is not None and summary.status == "waiting"
    idle_seconds = (now_ms() - summary.updated) / 1000 if is_parked else 0
    return min(max(RECHECK_SECONDS, idle_seconds / 20), MAX_BACKOFF_SECONDS)


def _seems_held(summary: Summary) -> bool:
    """Whoever wrote to it a moment ago is most likely alive, so a try for its lease can wait."""
    return summary.status == "running" and 0 <= now_ms() - summary.updated < 1000 * RECHECK_SECONDS


class Worker:
    """Block in `run`, or use it as a context manager to work in the background."""

    def __init__(self, chores: Chores, concurrency: int, grace: float) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidValueError(f"concurrency must be 1 or more, not {concurrency!r}.")
        self.workflows, self.agents = sorted(chores.workflows), sorted(chores.agents)
        self._chores, self._concurrency = chores, concurrency
        self._grace = checked_amount(grace, "grace")
        self._bell, self._random = Bell(), Random()
        self._running: dict[Job, tuple[Key, Summary]] = {}
        self._backlog: deque[tuple[Key, Summary]] = deque()
        self._later: dict[Key, tuple[float, int | None]] = {}  # until then, or until it changes
        self._failures: dict[Key | None, int] = {}
        self._next_poll = self._poll_cost = self._rest = 0.0
        self._leave_by: float | None = None
        self._has_rivals = self._has_worked = self._is_patient = False

    def run(self, *, until_idle: bool = False) -> None:
        """Work until `stop`, SIGTERM or Ctrl-C, or with `until_idle` until nothing is due."""
        with self._stopping_on_signals():
            block(self._work(until_idle))

    async def arun(self, *, until_idle: bool = False) -> None:
        await wait(self._work(until_idle))

    def stop(self) -> None:
        """Let the steps in progress finish, for up to `grace` seconds, and leave the rest queued.

        Returns at once. A second call ends the grace.
        """
        self._leave_by = monotonic() + (self._grace if self._leave_by is None else 0)
        self._bell.ring()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self.run, name="perdure-worker", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._leave_by is None:
            self.stop()
        self._thread.join()
        self._leave_by = None  # it may have ended before that `stop`

    async def __aenter__(self) -> Self:
        import asyncio

        self._task: Task[None] = asyncio.create_task(self.arun())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._leave_by is None:
            self.stop()
        await self._task
        self._leave_by = None

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        import signal

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
        before = {number: signal.signal(number, lambda *_: self.stop()) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _work(self, until_idle: bool) -> Work[None]:
        self._chores.is_draining, self._is_patient = False, not until_idle
        try:
            while self._leave_by is None:
                is_free = len(self._running) < self._concurrency
                if monotonic() >= self._next_poll:
                    if until_idle and not self._running and self._has_worked:
                        self._later = {k: v for k, v in self._later.items() if k in self._failures}
                    had_worked, self._has_worked = self._has_worked or self._running, False
                    self._poll(is_free)
                    if until_idle and not (had_worked or self._backlog):
                        return
                while self._backlog and len(self._running) < self._concurrency:
                    chore = self._backlog.popleft()
                    self._running[Job(partial(self._chores.do, *chore), nested=True)] = chore
                yield from self._collect(self._next_poll)
            self._chores.drain()
            while self._running and monotonic() < self._leave_by:
                yield from self._collect(self._leave_by)
        finally:
            self._chores.drain()
            for job in self._running:
                job.cancel()
            self._running, self._leave_by = {}, None

    def _poll(self, is_free: bool) -> None:
        began = monotonic()
        try:
            self._chores.fire_schedules()
            self._chores.tidy()
            if is_free or self._backlog:
                self._list(began)
            self._failures.pop(None, None)
            # One slow look, such as the first at a large store, says nothing about the next.
            last, self._poll_cost = self._poll_cost, monotonic() - began
            self._rest = min(last, self._poll_cost) / POLL_SHARE
        except PerdureError as error:
            self._rest = min(self._failed(None, error), 5)
        self._next_poll = monotonic() + max(POLL_SECONDS, self._rest)

    def _list(self, now: float) -> None:
        taken = {key for key, _ in self._running.values()}
        due = [chore for chore in self._chores.due() if chore[0] not in taken]
        later = self._later
        self._later = {
            key: later[key]
            for key, summary in due
            if key in later and later[key][0] > now and later[key][1] in (None, summary.updated)
        }
        ready = [chore for chore in due if chore[0] not in self._later]
        if self._is_patient:
            ready = [chore for chore in ready if not _seems_held(chore[1])]
        if self._has_rivals:  # in the same order, each would try for every run
            ready[:CONTESTED] = self._random.sample(head := ready[:CONTESTED], len(head))
        self._backlog, self._has_rivals = deque(ready), False

    def _collect(self, until: float) -> Work[None]:
        yield Wait(list(self._running), max(0, until - monotonic()), self._bell)
        self._bell.rung = False
        for job in [job for job in self._running if job.done]:
            key, summary = self._running.pop(job)
            if job.error:
                self._later[key] = monotonic() + self._failed(key, job.error), None
            elif job.value:
                self._has_worked = True
                self._failures.pop(key, None)
            else:
                self._has_rivals |= summary.status == "queued"
                pause = _recheck_seconds(key, summary) + 10 * self._rest
                self._later[key] = monotonic() + pause, summary.updated
        if self._has_worked and not self._backlog:
            soonest = self._next_poll - max(0, POLL_SECONDS - self._rest)
            self._next_poll = min(self._next_poll, max(soonest, monotonic() + self._rest))

    def _failed(self, key: Key | None, error: BaseException) -> float:
        """Report what went wrong with one run, which must not stop the others. Returns a pause."""
        import logging

        count = self._failures[key] = self._failures.get(key, 0) + 1
        what = f"Could not go on with {key[0]!r}" if key else "Could not look for work"
        unexpected = None if isinstance(error, PerdureError) else error
        logging.getLogger("perdure.worker").error("%s: %s", what, error, exc_info=unexpected)
        if isinstance(error, DivergedError):  # this process will not get other code
            return DIVERGED_SECONDS
        return float(min(2 ** min(count - 1, 10), MAX_BACKOFF_SECONDS))
