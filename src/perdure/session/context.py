"""What the model sees next: a branch with its last compaction and its edits applied."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from perdure.log import Record
from perdure.plain import JsonObject, checked
from perdure.session.branch import SessionView, entry_of, walk
from perdure.session.messages import Entry, text_of
from perdure.session.shapes import check_message

# Turns a custom entry into a message, a list of messages, or None.
Projector: TypeAlias = Callable[[Entry], Any]
Projectors: TypeAlias = Mapping[str, Projector]

EDITABLE_ROLES = ("user", "assistant", "toolResult", "custom")
_EMPTY_CONTENT: JsonObject = {"user": [], "assistant": [], "toolResult": [], "system": ""}
_KEEP_NONE: JsonObject = {"retainedTail": []}


class Item(NamedTuple):
    entry_id: str
    message: JsonObject


def select(view: SessionView, leaf: str | None, by: int) -> list[Record]:
    """The entries in context, in order. Reads no further back than the compaction keeps."""
    branch = (entry_of(*found) for found in walk(view, leaf, by))
    after: list[Record] = []
    for compaction in branch:
        if compaction["type"] == "compaction":
            break
        after.append(compaction)
    else:
        return after[::-1]
    first, kept = compaction.get("firstKeptEntryId"), []
    if first not in (None, compaction["id"]):
        for entry in branch:
            if entry["type"] != "compaction" and not _is_system(entry):
                kept.append(entry)
            if entry["id"] == first:
                break
        else:
            kept = []
    return [compaction, *reversed(kept), *reversed(after)]


def context(view: SessionView, leaf: str | None, by: int, projectors: Projectors) -> list[Item]:
    return items_of(select(view, leaf, by), projectors)


def items_of(entries: list[Record], projectors: Projectors) -> list[Item]:
    """The messages of these entries, with the edits among them applied."""
    edits = {e["targetId"]: e.get("replacement") for e in entries if e["type"] == "context_edit"}
    items = []
    for entry in entries:
        id = entry["id"]
        if id not in edits:
            items += [Item(id, message) for message in messages_of(entry, projectors)]
        elif (edit := edits[id]) is not None:
            items += [Item(id, edited(each, edit)) for each in messages_of(entry, projectors)]
    return items


def messages_of(entry: Record, projectors: Projectors) -> list[JsonObject]:
    match entry["type"]:
        case "message":
            message = entry["message"]
            role = message["role"]
            if role == "assistant" and message.get("stopReason") == "deferred":
                if not entry.get("inContext"):  # as it was in the version 3 file that it came from
                    return []
            if message.get("content") is None and role in _EMPTY_CONTENT:
                return [message | {"content": _EMPTY_CONTENT[role]}]
            return [message]
        case "compaction":
            summary = _summary("compactionSummary", entry, "tokensBefore")
            system = [entry["systemMessage"]] if entry.get("systemMessage") else []
            return [*system, summary, *(entry.get("retainedTail") or ())]
        case "branch_summary" if entry["summary"]:
            return [_summary("branchSummary", entry, "fromId")]
        case "custom" if entry["customType"] in projectors and not entry.get("erased"):
            made = checked(projectors[entry["customType"]](Entry(entry)), "projection")
            messages = [] if made is None else made if isinstance(made, list) else [made]
            for message in messages:
                check_message(message)
            return messages
    return []


def merged_system(messages: Iterable[JsonObject]) -> JsonObject | None:
    """The system messages as one, for a compaction to carry."""
    systems = [message for message in messages if message["role"] == "system"]
    if not systems:
        return None
    sections: JsonObject = {}
    tools: JsonObject = {}
    for message in systems:
        sections |= message.get("sections") or {}
        for tool in message.get("toolsRemoved") or ():
            tools.pop(tool["name"], None)
        tools |= {tool["name"]: tool for tool in message.get("toolsAdded") or ()}
    optional = {
        "sections": {name: text for name, text in sections.items() if text is not None},
        "toolsAdded": list(tools.values()),
        "timestamp": systems[0].get("timestamp"),
    }
    content = "\n\n".join(filter(None, (text_of(each.get("content")) for each in systems)))
    return {"role": "system", "content": content, **{k: v for k, v in optional.items() if v}}


def compaction_of(items: list[Item], summary: str, keep_from: str | None) -> JsonObject:
    """The payload of a compaction of this context."""
    entry: JsonObject = {"type": "compaction", "summary": summary}
    entry["tokensBefore"] = sum(estimate_tokens(item.message) for item in items)
    if system := merged_system(item.message for item in items):
        entry["systemMessage"] = system
    return entry | ({"firstKeptEntryId": keep_from} if keep_from is not None else _KEEP_NONE)


def estimate_tokens(message: JsonObject) -> int:
    """Four characters a token, and a flat rate for an image."""
    content = message.get("content", message.get("summary", message.get("output")))
    if not isinstance(content, list):
        return len(text_of(content)) // 4 + 4
    size = 0
    for block in content:
        if not isinstance(block, dict):  # the content of an unknown role can be anything
            size += len(str(block))
        elif block.get("type") == "image":
            size += 6000
        else:
            size += len(str(block.get("text") or block.get("thinking") or block.get("arguments")))
    return size // 4 + 4


def _summary(role: str, entry: Record, field: str) -> JsonObject:
    return {"role": role} | {name: entry[name] for name in ("summary", field, "timestamp")}


def _is_system(entry: Record) -> bool:
    return bool(entry["type"] == "message" and entry["message"]["role"] == "system")


def edited(message: JsonObject, edit: JsonObject) -> JsonObject:
    if message["role"] not in EDITABLE_ROLES:
        return message
    content = edit.get("content")
    if isinstance(content, str) and message["role"] in ("assistant", "toolResult"):
        content = [{"type": "text", "text": content}]
    return message | {"content": content}
