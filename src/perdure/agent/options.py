"""How an agent is set up, beyond its model and its tools."""

from collections.abc import Callable
from typing import Any

import msgspec

from perdure.errors import InvalidValueError
from perdure.plain import JsonObject
from perdure.session.operation import Operation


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
        if self.seconds is not None and operation.elapsed_ms(now) >= 1000 * self.seconds:
            return _reached("max_seconds", self.seconds)
        return None

    def left(self, operation: Operation, now: int) -> "Limits":
        """What remains for a sub-agent, whose turns are its own."""
        used = operation.usage.tokens, operation.usage.known_cost, operation.elapsed_ms(now) / 1000
        pairs = zip((self.tokens, self.cost, self.seconds), used, strict=True)
        tokens, cost, seconds = (None if limit is None else limit - n for limit, n in pairs)
        return Limits(None, tokens, cost, seconds)

    def within(self, outer: "Limits") -> "Limits":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(outer), strict=True)
        return Limits(*(min((n for n in pair if n is not None), default=None) for pair in pairs))


def _reached(code: str, limit: float) -> JsonObject:
    return {"code": code, "message": f"The run reached its limit, {code}={limit:g}."}
