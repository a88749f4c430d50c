"""What was lately loaded from one state's log, within a budget."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from perdure.waiting.threads import after_fork

BUDGET_BYTES = 8 << 20  # of JSON

_mutex = threading.Lock()


def _reset_in_child() -> None:
    global _mutex
    _mutex = threading.Lock()


after_fork(_reset_in_child)


class Loaded:
    def __init__(self) -> None:
        self.in_use: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.latest: tuple[Any, Any] = (None, None)  # the last view read, and its snapshot
        self.past: Any = None  # the last old version read, from which a later one can go on
        self._recent: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Any:
        with _mutex:
            if key not in self._recent:
                return None
            self._recent.move_to_end(key)
            return self._recent[key][0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """The newest value stays whatever its size, since its user is likely to ask again."""
        with _mutex:
            self._bytes += size - self._recent.pop(key, (None, 0))[1]
            self._recent[key] = (value, size)
            while self._bytes > BUDGET_BYTES and len(self._recent) > 1:
                self._bytes -= self._recent.popitem(last=False)[1][1]
