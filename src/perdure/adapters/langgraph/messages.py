"""LangChain's messages as plain fields, and what is readable in them."""

import marshal
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from xxhash import xxh3_128_hexdigest

from perdure.adapters import items
from perdure.plain import Json, JsonObject

# A record can name only these. Any other class is the serializer's business.
CLASSES: dict[str, type[BaseMessage]] = {
    cls.model_fields["type"].default: cls
    for cls in (HumanMessage, AIMessage, AIMessageChunk, SystemMessage, ToolMessage, ChatMessage)
}
TYPES = {cls: name for name, cls in CLASSES.items()}
_DEFAULTS = {
    cls: {
        name: field.get_default(call_default_factory=True)
        for name, field in cls.model_fields.items()
        if name != "type"
    }
    for cls in TYPES
}
_ROLES = {"human": "user", "user": "user", "system": "system", "developer": "system"}


def fields_of(message: BaseMessage) -> JsonObject:
    extra = message.__pydantic_extra__
    return message.__dict__ | extra if extra else message.__dict__


def key_of(fields: JsonObject) -> str | None:
    """Changes with any change to a message, even one made in place. Every step asks for each.

    marshal is only the quickest exact spelling of built-in values: its bytes are never stored.
    """
    try:
        return xxh3_128_hexdigest(marshal.dumps(fields, 2))
    except ValueError:
        return None


def without_defaults(cls: type[BaseMessage], fields: JsonObject) -> JsonObject:
    defaults = _DEFAULTS[cls]
    return {name: value for name, value in fields.items() if defaults.get(name, ...) != value}


def rebuilt(fields: JsonObject) -> BaseMessage:
    return CLASSES[fields["type"]](**fields)


def standing_for(item: Any) -> BaseMessage | None:
    """The message that an item such as `("user", "Hi")` stands for."""
    if type(item) in (tuple, list, dict, str):
        try:
            (item,) = convert_to_messages([item])
        except (ValueError, LookupError, TypeError, NotImplementedError):
            return None
    return item if isinstance(item, BaseMessage) else None


def outline(value: Any) -> JsonObject | None:
    """Enough to show a message that cannot be stored as its fields. None if it is no message."""
    if isinstance(value, BaseMessage) and not isinstance(value, RemoveMessage):
        names = ("type", "name", "tool_call_id", "status")
        return {name: str(getattr(value, name, None) or "") for name in names} | {
            "content": str(value.text),
            "tool_calls": [
                {"id": call["id"], "name": call["name"]}
                for call in getattr(value, "tool_calls", ())
            ],
        }
    return None


def describe(fields: Json) -> list[items.Said]:
    parts = items.texts(fields.get("content"), "content")
    role = str(fields.get("role") or fields.get("type"))
    if role == "tool":
        failed = fields.get("status") == "error"
        return [
            items.result(fields.get("tool_call_id"), fields.get("name"), parts, is_error=failed)
        ]
    for index, call in enumerate(fields.get("tool_calls") or ()):
        parts.append(items.call(call.get("id"), call.get("name"), "tool_calls", index, "args"))
    return [items.said(_ROLES.get(role, "assistant"), parts)]
