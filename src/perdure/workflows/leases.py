"""Holds a run's lease for some work, and lets go of it wherever Ctrl-C lands."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from perdure.log import Journal, Lease
from perdure.waiting import Work, block, call
from perdure.workflows.fold import DRIVER, RunFold

T = TypeVar("T")


def holding(
    journal: Journal[RunFold], work: Callable[[Lease | None], Work[T]], patience: float = 0
) -> Work[T]:
    """`work` gets None if another still has the lease after `patience` seconds."""
    lease = None
    try:
        lease = yield from journal.lease(DRIVER, patience)
        with lease or nullcontext():
            return (yield from work(lease))
    finally:
        if lease:  # Ctrl-C may have landed on the way into the block, or out of it
            lease.release()


def with_lease(journal: Journal[RunFold], fn: Callable[[Lease | None], T]) -> T:
    """As `holding`, for a function that waits for nothing."""
    result: T = block(holding(journal, partial(call, fn)))
    return result
