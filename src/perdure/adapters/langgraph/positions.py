"""LangGraph knows a task's interrupts, subgraphs and subtasks by the order in which they come.

So a guarded call that does not run again must still take the positions that it took. LangGraph has
no public way to count them, which is why this module reaches into the task's scratchpad.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langgraph.config import get_config
from langgraph.types import interrupt

INTERRUPTS = "interrupt_counter"
COUNTERS = (INTERRUPTS, "subgraph_counter", "call_counter")

Listener = Callable[[str], None]

_listeners: ContextVar[tuple[tuple[Any, Listener], ...]] = ContextVar("perdure_taken", default=())
_mutex = threading.Lock()


class _Told:
    def __init__(self, name: str, count: Callable[[], int]) -> None:
        self._name, self._count = name, count

    def __call__(self) -> int:
        for scratchpad, listener in _listeners.get():
            if getattr(scratchpad, self._name) is self:
                listener(self._name)
        return self._count()


@contextmanager
def watching(listener: Listener) -> Iterator[None]:
    """`listener` gets the counter's name before the code within takes a position."""
    scratchpad = _scratchpad()
    with _mutex:
        for name in COUNTERS:
            if not isinstance(count := getattr(scratchpad, name), _Told):
                object.__setattr__(scratchpad, name, _Told(name, count))
    token = _listeners.set((*_listeners.get(), (scratchpad, listener)))
    try:
        yield
    finally:
        _listeners.reset(token)


def skip(taken: Mapping[str, int], question: Callable[[int], Any]) -> None:
    """A question is asked again only if LangGraph has lost its answer."""
    for name in COUNTERS:
        for index in range(taken.get(name, 0)):
            if name == INTERRUPTS:
                interrupt(question(index))
            else:
                getattr(_scratchpad(), name)()


def _scratchpad() -> Any:
    return get_config()["configurable"]["__pregel_scratchpad"]
