"""Limits on what a run, with its children and agents, may spend."""

from math import isfinite

import msgspec

from perdure.errors import InvalidValueError


def checked_amount(value: object, name: str) -> float:
    if isinstance(value, int | float) and type(value) is not bool and isfinite(value):
        if value >= 0:
            return value
    raise InvalidValueError(f"{name} must be a number that is not negative, not {value!r}.")


class Spent(msgspec.Struct, frozen=True, gc=False):
    tokens: int = 0
    cost: float = 0


class Budget(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`seconds` is time on the clock since the run first started, waits and outages included."""

    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in msgspec.structs.asdict(self).items():
            if limit is not None:
                checked_amount(limit, f"A budget's {name}")

    def deadline(self, started: int | None) -> int | None:
        if self.seconds is None or started is None:
            return None
        return started + int(1000 * self.seconds)

    def exceeded_by(self, spent: Spent) -> str | None:
        if self.tokens is not None and spent.tokens >= self.tokens:
            return f"has used {spent.tokens:,} tokens of its budget of {self.tokens:,}"
        if self.cost is not None and spent.cost >= self.cost:
            return f"has spent ${spent.cost:.4g} of its budget of ${self.cost:.4g}"
        return None
