"""How agents and shared state take part in a workflow whose body calls them."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

from perdure.plain import Json
from perdure.waiting import Work


class Body(Protocol):
    def record(self, name: str, input: Json, work: Callable[[], Work[Json]]) -> Work[Json]:
        """Do `work` as a safe step, or return what it returned before.

        Call this on the body's own thread or task: the call fixes the step's place in the run.
        """

    def run_agent(self, agent: Any, session: Any, prompt: Any, **options: Any) -> Work[Any]:
        """Run an agent as a step, in a linked session of its own if `session` is None."""

    def stop(self, error: Exception) -> NoReturn:
        """Leave the run resumable and raise `error` to its caller, past any `except` in it."""


# Set in a workflow's own body, and None inside its steps and tools.
body: ContextVar[Body | None] = ContextVar("perdure_body", default=None)
