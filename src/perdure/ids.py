"""Time and fresh ids: the two things that folds and planners are handed, and never read."""

from os import urandom
from time import time_ns

from perdure.errors import InvalidValueError

MAX_ID_LENGTH = 1000


def now_ms() -> int:
    return time_ns() // 1_000_000


def new_id() -> str:
    """A UUIDv7, which the standard library has only from Python 3.14."""
    time, x = (time_ns() // 1_000_000).to_bytes(6).hex("-", -4), urandom(9).hex()
    return f"{time}-7{x[:3]}-8{x[3:6]}-{x[6:]}"


def checked_id(value: object, what: str = "id") -> str:
    if not isinstance(value, str) or not value:
        raise InvalidValueError(f"The {what} must be text that is not empty, not {value!r}.")
    if len(value) > MAX_ID_LENGTH:
        raise InvalidValueError(
            f"The {what} has {len(value):,} characters, and the limit is {MAX_ID_LENGTH:,}."
        )
    return value
