"""A store's connections, each opened when a call finds all the others busy.

psycopg's pool would cost a fifth of an append, and would connect in the background, where nobody
learns why it cannot.
"""

import threading
import weakref
from collections import deque
from queue import SimpleQueue
from typing import Any

from psycopg import OperationalError

from perdure.log.postgres.wire import Wire


class Connections:
    def __init__(self, options: dict[str, Any], size: int) -> None:
        self._options, self._room = options, size - 1
        self._free = [Wire.connect(**options)]
        # Served in order, or busy threads could starve the one that renews leases.
        self._waiting: deque[SimpleQueue[Wire | None]] = deque()
        self._mutex = threading.Lock()
        self._is_open = True
        self._closer = weakref.finalize(self, _close, self._free, self._waiting, self._mutex)
        self.is_installed = False  # asked anew after a break: it may have been restored meanwhile

    def take(self, *, may_open: bool = True) -> Wire:
        with self._mutex:
            if self._free:
                return self._free.pop()  # the last one used has the warmest server process
            if not self._is_open:
                raise OperationalError("the connection was closed")
            if opens := may_open and self._room > 0:
                self._room -= 1
            else:
                self._waiting.append(handed := SimpleQueue[Wire | None]())
        return self._open() if opens else handed.get() or self.take()

    def _open(self) -> Wire:
        try:
            return Wire.connect(**self._options)
        except OperationalError:  # the server may be full, and those that are open can serve
            with self._mutex:
                self._room += 1
        return self.take(may_open=False)

    def give(self, wire: Wire) -> None:
        with self._mutex:
            if self._waiting:
                self._waiting.popleft().put(wire)
            elif self._is_open:
                self._free.append(wire)
            else:
                wire.close()

    def close(self) -> None:
        """Those in use are closed when they are given back."""
        self._is_open = False
        self._closer()

    def abandon(self) -> None:
        """In a forked child, where closing would hang up on the parent."""
        self._closer.detach()
        _inherited.append(self)


_inherited: list[Connections] = []


def _close(
    free: list[Wire], waiting: deque[SimpleQueue[Wire | None]], mutex: threading.Lock
) -> None:
    with mutex:
        while free:
            free.pop().close()
        while waiting:
            waiting.popleft().put(None)
