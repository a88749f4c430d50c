"""Whose turn it is to change a stream's file."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from perdure.errors import BusyError
from perdure.log.files.locks import Locks

WRITER_PATIENCE_SECONDS = 30
READER_PATIENCE_SECONDS = 1


class Turn:
    """The stream's lock. It nests, and `mutex` keeps other threads out while it is held."""

    def __init__(self, locks: Locks, byte: int, where: str) -> None:
        self._locks, self._byte, self._where = locks, byte, where
        self.reset()

    def reset(self) -> None:
        self.mutex, self._is_kept = threading.RLock(), False

    def take(self) -> bool:
        if self._is_kept or self._locks.acquire(self._byte, self, WRITER_PATIENCE_SECONDS):
            return True
        raise BusyError(
            f"Another process has been writing {self._where} for {WRITER_PATIENCE_SECONDS} s. "
            "If it is frozen, wake it or kill it."
        )

    def let_go(self) -> None:
        if not self._is_kept:
            self._locks.release(self._byte, self)

    def is_ours(self) -> bool:
        return self._locks.holders.get(self._byte) is self

    def glance(self, *, wait: bool = True) -> AbstractContextManager[bool]:
        """Wait out a commit in progress, but go on past a frozen writer or a read-only store."""

        def take() -> bool:
            try:
                return self._locks.acquire(self._byte, self, wait * READER_PATIENCE_SECONDS)
            except OSError:
                return False

        return self.kept(take)

    @contextmanager
    def kept(self, take: Callable[[], bool]) -> Iterator[bool]:
        with self.mutex:
            if self._is_kept:
                yield True
                return
            try:
                try:
                    self._is_kept = take()
                    yield self._is_kept
                finally:
                    self._is_kept = False
                    self.let_go()
            except BaseException:  # Ctrl-C may have struck inside `finally`
                self.let_go()
                raise
