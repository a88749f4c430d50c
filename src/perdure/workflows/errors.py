"""The errors that only workflows raise."""

from perdure.errors import PerdureError
from perdure.plain import JsonObject


class RunFailedError(PerdureError):
    """A run ended or stopped for a reason other than an exception in its code.

    `reason` is "budget", "time", "aborted" or "crashes".
    """

    def __init__(self, message: str, *, reason: str = "", run_id: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.run_id = run_id


class AgentFailedError(PerdureError):
    """An agent that a workflow ran failed, or was aborted. Its session has the whole story."""

    def __init__(self, message: str, *, session_id: str = "", code: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.session_id = session_id


class TimedOutError(PerdureError, TimeoutError):
    """A step, a wait for a signal or a wait for a run's result took longer than its timeout."""


class Halt(BaseException):
    """Unwinds a workflow's code when it must stop here. `except Exception` does not catch it."""


class Leave(Halt):
    """The driver leaves the run with this status, for another to go on."""

    def __init__(self, status: str, needs: list[JsonObject] | None = None) -> None:
        self.status, self.needs = status, needs
