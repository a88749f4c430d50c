"""The two ways to run `Work`. asyncio is imported late, because sync programs never need it."""

from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from contextvars import Context, copy_context
from functools import partial, wraps
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from perdure.waiting import threads
from perdure.waiting.jobs import Bell, Job, Wait, Work, on_loop
from perdure.waiting.stranded import has_ended, lookout

P = ParamSpec("P")
T = TypeVar("T")

FOREVER = TIMEOUT_MAX / 2  # a longer wait would overflow the system's clock


class Stopped(BaseException):
    """Thrown into nested work on a thread when its job is cancelled."""


def block(work: Work[T], stop: Bell | None = None) -> T:
    """Run `work` on this thread. Ctrl-C is thrown into it, so that it can let go of leases."""
    wakes: SimpleQueue[None] | None = None
    error: BaseException | None = None
    try:
        while True:
            waited = next(work) if error is None else work.throw(error)
            try:
                wakes, error = wakes or SimpleQueue(), None
                _block_on(waited, wakes, stop)
            except BaseException as interruption:
                error, stop = interruption, None
                for job in waited.jobs:
                    job.cancel()
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException as interruption:
        if not has_ended(work):  # Ctrl-C has struck between two waits
            with closing(work), suppress(StopIteration):
                work.throw(interruption)
        raise


def _block_on(waited: Wait, wakes: SimpleQueue[None], stop: Bell | None) -> None:
    wake = partial(wakes.put, None)
    while not wakes.empty():
        wakes.get()
    if waited.bell:
        waited.bell.wake = wake
    if stop:
        stop.wake = wake
        if stop.rung:
            raise Stopped
    for job in waited.jobs:
        if not job.started:
            if job.nested:
                job.fn = partial(block, job.fn(), job.stop)
            job.start(wake, None)
    deadline = None if waited.timeout is None else monotonic() + min(waited.timeout, FOREVER)
    while not waited.is_over():
        if stop and stop.rung:
            raise Stopped
        try:
            wakes.get(True, deadline and max(0, deadline - monotonic()))
        except Empty:
            return


async def wait(work: Work[T]) -> T:
    """Run `work` without blocking the event loop. Cancellation is thrown into it."""
    context = copy_context()
    try:
        lookout.add(work, context)
        return await _wait(work, context)
    finally:
        lookout.leave(work, context)


async def _wait(work: Work[T], context: Context) -> T:
    import asyncio

    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    wake = partial(on_loop, loop, woken.set)
    outcome: list[T] = []
    error: BaseException | None = None

    def advance(thrown: BaseException | None) -> Wait:
        try:
            return context.run(next, work) if thrown is None else context.run(work.throw, thrown)
        except StopIteration as stop:
            outcome.append(stop.value)
            return Wait()

    while True:
        try:
            waited = await offload(advance, error)
        except asyncio.CancelledError as cancelled:
            if has_ended(work):
                raise
            error = cancelled
            continue
        if outcome:
            return outcome[0]
        try:
            error = None
            if waited.bell:
                waited.bell.wake = wake
            for job in waited.jobs:
                if not job.started:
                    if job.nested:
                        job.fn, job.awaits = partial(wait, job.fn()), True
                    job.start(wake, loop)
            with suppress(TimeoutError):
                async with asyncio.timeout(waited.timeout):
                    while not waited.is_over():
                        await woken.wait()
                        woken.clear()
        except BaseException as interruption:
            if isinstance(interruption, GeneratorExit):
                raise
            error = interruption
            for job in waited.jobs:
                job.cancel()


async def offload(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn`, which only touches storage, on a pool thread.

    A cancelled caller still waits for it, so that no write goes on behind the caller's back.
    """
    import asyncio

    loop, done = asyncio.get_running_loop(), asyncio.Event()
    job = Job(partial(fn, *args, **kwargs))
    job.wake = partial(loop.call_soon_threadsafe, done.set)
    job.submit_to(threads.storage)
    cancelled = None
    while not job.done:
        try:
            await done.wait()
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return job.result()  # type: ignore[no-any-return]


def twin(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """The awaitable twin of a blocking method that only touches storage."""

    @wraps(method)
    async def awaitable(*args: P.args, **kwargs: P.kwargs) -> T:
        return await offload(method, *args, **kwargs)

    return awaitable
