"""Durable workflows: functions whose steps are recorded, so that a run goes on after a crash."""

from perdure.workflows.budget import Budget, Spent
from perdure.workflows.calls.groups import agather, amap, gather, map
from perdure.workflows.calls.timers import asleep, await_signal, sleep, wait
from perdure.workflows.calls.values import note, now, patched, random, uuid
from perdure.workflows.control.run import Run
from perdure.workflows.control.trace import LogLine, RunEvent, RunInfo, RunSummary, StepInfo
from perdure.workflows.control.worker import Worker
from perdure.workflows.definitions import (
    acall_step,
    call_step,
    in_workflow,
    step,
    with_budget,
    workflow,
)
from perdure.workflows.errors import AgentFailedError, RunFailedError, TimedOutError

__all__ = [
    "AgentFailedError",
    "Budget",
    "LogLine",
    "Run",
    "RunEvent",
    "RunFailedError",
    "RunInfo",
    "RunSummary",
    "Spent",
    "StepInfo",
    "TimedOutError",
    "Worker",
    "acall_step",
    "agather",
    "amap",
    "asleep",
    "await_signal",
    "call_step",
    "gather",
    "in_workflow",
    "map",
    "note",
    "now",
    "patched",
    "random",
    "sleep",
    "step",
    "uuid",
    "wait",
    "with_budget",
    "workflow",
]
