"""One logic for sync and async callers.

Anything that calls users' code or sleeps is written once, as a generator (`Work`). It does its
storage I/O directly and yields a `Wait` wherever else it would block. `block` runs it on the
calling thread. `wait` runs each stretch between yields on a pool thread, off the event loop.
"""

from perdure.waiting.jobs import Bell, Job, Wait, Work, call, is_async, pause
from perdure.waiting.runners import block, offload, twin, wait

__all__ = [
    "Bell",
    "Job",
    "Wait",
    "Work",
    "block",
    "call",
    "is_async",
    "offload",
    "pause",
    "twin",
    "wait",
]
