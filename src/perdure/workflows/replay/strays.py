"""Refuses calls from threads and event loops of a workflow's own making, which have no places.

On such a thread a step would go unrecorded, and run again in each replay. Python does not say who
started a thread, so `Thread.start` is wrapped to note it.
"""

import threading
from functools import cache, wraps
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet, ref

from perdure.effects.body import body
from perdure.effects.current import running
from perdure.errors import PerdureError

if TYPE_CHECKING:
    from perdure.workflows.replay.call import Call
    from perdure.workflows.replay.driver import Driver

# These serve the whole process, and carry each caller's context along.
_SHARED_POOLS = ("perdure-", "asyncio_", "AnyIO")

_starters: WeakKeyDictionary[threading.Thread, "ref[Driver]"] = WeakKeyDictionary()


@cache
def watch_threads() -> None:
    start = threading.Thread.start

    @wraps(start)
    def noted(thread: threading.Thread) -> None:
        driver = getattr(body.get(), "driver", None) or _starter()
        if driver and not thread.name.startswith(_SHARED_POOLS):
            _starters[thread] = ref(driver)
        start(thread)

    threading.Thread.start = noted  # type: ignore[method-assign, assignment]


def _starter() -> "Driver | None":
    found = _starters.get(threading.current_thread()) if _starters else None
    return found() if found and not running.get() else None


def refuse_stray(name: str) -> None:
    """Stop the run too, since a thread's exception may reach nobody."""
    if (driver := _starter()) and not driver.has_left:
        error = PerdureError(
            f"Run {driver.id!r} called {name} on a thread that its workflow started, where it "
            "cannot be recorded. Use perdure.map or perdure.gather, or start the thread in a step."
        )
        driver.halt(error)
        raise error


def refuse_ambiguous(call: "Call") -> None:
    """The tasks of a loop that the code runs itself share one branch, so timing orders their calls.

    A replay in another order diverges, unless the calls are alike: those would swap results.
    """
    import asyncio

    task, rivals, alike = asyncio.current_task(), call.branch.rivals, (call.name, call.digest)
    if task in rivals.get(alike, ()):
        call.branch.stop(
            PerdureError(
                f"Run {call.driver.id!r} makes the same call of {call.name} from two tasks of its "
                "own event loop, and a replay could not tell them apart. Make the workflow "
                "`async def` in place of calling asyncio.run, or use perdure.gather."
            )
        )
    if others := asyncio.all_tasks() - {task}:
        rivals.setdefault(alike, WeakSet()).update(others)
