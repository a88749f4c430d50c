"""Lets the crash kit see each side effect take place."""

from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any

from perdure.effects.current import Current
from perdure.effects.policy import Policy

# Each is told of a call whose function has returned, before its outcome is recorded.
witnesses: list[Callable[[Policy, Current, Callable[[], Any]], object]] = []


def witnessed(fn: Callable[[], Any], policy: Policy, call: Current) -> Callable[[], Any]:
    if not witnesses:
        return fn

    def told(result: Any) -> Any:
        for witness in witnesses:
            witness(policy, call, fn)
        return result

    async def told_later(pending: Awaitable[Any]) -> Any:
        return told(await pending)

    return lambda: told_later(result) if isawaitable(result := fn()) else told(result)
