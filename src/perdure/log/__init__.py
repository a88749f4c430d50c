"""The append-only log: the only code that touches storage."""

from perdure.log.contract import (
    Commit,
    Fold,
    Kind,
    Lease,
    Moved,
    Position,
    Query,
    Record,
    Stream,
    Summary,
)
from perdure.log.holding import TakeLease, holding, with_leases
from perdure.log.journal import Draft, Journal
from perdure.log.log import Log
from perdure.log.view import View

__all__ = [
    "Commit",
    "Draft",
    "Fold",
    "Journal",
    "Kind",
    "Lease",
    "Log",
    "Moved",
    "Position",
    "Query",
    "Record",
    "Stream",
    "Summary",
    "TakeLease",
    "View",
    "holding",
    "with_leases",
]
