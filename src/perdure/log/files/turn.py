"""Whose turn it is to change a stream's file."""

import threading
from collections.abc import Callable
from typing import TypeVar

from perdure.errors import BusyError
from perdure.log.files.locks import Locks

T = TypeVar("T")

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

    def glance(self, action: Callable[[bool], T], *, wait: bool = True) -> T:
        """Wait out a commit in progress, but go on past a frozen writer or a read-only store."""

        def take() -> bool:
            try:
                return self._locks.acquire(self._byte, self, wait * READER_PATIENCE_SECONDS)
            except OSError:
                return False

        return self.keep(take, action)

    def keep(self, take: Callable[[], bool], action: Callable[[bool], T]) -> T:
        """`action` is told whether it has the lock. See `Stream.in_turn` for why it is no block."""
        with self.mutex:
            if self._is_kept:
                return action(True)
            try:
                try:
                    self._is_kept = take()
                    return action(self._is_kept)
                finally:
                    self._is_kept = False
                    self.let_go()
            except BaseException:  # Ctrl-C may have struck inside `finally`
                self.let_go()
                raise
