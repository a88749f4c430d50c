"""A run's lease, for a change that nobody may drive the run through."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from perdure.log import Journal, Lease, holding
from perdure.waiting import block, call
from perdure.workflows.fold import DRIVER, RunFold

T = TypeVar("T")


def with_lease(journal: Journal[RunFold], fn: Callable[[Lease | None], T]) -> T:
    """`fn` gets None if another has the lease."""
    result: T = block(holding(journal, DRIVER, partial(call, fn)))
    return result
