"""What the planner is told, and what it can ask the driver to do."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import msgspec

from perdure.agent.options import Limits
from perdure.agent.tools import Tool
from perdure.plain import JsonObject
from perdure.session.calls import Call
from perdure.session.writer import Writer


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    """What the agent's present code declares."""

    tools: Mapping[str, Tool[..., Any]]
    limits: Limits
    max_attempts: int
    retry_delay: float
    max_parallel_tools: int
    output_retries: int | None  # None unless typed output is wanted


class Verdict(msgspec.Struct, frozen=True):
    """What users' code made of a call: a result to give in its place, or else how to run it."""

    result: JsonObject | None = None
    bound: Callable[[], Any] | None = None
    needs_approval: bool = False
    outcome: JsonObject | None = None  # of this very call, if other lanes or callers may know more


class Known(msgspec.Struct):
    """What only the live driver knows. Losing it in a crash costs nothing."""

    is_too_long: Callable[[Writer], bool]
    is_stray: Callable[[str], bool]  # this process began that result's call, and kept track of it
    closing: bool = False  # a new prompt has overtaken the operation
    running: set[int] = set()  # of the batch's calls, by index
    verdicts: dict[tuple[int, bool], Verdict] = {}  # a decision may change a call's arguments
    visited: set[int] = set()  # sub-agents that this driver has already looked in on
    waited_for: tuple[str, int] | None = None
    fetched: bool = False
    cancelled_deferred: bool = False


class Ask(msgspec.Struct, frozen=True):
    """Request a reply or a summary. Its `step_attempt` is in the same commit."""

    kind: str
    result_id: str
    attempt: int
    reason: str | None


class Fetch(msgspec.Struct, frozen=True):
    """Fetch a deferred reply once, or cancel it."""

    handle: JsonObject
    cancel: bool = False


class BackOff(msgspec.Struct, frozen=True):
    seconds: float
    after: tuple[str, int]


class Vet(msgspec.Struct, frozen=True):
    """Get a `Verdict`. It runs users' code, which the planner must not."""

    call: Call


class Run(msgspec.Struct, frozen=True):
    """Start a call, whose `tool_started` is in this commit or an earlier one.

    `recover` asks the outside world first. `close` ends a sub-agent's run. `rejoin` waits for a
    call that an earlier driver in this process left running.
    """

    index: int
    how: Literal["run", "recover", "close", "rejoin"]
    is_first: bool = False  # nothing has been done for this intent yet


class Interrupt(msgspec.Struct, frozen=True):
    """Stop whatever is in progress and can be stopped."""


Action: TypeAlias = Ask | Fetch | BackOff | Vet | Run | Interrupt
# None means that something was written, and that the planner should look again.
Plan: TypeAlias = list[Action] | None
