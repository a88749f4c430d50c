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
            if pending and not self.failure:
                self._write([pending.popleft() for _ in range(len(pending))])
            if self.failure:
                raise Halt
            if self._refused and id(record) in self._refused:
                raise self._refused.pop(id(record))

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
