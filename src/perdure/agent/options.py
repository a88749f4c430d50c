"""How an agent is set up, beyond its model and its tools."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict

import msgspec

from perdure.errors import InvalidValueError
from perdure.plain import JsonObject
from perdure.session.events import Event
from perdure.session.operation import Operation
from perdure.session.totals import Usage
from perdure.waiting import is_async

IfBusy: TypeAlias = Literal["raise", "queue", "steer"]


class Hooks(msgspec.Struct, frozen=True, kw_only=True):
    """Each may be `def` or `async def`, and returns None to leave things as they are.

    before_model(request) -> Request
    after_model(reply) -> Message, before the reply is stored
    before_tool(call): raise to block the call; the model is told why
    after_tool(call, result) -> Message or text, before the result is stored
    """

    before_model: Callable[..., Any] | None = None
    after_model: Callable[..., Any] | None = None
    before_tool: Callable[..., Any] | None = None
    after_tool: Callable[..., Any] | None = None


class Compaction(msgspec.Struct, frozen=True, kw_only=True):
    """When and how a long context is summarised. Sizes are in tokens.

    `threshold` defaults to 80% of the model's context window, where that is known.
    `summarise(messages, instructions)` returns text; by default the agent's model writes it.
    """

    threshold: int | None = None
    keep: int = 20_000
    summarise: Callable[..., Any] | None = None


class Limits(msgspec.Struct, frozen=True):
    """For one run, across restarts, and checked before each model call."""

    turns: int | None = None
    tokens: float | None = None
    cost: float | None = None
    seconds: float | None = None

    def checked(self) -> "Limits":
        for name, limit in msgspec.structs.asdict(self).items():
            if limit is not None and not (isinstance(limit, int | float) and limit > 0):
                raise InvalidValueError(f"max_{name} must be a number above 0, not {limit!r}.")
        return self

    def exceeded(self, operation: Operation, now: int) -> JsonObject | None:
        """The error that ends the run, if it has reached a limit."""
        usage = operation.usage
        if self.turns is not None and operation.turns >= self.turns:
            return _reached("max_turns", self.turns)
        if self.tokens is not None and usage.tokens >= self.tokens:
            return _reached("max_tokens", self.tokens)
        if self.cost is not None and usage.cost is None:
            message = "The model reported no cost, so max_cost cannot be kept. Use max_tokens."
            return {"code": "unknown_cost", "message": message}
        if self.cost is not None and usage.known_cost >= self.cost:
            return _reached("max_cost", self.cost)
        return self.overdue(operation, now)

    def overdue(self, operation: Operation, now: int) -> JsonObject | None:
        if self.seconds is not None and operation.elapsed_ms(now) >= 1000 * self.seconds:
            return _reached("max_seconds", self.seconds)
        return None

    def less(self, spent: Usage, seconds: float) -> "Limits":
        """What remains for a sub-agent, whose turns are its own."""
        return Limits(
            tokens=None if self.tokens is None else self.tokens - spent.tokens,
            cost=None if self.cost is None else self.cost - spent.known_cost,
            seconds=None if self.seconds is None else self.seconds - seconds,
        )

    def within(self, outer: "OuterLimits") -> "Limits":
        if outer is None:
            return self
        outer = outer() if callable(outer) else outer
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(outer), strict=True)
        return Limits(*(min((n for n in pair if n is not None), default=None) for pair in pairs))


OuterLimits: TypeAlias = Limits | Callable[[], Limits] | None


class Owner(msgspec.Struct, frozen=True):
    """The workflow's run that sends a prompt. It is recorded, so that other runs wait for it."""

    run: str
    waits_for: Callable[[Operation], bool]  # an operation that its prompt would otherwise close


class DriveOptions(TypedDict, total=False):
    """None of these is stored, so give them again on resume."""

    deps: Any  # reaches tools as `perdure.current().deps`
    model_settings: Mapping[str, Any] | None
    on_event: Callable[[Event], object] | None
    limits: OuterLimits  # on top of the agent's own
    guard: Callable[[Usage], object] | None  # may raise before a model call; the run stays open


class RunOptions(DriveOptions, total=False):
    id: str | None  # the prompt's: sent again, it resumes its run or returns the result
    instructions: str | None  # in place of the agent's, and recorded for resume
    if_busy: IfBusy
    for_workers: bool  # False keeps workers from resuming a named agent's run
    owner: Owner  # set by a workflow's step


def check_options(options: DriveOptions, allowed: type, method: str) -> None:
    if unknown := options.keys() - allowed.__annotations__:
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")
    if (on_event := options.get("on_event")) and is_async(on_event):
        raise InvalidValueError("`on_event` is never awaited. Give a `def`, or use `astream`.")
    if (if_busy := options.get("if_busy", "raise")) not in ("raise", "queue", "steer"):
        raise InvalidValueError(f'if_busy must be "raise", "queue" or "steer", not {if_busy!r}.')


def _reached(code: str, limit: float) -> JsonObject:
    if limit <= 0:  # no user can set that, so it was handed down
        return {"code": code, "message": "What started this run has ended, or is out of budget."}
    return {"code": code, "message": f"The run reached its limit, {code}={limit:g}."}
