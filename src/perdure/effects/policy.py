"""The one rule for side effects: record the intent, do the work, record the outcome.

An intent with no outcome means *unknown*. What follows is decided here, for tools and steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import msgspec

from perdure.effects.body import body
from perdure.effects.current import Current, running
from perdure.errors import InvalidValueError, ToolError
from perdure.waiting import Job, Wait, Work, is_async

Replay: TypeAlias = Literal["safe", "never"]

# A call that has been cut off this often is probably what kills the process.
MAX_CRASHES = 3


class Policy(msgspec.Struct, frozen=True):
    """`recover(key)` returns the call's result, or None to say that nothing happened."""

    replay: Replay = "never"
    recover: Callable[[str], Any] | None = None

    def __post_init__(self) -> None:
        if self.replay not in ("safe", "never"):
            raise InvalidValueError(f'replay must be "safe" or "never", not {self.replay!r}.')

    def after_unknown(self, recorded: str) -> Literal["rerun", "recover", "stop"]:
        """`recorded` is the replay in the intent: both then and now must say that it is safe."""
        if self.replay == "safe" and recorded == "safe":
            return "rerun"
        return "recover" if self.recover else "stop"


class Unrecovered(Exception):
    """`recover` itself failed, so the outcome is still unknown."""


def may_have_happened(error: BaseException) -> bool:
    """A bank can pay and then time out. Only ToolError says that nothing happened."""
    return not isinstance(error, ToolError)


def effect(fn: Callable[[], Any], call: Current, *, awaits: bool, inline: bool) -> Job:
    """A job that runs `fn` as this call. Its intent must be durable before it starts."""
    job = Job(fn, awaits=awaits, inline=inline)
    job.context.run(_enter, call)
    return job


def _enter(call: Current) -> None:
    running.set(call)
    body.set(None)


def recovered(policy: Policy, call: Current) -> Work[Any]:
    """Ask the outside world for the result of a call. None means that it may run again."""
    if policy.recover is None:
        raise Unrecovered("it has no recover function")
    ask = partial(policy.recover, call.key)
    job = effect(ask, call, awaits=is_async(policy.recover), inline=True)
    yield Wait((job,))
    try:
        return job.result()
    except Exception as error:
        raise Unrecovered(f"recover raised {type(error).__name__}: {error}") from error
