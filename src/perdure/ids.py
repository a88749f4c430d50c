"""Time and fresh ids: the two things that folds and planners are handed, and never read."""

from os import urandom
from time import time_ns

from perdure.errors import InvalidValueError

MAX_ID_LENGTH = 1000


def now_ms() -> int:
    return time_ns() // 1_000_000


def new_id() -> str:
    """A UUIDv7, which the standard library has only from Python 3.14."""
    x = f"{time_ns() // 1_000_000:012x}{urandom(9).hex()}"
    return f"{x[:8]}-{x[8:12]}-7{x[12:15]}-8{x[15:18]}-{x[18:]}"


def checked_id(value: object, what: str = "id") -> str:
    if not isinstance(value, str) or not value:
        raise InvalidValueError(f"The {what} must be text that is not empty, not {value!r}.")
    if len(value) > MAX_ID_LENGTH:
        raise InvalidValueError(
            f"The {what} has {len(value):,} characters, and the limit is {MAX_ID_LENGTH:,}."
        )
    return value
