"""Calls the schema's functions, and sends a call again when its connection is lost."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from time import monotonic, sleep
from typing import Any

import psycopg
from psycopg import Connection, errors
from psycopg.pq.abc import PGresult
from psycopg_pool import ConnectionPool

from perdure.errors import PerdureError, StorageError
from perdure.log.postgres import schema
from perdure.log.postgres.address import Address
from perdure.log.postgres.wire import execute

_LOST = ("08", "57P")  # SQLSTATE: the connection broke, or the server is going down or coming up
_RACED = ("40001", "40P01")
_DROPPED = (errors.InvalidSchemaName, errors.UndefinedFunction, errors.UndefinedTable)

# Pools inherited through fork. Closing one would hang up on the parent.
_inherited: list[ConnectionPool] = []


class Database:
    def __init__(self, address: Address) -> None:
        self.settings, self.where = address.settings, address.shown
        self._options: dict[str, Any] = address.parameters | {"autocommit": True}
        self._pool: ConnectionPool | None = None
        self._mutex = threading.Lock()
        self._was_reached = self._is_installed = False

    def read(self, function: str, *arguments: Any) -> PGresult | None:
        """None if the store has not been created."""
        return self._call(function, arguments, False, self.settings.retry_seconds)[0]

    def value(self, function: str, *arguments: Any) -> bytes | None:
        result = self.read(function, *arguments)
        return result.get_value(0, 0) if result else None

    def write(self, function: str, *arguments: Any) -> tuple[bytes | None, bool]:
        """The function's answer, and whether the server may have got the call more than once."""
        result, resent = self._call(function, arguments, True, self.settings.retry_seconds)
        assert result
        return result.get_value(0, 0), resent

    def attempt(self, function: str, *arguments: Any) -> None:
        """For calls whose loss does no harm: waits for no absent server, and never fails."""
        with suppress(PerdureError):
            self._call(function, arguments, False, 0)

    def _call(
        self, function: str, arguments: Sequence[Any], creates: bool, patience: float
    ) -> tuple[PGresult | None, bool]:
        sql = _statement(self.settings.schema, function, len(arguments))
        failures, deadline, resent = 0, 0.0, False
        while True:
            try:
                return self._send(sql, arguments, creates), resent
            except psycopg.Error as error:
                lost = _is_lost(error)
                resent |= lost
                deadline = deadline or monotonic() + patience
                if isinstance(error, _DROPPED) and self._is_installed:
                    self._is_installed = False
                passes = error.sqlstate in _RACED or (lost and self._was_reached)
                if not (passes or isinstance(error, _DROPPED)) or (
                    failures and (not passes or monotonic() >= deadline)
                ):
                    message = self._explained(error, resent and creates)
                    break
            sleep(min(0.002 * failures**2, 0.5))
            failures += 1
        raise StorageError(message)  # out here it has no context, which would hold the password

    def _send(self, sql: bytes, arguments: Sequence[Any], creates: bool) -> PGresult | None:
        pool = self._pool or self._open()
        connection = None
        try:
            connection = pool.getconn()
            if not self._is_installed:
                if not schema.is_installed(connection, self.settings.schema, self.where):
                    if not creates:
                        return None
                    schema.install(connection, self.settings.schema, self.where)
                self._is_installed = True
            return execute(connection, sql, arguments)
        except BaseException as error:
            # When one connection is lost, the others most likely are too. An interrupted one
            # may be in the middle of a message.
            if not isinstance(error, Exception) or _is_lost(error):
                self._discard(pool)
            raise
        finally:
            if connection:
                pool.putconn(connection)

    def _open(self) -> ConnectionPool:
        # The pool connects in the background, where nobody would learn why it cannot.
        Connection.connect(**self._options).close()
        with self._mutex:
            self._was_reached = True
            if self._pool is None:
                size = int(self.settings.pool_size)
                self._pool = ConnectionPool(
                    kwargs=self._options, min_size=1, max_size=size, num_workers=1, open=True
                )
                self._closer = weakref.finalize(self, self._pool.close)
                self._is_installed = False  # it may have been upgraded or restored meanwhile
            return self._pool

    def _discard(self, pool: ConnectionPool) -> None:
        with self._mutex:
            if self._pool is pool:
                self._pool = None
                self._closer.detach()
        pool.close()

    def close(self) -> None:
        if pool := self._pool:
            self._discard(pool)

    def forked(self) -> None:
        self._mutex = threading.Lock()
        if self._pool:
            self._closer.detach()
            _inherited.append(self._pool)
            self._pool = None

    def _explained(self, error: psycopg.Error, in_doubt: bool) -> str:
        cause = error.diag.message_primary or " ".join(str(error).split())
        if isinstance(error, errors.InsufficientPrivilege):
            return (
                f"A privilege is missing on {self.where}: {cause}. The first write needs CREATE on "
                f"the database, or on the schema {self.settings.schema} if that exists. Later ones "
                "need USAGE on the schema and its sequences, and SELECT, INSERT, UPDATE and DELETE "
                "on its tables."
            )
        if not self._was_reached:
            return (
                f"Could not connect to {self.where}: {cause.rstrip('.')}. "
                "Check the URL, and that the server is running."
            )
        doubt = " The write may or may not be there: read before you repeat it." if in_doubt else ""
        return f"Could not use {self.where}: {cause.rstrip('.')}.{doubt}"


def _is_lost(error: Exception) -> bool:
    if not isinstance(error, psycopg.Error):
        return False
    return (
        error.sqlstate is None
        or error.sqlstate.startswith(_LOST)
        or error.diag.severity_nonlocalized == "FATAL"
    )


@cache
def _statement(schema: str, function: str, count: int) -> bytes:
    call = f'"{schema}".{function}({",".join(f"${n + 1}" for n in range(count))})'
    return (f"select * from {call}" if function == "read" else f"select {call}").encode()
