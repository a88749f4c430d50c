"""Cancels work that its event loop will never finish, so that it lets go of its leases.

Left to the garbage collector it would end inside some other lock, or never.
"""

import threading
from contextlib import suppress
from contextvars import Context
from inspect import GEN_CLOSED, getgeneratorstate
from time import sleep
from typing import TYPE_CHECKING, Any

from perdure.waiting import threads
from perdure.waiting.jobs import Work

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

POLL_SECONDS = 0.05


class Lookout:
    """It also keeps each task alive, which an event loop does not."""

    def __init__(self) -> None:
        # Each with its context, its loop and its task. No loop means that nobody waits for it.
        self._unfinished: dict[Work[Any], tuple[Context, AbstractEventLoop | None, object]] = {}
        self._reset()
        threads.after_fork(self._reset)

    def _reset(self) -> None:
        self._mutex, self._is_polling = threading.Lock(), False

    def add(self, work: Work[Any], context: Context) -> None:
        import asyncio

        with self._mutex:
            self._unfinished[work] = context, asyncio.get_running_loop(), asyncio.current_task()
            if not self._is_polling:
                threads.calls.submit(self._poll)
                self._is_polling = True

    def leave(self, work: Work[Any], context: Context) -> None:
        """Nobody waits for it any more, though Ctrl-C may have left it unfinished."""
        if has_ended(work):
            self._unfinished.pop(work, None)
        else:
            self._unfinished[work] = context, None, None

    def _poll(self) -> None:
        while True:
            sleep(POLL_SECONDS * (1 + len(self._unfinished) / 250))
            self._cancel_stranded()
            with self._mutex:
                if not self._unfinished:
                    self._is_polling = False
                    return

    def _cancel_stranded(self) -> None:
        """Oldest first, so that a workflow stops before its steps, as when it is cancelled."""
        from asyncio import CancelledError

        for work, (context, loop, _) in self._unfinished.copy().items():
            if loop is None or loop.is_closed():
                with suppress(BaseException):  # nobody is left to tell
                    context.run(work.throw, CancelledError())
                self.leave(work, context)


def has_ended(work: Work[Any]) -> bool:
    return getgeneratorstate(work) == GEN_CLOSED


lookout = Lookout()
