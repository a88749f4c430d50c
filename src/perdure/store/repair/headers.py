"""A header that can be stored, made of whatever is left of one."""

from perdure.plain import JsonObject
from perdure.store.repair.damage import Gap, Item, Lookahead, Problem

_SESSION_FIELDS = {"cwd": str, "metadata": dict, "parentSessionId": str}


def any_header(
    found: JsonObject | None, items: Lookahead[Item], problems: list[Problem]
) -> JsonObject:
    """Without a time of its own, the stream is as old as its first line."""
    header = {k: v for k, v in (found or {}).items() if k not in ("kind", "perdure", "_log")}
    if not _is_time(header.get("createdAt")):
        records = (item[1] for item in items.upcoming() if not isinstance(item, Gap))
        times = (record.get("timestamp", record.get("at")) for record in records)
        header["createdAt"] = next(filter(_is_time, times), 0)
        if found:
            detail, remedy = "The header has no valid time", "It gets that of the first line"
            problems.append(Problem(1, "invalid_header", detail, remedy))
    return header


def session_header(
    found: JsonObject | None, items: Lookahead[Item], problems: list[Problem]
) -> JsonObject:
    header = {"version": 4, "cwd": ""} | any_header(found, items, problems) | {"version": 4}
    for name, expected in _SESSION_FIELDS.items():
        if header.get(name) is not None and type(header[name]) is not expected:
            del header[name]
            detail = f"`{name}` has the wrong type: it must be {expected.__name__}"
            problems.append(Problem(1, "invalid_header", detail, "It is left out"))
    return header


def _is_time(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**53
