"""Calls the schema's functions, and sends a call again when its connection is lost."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from time import monotonic, sleep
from typing import Any

import psycopg
from psycopg import errors
from psycopg.pq.abc import PGresult

from perdure.errors import PerdureError, StorageError
from perdure.log.postgres import schema
from perdure.log.postgres.address import Address
from perdure.log.postgres.connections import Connections

_LOST = ("08", "57P")  # SQLSTATE: the connection broke, or the server is going down or coming up
_RACED = ("40001", "40P01")
_DROPPED = (errors.InvalidSchemaName, errors.UndefinedFunction, errors.UndefinedTable)


class Database:
    def __init__(self, address: Address) -> None:
        self.settings, self.where = address.settings, address.shown
        self._options: dict[str, Any] = address.parameters | {"autocommit": True}
        self._connections: Connections | None = None
        self._mutex = threading.Lock()
        self._was_reached = False

    def read(self, function: str, *arguments: Any) -> PGresult | None:
        """None if the store has not been created."""
        return self._call(function, arguments, False, self.settings.retry_seconds)[0]

    def value(self, function: str, *arguments: Any) -> bytes | None:
        result = self.read(function, *arguments)
        return result.get_value(0, 0) if result else None

    def write(
        self, function: str, *arguments: Any, resent: bool = False
    ) -> tuple[bytes | None, bool]:
        """The function's answer, and whether the server may have got the call more than once."""
        result, resent = self._call(function, arguments, True, self.settings.retry_seconds, resent)
        assert result
        return result.get_value(0, 0), resent

    def write_together(
        self, function: str, calls: Sequence[Sequence[Any]]
    ) -> tuple[list[bytes | None], bool]:
        """Try once. Returns each answer, or else none and whether they may have landed anyway.

        The calls run in the order of their first arguments, so that their locks cannot deadlock.
        """
        order = sorted(range(len(calls)), key=lambda index: calls[index][0])
        sql = _statement(self.settings.schema, function, len(calls[0]), len(calls))
        try:
            result = self._send(sql, [each for index in order for each in calls[index]], True)
        except (psycopg.Error, PerdureError) as error:
            return [], _is_lost(error)
        assert result
        return [result.get_value(0, order.index(index)) for index in range(len(calls))], False

    def attempt(self, function: str, *arguments: Any) -> None:
        """For calls whose loss does no harm: waits for no absent server, and never fails."""
        with suppress(PerdureError):
            self._call(function, arguments, False, 0)

    def _call(
        self,
        function: str,
        arguments: Sequence[Any],
        creates: bool,
        patience: float,
        resent: bool = False,
    ) -> tuple[PGresult | None, bool]:
        sql = _statement(self.settings.schema, function, len(arguments))
        failures, deadline = 0, 0.0
        while True:
            try:
                return self._send(sql, arguments, creates), resent
            except psycopg.Error as error:
                resent |= _is_lost(error)
                deadline = deadline or monotonic() + patience
                if not self._may_pass(error, failures) or (failures and monotonic() >= deadline):
                    message = self._explained(error, resent and creates)
                    break
            sleep(min(0.002 * failures**2, 0.5))
            failures += 1
        raise StorageError(message)  # out here it has no context, which would hold the password

    def _may_pass(self, error: psycopg.Error, failures: int) -> bool:
        if isinstance(error, _DROPPED):
            return not failures
        return error.sqlstate in _RACED or (_is_lost(error) and self._was_reached)

    def _send(self, sql: bytes, arguments: Sequence[Any], creates: bool) -> PGresult | None:
        connections, wire = self._connections or self._connect(), None
        try:
            wire = connections.take()
            if not connections.is_installed:
                if not schema.is_installed(wire, self.settings.schema, self.where):
                    if not creates:
                        return None
                    schema.install(wire, self.settings.schema, self.where)
                connections.is_installed = True
            return wire.call(sql, arguments)
        except BaseException as error:
            if isinstance(error, _DROPPED):
                connections.is_installed = False
            elif not isinstance(error, PerdureError | psycopg.Error) or _is_lost(error):
                # When one connection is lost, the others most likely are too. One that was
                # interrupted may be in the middle of a message.
                self._discard(connections)
            raise
        finally:
            if wire:
                connections.give(wire)

    def _connect(self) -> Connections:
        fresh = Connections(self._options, int(self.settings.pool_size))
        with self._mutex:
            self._was_reached = True
            self._connections = chosen = self._connections or fresh
        if chosen is not fresh:
            fresh.close()
        return chosen

    def _discard(self, connections: Connections) -> None:
        with self._mutex:
            if self._connections is connections:
                self._connections = None
        connections.close()

    def close(self) -> None:
        if connections := self._connections:
            self._discard(connections)

    def forked(self) -> None:
        if self._connections:
            self._connections.abandon()
        self._connections, self._mutex = None, threading.Lock()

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


def _is_lost(error: BaseException) -> bool:
    if not isinstance(error, psycopg.Error):
        return False
    return (
        error.sqlstate is None
        or error.sqlstate.startswith(_LOST)
        or error.diag.severity_nonlocalized == "FATAL"
    )


@cache
def _statement(schema: str, function: str, count: int, times: int = 1) -> bytes:
    numbers = (range(n * count + 1, (n + 1) * count + 1) for n in range(times))
    call = ",".join(f'"{schema}".{function}({",".join(f"${n}" for n in each)})' for each in numbers)
    return (f"select * from {call}" if function == "read" else f"select {call}").encode()
