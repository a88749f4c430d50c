"""Appends that threads have ready at the same time share a round trip and a flush."""

import threading
from typing import Any

from perdure.log.postgres.database import Database
from perdure.log.postgres.wire import is_interruptible

MAX_CALLS = 8
PATIENCE_SECONDS = 0.001  # for the batch before, which may be far away or held up by a lock


class _Batch:
    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []
        self.answers: list[bytes | None] = []  # none at all if the batch failed
        self.is_in_doubt = True
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


class Batches:
    """The first thread of each batch sends it, as one statement and so one transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.reset()

    def reset(self) -> None:
        self._forming: _Batch | None = None
        self._mutex, self._sending = threading.Lock(), threading.Lock()

    def append(self, call: tuple[Any, ...], *, alone: bool) -> tuple[bytes | None, bool]:
        """As `Database.write`. The call begins with its stream's ref."""
        # After Ctrl-C the caller must be able to stop its write, so nobody else may carry it.
        if alone or is_interruptible():
            return self._database.write("append", *call)
        with self._mutex:
            batch = self._forming or _Batch()
            place = len(batch.calls)
            batch.calls.append(call)
            self._forming = batch if place + 1 < MAX_CALLS else None
        if place == 0:
            self._send(batch)
        with batch.unfinished:
            pass
        if batch.answers:
            return batch.answers[place], False
        # Each tries by itself, so that one call's fault does not fail the others.
        return self._database.write("append", *call, resent=batch.is_in_doubt)

    def _send(self, batch: _Batch) -> None:
        is_next = self._sending.acquire(timeout=PATIENCE_SECONDS)
        try:
            with self._mutex:
                if self._forming is batch:
                    self._forming = None
            batch.answers, batch.is_in_doubt = self._database.write_together("append", batch.calls)
        finally:
            if is_next:
                self._sending.release()
            batch.unfinished.release()
