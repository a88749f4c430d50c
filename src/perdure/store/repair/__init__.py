"""Finding damage in a store, and saving all that can be saved."""

from perdure.store.repair.commands import (
    CheckReport,
    StreamReport,
    acheck,
    aplan_repair,
    arepair,
    check,
    plan_repair,
    repair,
)
from perdure.store.repair.damage import Problem

__all__ = [
    "CheckReport",
    "Problem",
    "StreamReport",
    "acheck",
    "aplan_repair",
    "arepair",
    "check",
    "plan_repair",
    "repair",
]
