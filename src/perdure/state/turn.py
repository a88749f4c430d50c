"""The right to write a state: a place in this process's queue, and then the log's lease."""

import os
import sys
import threading
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from time import monotonic, sleep

from perdure.errors import BusyError, ConflictError
from perdure.log import Journal, Lease
from perdure.state.fold import StateFold
from perdure.waiting import Bell, Work, pause
from perdure.waiting.threads import after_fork

LEASE = "write"
NEXT = "next"  # one waiting process holds it, to say so and to look more often than the others
# A task started inside a transaction may be awaited there, which is nesting, or may outlive it.
CHILD_PATIENCE_SECONDS = 1
WATCH_SECONDS = 0.1
FIRST_POLL_SECONDS, NEXT_POLL_SECONDS, POLL_SECONDS = 0.0005, 0.003, 0.02

_entered: ContextVar[tuple["Turn", ...]] = ContextVar("perdure_transactions", default=())


class _Queues:
    def __init__(self) -> None:
        self.reset()
        after_fork(self.reset)

    def reset(self) -> None:
        self.pid = os.getpid()
        self.mutex = threading.RLock()  # the garbage collector may end a transaction anywhere
        self.waiting: dict[str, deque[Turn]] = {}  # the first of each has its turn
        self.busy: set[str] = set()  # these had a turn at the last look, and should let others in
        self.is_watched = False

    def watch(self) -> None:
        """Keep one callback, or one process's stream of them, from stalling all other writers."""
        while True:
            sleep(WATCH_SECONDS)
            with self.mutex:
                now = monotonic()
                firsts = [queue[0] for queue in list(self.waiting.values()) if queue]
                late = [turn for turn in firsts if turn.expires < now]
                leases = [turn.step_aside() for turn in late]
                self.busy = set(self.waiting)
                is_idle = len(firsts) == 0
                self.is_watched = not is_idle
            for lease in filter(None, leases):
                lease.release()
            if is_idle:
                return


_queues = _Queues()


def _current_task() -> object:
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop() and asyncio.current_task()


class Turn:
    """Make it on the caller's own thread or task, where nesting can be seen."""

    def __init__(self, journal: Journal[StateFold], timeout: float) -> None:
        self._journal, self._where = journal, journal.stream.where
        self._timeout = self._left = timeout
        self._pid = _queues.pid  # a forked child is not inside its parent's transactions
        self._queue: deque[Turn] | None = None
        self._bell: Bell | None = None
        self._parent: Turn | None = None
        self._task: object = None
        self._next: Lease | None = None
        self.lease: Lease | None = None
        self.is_open, self.expires = False, inf
        for outer in _entered.get():
            if outer.is_open and outer._where == self._where and outer._pid == _queues.pid:
                if outer._task is None or outer._task is _current_task():
                    raise self._nested()
                self._parent, self._left = outer, min(timeout, CHILD_PATIENCE_SECONDS)

    def enter(self, *, in_task: bool = False) -> None:
        """Mark the current context as being inside this turn."""
        self.is_open, self._task = True, _current_task() if in_task else None
        _entered.set((*[outer for outer in _entered.get() if outer.is_open], self))

    def take(self) -> Work[None]:
        """Call `leave` afterwards, whatever happens."""
        began = monotonic()
        with _queues.mutex:
            queue = self._queue = _queues.waiting.setdefault(self._where, deque())
            bell = self._bell = Bell() if queue else None
            queue.append(self)
        if bell:
            yield from pause(self._left, bell)
        if self._parent and not self._parent.is_open:  # so this is no nesting after all
            self._left = self._timeout
            if bell:
                yield from pause(began + self._left - monotonic(), bell)
        if queue[0] is self:
            if self._where in _queues.busy and self._is_awaited():
                yield from self._await_lease(POLL_SECONDS, began + self._left)
            elif lease := self._journal.stream.lease(LEASE):
                self.lease = lease
            else:
                yield from self._await_lease(FIRST_POLL_SECONDS, began + self._left)
        self._left -= monotonic() - began
        if self.lease is None:
            if self._parent and self._parent.is_open:
                raise self._nested()
            raise BusyError(
                f"Other transactions kept {self._where} busy for {self._timeout:g} s, and nothing "
                "was changed. Try again, allow a longer timeout, or make transactions shorter."
            )

    def _is_awaited(self) -> bool:
        _queues.busy.discard(self._where)
        return self._journal.stream.is_leased(NEXT)

    def _await_lease(self, delay: float, deadline: float) -> Work[None]:
        """Everyone goes on trying, so a frozen holder of `NEXT` stops nobody."""
        stream = self._journal.stream
        while self.lease is None:
            self._next = self._next or stream.lease(NEXT)
            delay = min(delay, NEXT_POLL_SECONDS if self._next else POLL_SECONDS)
            yield from pause(min(delay, deadline - monotonic()))
            self.lease, delay = stream.lease(LEASE), 2 * delay
            if monotonic() >= deadline:
                break
        self._leave_line()

    def _leave_line(self) -> None:
        if self._next:
            self._next.release()
            self._next = None

    def limit(self, seconds: float) -> None:
        with _queues.mutex:
            self.expires = monotonic() + seconds
            if not _queues.is_watched:
                watch = threading.Thread(target=_queues.watch, name="perdure-turns", daemon=True)
                with suppress(RuntimeError):  # no thread can start while Python exits
                    watch.start()
                    _queues.is_watched = True

    def keep(self) -> bool:
        """Lift the limit. False means that it had run out, and the turn must be taken again."""
        with _queues.mutex:
            self.expires = inf
            return self.lease is not None

    def leave(self) -> None:
        """Harmless to repeat."""
        self.is_open = False
        if lease := self.lease:
            lease.release()
        self._leave_line()
        with _queues.mutex:
            self.step_aside()

    def step_aside(self) -> Lease | None:
        """With the queues locked. Returns the lease, for the caller to release."""
        queue, lease = self._queue, self.lease
        if queue is not None and queue is _queues.waiting.get(self._where):  # not so after a fork
            if self in queue:  # each line may be the one at which Ctrl-C struck before
                queue.remove(self)
            if not queue:
                del _queues.waiting[self._where]
            elif bell := queue[0]._bell:
                bell.ring()
        self._queue, self.lease, self.expires = None, None, inf
        return lease

    def _nested(self) -> ConflictError:
        return ConflictError(
            f"A transaction on {self._where} is already open here, and a nested one would wait "
            "for it forever. Pass the open draft to the code that needs it."
        )
