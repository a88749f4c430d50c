"""Statements in PostgreSQL's binary format. A cursor would cost as much as the append itself."""

from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from operator import methodcaller
from os import urandom
from struct import Struct
from threading import get_ident, main_thread
from typing import Any

from psycopg import Connection, errors, generators
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

_bigint = Struct("!q").pack
_sized_bigint = Struct("!iq").pack
_array_header = Struct("!5i").pack
_BYTEA, _BIGINT = 17, 20
_FAILED = ExecStatus.FATAL_ERROR


# Any text as bytes that sort as the text does.
utf8: Callable[[str], bytes] = methodcaller("encode", "utf-8", "surrogatepass")


def ref_for(*names: str) -> bytes:
    return blake2b(ascii(names).encode(), digest_size=16).digest()


def new_token() -> int:
    return int.from_bytes(urandom(8)) >> 1


def is_interruptible() -> bool:
    """Whether Ctrl-C can reach this thread."""
    return get_ident() == main_thread().ident


def bytea_array(items: Sequence[bytes]) -> bytes:
    parts = [_array_header(1, 0, _BYTEA, len(items), 1)]
    for item in items:
        parts += len(item).to_bytes(4), item
    return b"".join(parts)


def bigint_array(items: Sequence[int]) -> bytes:
    header = _array_header(1, 0, _BIGINT, len(items), 1)
    return header + b"".join([_sized_bigint(8, item) for item in items])


_ENCODERS: dict[type, Callable[[Any], bytes] | None] = {
    str: utf8,
    int: _bigint,
    bool: bool.to_bytes,
    bytes: None,
    type(None): None,
}


class Wire(Connection[Any]):
    """A connection on which each statement is one round trip."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._names: dict[bytes, bytes] = {}

    @cached_property
    def is_direct(self) -> bool:
        """A pooler greets its clients with a made-up process id."""
        pid = self.script("select pg_backend_pid()").get_value(0, 0)
        return pid == b"%d" % self.pgconn.backend_pid

    def script(self, sql: str) -> PGresult:
        """Any number of statements as one transaction. The last one's rows come back as text."""
        self.pgconn.send_query(sql.encode())
        return self._result()

    def call(self, sql: bytes, arguments: Sequence[Any]) -> PGresult:
        values: list[Any] = [
            encode(each) if (encode := _ENCODERS[type(each)]) else each for each in arguments
        ]
        pgconn, binary = self.pgconn, [1] * len(values)
        if not self.is_direct:  # a transaction pooler would lose a prepared statement
            pgconn.send_query_params(sql, values, None, binary, 1)
            return self._result()
        name = self._names.get(sql) or self._prepare(sql)
        if not is_interruptible():  # libpq's own wait gives up the interpreter's lock only once
            return _checked(pgconn.exec_prepared(name, values, binary, 1))
        pgconn.send_query_prepared(name, values, binary, 1)
        return self._result()

    def _prepare(self, sql: bytes) -> bytes:
        name = b"perdure_%d" % len(self._names)
        self.pgconn.send_prepare(name, sql)
        self._result()
        self._names[sql] = name
        return name

    def _result(self) -> PGresult:
        results: list[PGresult] = self.wait(generators.execute(self.pgconn))
        for result in results:  # an error in the commit comes after the rows
            _checked(result)
        return results[-1]


def _checked(result: PGresult) -> PGresult:
    if result.status == _FAILED:
        raise errors.error_from_result(result)
    return result


def column(result: PGresult, index: int = 0, first: int = 0) -> list[Any]:
    value = result.get_value
    return [value(row, index) for row in range(first, result.ntuples)]
