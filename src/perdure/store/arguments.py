"""Checks that the listings share, so that every back end refuses the same arguments."""

from perdure.errors import InvalidValueError
from perdure.session.handle.base import checked_count


def require(is_right: bool, name: str, wanted: str, value: object) -> None:
    if not is_right:
        raise InvalidValueError(f"`{name}` must be {wanted}, not {value!r:.80}.")


def checked_prefix(prefix: str) -> str:
    require(isinstance(prefix, str), "prefix", "text", prefix)
    return prefix


def checked_limit(limit: int | None) -> int | None:
    return None if limit is None else checked_count(limit, "limit")
