"""Messages: immutable, typed views of the stored JSON, so that unknown fields are never lost."""

from base64 import b64encode
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from perdure.plain import Json, JsonObject, checked, to_plain


class Fields(msgspec.Struct, frozen=True, gc=False):
    """Stored JSON, read by its stored names as `x["field"]`. What it hands out is a copy."""

    _data: JsonObject

    def __getitem__(self, field: str) -> Json:
        return to_plain(self._data[field])

    def __contains__(self, field: str) -> bool:
        return field in self._data

    def get(self, field: str, default: Json = None) -> Json:
        return to_plain(self._data.get(field, default))

    def __plain__(self) -> JsonObject:
        return self._data

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._data!r})"


class Block(Fields, frozen=True, gc=False):
    """One part of a message's content: text, image, thinking, toolCall or another type."""

    @property
    def type(self) -> str:
        return str(self._data.get("type"))

    @property
    def text(self) -> str:
        return text_of([self._data])


class ToolCall(Block, frozen=True, gc=False):
    @property
    def id(self) -> str:
        return str(self._data["id"])

    @property
    def name(self) -> str:
        return str(self._data["name"])

    @property
    def arguments(self) -> JsonObject:
        arguments: JsonObject = self.get("arguments", {})
        return arguments


class Message(Fields, frozen=True, gc=False):
    @classmethod
    def user(cls, *content: str | Block) -> Self:
        return cls({"role": "user", "content": blocks(content)})

    @classmethod
    def assistant(cls, *content: str | Block, **fields: Json) -> Self:
        return cls({"role": "assistant", "content": blocks(content), **checked(fields, "message")})

    @property
    def role(self) -> str:
        role: str = self._data["role"]
        return role

    @property
    def text(self) -> str:
        """Its text blocks joined by newlines. For a summary, the summary; for bash, the output."""
        data = self._data
        return text_of(data.get("content", data.get("summary", data.get("output"))))

    @property
    def content(self) -> str | tuple[Block, ...]:
        content = self._data.get("content")
        if isinstance(content, str):
            return content
        parts = content if isinstance(content, list) else ()
        return tuple((ToolCall if _is(part, "toolCall") else Block)(part) for part in parts)

    @property
    def timestamp(self) -> int | None:
        return self._data.get("timestamp")

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(map(ToolCall, calls_of(self._data)))

    @property
    def stop_reason(self) -> str | None:
        return self._data.get("stopReason")

    @property
    def usage(self) -> JsonObject | None:
        usage: JsonObject | None = self.get("usage")
        return usage

    @property
    def tool_call_id(self) -> str | None:
        return self._data.get("toolCallId")

    @property
    def tool_name(self) -> str | None:
        return self._data.get("toolName")

    @property
    def is_error(self) -> bool:
        return bool(self._data.get("isError"))


class Entry(Fields, frozen=True, gc=False):
    """A node of a session's tree."""

    @property
    def id(self) -> str:
        return str(self._data["id"])

    @property
    def type(self) -> str:
        return str(self._data["type"])

    @property
    def parent_id(self) -> str | None:
        return self._data.get("parentId")

    @property
    def seq(self) -> int | None:
        """Its line's number. None for an entry that is held until a run reaches a safe point."""
        return self._data.get("seq")

    @property
    def timestamp(self) -> int | None:
        return self._data.get("timestamp")

    @property
    def message(self) -> Message | None:
        return Message(self._data["message"]) if self.type == "message" else None

    def __plain__(self) -> JsonObject:
        """`kind` and `lane` belong to the line, not to the entry."""
        return {name: value for name, value in self._data.items() if name not in ("kind", "lane")}


def image(data: bytes, mime_type: str = "image/png") -> Block:
    """An image for a prompt or a tool's result."""
    return Block({"type": "image", "data": b64encode(data).decode(), "mimeType": mime_type})


def blocks(parts: Iterable[Any]) -> list[JsonObject]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else checked(part, "content")
        for part in parts
    ]


def text_of(content: Json) -> str:
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = []
    for part in content:
        if _is(part, "text") and isinstance(text := part.get("text"), str):
            texts.append(text)
    return "\n".join(texts)


def calls_of(message: JsonObject) -> list[JsonObject]:
    content = message.get("content")
    if message["role"] != "assistant" or not isinstance(content, list):
        return []
    return [part for part in content if _is(part, "toolCall")]


def _is(part: Json, block_type: str) -> bool:
    return isinstance(part, dict) and part.get("type") == block_type
