"""Statements in PostgreSQL's binary format. A cursor would cost as much as the append itself."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from os import urandom
from struct import Struct
from typing import Any

from psycopg import Connection, errors, generators
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

_bigint = Struct("!q").pack
_sized_bigint = Struct("!iq").pack
_array_header = Struct("!5i").pack
_BYTEA, _BIGINT = 17, 20


def utf8(text: str) -> bytes:
    """Any text as bytes that sort as the text does."""
    return text.encode("utf-8", "surrogatepass")


def ref_for(*names: str) -> bytes:
    return blake2b(ascii(names).encode(), digest_size=16).digest()


def new_token() -> int:
    return int.from_bytes(urandom(8)) >> 1


def bytea_array(items: Sequence[bytes]) -> bytes:
    parts = [_array_header(1, 0, _BYTEA, len(items), 1)]
    for item in items:
        parts += len(item).to_bytes(4), item
    return b"".join(parts)


def bigint_array(items: Sequence[int]) -> bytes:
    header = _array_header(1, 0, _BIGINT, len(items), 1)
    return header + b"".join([_sized_bigint(8, item) for item in items])


_ENCODERS: dict[type, Callable[[Any], bytes | None]] = {
    bytes: bytes,
    str: utf8,
    int: _bigint,
    bool: bool.to_bytes,
    type(None): lambda _: None,
}


def execute(connection: Connection[Any], sql: bytes, arguments: Sequence[Any] | None) -> PGresult:
    """One round trip. With no `arguments`, `sql` may be a script, run as one transaction.

    Nothing is prepared under a name, which a transaction pooler would lose.
    """
    pgconn = connection.pgconn
    if arguments is None:
        pgconn.send_query(sql)
    else:
        values = [_ENCODERS[type(argument)](argument) for argument in arguments]
        pgconn.send_query_params(sql, values, None, [1] * len(values), 1)
    # An error in the commit comes after the rows.
    results: list[PGresult] = connection.wait(generators.execute(pgconn))
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise errors.error_from_result(result)
    return results[-1]


def column(result: PGresult, index: int = 0, first: int = 0) -> list[Any]:
    value = result.get_value
    return [value(row, index) for row in range(first, result.ntuples)]
