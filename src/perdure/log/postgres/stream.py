"""One stream as rows. Its half of each operation is a function in sql/."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from threading import get_ident
from time import sleep
from typing import Any, TypeVar

import msgspec
from psycopg.pq.abc import PGresult
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from perdure import plain
from perdure.errors import BusyError, InvalidValueError, StorageError
from perdure.log import lines
from perdure.log.contract import Commit, Key, Kind, Lease, Moved, Position, Stream
from perdure.log.listing import summary_of
from perdure.log.postgres.batches import Batches
from perdure.log.postgres.database import Database
from perdure.log.postgres.leases import Leases, PostgresLease
from perdure.log.postgres.wire import bigint_array, bytea_array, column, new_token, ref_for, utf8

T = TypeVar("T")

PART_BYTES = 1 << 20
PART_KEYS = 50_000
MAX_COMMIT_BYTES = 900 << 20  # the server takes no message of a gigabyte
TURN_MS = 2000
END = 2**63 - 1

_decode_checkpoint = msgspec.msgpack.Decoder(tuple[Position, bytes]).decode


class Page(msgspec.Struct):
    number: bytes
    end: Position
    lines: list[bytes]
    reached: int  # the number of the last row read


class PostgresStream(Stream):
    def __init__(
        self, database: Database, leases: Leases, batches: Batches, kind: Kind[Any], id: str
    ) -> None:
        self._database, self._leases, self._batches = database, leases, batches
        self.kind, self.id = kind, id
        self.where = f"{kind.name}/{id!r} in {database.where}"
        self.ref = ref_for(kind.name, id)
        self._turns: dict[int, int | None] = {}  # by thread; None once an append has ended it
        self._opened: dict[int, tuple[Page | None]] = {}  # by thread; see `load_checkpoint`

    # Reading

    def catch_up(
        self, after: Position | None, take: Callable[[list[bytes]], None]
    ) -> Position | None:
        seq = after.seq + 1 if after else 0
        opened = self._opened.pop(get_ident(), None)
        page = opened[0] if opened and not after else self._read(after, seq, END, PART_BYTES)
        if page is None:
            return None
        end = page.end
        while seq <= end.seq:
            take(self._checked(page.lines, seq))
            seq += len(page.lines)
            if seq <= end.seq:
                page = self._read_at(end, seq, end.seq, PART_BYTES)
        return end

    def page(self, at: Position, seq: int, size: int, *, backwards: bool = False) -> list[bytes]:
        last = seq if size <= 0 else 0 if backwards else at.seq
        found = self._read_at(at, seq, last, size).lines
        if backwards and found:
            return self._checked(found[::-1], seq - len(found) + 1)
        return self._checked(found, seq)

    def raw_lines(self) -> Iterator[bytes]:
        first = page = self._read(None, 0, END, PART_BYTES)
        while first and page and page.lines:
            yield from page.lines
            if page.reached >= first.end.seq:
                return
            page = self._read(None, page.reached + 1, first.end.seq, PART_BYTES)
            if page is None or page.number != first.number:
                raise self._replaced()

    def stamp(self) -> str | None:
        page = self._read(None, END, END, 0)
        return f"{int.from_bytes(page.number)}:{page.end.seq}" if page else None

    def find(self, at: Position, key: str) -> list[int]:
        found = self._database.value("find", self.ref, at.generation, at.seq, _hashed(key))
        if found is None:
            raise self._replaced()
        return list(map(int, found.split()))

    def _read(self, at: Position | None, first: int, last: int, size: int) -> Page | None:
        place = (at.generation, at.seq, at.checksum) if at else (None, None, None)
        page = _page_in(self._database.read("read", self.ref, *place, first, last, size, False))
        if at and page is None:
            raise self._replaced()
        return page

    def _read_at(self, at: Position, first: int, last: int, size: int) -> Page:
        page = self._read(at, first, last, size)
        assert page
        return page

    def _checked(self, page: list[bytes], first: int) -> list[bytes]:
        if page and lines.are_intact(page) and lines.are_numbered(page, first):
            return page
        seq = first
        for line in page:
            frame = lines.frame_of(line)
            if frame is None or not lines.are_intact([line]):
                if seq == 0:
                    lines.read_header(line, self.where)  # a newer format is not damage
                detail = "this line does not match its checksum"
                raise lines.damaged(self.where, seq + 1, "checksum_mismatch", detail)
            if frame.seq != seq:
                break
            seq += 1
        raise lines.damaged(self.where, seq + 1, "non_consecutive_seq", "a row is missing here")

    def _replaced(self) -> Moved:
        return Moved(f"{self.where} was replaced or deleted while in use. Try again.")

    # Writing

    def append(self, at: Position, commit: Commit, lease: Lease | None) -> Position:
        packed, thread = list(commit.lines), get_ident()
        if (size := sum(map(len, packed))) > MAX_COMMIT_BYTES:
            raise InvalidValueError(
                "One commit to PostgreSQL cannot be over 900 MiB. Write it in several.",
                code="too_large",
            )
        checksum = lines.checksum_of(packed[-1])
        call = (
            *(self.ref, at.generation, at.seq, at.checksum, self._turns.get(thread)),
            *self._fencing(lease),
            *_rows(new_token(), packed, commit.keys),
            *_ending(checksum, commit),
        )
        answer, resent = self._batches.append(call, alone=size > PART_BYTES)
        if answer == b"wait":
            for _ in _pauses():
                answer, again = self._database.write("append", *call)
                resent |= again
                if answer != b"wait":
                    break
        if answer == b"replaced" and resent:  # to decide again could do it twice
            raise StorageError(
                f"The connection was lost during a write to {self.where}, which was then replaced "
                "or deleted. The write may or may not be there: read before you repeat it."
            )
        self._accept(answer)
        if thread in self._turns:
            self._turns[thread] = None
        return Position(at.generation, at.seq + len(packed), checksum)

    def create(self, commit: Commit, lease: Lease | None) -> Position:
        return self._publish(commit, lease, None, True)

    def replace(self, stamp: str, commit: Commit | None, *, keep: bool = False) -> None:
        if commit:
            self._publish(commit, None, stamp, keep)
            return
        answer, resent = self._database.write("remove", self.ref, stamp, keep)
        if not (resent and answer == b"replaced"):
            self._accept(answer)

    def _publish(
        self, commit: Commit, lease: Lease | None, stamp: str | None, keep: bool
    ) -> Position:
        """Stage all but the last part, so that no transaction waits for `commit.lines`."""
        token, generation = new_token(), commit.header["perdure"]["generation"]
        number: int | None = None
        parts = seq = size = 0
        part: list[bytes] = []

        def stage(packed: Sequence[bytes], keys: Sequence[Key]) -> None:
            nonlocal number, parts
            rows = _rows(token, packed, keys)
            answer, _ = self._database.write("stage", self.ref, number, parts, seq, *rows)
            if answer is None:
                raise Moved(f"{self.where} was written to meanwhile. Try again.")
            number, parts = int.from_bytes(answer), parts + 1

        try:
            for line in commit.lines:
                if size >= PART_BYTES:
                    stage(part, [])
                    seq, size, part = seq + len(part), 0, []
                part.append(line)
                size += len(line)
            keys = list(dict.fromkeys(commit.keys))
            while len(keys) > PART_KEYS:
                stage([], keys[-PART_KEYS:])
                del keys[-PART_KEYS:]
            checksum = lines.checksum_of(part[-1])
            answer, _ = self._database.write(
                "publish",
                *(self.ref, self.kind.name, utf8(self.id), generation, stamp, keep),
                *self._fencing(lease),
                *(number, seq),
                *_rows(token, part, keys),
                *_ending(checksum, commit),
            )
            self._accept(answer)
        except BaseException:
            if number is not None:
                self._database.attempt("unstage", number)
            raise
        return Position(generation, seq + len(part) - 1, checksum)

    def _accept(self, answer: bytes | None) -> None:
        if answer == b"fenced":
            raise self._fenced()
        if answer != b"done":
            raise Moved(f"{self.where} was written to meanwhile. Try again.")

    # Locks

    def check_lease(self, lease: Lease) -> None:
        if self._database.value("is_fenced", *self._fencing(lease)) != b"\0":
            raise self._fenced()

    def _fencing(self, lease: Lease | None) -> tuple[bytes | None, int | None, int | None]:
        if lease is None:
            return None, None, None
        if not isinstance(lease, PostgresLease) or not lease.is_held():
            raise self._fenced()
        return lease.ref, lease.fence, lease.token

    def _fenced(self) -> BusyError:
        return BusyError(
            f"This process no longer holds its lease on {self.where}, and wrote nothing. If it was "
            "paused or cut off for longer than the lease lasts, another has taken over its work."
        )

    def in_turn(self, action: Callable[[], T]) -> T:
        """A mark on the stream that soon lapses, since a lock would stay with a frozen client."""
        thread, token = get_ident(), new_token()
        if thread in self._turns:
            return action()
        for _ in _pauses():
            if self._database.value("take_turn", self.ref, token, TURN_MS) != b"\0":
                break
        self._turns[thread] = token
        try:
            return action()
        finally:
            if self._turns.pop(thread):
                self._database.attempt("end_turn", self.ref, token)

    def lease(self, name: str) -> Lease | None:
        return self._leases.acquire(ref_for(self.kind.name, self.id, name))

    def is_leased(self, name: str) -> bool:
        return self._leases.is_held(ref_for(self.kind.name, self.id, name))

    # The cache

    def load_checkpoint(self) -> tuple[Position, bytes] | None:
        """If there is none, the same call brings what the `catch_up` that follows begins with."""
        rows = self._database.read("read", self.ref, None, None, None, 0, END, PART_BYTES, True)
        if not (rows and rows.ntuples) or rows.get_value(0, 0):
            self._opened[get_ident()] = (_page_in(rows),)
        elif (saved := rows.get_value(0, 1)) and xxh3_64_digest(saved[8:]) == saved[:8]:
            with suppress(msgspec.DecodeError):
                return _decode_checkpoint(saved[8:])
        return None

    def save_checkpoint(self, at: Position, state: bytes) -> None:
        if len(state) <= MAX_COMMIT_BYTES:
            body = msgspec.msgpack.encode((at, state))
            saved = xxh3_64_digest(body) + body
            self._database.attempt("save_checkpoint", self.ref, at.generation, saved)


def _page_in(rows: PGresult | None) -> Page | None:
    if rows is None or not rows.ntuples:
        return None
    head, *found = column(rows, 1)
    generation, seq, checksum = head.decode().split()
    number, reached = rows.get_value(0, 0), rows.get_value(len(found), 0)
    assert number and reached
    return Page(number, Position(generation, int(seq), checksum), found, int.from_bytes(reached))


def _hashed(key: str) -> int:
    return xxh3_64_intdigest(utf8(key)) >> 1


def _rows(token: int, packed: Sequence[bytes], keys: Sequence[Key]) -> tuple[Any, ...]:
    if not keys:
        return token, bytea_array(packed), None, None
    hashes, seqs = zip(*{(_hashed(key), seq) for key, seq in keys}, strict=True)
    return token, bytea_array(packed), bigint_array(hashes), bigint_array(seqs)


def _ending(checksum: str, commit: Commit) -> tuple[Any, ...]:
    summary = summary_of(commit.header, commit.fold)
    due = None if summary.due is None else max(0, min(int(summary.due), END))
    return checksum, summary.status, int(summary.updated), due, plain.encode(summary)


def _pauses() -> Iterator[None]:
    delay = 0.0002
    while True:
        yield
        sleep(delay)
        delay = min(1.3 * delay, 0.01)
