"""Holds leases for some work, and lets go of them wherever Ctrl-C lands."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar

from perdure.log.contract import Lease
from perdure.log.journal import Journal
from perdure.waiting import Work

T = TypeVar("T")
TakeLease: TypeAlias = Callable[[str], Lease | None]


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


def with_leases(journal: Journal[Any], action: Callable[[TakeLease], T]) -> T:
    """For what never waits. The leases that `action` takes end with it."""
    taken: list[Lease | None] = []

    def take(name: str) -> Lease | None:
        taken.append(journal.stream.lease(name))
        return taken[-1]

    def release() -> None:
        for lease in filter(None, taken):
            lease.release()

    try:
        try:
            return action(take)
        finally:
            release()
    except BaseException:  # Ctrl-C may have struck inside `finally`
        release()
        raise
