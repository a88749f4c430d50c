"""One connection that is used whenever it is free, and a pool for the calls that find it busy.

A pool alone would cost a fifth of an append, and would connect in the background, where nobody
learns why it cannot.
"""

import threading
import weakref
from contextlib import suppress
from typing import Any

from psycopg_pool import ConnectionPool, PoolTimeout

from perdure.log.postgres.wire import Wire

PATIENCE_SECONDS = 0.25  # for the pool, which a full server may leave empty


class Connections:
    def __init__(self, options: dict[str, Any], size: int) -> None:
        self._first = Wire.connect(**options)
        self._free = [self._first]
        self._pool = ConnectionPool(
            connection_class=Wire,
            kwargs=options,
            min_size=0,
            max_size=size - 1,
            num_workers=1,
            open=False,
        )
        self._mutex, self._is_open = threading.Lock(), True
        self._closer = weakref.finalize(self, _close, self._pool, self._free, self._mutex)
        self.is_installed = False  # asked anew after a break: it may have been restored meanwhile

    def take(self) -> Wire:
        while True:
            with self._mutex:
                if self._free:
                    return self._free.pop()
                if self._pool.closed and self._is_open:
                    self._pool.open()
            with suppress(PoolTimeout):
                return self._pool.getconn(PATIENCE_SECONDS)

    def give(self, wire: Wire) -> None:
        if wire is not self._first:
            return self._pool.putconn(wire)
        with self._mutex:
            if self._is_open:
                return self._free.append(wire)
        return wire.close()

    def close(self) -> None:
        """Those in use are closed when they are given back."""
        self._is_open = False
        self._closer()

    def abandon(self) -> None:
        """In a forked child, where closing would hang up on the parent."""
        self._closer.detach()
        _inherited.append(self)


_inherited: list[Connections] = []


def _close(pool: ConnectionPool[Wire], free: list[Wire], mutex: threading.Lock) -> None:
    with mutex:
        while free:
            free.pop().close()
    pool.close()
