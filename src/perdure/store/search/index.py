"""Which records may hold which words: an FTS5 table in memory, kept in one checksummed file.

SQLite never opens the file, so there are no locks or journals, and damage cannot pass for an
answer. The file holds no text: words and ids are hashed with the store's secret.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import BinaryIO
from unicodedata import unidata_version

import msgspec
from xxhash import xxh3_64_digest

from perdure.errors import StorageError
from perdure.log import Position
from perdure.store.search.words import folded, keys_of

LAYOUT = 1  # raise it with any change to what is indexed, or how
MAX_KEYS = 64  # of a query; more would narrow it no further
BYTES_PER_RECORD = 20_000  # saving this much takes as long as indexing a record again
_SEQ_BITS = 32


class Indexed(msgspec.Struct, array_like=True, gc=False):
    """How far one stream has been read."""

    number: int
    stamp: str = ""
    position: Position | None = None
    updated: int = 0


class _Saved(msgspec.Struct, array_like=True):
    streams: dict[str, Indexed]
    count: int
    database: memoryview


class Index:
    def __init__(self, file: BinaryIO | None, secret: bytes) -> None:
        """`file` was opened before any stream was read, so it cannot outlive an erasure."""
        self._file, self._secret = file, secret
        self._mark = self.hashed(f"{LAYOUT} {unidata_version}").encode()
        self._hashed_keys = lru_cache(1 << 16)(self._hash_keys)
        self.database = sqlite3.connect(":memory:")
        self.streams: dict[str, Indexed] = {}
        self._count = self._size = self._work = 0
        if saved := self._load():
            self.database.deserialize(saved.database)
            self.streams, self._count, self._size = saved.streams, saved.count, len(saved.database)
        else:
            self.clear()

    def clear(self) -> None:
        self.streams, self._count, self._size, self._work = {}, 0, 0, 1
        try:
            self.database.executescript(
                "drop table if exists words; vacuum; create virtual table words "
                "using fts5(keys, content='', detail=none, columnsize=0, tokenize=ascii)"
            )
        except sqlite3.OperationalError as error:
            raise StorageError(f"Search needs a Python whose SQLite has FTS5: {error}.") from None

    def hashed(self, text: str) -> str:
        data = text.encode("utf-8", "surrogatepass")
        return blake2b(data, digest_size=12, key=self._secret).hexdigest()

    def _hash_keys(self, chunk: str) -> str:
        return " ".join(map(self._short, set(keys_of(chunk))))

    def _short(self, key: str) -> str:
        return self.hashed(key)[:10]

    def begin(self) -> Indexed:
        self._count += 1
        return Indexed(self._count)

    def add(self, stream: Indexed, texts: Iterable[tuple[int, str]]) -> None:
        base, hashed = stream.number << _SEQ_BITS, self._hashed_keys
        rows = [(base + seq, " ".join(map(hashed, set(folded(t).split())))) for seq, t in texts]
        self.database.executemany("insert into words(rowid, keys) values (?, ?)", rows)
        self._work += len(rows) + 10

    def candidates(self, keys: Iterable[str]) -> tuple[set[int], str]:
        """The numbers of the streams that may match, and the query to pass to `records`."""
        query = " ".join(f'"{self._short(key)}"' for key in sorted(keys, key=len)[-MAX_KEYS:])
        sql = f"select distinct rowid >> {_SEQ_BITS} from words where words match ?"
        return {number for (number,) in self.database.execute(sql, [query])}, query

    def records(self, stream: Indexed, query: str) -> Iterator[int]:
        """The numbers of its records that may match, newest first."""
        base = stream.number << _SEQ_BITS
        sql = "select rowid from words(?) where rowid >= ? and rowid < ? order by rowid desc"
        for (rowid,) in self.database.execute(sql, [query, base, base + (1 << _SEQ_BITS)]):
            yield rowid - base

    def _load(self) -> _Saved | None:
        with suppress(OSError, msgspec.DecodeError):
            data = memoryview(self._file.read() if self._file else b"")
            head, body = data[: len(self._mark) + 8], data[len(self._mark) + 8 :]
            if head == self._mark + xxh3_64_digest(body):
                return msgspec.msgpack.decode(body, type=_Saved)
        return None

    def save(self) -> None:
        """Only once that is cheaper than reading the new records again each time."""
        self.database.commit()
        if self._file and self._work * BYTES_PER_RECORD > self._size:
            database = memoryview(self.database.serialize())
            body = msgspec.msgpack.encode(_Saved(self.streams, self._count, database))
            with suppress(OSError):
                self._file.seek(0)
                self._file.write(self._mark + xxh3_64_digest(body))
                self._file.write(body)
                self._file.truncate()
