"""A store as a schema."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

from psycopg.pq.abc import PGresult
from xxhash import xxh3_128_hexdigest

from perdure import plain
from perdure.log.contract import Kind, Position, Query, Stream, Summary
from perdure.log.files.disk import Disk
from perdure.log.listing import select
from perdure.log.log import Log
from perdure.log.postgres.address import Address
from perdure.log.postgres.batches import Batches
from perdure.log.postgres.database import Database
from perdure.log.postgres.leases import Leases
from perdure.log.postgres.stream import END, PostgresStream
from perdure.log.postgres.wire import bytea_array, column, utf8


class PostgresLog(Log):
    """Connects when it is first used."""

    def __init__(self, url: str) -> None:
        self._database = Database(Address(url))
        self._leases = Leases(self._database)
        self._batches = Batches(self._database)
        self.location = self._database.where
        super().__init__()

    def stream(self, kind: Kind[Any], id: str) -> PostgresStream:
        return PostgresStream(self._database, self._leases, self._batches, kind, id)

    def summaries(self, kind: Kind[Any], query: Query) -> list[Summary]:
        """The server narrows by metadata as far as bytes can tell, and the rest is done here."""
        fragments = [
            plain.encode({key: value})[1:-1]
            for key, value in query.metadata.items()
            if isinstance(value, str) and (key + value).isascii() and (key + value).isprintable()
        ]
        filters = (
            *(kind.name, utf8(query.prefix), bytea_array([*map(utf8, query.statuses)])),
            *(bytea_array(fragments), int(query.since)),
        )
        limit = END if query.limit is None else min(query.limit, END)
        found: list[Summary] = []
        after, size = query.after, limit
        while len(found) < limit:
            start = (after[0], utf8(after[1])) if after else (None, None)
            page = _summaries(self._database.read("summaries", *filters, *start, size))
            found += select(page, Query(metadata=query.metadata))
            if len(page) < size:
                break
            after, size = (page[-1].updated, page[-1].id), 8 * size
        return found[:limit]

    def due(self, kind: Kind[Any], now: int) -> list[Summary]:
        return _summaries(self._database.read("due", kind.name, min(int(now), END)))

    def moved(self, seen: Sequence[tuple[Stream, Position | None]]) -> list[bool]:
        refs = [cast(PostgresStream, stream).ref for stream, _ in seen]
        rows = self._database.read("ends", bytea_array(refs))
        ends = column(rows) if rows else [None] * len(refs)
        return [
            end != (at and f"{at.generation} {at.seq} {at.checksum}".encode())
            for end, (_, at) in zip(ends, seen, strict=True)
        ]

    def exists(self) -> bool:
        return self._database.read("ends", bytea_array([])) is not None

    def stamps(self, kind: Kind[Any]) -> dict[str, str]:
        rows = self._database.read("stamps", kind.name)
        pairs = (
            (row.decode("utf-8", "surrogatepass").split(" ", 1) for row in column(rows))
            if rows
            else ()
        )
        return {id: stamp for stamp, id in pairs}

    def cache_path(self, name: str) -> str | None:
        """No erasure can reach this file, so it may hold only what `cache_secret` has hashed."""
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        store = xxh3_128_hexdigest(utf8(self.location))
        with suppress(OSError):
            os.close(Disk().open_cache(path := os.path.join(home, "perdure", f"{store}.{name}")))
            return path
        return None

    def cache_secret(self) -> bytes:
        """It changes whenever a stream is replaced or deleted."""
        return self._database.value("cache_secret") or os.urandom(16)

    def close(self) -> None:
        super().close()
        self._leases.close()
        self._database.close()

    def forked(self) -> None:
        super().forked()
        self._database.forked()
        self._leases.reset()
        self._batches.reset()


def _summaries(rows: PGresult | None) -> list[Summary]:
    stored = plain.decode(b"[%b]" % b",".join(column(rows))) if rows else []
    return [Summary(**fields) for fields in stored]
