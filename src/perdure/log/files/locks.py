"""Named locks, each one byte of a single file. The system drops them when their process dies."""

import os
import threading
from time import monotonic, sleep

from xxhash import xxh3_64_intdigest

from perdure.log.contract import Lease
from perdure.log.files import system


def byte_for(*names: str) -> int:
    return xxh3_64_intdigest(ascii(names).encode()) >> 2


class Locks:
    def __init__(self, path: str) -> None:
        self.path = path
        self._fd: int | None = None
        self._mutex = threading.Lock()
        # The system does not keep apart threads that share a descriptor.
        self.holders: dict[int, object] = {}

    def _open(self) -> int:
        self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | system.OPEN_FLAGS, 0o600)
        return self._fd

    def acquire(self, byte: int, holder: object, timeout: float = 0) -> bool:
        deadline, delay = 0.0, 0.00005
        while True:
            with self._mutex:
                if byte not in self.holders and system.try_lock(self._fd or self._open(), byte):
                    self.holders[byte] = holder
                    return True
            deadline = deadline or monotonic() + timeout
            if monotonic() >= deadline:
                return False
            sleep(delay)
            delay = min(1.5 * delay, 0.002)

    def release(self, byte: int, holder: object) -> None:
        with self._mutex:
            if self._fd and self.holders.get(byte) is holder:
                del self.holders[byte]
                system.unlock(self._fd, byte)

    def is_held(self, byte: int) -> bool:
        with self._mutex:
            return byte in self.holders or system.is_locked(self._fd or self._open(), byte)

    def are_current(self) -> bool:
        """False once the file was removed: other processes would then lock a different one."""
        with self._mutex:
            return self._fd is None or os.fstat(self._fd).st_nlink > 0

    def close(self) -> None:
        with self._mutex:
            self.holders.clear()
            if self._fd:
                os.close(self._fd)
            self._fd = None

    def forked(self) -> None:
        """Close without unlocking, which would unlock for the parent too."""
        self._mutex = threading.Lock()
        self.close()


class FileLease(Lease):
    def __init__(self, locks: Locks, byte: int) -> None:
        self._locks, self._byte = locks, byte

    def is_held(self) -> bool:
        return self._locks.holders.get(self._byte) is self

    def release(self) -> None:
        self._locks.release(self._byte, self)
