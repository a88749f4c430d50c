"""Stored messages, as the history that a provider will accept. Each is converted once."""

import re
import sys
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as ai

from perdure.agent.model import History
from perdure.agent.providers.target import CHAT, EXTRAS, GOOGLE, RESPONSES, SIGNATURES, Target
from perdure.plain import Json, JsonObject, decode, well_formed
from perdure.session.messages import Message

PARTS: TypeAdapter[ai.ModelResponsePart] = TypeAdapter(ai.ModelResponsePart)

_THINKING_FIELDS = ("reasoning", "reasoning_content", "reasoning_text")
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNPORTABLE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Conversion:
    """The first `count` messages of a conversation, converted for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.count = 0
        self.messages: list[ai.ModelMessage] = []
        self._used_ids: set[str] = set()
        self._open_calls: list[tuple[str, ai.ToolCallPart]] = []  # each with its stored id

    def extend(self, messages: Sequence[Message]) -> list[ai.ModelMessage]:
        for message in messages:
            data = message.__plain__()
            if message.role == "assistant":
                self._add_reply(data)
            else:
                self._add_input(data)
            self.count += 1
        return self.messages

    def _add_input(self, message: JsonObject) -> None:
        items = [item for block in _blocks(message) if (item := self._item(block))]
        texts = [item for item in items if isinstance(item, str)]
        content = "\n".join(texts) if len(texts) == len(items) else items
        part: ai.ModelRequestPart
        if message["role"] == "user":
            part = ai.UserPromptPart(content or "(no content)")
        else:
            stored_ids = [stored_id for stored_id, _ in self._open_calls]
            _, call = self._open_calls.pop(stored_ids.index(message["toolCallId"]))
            part = ai.ToolReturnPart(
                call.tool_name,
                content or "(no output)",
                call.tool_call_id,
                outcome="failed" if message.get("isError") else "success",
            )
        # Some providers want all the results of one reply in a single turn.
        joins = self.messages and isinstance(self.messages[-1].parts[-1], ai.ToolReturnPart)
        earlier: Sequence[Any] = self.messages.pop().parts if joins else ()
        self.messages.append(ai.ModelRequest([*earlier, part]))

    def _item(self, block: JsonObject) -> str | ai.BinaryContent | None:
        if block.get("type") != "image":
            return _text(block)
        kind = str(block.get("mimeType"))
        if kind in self.target.image_types:
            with suppress(ValueError, TypeError):
                if data := b64decode(block.get("data", "")):
                    return ai.BinaryContent(data, media_type=kind)
        # Refusing it would make every later turn of the session fail too.
        return well_formed(f"(an image of type {kind} that this model cannot read)")

    def _add_reply(self, message: JsonObject) -> None:
        target = self.target
        author = message.get("api"), message.get("provider"), message.get("model")
        is_own = author == (target.api, target.provider, target.model_id)
        extras = {"provider_name": target.provider, **message.get(EXTRAS, {})} if is_own else {}
        parts = []
        self._open_calls = []
        for block in _blocks(message):
            part = _own_part(block, target, extras["provider_name"]) if is_own else _part(block)
            if isinstance(part, ai.ToolCallPart):
                part.tool_call_id = self._call_id(part.tool_call_id, is_own)
                self._open_calls.append((block["id"], part))
            if part is not None:
                parts.append(part)
        # Providers refuse an empty reply, and thinking that leads to nothing.
        while parts and isinstance(parts[-1], ai.ThinkingPart) and target.api != GOOGLE:
            parts.pop()
        if not parts:
            return
        if target.api == RESPONSES and not any(isinstance(p, ai.ThinkingPart) for p in parts):
            # OpenAI refuses an item's id without the reasoning before it, which an edit drops.
            for call in (part for part in parts if isinstance(part, ai.ToolCallPart)):
                call.id = None
        response = ai.ModelResponse(parts, **extras)
        if is_own:
            response.model_name = message.get("responseModel", target.model_id)
            response.provider_response_id = message.get("responseId")
            with suppress(KeyError, TypeError, ValueError, OverflowError):
                response.timestamp = datetime.fromtimestamp(message["timestamp"] / 1000, UTC)
        self.messages.append(response)

    def _call_id(self, given: str, is_own: bool) -> str:
        """An id that the target accepts and has not seen. The same history gives the same ids."""
        length = self.target.call_id_length
        fits = bool(given) if is_own else not length and _PORTABLE_ID.fullmatch(given)
        chosen = given
        while not fits or chosen in self._used_ids:
            seed = f"{len(self._used_ids)} {chosen}".encode()
            chosen, fits = sha256(seed).hexdigest()[: length or 24], True
        self._used_ids.add(chosen)
        return chosen


def _blocks(message: JsonObject) -> list[JsonObject]:
    content = message.get("content")
    if isinstance(content, list):
        return [block for block in content if isinstance(block, dict)]
    return [{"type": "text", "text": content}]


def _text(block: JsonObject) -> str | None:
    """Providers refuse blank text."""
    text = block.get("text") if block.get("type") == "text" else None
    return well_formed(text) if isinstance(text, str) and text and not text.isspace() else None


def sendable(value: Json) -> Json:
    """A copy of `value` in which all text is well formed."""
    if isinstance(value, dict):
        return {well_formed(key): sendable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(sendable, value))
    return well_formed(value) if isinstance(value, str) else value


def _part(block: JsonObject) -> ai.TextPart | ai.ToolCallPart | None:
    """What any model can be shown of a block: its text or its call, with no signature."""
    if block.get("type") == "toolCall":
        name = _UNPORTABLE_IN_NAME.sub("_", str(block.get("name")))[:64] or "_"
        arguments = block.get("arguments")
        arguments = sendable(arguments) if isinstance(arguments, dict) else {}
        return ai.ToolCallPart(name, arguments, well_formed(str(block["id"])))
    text = _text(block)
    return ai.TextPart(text) if text else None


def _own_part(block: JsonObject, target: Target, provider: str) -> ai.ModelResponsePart | None:
    """A block as the model that wrote it must get it back."""
    kind = str(block.get("type"))
    if kind == "providerPart":
        return PARTS.validate_python(block["part"])
    signature = block.get(SIGNATURES.get(kind, "")) or None
    part: ai.TextPart | ai.ToolCallPart | ai.ThinkingPart | None = _part(block)
    if kind == "thinking":
        part = ai.ThinkingPart(well_formed(block.get("thinking") or ""), signature=signature)
        if block.get("redacted"):
            part.content, part.id = "", "redacted_thinking"
    elif part is None and signature and target.api == GOOGLE:
        part = ai.TextPart(block.get("text", ""))
    if part is None:
        return None
    if EXTRAS not in block:
        _unpack_pi(part, signature, target.api)
    part = replace(part, **{"provider_name": provider, **block.get(EXTRAS, {})})
    if signature and target.api == GOOGLE:
        part.provider_details = {**(part.provider_details or {}), "thought_signature": signature}
    return part


def _unpack_pi(
    part: ai.TextPart | ai.ToolCallPart | ai.ThinkingPart, signature: str | None, api: str
) -> None:
    """pi packs OpenAI's item ids and field names into its call ids and signatures."""
    if api == CHAT and isinstance(part, ai.ThinkingPart) and signature in _THINKING_FIELDS:
        part.id, part.signature = signature, None
    if api != RESPONSES:
        return
    if isinstance(part, ai.ToolCallPart):
        part.tool_call_id, _, item_id = part.tool_call_id.partition("|")
        part.id = item_id or None
    elif signature:
        item = {"id": signature}
        if signature.startswith("{"):
            with suppress(ValueError):
                item = decode(signature.encode())
        part.id = item.get("id")
        if isinstance(part, ai.ThinkingPart):
            part.signature = item.get("encrypted_content")


class _Kept:
    """Holding `source` keeps its id from being used by another list."""

    def __init__(self, source: list[Message]) -> None:
        self.source = source
        self.conversions: dict[Target, Conversion] = {}

    @property
    def is_orphan(self) -> bool:
        # A list takes no weak reference. The two references are this object's and the call's.
        return sys.getrefcount(self.source) <= 2


_kept: dict[int, _Kept] = {}  # used only on the background loop, so it needs no lock


def converted(messages: Sequence[Message], target: Target) -> list[ai.ModelMessage]:
    """Costs only the messages that are new since the last request of this conversation.

    Each new conversation clears out those that have ended, so memory follows the live ones.
    """
    if not isinstance(messages, History):
        return Conversion(target).extend(messages)
    key = id(messages.source)
    if key not in _kept:
        for ended in [other for other, kept in _kept.items() if kept.is_orphan]:
            del _kept[ended]
        _kept[key] = _Kept(messages.source)
    conversions = _kept[key].conversions
    conversion = conversions.pop(target, None)  # out while it changes, in case that fails
    if conversion is None or conversion.count > len(messages):
        conversion = Conversion(target)
    conversion.extend(messages[conversion.count :])
    conversions[target] = conversion
    return conversion.messages
