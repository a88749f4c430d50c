"""Named locks, each one byte of a single file. The system drops them when their process dies."""

import os
import threading
from functools import lru_cache
from time import monotonic, sleep

from xxhash import xxh3_64_intdigest

from perdure.log.contract import Lease
from perdure.log.files import system


@lru_cache(1024)
def byte_for(*names: str) -> int:
    return xxh3_64_intdigest(ascii(names).encode()) >> 2


class Locks:
    def __init__(self, path: str) -> None:
        self.path = path
        self._fd, self._inode = -1, 0
        self._mutex = threading.RLock()  # the garbage collector may release a lease anywhere
        # The system does not keep apart threads that share a descriptor.
        self.holders: dict[int, object] = {}

    def _open(self) -> int:
        if self._fd < 0:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | system.OPEN_FLAGS, 0o600)
            self._inode = os.fstat(self._fd).st_ino
        return self._fd

    def acquire(self, byte: int, holder: object, timeout: float = 0) -> bool:
        """If this raises, call `release`. The holder is noted first, so that always works."""
        deadline, delay = 0.0, 0.00005
        while True:
            with self._mutex:
                if self.holders.setdefault(byte, holder) is holder:
                    if system.try_lock(self._fd if self._fd >= 0 else self._open(), byte):
                        return True
                    del self.holders[byte]
            deadline = deadline or monotonic() + timeout
            if monotonic() >= deadline:
                return False
            sleep(delay)
            delay = min(1.5 * delay, 0.002)

    def release(self, byte: int, holder: object) -> None:
        with self._mutex:
            if self.holders.get(byte) is holder:
                try:  # noqa: SIM105 (`suppress` is slower, and every commit passes here)
                    system.unlock(self._fd, byte)
                except (OSError, ValueError):  # it was never locked
                    pass
                del self.holders[byte]

    def is_held(self, byte: int) -> bool:
        self.drop_if_replaced()
        with self._mutex:
            return byte in self.holders or system.is_locked(self._open(), byte)

    def are_open(self) -> bool:
        """False also once the file was removed: other processes would lock a different one."""
        try:
            return os.fstat(self._fd).st_nlink > 0
        except OSError:
            return False

    def are_at_path(self) -> bool:
        try:
            return self._fd >= 0 and os.stat(self.path).st_ino == self._inode
        except (FileNotFoundError, NotADirectoryError):
            return False

    def drop_if_replaced(self) -> None:
        """Locks on a file that is no longer at the path keep nobody out, so they are lost."""
        with self._mutex:
            if not self.are_at_path():
                self._close()

    def close(self) -> None:
        """End every lease. Another thread's commit in progress keeps its lock, and the file."""
        for byte, holder in self.holders.copy().items():
            if isinstance(holder, FileLease):
                self.release(byte, holder)
        with self._mutex:
            if not self.holders:
                self._close()

    def _close(self) -> None:
        self.holders.clear()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = _close  # for a store that is dropped without being closed

    def forked(self) -> None:
        """Close without unlocking, which would unlock for the parent too."""
        self._mutex = threading.RLock()
        self._close()


class FileLease(Lease):
    def __init__(self, locks: Locks, byte: int) -> None:
        self._locks, self._byte = locks, byte

    def take(self) -> bool:
        return self._locks.acquire(self._byte, self)

    def is_held(self) -> bool:
        return self._locks.holders.get(self._byte) is self

    def release(self) -> None:
        self._locks.release(self._byte, self)
