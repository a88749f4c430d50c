"""A run's lease, for a change that nobody may drive the run through."""

from collections.abc import Callable
from typing import TypeVar

from perdure.log import Journal, Lease, with_leases
from perdure.workflows.fold import DRIVER, RunFold

T = TypeVar("T")


def with_lease(journal: Journal[RunFold], fn: Callable[[Lease | None], T]) -> T:
    """`fn` gets None if another has the lease."""
    return with_leases(journal, lambda take: fn(take(DRIVER)))
