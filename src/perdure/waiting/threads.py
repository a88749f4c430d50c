"""The threads behind the runners. All are daemons: an abandoned call must not delay exit."""

import os
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Task: TypeAlias = Callable[[], object]


def nothing() -> None:
    pass


class Pool:
    """Runs functions that never raise, starting a thread whenever none is idle."""

    def __init__(self, name: str, limit: float) -> None:
        self._name, self._limit = name, limit
        self._reset()
        after_fork(self._reset)

    def _reset(self) -> None:
        self._tasks: SimpleQueue[tuple[Task, Task]] = SimpleQueue()
        self._mutex = threading.Lock()
        self._threads = self._unfinished = 0

    def submit(self, task: Task, tell: Task = nothing) -> None:
        """`tell` comes last of all, so that whoever it wakes finds the interpreter's lock free."""
        with self._mutex:
            if self._threads <= self._unfinished and self._threads < self._limit:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._threads += 1
            self._unfinished += 1
        self._tasks.put((task, tell))

    def _serve(self) -> None:
        is_needed = True
        while is_needed:
            task, tell = self._tasks.get()
            task()
            with self._mutex:
                self._unfinished -= 1
                if not (is_needed := self._threads - self._unfinished <= 32):
                    self._threads -= 1
            tell()
            del task, tell


def if_free(mutex: "threading.RLock", action: Task) -> bool:
    """Call `action` under `mutex`, unless another thread has it."""
    try:
        if is_free := mutex.acquire(blocking=False):  # in here, since Ctrl-C may strike after it
            action()
        return is_free
    finally:
        try:  # noqa: SIM105 (Ctrl-C could strike in `suppress`)
            mutex.release()
        except RuntimeError:  # it was not free
            pass


def after_fork(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


# Few threads, or they would starve the event loop of the interpreter's lock.
storage = Pool("perdure-storage", 8)
# Users' functions may wait for each other, so a limit could deadlock them.
calls = Pool("perdure-call", float("inf"))

_loops: dict[tuple[int, int], "AbstractEventLoop"] = {}
_depth: ContextVar[int] = ContextVar("perdure_loop_depth", default=0)


def loop_for(context: Context) -> "AbstractEventLoop":
    """A loop for code that may block it: what that code calls in turn gets the next one."""
    depth = context.get(_depth, 0) + 1
    context.run(_depth.set, depth)
    return background_loop(depth)


def background_loop(depth: int = 0) -> "AbstractEventLoop":
    """Where `async def` functions run for sync callers. One loop keeps HTTP connections alive."""
    import asyncio

    key = os.getpid(), depth
    if key not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(key, loop) is loop:
            threading.Thread(target=loop.run_forever, name="perdure-loop", daemon=True).start()
        else:
            loop.close()
    return _loops[key]
