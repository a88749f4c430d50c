"""Tokens and cost, added up charge by charge."""

from typing import NamedTuple

from perdure.log import Record
from perdure.viewer.digests import Digest

BARS = 48


class Bar(NamedTuple):
    """The charges from `first` to `last`, counted from 1."""

    first: int
    last: int
    tokens: float
    cost: float


class Spending(Digest):
    """Of a session or a run."""

    def __init__(self) -> None:
        self._totals: list[tuple[float, float]] = [(0, 0)]
        self._by_place: dict[str, tuple[float, float]] = {}

    def add(self, record: Record) -> None:
        if record.get("type") not in ("usage", "usage_record"):
            return
        if "place" in record:  # a run's record replaces the last figure for its place
            tokens_before, cost_before = self._by_place.get(record["place"], (0, 0))
            self._by_place[record["place"]] = record["tokens"], record["cost"]
            tokens, cost = record["tokens"] - tokens_before, record["cost"] - cost_before
        else:
            usage = record["usage"]
            tokens, cost = usage.get("totalTokens"), (usage.get("cost") or {}).get("total")
        tokens_so_far, cost_so_far = self._totals[-1]
        self._totals.append((tokens_so_far + (tokens or 0), cost_so_far + (cost or 0)))

    def bars(self) -> list[Bar]:
        totals, charges = self._totals, len(self._totals) - 1
        size, bars = -(-charges // BARS) or 1, []
        for start in range(0, charges, size):
            end = min(start + size, charges)
            tokens, cost = (b - a for a, b in zip(totals[start], totals[end], strict=True))
            bars.append(Bar(start + 1, end, tokens, cost))
        return bars
