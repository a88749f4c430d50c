"""Tokens and cost, added up from usage records."""

from typing import Self

import msgspec

from perdure.plain import JsonObject


class Usage(msgspec.Struct, frozen=True, gc=False):
    input: int | float = 0
    output: int | float = 0
    cache_read: int | float = 0
    cache_write: int | float = 0
    tokens: int | float = 0
    known_cost: float = 0
    unpriced: int = 0  # how many requests had no price

    @property
    def cost(self) -> float | None:
        """In dollars. None if any request had no known price: unknown is not zero."""
        return None if self.unpriced else self.known_cost

    def plus(self, usage: JsonObject) -> Self:
        """Add a usage object as the log stores it."""
        cost = usage.get("cost")
        return type(self)(
            self.input + (usage.get("input") or 0),
            self.output + (usage.get("output") or 0),
            self.cache_read + (usage.get("cacheRead") or 0),
            self.cache_write + (usage.get("cacheWrite") or 0),
            self.tokens + (usage.get("totalTokens") or 0),
            self.known_cost + ((cost and cost.get("total")) or 0),
            self.unpriced + (cost is None or usage.get("partlyPriced") is True),
        )

    def stored(self) -> JsonObject:
        """The reverse of `plus`."""
        usage: JsonObject = {
            "input": self.input,
            "output": self.output,
            "cacheRead": self.cache_read,
            "cacheWrite": self.cache_write,
            "totalTokens": self.tokens,
        }
        if self.known_cost or not self.unpriced:
            usage["cost"] = {"total": self.known_cost}
            if self.unpriced:
                usage["partlyPriced"] = True
        return usage

    def __add__(self, other: "Usage") -> Self:
        return self.plus(other.stored())
