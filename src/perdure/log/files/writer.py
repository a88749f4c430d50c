"""Every change to a log file, in the order that survives a crash. Callers hold the stream's lock.

A failed sync is never just tried again: the system may have dropped the data, and would then
report success. What it covered is cut off or written anew, or else the stream is closed for good.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn

from perdure.errors import StorageError
from perdure.ids import new_id
from perdure.log import lines
from perdure.log.contract import Moved, Position
from perdure.log.files.names import GOING
from perdure.log.files.reader import Reader
from perdure.log.files.scan import scan

if TYPE_CHECKING:
    from perdure.log.files.log import FileLog

# Stands in for a torn commit until the next one covers it, so that no crash can hide the tear.
# The second byte is for when that commit has to begin with a newline.
TEAR = b"\0\0"


class Writer:
    def __init__(self, log: "FileLog", where: str, aside: str) -> None:
        self._disk, self._in_doubt = log.disk, log.in_doubt
        self._where, self._aside = where, aside
        self._folder, self._staged = where.rpartition(os.sep)[0], where + ".tmp"

    def make_way(self, reader: Reader, at: Position, size: int) -> bytes:
        """Leave the file ending at `at`, or raise `Moved`. Returns what must precede a commit."""
        ending = reader.ending(at)
        if ending is None:
            self._refuse()
        if self._where in self._in_doubt:
            raise self._doubt()
        if not reader.is_writable:
            raise OSError(errno.EACCES, "the file is read-only")
        if size != at.offset or at.torn:
            has_grown = not at.torn and reader.first_byte(at.offset) == b"{"
            if has_grown or scan(reader, at, size, self._refuse) != at:
                self._refuse()
            if at.torn:
                self.set_aside(reader.raw_lines(at.offset, size), "torn")
            self._cut(reader, at)
        return b"" if ending == b"\n" else b"\n"

    def _refuse(self, _: object = None) -> NoReturn:
        raise Moved(f"{self._where} has changed.")

    def append(self, reader: Reader, at: Position, data: bytes) -> None:
        try:
            self._disk.write(reader.fd, data, at.offset)
            self._disk.sync(reader.fd)
        except OSError:
            with self._or_doubt():
                self._cut(reader, at)
            raise

    def _cut(self, reader: Reader, at: Position) -> None:
        if at.torn:
            self._disk.write(reader.fd, TEAR, at.offset)
        self._disk.truncate(reader.fd, at.offset + at.torn * len(TEAR))
        self._disk.sync(reader.fd)

    def settle(self, reader: Reader, end: Position, *, is_first: bool, is_locked: bool) -> None:
        """The last writer may have died before its sync, and nobody may act on unsynced bytes."""
        if self._where in self._in_doubt:
            raise self._doubt()
        if is_first and reader.last_commit(end) == 0:  # a new file is synced before it is named
            try:
                self._disk.sync_folder(self._folder)
            except OSError as error:
                if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                    self._in_doubt.add(self._where)
                raise
            return
        try:
            self._disk.sync(reader.fd)
        except OSError as error:
            if not reader.is_writable and error.errno in (errno.EROFS, errno.EINVAL, errno.EBADF):
                return
            with self._or_doubt():
                if not (is_locked and reader.is_writable):
                    raise
                self._write_again(reader, end)
            raise

    def _write_again(self, reader: Reader, end: Position) -> None:
        """The same bytes over the last commit, so that whoever syncs next has to store them."""
        offset = reader.start_of(reader.last_commit(end), end)
        for page in reader.raw_pages(offset, end.offset):
            self._disk.write(reader.fd, data := b"".join(page), offset)
            offset += len(data)

    def stage(self, packed: Iterable[bytes]) -> tuple[lines.Frame, int]:
        """A whole stream beside the file, for `publish`. Gives its last frame and its size."""
        last = b""

        def noted() -> Iterator[bytes]:
            nonlocal last
            for last in packed:  # noqa: UP028
                yield last

        if self._where in self._in_doubt:
            raise self._doubt()
        size = self._disk.write_file(self._staged, noted(), sync=True)
        frame = lines.frame_of(last)
        assert frame
        return frame, size

    def unstage(self) -> None:
        with suppress(OSError):
            self._disk.remove(self._staged)

    def publish(self, *, is_new: bool) -> None:
        self._disk.rename(self._staged, self._where)
        try:
            self._disk.sync_folder(self._folder)
        except OSError:
            with self._or_doubt():
                if not is_new:
                    raise
                self.delete()
            raise

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._disk.remove(self._staged)
        with suppress(OSError):  # deleting has to work on a full disk
            self._disk.write_file(self._where + GOING, [], sync=False)
        self._disk.remove(self._where)
        self._disk.sync_folder(self._folder)
        with suppress(OSError):
            self._disk.remove(self._where + GOING)

    def set_aside(self, parts: Iterable[bytes], suffix: str) -> None:
        self._disk.make_folders(self._aside, sync=True)
        path = os.path.join(self._aside, f"{new_id()}.{suffix}")
        try:
            self._disk.write_file(path, parts, sync=True)
        except OSError:  # or each try on a full disk would leave a part
            with suppress(OSError):
                self._disk.remove(path)
            raise
        self._disk.sync_folder(self._aside)

    def erase_aside(self) -> None:
        self._disk.erase_folder(self._aside)

    @contextmanager
    def _or_doubt(self) -> Iterator[None]:
        """Unless this block ends well, the file may not hold what it seems to."""
        self._in_doubt.add(self._where)
        yield
        self._in_doubt.discard(self._where)

    def _doubt(self) -> StorageError:
        return StorageError(
            f"{self._where} cannot be used by this process any more: the disk failed, and its "
            "last change may or may not be there. Fix the disk, then start again."
        )
