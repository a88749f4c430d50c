"""Times, counts and money: short for a person, and exact in a pipe."""

import time

from perdure.display import dollars
from perdure.ids import now_ms

_LAST_SECOND = 253_402_214_400  # in the year 9999
_SPANS = (("y", 31_536_000), ("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def _seconds(ms: int) -> int:
    return max(0, min(ms // 1000, _LAST_SECOND))


def instant(ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_seconds(ms)))


def clock(ms: int | None) -> str:
    """Local time, with the date unless it is today's."""
    if not ms:
        return ""
    then = time.localtime(_seconds(ms))
    return time.strftime("%X" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %X", then)


def span(ms: int) -> str:
    if ms < 10_000:
        return f"{max(ms, 0)}ms" if ms < 1000 else f"{ms / 1000:.1f}s"
    return next(f"{ms // 1000 // size}{unit}" for unit, size in _SPANS if ms >= 1000 * size)


def ago(ms: int) -> str:
    elapsed = now_ms() - ms
    return clock(ms) if elapsed < -60_000 else "now" if elapsed < 10_000 else f"{span(elapsed)} ago"


def short(number: float) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("k", 1000)):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return str(round(number))


def spent(tokens: float, cost: float | None) -> str:
    if not (tokens or cost):
        return ""
    return f"{short(tokens)} tokens, {dollars(cost, 'price unknown')}"
