"""What a run had recorded when its driver took over, read only as far as the replay has come."""

import threading
from collections.abc import Callable

from perdure.log import Record, View
from perdure.workflows.errors import Halt
from perdure.workflows.fold import RunFold


class History:
    def __init__(self, view: View[RunFold], halt: Callable[[BaseException], None]) -> None:
        self._halt, self._is_broken = halt, False
        self._records = view.records() if view.fold.has_history else None
        self._rewinds = view.fold.rewinds
        self._ahead: dict[str, Record] = {}
        self.mutex = threading.RLock()

    def take(self, place: str) -> Record | None:
        """The last record of `place`, which is then forgotten."""
        if self._records is not None and not self.is_settled(place):
            self._read_to(place)
        return self._ahead.pop(place, None)

    def peek(self, place: str) -> Record | None:
        self._read_to(place)
        return self._ahead.get(place)

    def is_new(self, place: str) -> bool:
        """Whether it is known, without touching storage, that `place` has no record."""
        return self._records is None and place not in self._ahead

    def is_spent(self) -> bool:
        """Whether the replay has taken every record."""
        with self.mutex:
            return not self._ahead and not self._read_one()

    def is_at_hand(self, place: str) -> bool:
        """Whether neither `take` nor a following `is_spent` would touch storage."""
        return len(self._ahead) > 1 and self.is_settled(place)

    def is_settled(self, place: str) -> bool:
        record = self._ahead.get(place)
        if record is None or record.get("state", "completed") not in ("completed", "failed"):
            return False
        return "decided" not in record and not self.is_rewound(record)

    def is_rewound(self, record: Record) -> bool:
        """Whether it lies between a failure and its retry, so that a later one may replace it."""
        return bool(self._rewinds) and any(a <= record["seq"] < b for a, b in self._rewinds)

    def read_ahead(self, count: int) -> None:
        """Spare an event loop its next visits to storage."""
        with self.mutex:
            while len(self._ahead) < count and self._read_one():
                pass

    def _read_to(self, place: str) -> None:
        with self.mutex:
            while not self.is_settled(place) and self._read_one():
                pass

    def _read_one(self) -> bool:
        if self._is_broken:  # the reader has ended, which must not pass for the end of the run
            raise Halt
        try:
            for record in self._records or ():
                if record["type"] in ("step", "log") and "place" in record:
                    self._ahead[record["place"]] = record
                    return True
        except BaseException as error:
            self._is_broken = True
            self._halt(error)
            raise Halt from None
        self._records = None
        return False
