"""Values as people read and type them, the same in the command line, the viewer and exports."""

import re
from datetime import datetime, timedelta

from perdure import plain

_EPOCH = datetime(1970, 1, 1)
_LAST_MS = 253_402_300_799_999  # the end of the year 9999

# Controls, what turns the direction of the text around it, and lone surrogates.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """For a document: spells out each character that would be unseen or unsendable."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def iso(ms: int) -> str:
    return (_EPOCH + timedelta(0, 0, 0, min(ms, _LAST_MS))).isoformat("T", "milliseconds") + "Z"


def dollars(cost: float | None, unknown: str = "unknown") -> str:
    """Neither an unknown price nor a tiny one is zero."""
    if cost is None:
        return unknown
    return f"${max(cost, 0.0001):.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def counted(number: float, noun: str = "", plural: str = "") -> str:
    noun = noun if number == 1 or not noun else plural or f"{noun}s"
    return f"{round(number):,} {noun}".strip()


def typed_value(text: str) -> plain.Json:
    """JSON, or else the text itself. What only begins like JSON is a slip: ValueError."""
    try:
        return plain.decode(text.encode(errors="backslashreplace"))
    except ValueError:
        if text.lstrip().startswith(("{", "[", '"')):
            raise
        return text
