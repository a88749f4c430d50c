"""One stream as one file: which file is open, who may write, and what the caches may keep."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import time_ns
from typing import TYPE_CHECKING, Any, TypeVar

from perdure.errors import BusyError, PerdureError, StorageError
from perdure.log import lines
from perdure.log.contract import Commit, Fold, Kind, Lease, Moved, Position, Stream
from perdure.log.files.cache import Cache
from perdure.log.files.locks import FileLease, byte_for
from perdure.log.files.names import SUFFIX, name_for
from perdure.log.files.reader import Reader
from perdure.log.files.scan import line_of, scan
from perdure.log.files.shard import Row, stamp_of
from perdure.log.files.turn import Turn
from perdure.log.files.writer import Writer
from perdure.log.listing import summary_of
from perdure.plain import JsonObject

if TYPE_CHECKING:
    from perdure.log.files.log import FileLog

T = TypeVar("T")


class FileStream(Stream):
    def __init__(self, log: "FileLog", kind: Kind[Any], id: str) -> None:
        self.log, self.kind, self.id, self.name = log, kind, id, name_for(id)
        self.where = log.path(kind.name, self.name + SUFFIX)
        self.lock = Turn(log.locks, byte_for(kind.name, self.name), self.where)
        self._writer = Writer(log, self.where, log.path("aside", kind.name, self.name))
        self._cache = Cache(self, log.path("cache", kind.name, self.name))
        self._catalogue, self._agenda = log.listing(kind)
        self._reader: Reader | None = None
        self._inode_seen = 0
        self._written: tuple[Position, JsonObject, Fold, int] | None = None  # our last commit
        self._marked: Position | None = None  # where we left the stream marked as due

    # Reading

    def catch_up(
        self, after: Position | None, take: Callable[[list[bytes]], None]
    ) -> Position | None:
        with self.lock.mutex:
            try:
                reader, size = self._open()
                if reader is None and after is None:
                    return None
                if after and size == after.offset and not after.torn:
                    self._inode_seen = self._holding(after, reader).inode
                    return after
                return self.lock.glance(partial(self._read_on, after, take))
            except OSError as error:
                raise self._failure("read", error) from error

    def _read_on(
        self, after: Position | None, take: Callable[[list[bytes]], None], is_locked: bool
    ) -> Position | None:
        reader, size = self._open()
        if reader is None and after is None:
            return None
        reader = self._holding(after, reader)
        end = scan(reader, after, size, take)
        if after is None or end.seq > after.seq:
            self._writer.settle(reader, end, is_first=after is None, is_locked=is_locked)
            self._cache.doubt_beyond(after)
        self._inode_seen = reader.inode
        return end

    def page(self, at: Position, seq: int, size: int, *, backwards: bool = False) -> list[bytes]:
        with self.lock.mutex:
            try:
                return self._holding(at, self._open()[0]).page(at, seq, size, backwards)
            except OSError as error:
                raise self._failure("read", error) from error

    def raw_lines(self) -> Iterator[bytes]:
        with self._reporting("read"), suppress(FileNotFoundError), open(self.where, "rb") as file:
            # Under the lock, so that the size is not inside a live commit.
            left = self.lock.glance(lambda _: os.fstat(file.fileno()).st_size)
            while left > 0 and (line := file.readline(left)):
                left -= len(line)
                yield line

    def line_of(self, seq: int) -> int:
        with self.lock.mutex:
            return line_of(self._reader, seq) if self._reader else seq + 1

    def stamp(self) -> str | None:
        with self._reporting("read"):
            stamp = self.log.stamp(self.kind, self.name)
            if stamp is None:
                self.log.settle_deletion(self.kind, self.name)
        return ":".join(map(str, stamp)) if stamp else None

    def has_moved(self, at: Position | None) -> bool:
        try:
            stat = os.stat(self.where)
        except OSError:
            return at is not None
        return at is None or stat.st_size != at.offset or stat.st_ino != self._inode_seen

    def holds(self, at: Position) -> bool:
        with suppress(OSError):
            reader = self._open()[0]
            return reader is not None and reader.holds(at)
        return False

    def _open(self) -> tuple[Reader | None, int]:
        """The file that is at our path now, and its size."""
        try:
            stat, reader = os.stat(self.where), self._reader
            if reader and stat.st_ino == reader.inode:
                return reader, stat.st_size
            self._drop()
            self.log.locks.drop_if_replaced()
            self._reader = reader = Reader(self.log.disk, self.where)
            self.log.opened(self)
            return reader, os.fstat(reader.fd).st_size
        except FileNotFoundError:
            self._drop()
            return None, 0

    def _holding(self, at: Position | None, reader: Reader | None) -> Reader:
        if reader is None or (at and not reader.holds(at)):
            self._drop()
            self._cache.reset(None)
            raise Moved(f"{self.where} was replaced or deleted while in use. Try again.")
        return reader

    def close(self) -> None:
        with self.lock.mutex:
            with suppress(OSError, PerdureError):
                if self._written:
                    self.lock.glance(self._tell_catalogue, wait=False)
            self._drop()

    def _drop(self) -> None:
        reader, self._reader, self._written = self._reader, None, None
        self.log.closed(self)  # also with no reader: Ctrl-C may have struck here before
        if reader:
            reader.close()

    # Writing

    def append(self, at: Position, commit: Commit, lease: Lease | None) -> Position:
        lock = self.lock
        with lock.mutex:
            try:
                try:  # `in_turn`, spelled out because this is the hottest path
                    if not self.log.locks.are_open():
                        self.log.prepare(self.kind)
                    lock.take()
                    return self._append(at, commit, lease)
                finally:
                    lock.let_go()
            except BaseException as error:
                lock.let_go()  # Ctrl-C may have struck inside `finally`
                if isinstance(error, OSError):
                    raise self._failure("write", error) from error
                raise

    def _append(self, at: Position, commit: Commit, lease: Lease | None) -> Position:
        known = self._reader
        reader, size = self._open()
        if reader is None or (reader is not known and not self.lock.is_ours()):
            raise Moved(f"{self.where} has changed.")
        if lease:
            self.check_lease(lease)
        packed, is_due = [*commit.lines], commit.fold.due() is not None
        data = self._writer.make_way(reader, at, size) + b"".join(packed)
        if is_due and self._marked is not at:
            self._agenda.mark(self.name)
        self._writer.append(reader, at, data)
        seq = at.seq + len(packed)
        end = Position(at.generation, seq, lines.checksum_of(data), at.offset + len(data))
        if is_due or self._marked:
            self._follow_due(at, end, is_due)
        self._written = end, commit.header, commit.fold, time_ns()
        self._cache.appended(at, commit.keys, seq)
        return end

    def _follow_due(self, before: Position | None, end: Position, is_due: bool) -> None:
        """After a commit. A new mark is made twice: the cache may have been deleted between."""
        was_marked, self._marked = before is not None and self._marked is before, None
        if not is_due:
            self._agenda.unmark(self.name)
        elif was_marked:
            self._marked = end
        else:
            with suppress(OSError):
                self._marked = end if self._agenda.mark(self.name) else None

    def create(self, commit: Commit, lease: Lease | None) -> Position:
        with self.lock.mutex:
            self._drop()  # so that `in_turn` makes the folders: an open file may have lost its own
        return self.in_turn(partial(self._create, commit, lease))

    def _create(self, commit: Commit, lease: Lease | None) -> Position:
        with self._reporting("create"):
            if lease:
                self.check_lease(lease)
            if os.path.lexists(self.where):
                raise Moved(f"{self.where} already exists.")
            return self._publish(commit, is_new=True)

    def replace(self, stamp: str, commit: Commit | None, *, keep: bool = False) -> None:
        self.in_turn(partial(self._replace, stamp, commit, keep))

    def _replace(self, stamp: str, commit: Commit | None, keep: bool) -> None:
        with self._reporting("replace"):
            if self.stamp() != stamp:
                raise Moved(f"{self.where} was written to meanwhile. Try again.")
            if commit:
                self._publish(commit, is_new=False, keep=keep)
            else:
                self._retire(keep)
                self._writer.delete()
                self._agenda.unmark(self.name)
            if not keep:  # again, for a reader who gave up waiting for the lock
                self._forget()

    def _publish(self, commit: Commit, *, is_new: bool, keep: bool = False) -> Position:
        try:
            last, size = self._writer.stage(commit.lines)
            if not is_new:
                self._retire(keep)
            if is_due := commit.fold.due() is not None:
                self._agenda.mark(self.name)
            self._writer.publish(is_new=is_new)
        except BaseException:
            self._writer.unstage()
            raise
        end = Position(commit.header["perdure"]["generation"], last.seq, last.checksum, size)
        self._cache.created(end, commit.keys)
        if is_due:
            self._follow_due(None, end, is_due)
        with suppress(OSError):  # the stream is there, whatever happens now
            if reader := self._open()[0]:
                self._inode_seen = reader.inode
                self._written = end, commit.header, commit.fold, time_ns()
        return end

    def _retire(self, keep: bool) -> None:
        """Copies go before the original, so that what a crash leaves can be erased again."""
        if keep:
            self._writer.set_aside(self.raw_lines(), "jsonl")
        else:
            self._writer.erase_aside()
            self._forget()
        self._drop()

    # Locks

    def check_lease(self, lease: Lease) -> None:
        if isinstance(lease, FileLease) and not lease.is_held():
            raise BusyError(f"This process no longer holds its lease on {self.where}.")

    def in_turn(self, action: Callable[[], T]) -> T:
        def take() -> bool:
            try:
                if not (self._reader and self.log.locks.are_open()):
                    self.log.prepare(self.kind)
                return self.lock.take()
            except OSError as error:
                raise self._failure("write", error) from error

        return self.lock.keep(take, lambda _: action())

    def lease(self, name: str) -> Lease | None:
        lease = FileLease(self.log.locks, byte_for(self.kind.name, self.name, name))
        try:
            if not (self._reader and self.log.locks.are_at_path()):
                self.log.prepare(self.kind)
            return lease if lease.take() else None
        except BaseException as error:
            lease.release()
            if isinstance(error, OSError):
                raise self._failure("lock", error) from error
            raise

    def is_leased(self, name: str) -> bool:
        with suppress(OSError):  # nobody drives a store whose locks cannot be opened
            return self.log.locks.is_held(byte_for(self.kind.name, self.name, name))
        return False

    # Caches. They are written under the lock, so that nothing erased can come back.

    def find(self, at: Position, key: str) -> list[int]:
        with self.lock.mutex:
            return self._cache.find(at, key)

    def load_checkpoint(self) -> tuple[Position, bytes] | None:
        with self.lock.mutex:
            return self._cache.restore()

    def save_checkpoint(self, at: Position, state: bytes) -> None:
        def save(is_locked: bool) -> None:
            if is_locked and self.holds(at):
                self._cache.save(at, state)

        with suppress(OSError, PerdureError):
            self.lock.glance(save)

    def _tell_catalogue(self, is_locked: bool) -> None:
        if is_locked and self._written and self._reader:
            at, header, fold, written_ns = self._written
            stat = os.stat(self.where)
            is_ours = (stat.st_ino, stat.st_size) == (self._reader.inode, at.offset)
            if is_ours and stat.st_ctime_ns <= written_ns:
                self._catalogue.note(Row(self.name, stamp_of(stat), summary_of(header, fold)))

    def _forget(self) -> None:
        self.log.disk.erase_folder(self._cache.folder)
        self.log.disk.erase_folder(self.log.path("cache", "store"), keep_folder=True)
        self._catalogue.forget(self.name)

    # Errors

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(action, error) from error

    def _failure(self, action: str, error: OSError) -> StorageError:
        return StorageError(f"Could not {action} {self.where}: {error.strerror or error}.")
