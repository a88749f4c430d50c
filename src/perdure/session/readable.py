"""An entry as people read it. Exports, the command line, search and the viewer all show this.

Every string here is stored text, as it is. Whoever shows one has to keep it inert.
"""

import json
from typing import Literal, NamedTuple

from perdure.plain import Json, JsonObject
from perdure.session.messages import Entry, Message, text_of


class Part(NamedTuple):
    """`name` is a call's tool, an image's media type, or what the data is."""

    kind: Literal["text", "thinking", "call", "image", "data"]
    text: str
    name: str = ""


class Readable(NamedTuple):
    """`role` is a message's role, or else the entry's type. `detail` is short: a tool's name."""

    role: str
    detail: str
    parts: list[Part]
    is_error: bool = False

    @property
    def title(self) -> str:
        return _TITLES.get(self.role, self.role)

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.text)


_TITLES = {
    "user": "User",
    "assistant": "Assistant",
    "system": "System",
    "toolResult": "Tool result",
    "bashExecution": "Shell",
    "custom": "Custom",
    "compaction": "Compaction",
    "compactionSummary": "Compaction",
    "branch_summary": "Branch summary",
    "branchSummary": "Branch summary",
    "context_edit": "Edit",
    "model_change": "Model",
    "thinking_level_change": "Thinking level",
    "active_tools_change": "Active tools",
}


def readable(item: Entry | Message | JsonObject) -> Readable:
    """Of an entry or of a message."""
    fields = item if isinstance(item, dict) else item.__plain__()
    is_entry = isinstance(item, Entry) or "role" not in fields or "parentId" in fields
    return _entry(fields) if is_entry else _message(fields)


def _entry(entry: JsonObject) -> Readable:
    match role := entry["type"]:
        case "message":
            return _message(entry["message"])
        case "compaction" | "branch_summary":
            return Readable(role, "", _parts(entry["summary"]))
        case "context_edit" if (edit := entry.get("replacement")) is not None:
            return Readable(role, f"replaces {entry['targetId']}", _parts(edit.get("content")))
        case "context_edit":
            return Readable(role, f"hides {entry['targetId']}", [])
        case "model_change":
            return Readable(role, f"{entry['provider']}:{entry['modelId']}", [])
        case "thinking_level_change":
            return Readable(role, entry["thinkingLevel"], [])
        case "active_tools_change":
            return Readable(role, ", ".join(entry["activeToolNames"]) or "none", [])
    data = entry.get("data")
    return Readable(role, entry["customType"], [] if data is None else [_data(data)])


def _message(message: JsonObject) -> Readable:
    role, get = message["role"], message.get
    if role == "bashExecution":
        parts = [Part("call", text_of(get("command")), "bash"), *_parts(get("output"))]
        return Readable(role, "", parts, bool(get("exitCode")))
    parts = _parts(get("content", get("summary")))
    if role == "system":
        parts += [Part("text", text_of(text)) for text in (get("sections") or {}).values() if text]
    parts += _parts(get("errorMessage"))
    if not parts and role not in _TITLES:
        parts = [_data({k: v for k, v in message.items() if k not in ("role", "timestamp")})]
    detail = get("toolName") or get("customType") or get("model") or ""
    return Readable(role, str(detail), parts, bool(get("isError")) or get("stopReason") == "error")


def _parts(content: Json) -> list[Part]:
    if isinstance(content, list):
        return [part for part in map(_part, content) if part.text or part.name]
    if isinstance(content, str):
        return [Part("text", content)] if content else []
    return [] if content is None else [_data(content)]


def _part(block: Json) -> Part:
    match block:
        case {"type": "toolCall", "name": str(name)}:
            return Part("call", _json(block.get("arguments") or {}), name)
        case {"type": "thinking", "thinking": str(text)}:
            return Part("thinking", text)
        case {"type": "image"}:
            return Part("image", "", str(block.get("mimeType") or "image"))
        case {"text": str(text)}:
            return Part("text", text)
        case {"type": str(name)}:
            return _data(block, name)
    return _data(block)


def _data(value: Json, name: str = "") -> Part:
    return Part("data", value if isinstance(value, str) else _json(value), name)


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
