"""An agent that runs inside a step, such as a tool's delegate. Its calls are not recorded."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID, uuid5
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from perdure.effects.current import running
from perdure.effects.values import fingerprint
from perdure.plain import Json
from perdure.workflows.calls.steps import in_step

_KEYS = UUID(int=0)

_made: WeakKeyDictionary[object, Counter[tuple[str, int, str]]] = WeakKeyDictionary()


@contextmanager
def own_key(name: str, arguments: Json) -> Iterator[None]:
    """Give a tool's call a key of its own, derived from that of the step around it.

    A step that runs again asks its model anew, which gives other ids and maybe another order.
    So a call is known by what it asks for, and by how often the step has asked for that.
    """
    step, outer = in_step.get(), running.get()
    if step is None or outer is None:
        yield
        return
    call, made = fingerprint([outer.key, name, arguments]), _made.setdefault(step.driver, Counter())
    made[alike := (step.place, outer.attempt, call)] += 1
    token = running.set(replace(outer, name=name, key=str(uuid5(_KEYS, f"{call}/{made[alike]}"))))
    try:
        yield
    finally:
        running.reset(token)
