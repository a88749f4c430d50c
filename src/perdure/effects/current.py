"""What a running tool or step can learn about its call."""

from contextvars import ContextVar
from typing import Any

import msgspec

from perdure.errors import PerdureError


class Current(msgspec.Struct, frozen=True, kw_only=True):
    key: str  # the idempotency key: the same each time that this call is tried
    name: str
    attempt: int = 1
    session_id: str | None = None
    run_id: str | None = None
    deps: Any = None


running: ContextVar[Current | None] = ContextVar("perdure_current", default=None)


def current() -> Current:
    """The call in progress, inside a tool, a step or a `recover` function."""
    call = running.get()
    if call is None:
        raise PerdureError(
            "perdure.current() works only inside a tool that an agent is running, "
            "or a step that a workflow is running."
        )
    return call
