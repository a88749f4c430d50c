"""Writes a run's records. Whatever is ready when a commit begins goes into it."""

import threading
from collections import deque

from perdure.errors import InvalidValueError
from perdure.log import Draft, Journal, Lease, Record
from perdure.workflows.errors import Halt
from perdure.workflows.fold import FINISHED, RunFold


class Recorder:
    def __init__(self, journal: Journal[RunFold], lease: Lease) -> None:
        self._journal, self._lease = journal, lease
        self._batch: list[Record] = []
        self._refused: dict[int, InvalidValueError] = {}
        self.pending: deque[Record] = deque()  # add here what can wait for the next commit
        self.claim: Record | None = None  # if it is yet to be written
        self.mutex = threading.RLock()
        self.failure: BaseException | None = None  # once it is set, nothing more is written

    def commit(self, record: Record | None = None) -> None:
        """Make `record`, and all that is pending, durable.

        Raises InvalidValueError if this record is refused, and Halt if storage has failed.
        """
        pending = self.pending
        if record is not None:
            pending.append(record)
        with self.mutex:
            if pending and self.claim:
                self.write_claim()
            if pending and not self.failure:
                self._write([pending.popleft() for _ in range(len(pending))])
            if self.failure:
                raise Halt
            if self._refused and id(record) in self._refused:
                raise self._refused.pop(id(record))

    def write_claim(self) -> None:
        """In a commit of its own, so that a torn intent always follows a whole claim."""
        with self.mutex:
            try:
                if self.claim and not self.failure:
                    self._write([self.claim])
            finally:  # only now, since other threads look at it without the mutex
                self.claim = None

    def close(self) -> BaseException | None:
        """Write nothing more. Returns the trouble with storage, if there was any."""
        with self.mutex:
            failure, self.failure = self.failure, Halt()
        return failure

    def write_last(self, record: Record) -> None:
        """Try one more write after `close`, whatever went wrong before."""
        with self.mutex:
            self._write([record])

    def _write(self, batch: list[Record]) -> None:
        self._batch = batch
        try:
            self._journal.commit(self._decide, lease=self._lease)
        except InvalidValueError as error:
            if len(batch) == 1:
                self._refused[id(batch[0])] = error
            else:  # one value that is too large must not take the others with it
                for record in batch:
                    self._write([record])
        except KeyboardInterrupt:  # outcomes must not be lost to it
            if not self._has_landed(batch):
                self._write(batch)
            raise
        except BaseException as error:
            self.failure = self.failure or error

    def _has_landed(self, batch: list[Record]) -> bool:
        view, first = self._journal.read(), batch[0]
        return 0 < first.get("seq", 0) <= view.seq and view.record(first["seq"]) == first

    def _decide(self, draft: Draft[RunFold]) -> None:
        if draft.view.position is None:
            raise Halt
        for record in self._batch:
            # Anyone may cancel a run, and its driver must not undo that.
            if record["type"] != "status" or draft.fold.status not in FINISHED:
                record["at"] = draft.now
                draft.add(record)
