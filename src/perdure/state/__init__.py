"""Shared state: one JSON document that many processes change safely."""

from perdure.state.handle import State
from perdure.state.snapshot import FrozenError, History, Snapshot
from perdure.state.transaction import DataLossWarning
from perdure.state.versions import Change, Difference

__all__ = ["Change", "DataLossWarning", "Difference", "FrozenError", "History", "Snapshot", "State"]
