"""A run's events as they happen. The run belongs to no reader, so closing a stream is harmless."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import copy_context
from typing import Self, TypeAlias

from perdure.agent.result import Result
from perdure.session.events import Event
from perdure.waiting import Work, block, wait

Start: TypeAlias = Callable[[Callable[[Event], object]], Work[Result]]


class Stream:
    """Iterate for the events. `result()` waits for the run, which has a thread of its own."""

    def __init__(self, start: Start) -> None:
        from concurrent.futures import Future

        self._events: deque[Event] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._result: Future[Result] = Future()
        # Not a daemon: a script that ends without reading to the end still finishes its run.
        threading.Thread(
            target=copy_context().run, args=(self._run, start), name="perdure-stream"
        ).start()

    def _run(self, start: Start) -> None:
        try:
            self._result.set_result(block(start(self._put)))
        except BaseException as error:
            self._result.set_exception(error)
        self._put(None)

    def _put(self, event: Event | None) -> None:
        with self._changed:
            if event and not self._is_closed:
                self._events.append(event)
            self._changed.notify_all()

    def __iter__(self) -> Iterator[Event]:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._events or self._is_closed or self._result.done()
                )
                if self._is_closed or not self._events:
                    break
                event = self._events.popleft()
            yield event
        if not self._is_closed:
            self.result()

    def result(self) -> Result:
        return self._result.result()

    def close(self) -> None:
        self._is_closed = True
        self._put(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """Iterate for the events. `await result()` waits for the run, which has a task of its own."""

    def __init__(self, start: Start) -> None:
        import asyncio

        loop, self._is_closed = asyncio.get_running_loop(), False
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self._task = loop.create_task(
            wait(start(lambda event: loop.call_soon_threadsafe(self._put, event)))
        )
        self._task.add_done_callback(lambda _: self._put(None))

    def _put(self, event: Event | None) -> None:
        if not self._is_closed:
            self._events.put_nowait(event)

    async def __aiter__(self) -> AsyncIterator[Event]:
        while not self._is_closed and (event := await self._events.get()):
            yield event
        if not self._is_closed:
            self.close()
            await self.result()

    async def result(self) -> Result:
        import asyncio

        return await asyncio.shield(self._task)

    def close(self) -> None:
        self._put(None)
        self._is_closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
