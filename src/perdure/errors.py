"""Every error that perdure raises. Each says what happened, where, and what to do next."""


class PerdureError(Exception):
    """The base of all perdure's errors."""


class BusyError(PerdureError):
    """Another live process, thread or task holds what this call needs."""


class ConflictError(PerdureError):
    """An id was used again for different input, or the target is not in the state required."""


class NotFoundError(PerdureError, LookupError):
    """There is no such session, entry, lane, run or state."""

    def __init__(self, message: str, *, code: str = "not_found") -> None:
        super().__init__(message)
        self.code = code


class DamagedError(PerdureError):
    """Stored bytes fail a check. Nothing was skipped and nothing was changed."""

    def __init__(self, message: str, *, stream: str = "", line: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.stream = stream
        self.line = line
        self.code = code


class VersionError(PerdureError):
    """The data was written by another program, or by a newer perdure."""


class InvalidValueError(PerdureError, ValueError):
    """A value or a change was refused before anything was written."""

    def __init__(self, message: str, *, path: str = "", code: str = "invalid_value") -> None:
        super().__init__(message)
        self.path = path
        self.code = code


class StorageError(PerdureError):
    """The disk or the database failed. The write was not acknowledged."""


class DivergedError(PerdureError):
    """A workflow asked for a step other than the one that its run recorded."""


class UnknownOutcomeError(PerdureError):
    """A step was cut off, and nobody knows whether its side effect happened."""


class ToolError(PerdureError):
    """Raise this in a tool or a step to say that it failed and that nothing happened."""


class ModelError(PerdureError):
    """Raise this in a model to say how its failure should be handled.

    `retry` asks for another attempt, after at least `retry_after` seconds. `overflow` says that
    the request did not fit the model's context window.
    """

    def __init__(
        self, message: str, *, retry: bool = False, retry_after: float = 0, overflow: bool = False
    ) -> None:
        super().__init__(message)
        self.retry = retry
        self.retry_after = retry_after
        self.overflow = overflow


class MissingExtraError(PerdureError, ImportError):
    """A feature needs a package that is not installed."""

    @classmethod
    def naming(cls, extra: str, feature: str) -> "MissingExtraError":
        return cls(f"{feature} needs the extra {extra!r}. Install perdure[{extra}].")
