"""Crash-proof state for AI agents: conversations, an agent loop, workflows and shared records."""

from importlib import import_module
from typing import TYPE_CHECKING

from perdure.agent.agent import Agent
from perdure.agent.model import Request
from perdure.agent.options import Compaction, Hooks
from perdure.agent.result import Result
from perdure.agent.tools import Tool, ToolResult, tool
from perdure.effects.current import current
from perdure.errors import (
    BusyError,
    ConflictError,
    DamagedError,
    DivergedError,
    InvalidValueError,
    MissingExtraError,
    ModelError,
    NotFoundError,
    PerdureError,
    StorageError,
    ToolError,
    UnknownOutcomeError,
    VersionError,
)
from perdure.plain import to_plain
from perdure.session.events import Event
from perdure.session.handle import Session
from perdure.session.handle.deciding import PendingCall
from perdure.session.messages import Block, Entry, Message, ToolCall, image
from perdure.session.totals import Usage
from perdure.state import Change, DataLossWarning, Difference, FrozenError, History, Snapshot, State
from perdure.store import Store, open
from perdure.workflows import (
    AgentFailedError,
    Budget,
    LogLine,
    Run,
    RunEvent,
    RunFailedError,
    RunInfo,
    RunSummary,
    Spent,
    StepInfo,
    TimedOutError,
    Worker,
    acall_step,
    agather,
    amap,
    asleep,
    await_signal,
    call_step,
    gather,
    in_workflow,
    map,
    note,
    now,
    patched,
    random,
    sleep,
    step,
    uuid,
    wait,
    with_budget,
    workflow,
)

__all__ = [
    "Agent",
    "AgentFailedError",
    "Block",
    "Budget",
    "BusyError",
    "Change",
    "Compaction",
    "ConflictError",
    "DamagedError",
    "DataLossWarning",
    "Difference",
    "DivergedError",
    "Entry",
    "Event",
    "FrozenError",
    "History",
    "Hooks",
    "InvalidValueError",
    "LogLine",
    "Message",
    "MissingExtraError",
    "ModelError",
    "NotFoundError",
    "PendingCall",
    "PerdureError",
    "Request",
    "Result",
    "Run",
    "RunEvent",
    "RunFailedError",
    "RunInfo",
    "RunSummary",
    "Session",
    "Snapshot",
    "Spent",
    "State",
    "StepInfo",
    "StorageError",
    "Store",
    "TimedOutError",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "UnknownOutcomeError",
    "Usage",
    "VersionError",
    "Worker",
    "acall_step",
    "agather",
    "amap",
    "asleep",
    "await_signal",
    "call_step",
    "current",
    "gather",
    "image",
    "in_workflow",
    "map",
    "note",
    "now",
    "open",
    "patched",
    "random",
    "sleep",
    "step",
    "to_plain",
    "tool",
    "uuid",
    "wait",
    "with_budget",
    "workflow",
]

if TYPE_CHECKING:
    from perdure import adapters as adapters
    from perdure import formats as formats
    from perdure import testing as testing
else:

    def __getattr__(name):
        """These load on first use, so that `import perdure` stays quick."""
        if name in ("adapters", "formats", "testing"):
            return import_module(f"perdure.{name}")
        raise AttributeError(f"module 'perdure' has no attribute {name!r}")
