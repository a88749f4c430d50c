"""Calls that outlive their driver, since a `def` tool on a thread cannot be stopped.

The next driver in this process waits for the real result. Without that, it could ask `recover`
about a payment still on its way, be told that nothing happened, and pay again.
"""

import threading
from typing import Any

from perdure.effects.policy import Unrecovered
from perdure.waiting import Job, threads

KEPT_RESULTS = 256
_INTERRUPTED = "the call was interrupted before it returned"

_strays: dict[str, tuple[Job, threading.Event]] = {}  # by the id of the call's result
threads.after_fork(_strays.clear)


def leave(id: str, job: Job) -> None:
    if id not in _strays:  # or else `job` only waits for the stray
        ended = threading.Event()
        job.wake = ended.set
        if job.done:
            ended.set()
        _strays[id] = job, ended
    done = [id for id, (job, _) in _strays.copy().items() if job.done]
    for stale in done[:-KEPT_RESULTS]:
        forget(stale)


def forget(id: str) -> None:
    _strays.pop(id, None)


def exists(id: str) -> bool:
    return id in _strays


def result(id: str) -> Any:
    """Blocks until the call has ended."""
    if not (stray := _strays.get(id)):
        raise Unrecovered(_INTERRUPTED)
    job, ended = stray
    ended.wait()
    if job.error and not isinstance(job.error, Exception):  # not this driver's to be stopped by
        raise Unrecovered(_INTERRUPTED)
    return job.result()
