"""Holds a lease for some work, and lets go of it wherever Ctrl-C lands."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from perdure.log.contract import Lease
from perdure.log.journal import Journal
from perdure.waiting import Work

T = TypeVar("T")


def holding(
    journal: Journal[Any], name: str, work: Callable[[Lease | None], Work[T]], patience: float = 0
) -> Work[T]:
    """`work` gets None if another still has the lease after `patience` seconds."""
    lease = None
    try:
        lease = yield from journal.lease(name, patience)
        with lease or nullcontext():
            return (yield from work(lease))
    finally:
        if lease:  # Ctrl-C may have landed on the way into the block, or out of it
            lease.release()
