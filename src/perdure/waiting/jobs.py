"""What a `Work` generator can wait for."""

import sys
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec

from perdure.waiting import threads

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

T = TypeVar("T")


def is_async(fn: Callable[..., Any]) -> bool:
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


def on_loop(loop: "AbstractEventLoop", fn: Callable[..., object], *args: Any) -> None:
    """From any thread. The loop's own makes no system call, which would lose it its turn."""
    from asyncio import _get_running_loop

    if _get_running_loop() is loop:
        fn(*args)
    else:
        loop.call_soon_threadsafe(fn, *args)


class Bell(msgspec.Struct, kw_only=True, eq=False):
    """Ends a `Wait` early. Ring it from any thread; set `rung` to False to use it again."""

    rung: bool = False
    wake: Callable[[], object] = threads.nothing

    def ring(self) -> None:
        self.rung = True
        try:  # noqa: SIM105
            self.wake()
        except RuntimeError:  # an abandoned job has outlived its event loop
            pass


class Job(Bell):
    """A call of a `def` or `async def` function. The first `Wait` that names it starts it.

    An `inline` job runs on a sync caller's own thread, so nothing can end that wait early.
    A `nested` job's function returns `Work`, which is run in the same way as its parent.
    """

    fn: Callable[[], Any]
    awaits: bool = False
    inline: bool = False
    nested: bool = False
    context: Context = msgspec.field(default_factory=copy_context)
    stop: Bell = msgspec.field(default_factory=Bell)
    started: bool = False
    is_on_thread: bool = False  # of the pool, where nothing can stop it
    value: Any = None
    error: BaseException | None = None
    _loop: "AbstractEventLoop | None" = None
    _task: "Task[None] | None" = None

    @property
    def done(self) -> bool:
        return self.rung

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def cancel(self) -> None:
        """Interrupt an async or a nested job. A sync one cannot be stopped, and runs to its end."""
        self.stop.ring()
        if self._task:
            with suppress(RuntimeError):  # its loop is closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def start(self, wake: Callable[[], object], loop: "AbstractEventLoop | None") -> None:
        self.started, self.wake, self._loop = True, wake, loop
        if self.awaits:
            self._schedule(self.fn)
        elif self.inline and loop is None:
            self._call()
            self._end()
        else:
            self.submit_to(threads.calls)

    def submit_to(self, pool: threads.Pool) -> None:
        self.is_on_thread = True
        pool.submit(self._call, self._end)

    def _call(self) -> None:
        try:
            self.value = self.context.run(self.fn)
        except BaseException as error:
            self.error = self._as_failure(error) if self.started else error
        if type(self.value) is not str and isawaitable(self.value):  # a def that wraps an async def
            self.awaits = True
            self._schedule(lambda: self.value)

    def _as_failure(self, error: BaseException) -> BaseException:
        """A cancellation that nobody here asked for is the function's own, and not a Ctrl-C."""
        asyncio = sys.modules.get("asyncio")
        if self.stop.rung or self.nested or not (asyncio and type(error) is asyncio.CancelledError):
            return error
        failure = RuntimeError("It awaited something that was cancelled.")
        failure.__cause__ = error
        return failure

    def _end(self) -> None:
        if not self.awaits:
            self.ring()

    def _schedule(self, fn: Callable[[], Awaitable[Any]]) -> None:
        self.is_on_thread = False
        loop = self._loop or threads.loop_for(self.context)
        # From the loop, not from the caller's task: a workflow would take it for a task of its own.
        on_loop(loop, loop.call_soon, lambda: self.context.run(loop.create_task, self._await(fn)))

    async def _await(self, fn: Callable[[], Awaitable[Any]]) -> None:
        import asyncio

        self._task = task = asyncio.current_task()
        try:
            if self.stop.rung:
                raise asyncio.CancelledError
            self.value = await fn()
        except BaseException as error:
            self.error = error if task and task.cancelling() else self._as_failure(error)
        self.ring()


class Wait(msgspec.Struct):
    """Go on when one of the jobs is done, the bell has rung, or `timeout` seconds have passed."""

    jobs: Sequence[Job] = ()
    timeout: float | None = None
    bell: Bell | None = None

    def is_over(self) -> bool:
        for job in self.jobs:
            if job.rung:
                return True
        return self.bell is not None and self.bell.rung


Work: TypeAlias = Generator[Wait, None, T]


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work[Any]:
    """Call a user's `def` or `async def` function and wait for its result."""
    job = Job(partial(fn, *args, **kwargs), awaits=is_async(fn), inline=True)
    yield Wait((job,))
    return job.result()


def pause(seconds: float, bell: Bell | None = None) -> Work[None]:
    yield Wait((), seconds, bell)
