"""A framework's item as readable messages, and back again exactly.

An adapter says where in an item its texts and tool calls are. These move into ordinary messages,
and the last of those entries carries the rest of the `item` and the `holes` that they left.
"""

import json
import marshal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import msgspec

from perdure import plain
from perdure.log import Record, lines
from perdure.plain import Json, JsonObject
from perdure.session.branch import SessionView, walk
from perdure.session.writer import Writer

Path: TypeAlias = tuple[str | int, ...]

_FIELDS = {"text": "text", "thinking": "thinking", "toolCall": "arguments"}
# The ways in which providers write a call's arguments as text.
_SPELLINGS = ("compact", "spaced")
_spaced = json.JSONEncoder(ensure_ascii=False).encode


class Part(NamedTuple):
    """A block of content, which lacks the value at `path` in the item."""

    block: JsonObject
    path: Path


class Said(NamedTuple):
    """A message, which lacks its content."""

    fields: JsonObject
    parts: list[Part]


def text(*path: str | int) -> Part:
    return Part({"type": "text"}, path)


def thinking(*path: str | int) -> Part:
    return Part({"type": "thinking"}, path)


def call(id: Json, name: Json, *path: str | int) -> Part:
    return Part({"type": "toolCall", "id": str(id), "name": str(name)}, path)


def said(role: str, parts: list[Part]) -> Said:
    return Said({"role": role}, parts)


def result(id: Json, name: Json, parts: list[Part], *, is_error: bool = False) -> Said:
    fields = {"role": "toolResult", "toolCallId": str(id), "toolName": str(name or "")}
    return Said(fields | {"isError": is_error}, parts)


def texts(content: Json, *path: str | int) -> list[Part]:
    """The readable parts of content as most providers shape it: text, or a list of blocks."""
    if not isinstance(content, list):
        return [text(*path)] if content else []
    parts = []
    for index, block in enumerate(content):
        if isinstance(block, str):
            parts.append(text(*path, index))
        elif isinstance(block, dict):
            for field, part in (("text", text), ("refusal", text), ("thinking", thinking)):
                if isinstance(block.get(field), str):
                    parts.append(part(*path, index, field))
    return parts


def exact_copy(value: Any) -> Json:
    """A private copy, or ValueError unless JSON gives back these very types."""
    marshal.dumps(value)  # refuses subclasses, such as an enum that is also text
    try:
        copy = plain.decode(plain.encode(value))
    except (TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if copy != value:
        raise ValueError("JSON would change it")
    return copy


def split(item: Json, messages: Sequence[Said], framework: str) -> list[JsonObject]:
    """The entries that hold `item`, without ids. It must be a private copy, and is used up."""
    if not messages:
        return [{"type": "custom", "customType": framework, "data": item}]
    holes: list[Json] = []
    entries: list[JsonObject] = []
    for fields, parts in messages:
        content = [_move(item, part, holes) for part in parts]
        entries.append({"type": "message", "message": fields | {"content": content}})
    entries[-1] |= {"item": item, "holes": holes}
    if len(entries) > 1:
        entries[-1]["span"] = len(entries)
    return entries


def _move(item: Json, part: Part, holes: list[Json]) -> JsonObject:
    holder, last = _holder(item, part.path), part.path[-1]
    value = holder.get(last) if isinstance(holder, dict) else holder[last]
    field = _FIELDS[part.block["type"]]
    shown, form = _as_arguments(value) if field == "arguments" else _as_text(value)
    holes.append(form and [form, *part.path])
    if form:
        holder[last] = None
    return part.block | {field: shown}


def _as_text(value: Json) -> tuple[str, str | None]:
    if isinstance(value, str):
        return value, "same"
    return ("", None) if value is None else (plain.encode(value).decode(), "parsed")


def _as_arguments(value: Json) -> tuple[JsonObject, str | None]:
    """With no form, the value cannot be had back from what is shown, and stays in the item."""
    if isinstance(value, dict):
        return value, "same"
    if isinstance(value, str):
        with suppress(ValueError):
            parsed = plain.checked(plain.decode(value.encode()))
            if isinstance(parsed, dict):
                forms = (form for form in _SPELLINGS if _restored(parsed, form) == value)
                return parsed, next(forms, None)
    return {}, None


def _restored(shown: Json, form: str) -> Json:
    if form == "same":
        return shown
    if form == "parsed":
        return plain.decode(shown.encode())
    return plain.encode(shown).decode() if form == "compact" else _spaced(shown)


def _holder(item: Json, path: Sequence[str | int]) -> Any:
    for step in path[:-1]:
        item = item[step]
    return item


def join(item: Json, holes: list[Json], blocks: list[JsonObject]) -> Json:
    """The item that `split` took these blocks of content from. They are used up."""
    for block, hole in zip(blocks, holes, strict=True):
        if hole:
            _holder(item, hole[1:])[hole[-1]] = _restored(block[_FIELDS[block["type"]]], hole[0])
    return item


def add(writer: Writer, entries: Sequence[JsonObject], id: str | None = None) -> Record:
    """Land one item's entries at the end of the lane. The last one gets `id`, and is returned."""
    for entry in entries:
        chosen = id if entry is entries[-1] else None
        if "message" in entry:
            entry["message"]["timestamp"] = writer.now
        landed = writer.entry({"id": chosen or writer.new_id(), **entry})
    return landed


class Stored(NamedTuple):
    id: str
    parent_id: str | None
    item: Json


class _Rest(msgspec.Struct, gc=False):
    """What an item's last entry holds beside the message, which a walk has parsed already."""

    item: Any = None
    holes: Any = None
    span: int = 1
    customType: Any = None
    data: Any = None


_decode_rest = msgspec.json.Decoder(_Rest).decode


def newest_first(view: SessionView, framework: str, leaf: str | None = None) -> Iterator[Stored]:
    """The items of the branch that ends at `leaf`, by default the main lane's."""
    main = view.fold.lanes["main"]
    branch = walk(view, leaf) if leaf else walk(view, main.leaf, main.leaf_by)
    for last, line in branch:
        try:
            rest = _decode_rest(line)
        except msgspec.DecodeError:  # a lone surrogate
            rest = msgspec.convert(lines.unpack(line), _Rest)
        if rest.holes is not None:
            first, blocks = last, last.message["content"]
            for _ in range(1, rest.span):
                first = next(branch)[0]
                blocks = first.message["content"] + blocks
            yield Stored(last.id, first.parentId, join(rest.item, rest.holes, blocks))
        elif rest.customType == framework:
            yield Stored(last.id, last.parentId, rest.data)
