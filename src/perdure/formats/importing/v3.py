"""The pi coding agent's versions 1 to 3, as lines of version 4.

Entries are written on the lane `main`, which moves wherever the file branches. That way the log
proves each entry's parent, should its line ever be destroyed.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from perdure.errors import InvalidValueError
from perdure.log import Record
from perdure.plain import Json, JsonObject
from perdure.session.keys import outcomes_in
from perdure.session.shapes import ENTRIES, check_provisioned
from perdure.store.repair.damage import Gap, Item, Problem

CUSTOM = "pi.v3."  # followed by the type of an entry that version 4 does not have
_SHARED_TYPES = frozenset(ENTRIES) - {"active_tools_change"}
_OUTCOMES = {"outcome", "childOutcomes"}
_RESERVED = frozenset(("kind", "lane", "seq", "_log", "perdure", *_OUTCOMES))
_CAUSES = {"assistant": "assistant", "toolResult": "tool"}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def header_of(header: JsonObject) -> JsonObject:
    fields = _unreserved({k: v for k, v in header.items() if k not in ("type", "timestamp")})
    if "parentSession" in fields:
        fields["legacyParentSessionPath"] = fields.pop("parentSession")
    return fields | {"version": 4, "createdAt": milliseconds(header.get("timestamp"))}


def milliseconds(time: Json) -> int | None:
    try:
        parsed = datetime.fromisoformat(time)
    except (TypeError, ValueError):
        return time if type(time) is int and time >= 0 else None
    since = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)) - _EPOCH
    ms = since.days * 86_400_000 + since.seconds * 1000 + since.microseconds // 1000
    return ms if ms >= 0 else None


def converted(items: Iterable[Item], version: int, problems: list[Problem]) -> Iterator[Item]:
    """The entries, each after the record of its usage, and then the name and the labels."""
    facts: dict[str | None, tuple[int, Record]] = {}
    time, met = 0, {"label", "session_info", "usage"}
    for item in _chained(items) if version == 1 else items:
        if isinstance(item, Gap):
            item.kind = item.lane = None
            yield item
            continue
        line, entry = item
        if (own_time := milliseconds(entry.get("timestamp"))) is None:
            detail, remedy = "`timestamp` is not a time", "The entry gets that of the one before"
            problems.append(Problem(line, "invalid_timestamp", detail, remedy))
        entry["timestamp"] = time = time if own_time is None else own_time
        entry_type, spender, cause = entry.get("type"), entry, None
        if entry_type == "message" and type(message := entry.get("message")) is dict:
            spender, role = message, message.get("role")
            cause = _CAUSES.get(role) if type(role) is str else None
            if role == "hookMessage" and version < 3:
                message["role"] = "custom"
            elif cause == "assistant" and message.get("stopReason") == "deferred":
                entry["inContext"] = True  # unlike version 4, this one shows it to the model
        elif entry_type in ("compaction", "branch_summary"):
            cause = entry_type
        elif entry_type == "custom_message":
            entry = _custom_message(entry)
        elif type(entry_type) is str and entry_type not in _SHARED_TYPES:
            cause = str(entry.get("kind", "adjustment")) if entry_type == "usage" else None
            _note_fact(line, entry, facts)
            if entry_type not in met:
                met.add(entry_type)
                detail = f"The type {entry_type!r:.80} is unknown"
                remedy = "Entries of it are kept as custom ones, which a model is not shown"
                problems.append(Problem(line, "unknown_type", detail, remedy, False))
            entry = _custom(entry)
        if cause and spender.get("usage") is not None and type(entry.get("id")) is str:
            yield line, _usage(entry, spender, cause)
        if not _RESERVED.isdisjoint(entry):
            entry = _unreserved(entry)
        yield line, {"kind": "entry", "lane": "main", **entry}
    yield from facts.values()


def _chained(items: Iterable[Item]) -> Iterator[Item]:
    """Version 1 has no ids, and no branches. The same file always gets the same ids."""
    for index, item in enumerate(items, 1):
        id, parent = _id_at(index), _id_at(index - 1) if index > 1 else None
        if isinstance(item, Gap):
            item.ids, item.parents = [id], [parent]
        else:
            entry = item[1]
            entry["id"], entry["parentId"] = id, parent
            if entry.get("type") == "compaction" and type(entry.get("firstKeptEntryIndex")) is int:
                if 0 < (kept := entry.pop("firstKeptEntryIndex")) <= index:
                    entry["firstKeptEntryId"] = _id_at(kept)
        yield item


def _id_at(index: int) -> str:
    # No two are equal, and neighbours differ too much for damage to turn one into the other.
    return f"{index * 0x9E3779B1 & 0xFFFFFFFF:08x}"


def _custom_message(entry: Record) -> Record:
    names = ("customType", "content", "display", "details")
    fields = {name: entry.pop(name) for name in names if name in entry}
    message = {"role": "custom", **fields, "timestamp": entry["timestamp"]}
    return entry | {"type": "message", "message": message}


def _custom(entry: Record) -> Record:
    place = {name: entry.get(name) for name in ("id", "parentId", "timestamp")}
    data = {name: value for name, value in entry.items() if name not in (*place, "type")}
    return {"type": "custom", **place, "customType": CUSTOM + entry["type"], "data": data}


def _note_fact(line: int, entry: Record, facts: dict[str | None, tuple[int, Record]]) -> None:
    """The last name, and the last label of each entry, are those that count."""
    if entry["type"] == "session_info":
        key, fact, value = None, {"fact": "name"}, entry.get("name")
        value = value.strip() if isinstance(value, str) else value
    elif entry["type"] == "label" and isinstance(key := entry.get("targetId"), str):
        fact, value = {"fact": "label", "targetId": key}, entry.get("label")
    else:
        return
    facts.pop(key, None)
    if value:
        facts[key] = line, {"kind": "fact", **fact, fact["fact"]: value}


def _usage(entry: Record, spender: JsonObject, cause: str) -> Record:
    record = {
        "kind": "record",
        "type": "usage",
        "id": entry["id"] + ".usage",
        "lane": "main",
        "cause": cause,
        "entryId": entry["id"],
        "usage": spender["usage"],
        "timestamp": entry["timestamp"],
    }
    if "model" in spender:
        record["provider"], record["model"] = spender.get("provider"), spender["model"]
    return record


def _unreserved(fields: JsonObject) -> JsonObject:
    """Unknown fields whose names mean something in version 4 are kept under `pi.v3`."""
    names = _RESERVED.intersection(fields) - (_OUTCOMES if _has_our_outcomes(fields) else set())
    aside = {name: fields.pop(name) for name in sorted(names)}
    return fields | {"pi.v3": aside} if aside else fields


def _has_our_outcomes(fields: JsonObject) -> bool:
    """As in our own exports. Without them, a call whose outcome is unknown could run again."""
    try:
        check_provisioned(fields)
    except InvalidValueError:
        return False
    return bool(outcomes_in(fields))
