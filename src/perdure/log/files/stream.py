"""One stream as one file. A commit is one write and one sync, under the stream's lock."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from perdure.errors import BusyError, PerdureError, StorageError
from perdure.ids import new_id
from perdure.log import lines
from perdure.log.contract import Commit, Key, Kind, Lease, Moved, Position, Stream
from perdure.log.files.cache import BrokenCache, Cache
from perdure.log.files.locks import FileLease, byte_for
from perdure.log.files.names import name_for
from perdure.log.files.reader import SCAN_BYTES, Reader

if TYPE_CHECKING:
    from perdure.log.files.log import FileLog

WRITER_PATIENCE_SECONDS = 30
READER_PATIENCE_SECONDS = 1


class FileStream(Stream):
    def __init__(self, log: "FileLog", kind: Kind[Any], id: str) -> None:
        self.log, self.kind, self.id, self.name = log, kind, id, name_for(id)
        self.folder = os.path.join(log.root, kind.name)
        self.where = os.path.join(self.folder, self.name + ".jsonl")
        self.mutex = threading.RLock()
        self._aside = os.path.join(log.root, "aside", kind.name, self.name)
        self._cache = Cache(log.disk, os.path.join(log.root, "cache", kind.name, self.name))
        self._lock = byte_for(kind.name, self.name)
        self._reader: Reader | None = None
        self._inode = 0
        self._writable = self._has_turn = self._failed = False

    # Reading

    def catch_up(
        self, after: Position | None, take: Callable[[list[bytes]], None]
    ) -> Position | None:
        with self.mutex, self._reporting("read"):
            reader, size = self._open()
            if reader is None and after is None:
                return None
            if after and size == after.offset and not after.torn:
                self._reader_at(after, reader)
                return after
            with self._glance():
                reader, size = self._open()
                if reader is None and after is None:
                    return None
                reader = self._reader_at(after, reader)
                end = reader.scan(after, size, take)
                if after is None or end.seq > after.seq:
                    self._settle(reader, end)
                return end

    def _settle(self, reader: Reader, end: Position) -> None:
        """The last writer may have died before its sync, and nobody may act on unsynced bytes."""
        try:
            self.log.disk.sync(reader.fd)
            if reader.ends_creation(end):
                self.log.disk.sync_folder(self.folder)
        except OSError as error:
            if self._writable or error.errno not in (errno.EROFS, errno.EINVAL, errno.EBADF):
                raise

    def page(self, at: Position, seq: int, size: int, *, backwards: bool = False) -> list[bytes]:
        with self.mutex, self._reporting("read"):
            return self._reader_at(at, self._open()[0]).page(at, seq, size, backwards)

    def raw_lines(self) -> Iterator[bytes]:
        with self._reporting("read"), suppress(FileNotFoundError), open(self.where, "rb") as file:
            with self.mutex, self._glance():  # so that the size is not inside a live commit
                left = os.fstat(file.fileno()).st_size
            while left > 0 and (line := file.readline(left)):
                left -= len(line)
                yield line

    def stamp(self) -> str | None:
        with self._reporting("read"), suppress(FileNotFoundError):
            stat = os.stat(self.where)
            return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        return None

    def _open(self) -> tuple[Reader | None, int]:
        """The file that is at our path now, and its size."""
        try:
            stat = os.stat(self.where)
            if self._reader is None or stat.st_ino != self._inode:
                self.close()
                try:
                    fd, self._writable = self.log.disk.open(self.where, os.O_RDWR), True
                except OSError as error:
                    if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                        raise
                    fd, self._writable = self.log.disk.open(self.where, os.O_RDONLY), False
                self._reader, stat = Reader(fd, self.where), os.fstat(fd)
                self._inode = stat.st_ino
                self.log.opened(self)
        except FileNotFoundError:
            self.close()
            return None, 0
        return self._reader, stat.st_size

    def _reader_at(self, at: Position | None, reader: Reader | None) -> Reader:
        if reader is None or (at and not reader.holds(at)):
            self.close()
            self._cache.reset(None)
            raise Moved(f"{self.where} was replaced or deleted while in use. Try again.")
        return reader

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            os.close(reader.fd)

    def forked(self) -> None:
        self.mutex, self._has_turn = threading.RLock(), False

    # Writing

    def append(self, at: Position, commit: Commit, lease: Lease | None) -> Position:
        data, seq = b"".join(commit.lines), at.seq + len(commit.lines)  # type: ignore[arg-type]
        with self.mutex:
            try:
                self._begin(lease)
                reader, size = self._open()
                ending = reader.ending(at) if reader else None
                if reader is None or ending is None:
                    raise Moved(f"{self.where} has changed.")
                if size != at.offset or at.torn:
                    self._clear_tail(reader, at, size)
                if not ending.endswith(b"\n"):
                    data = b"\n" + data
                if commit.fold.due() is not None:
                    self.log.listing(self.kind)[1].mark(self.name)
                self._write(reader.fd, data, at)
            except OSError as error:
                raise self._failure("write", error) from error
            finally:
                if not self._has_turn:
                    self.log.locks.release(self._lock, self)
            if self._cache.seq == at.seq and self._cache.generation == at.generation:
                self._cache.add(commit.keys, seq)
        return Position(at.generation, seq, lines.checksum_of(data), at.offset + len(data))

    def _write(self, fd: int, data: bytes, at: Position) -> None:
        disk = self.log.disk
        if not self._writable:
            raise OSError(errno.EACCES, "the file is read-only")
        try:
            disk.write(fd, data, at.offset)
            disk.sync(fd)
        except OSError:
            # A second sync could succeed with the data lost, so the commit has to go.
            self._failed = True
            disk.truncate(fd, at.offset + at.torn)
            disk.sync(fd)
            self._failed = False
            raise

    def _clear_tail(self, reader: Reader, at: Position, size: int) -> None:
        def refuse(_: list[bytes]) -> None:
            raise Moved(f"{self.where} has changed.")

        if reader.scan(at, size, refuse) != at:
            refuse([])
        disk = self.log.disk
        if at.torn:
            torn = (raw for page in reader.raw_pages(at.offset, size) for raw in page)
            self._set_aside(torn, "torn")
            disk.write(reader.fd, b"\0", at.offset)
        # One bad byte stays until the next commit covers it, so that a crash cannot hide the tear.
        disk.truncate(reader.fd, at.offset + at.torn)
        disk.sync(reader.fd)

    def _set_aside(self, parts: Iterator[bytes], suffix: str) -> None:
        disk = self.log.disk
        disk.make_folders(self._aside, sync=True)
        disk.write_file(os.path.join(self._aside, f"{new_id()}.{suffix}"), parts, sync=True)
        disk.sync_folder(self._aside)

    def create(self, commit: Commit, lease: Lease | None) -> Position:
        with self.mutex, self._reporting("create"):
            self.log.prepare(self.kind)
            with self.turn():
                self._begin(lease)
                if os.path.lexists(self.where):
                    raise Moved(f"{self.where} already exists.")
                return self._publish(commit)

    def replace(self, stamp: str, commit: Commit | None, *, keep: bool = False) -> None:
        disk = self.log.disk
        with self.turn(), self._reporting("replace"):
            if self.stamp() != stamp:
                raise Moved(f"{self.where} was written to meanwhile. Try again.")
            if keep:
                self._set_aside(self.raw_lines(), "jsonl")
            else:  # first, so that a crash leaves the original, which can be erased again
                for folder in (self._aside, self._cache.folder):
                    disk.clear_folder(folder)
                    with suppress(OSError):
                        disk.sync_folder(folder)
                        os.rmdir(folder)
                self.log.listing(self.kind)[0].forget(self.name)
                disk.clear_folder(os.path.join(self.log.root, "cache", "store"))
            if commit:
                self._publish(commit)
            else:
                with suppress(FileNotFoundError):
                    disk.remove(self.where + ".tmp")
                self.close()
                disk.remove(self.where)
                disk.sync_folder(self.folder)

    def _publish(self, commit: Commit) -> Position:
        """Write beside the file, then rename, so that the stream appears whole or not at all."""
        disk, temporary, last = self.log.disk, self.where + ".tmp", b""

        def noted() -> Iterator[bytes]:
            nonlocal last
            for last in commit.lines:  # noqa: UP028
                yield last

        try:
            size = disk.write_file(temporary, noted(), sync=True)
            if commit.fold.due() is not None:
                self.log.listing(self.kind)[1].mark(self.name)
            self.close()
            disk.rename(temporary, self.where)
        except BaseException:
            with suppress(OSError):
                disk.remove(temporary)
            raise
        disk.sync_folder(self.folder)
        frame, generation = lines.frame_of(last), commit.header["perdure"]["generation"]
        assert frame
        self._cache.reset(None)
        self._cache.generation = generation
        self._cache.add(commit.keys, frame.seq)
        return Position(generation, frame.seq, frame.checksum, size)

    # Locks

    def _begin(self, lease: Lease | None) -> None:
        if self._failed:
            raise StorageError(
                f"{self.where} takes no more writes from this process: a failed write could not "
                "be undone, and may or may not be there. Fix the disk, then start again."
            )
        locks = self.log.locks
        if not self._has_turn and not locks.acquire(self._lock, self, WRITER_PATIENCE_SECONDS):
            raise BusyError(
                f"Another process has been writing {self.where} for {WRITER_PATIENCE_SECONDS} s. "
                "If it is frozen, wake it or kill it."
            )
        if isinstance(lease, FileLease) and not lease.is_held():
            raise BusyError(f"This process no longer holds its lease on {self.where}.")

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.mutex:
            had_turn = self._has_turn
            try:
                with self._reporting("lock"):
                    self.log.prepare(self.kind)
                    self._begin(None)
                self._has_turn = True
                yield
            finally:
                self._has_turn = had_turn
                if not had_turn:
                    self.log.locks.release(self._lock, self)

    @contextmanager
    def _glance(self) -> Iterator[None]:
        """Wait out a commit in progress, but read on past a frozen writer or a read-only store."""
        if self._has_turn:
            yield
            return
        try:
            with suppress(OSError):
                self.log.locks.acquire(self._lock, self, READER_PATIENCE_SECONDS)
            yield
        finally:
            self.log.locks.release(self._lock, self)

    def lease(self, name: str) -> Lease | None:
        byte = byte_for(self.kind.name, self.name, name)
        lease = FileLease(self.log.locks, byte)
        with self._reporting("lock"):
            self.log.prepare(self.kind)
            return lease if self.log.locks.acquire(byte, lease) else None

    def is_leased(self, name: str) -> bool:
        with suppress(OSError):  # nobody drives a store whose locks cannot be opened
            return self.log.locks.is_held(byte_for(self.kind.name, self.name, name))
        return False

    # The cache

    def load_checkpoint(self) -> tuple[Position, bytes] | None:
        with self.mutex:
            saved = self._cache.load()
            self._cache.reset(saved)
            return (saved.position, saved.state) if saved else None

    def save_checkpoint(self, at: Position, state: bytes) -> None:
        cache = self._cache
        with self.mutex, self._glance(), suppress(OSError, PerdureError):
            reader = self._reader_at(at, self._open()[0])
            if not self._writable or self.log.locks.holders.get(self._lock) is not self:
                return
            saved = cache.load()
            if saved and saved.position.seq >= cache.saved_seq and reader.holds(saved.position):
                if saved.position.seq > cache.saved_seq:
                    cache.adopt(saved)
            elif cache.saved_seq:  # what we built on is gone
                cache.reset(None)
            if cache.seq <= at.seq:
                self._indexed(at, lambda: cache.save(at, state))

    def find(self, at: Position, key: str) -> list[int]:
        with self.mutex:
            found: list[int] = self._indexed(at, lambda: self._cache.find(key))
        return found if not found or found[-1] <= at.seq else [n for n in found if n <= at.seq]

    def _indexed(self, at: Position, use: Callable[[], Any]) -> Any:
        """Bring the index up to `at` and use it. Whatever is missing is read from the log."""
        cache = self._cache
        if cache.generation != at.generation:
            cache.reset(None)
        try:
            self._index_up_to(at)
            return use()
        except BrokenCache:
            saved, tried = cache.load(), cache.saved_seq
            merged_since = saved is not None and tried < saved.position.seq <= at.seq
            if (
                saved
                and merged_since
                and self._reader_at(at, self._open()[0]).holds(saved.position)
            ):
                cache.adopt(saved)
            else:
                cache.reset(None)
                with suppress(OSError):
                    self.log.disk.clear_folder(cache.folder)
            return self._indexed(at, use)

    def _index_up_to(self, at: Position) -> None:
        seq, self._cache.generation = self._cache.seq, at.generation
        keys: list[Key] = []
        while seq < at.seq:
            for line in self.page(at, seq + 1, SCAN_BYTES):
                seq += 1
                keys += ((key, seq) for key in self.kind.keys(lines.unpack(line)))
        self._cache.add(keys, seq)

    # Errors

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(action, error) from error

    def _failure(self, action: str, error: OSError) -> StorageError:
        return StorageError(f"Could not {action} {self.where}: {error.strerror or error}.")
