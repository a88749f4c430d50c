"""A graph's values as trees of JSON nodes, whose larger parts are stored once, by content.

    "KEY"                                    the value stored under this key
    null, true, 1.5, {"json": VALUE}         plain data
    {"serde": [TYPE, BASE64]}                what only the serializer can spell
    {"dict": {NAME: NODE}}
    {"pages": [KEY], "list": [NODE]}         the items of each page, and then these
    {"shell": NODE, "inner": NODE}           a `Send` or a snapshot, and what it carries
    {"named": KEY, "id": ID}                 a message that was stored before it had an id

Full pages are gathered into pages of pages, so a list that grows costs what is new in it.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Container, Iterator
from copy import copy
from typing import Any, TypeAlias

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from xxhash import xxh3_128_hexdigest

from perdure import plain
from perdure.adapters import items
from perdure.adapters.langgraph import messages
from perdure.adapters.langgraph.thread import FRAMEWORK, VALUE, Thread
from perdure.errors import DamagedError
from perdure.plain import Json, JsonObject
from perdure.session.writer import Writer

Node: TypeAlias = Any

PAGE = 8
PAGE_OF_NUMBERS = 256
INLINE_LEAF_BYTES = 96
INLINE_NODE_BYTES = 1024
SPLIT_DEPTH = 5

_HUGE = 2**63
_NUMBERS = {int, float, bool, type(None)}


def is_open(serde: SerializerProtocol) -> bool:
    """Another serializer may encrypt or redact, so nothing may be stored behind its back."""
    return type(serde) is JsonPlusSerializer


class Encoder:
    """Adds to one commit whatever the values given to it need and the thread lacks.

    A new message with an id joins the conversation. With `shows=False` it stays inside its node.
    """

    def __init__(
        self,
        thread: Thread,
        writer: Writer,
        serde: SerializerProtocol,
        on_message: Callable[[], None] = lambda: None,
        *,
        shows: bool = True,
    ) -> None:
        self._thread, self._writer, self._serde = thread, writer, serde
        self._on_message, self._shows = on_message, shows
        self._added: set[str] = set()
        self._unnamed: dict[str, int] = {}
        self._is_snapshot = False  # it repeats messages, and may give them other ids each time
        self._is_open = is_open(serde)

    def node(self, value: Any, depth: int = SPLIT_DEPTH) -> Node:
        kind = type(value)
        if kind in messages.TYPES:
            return self._message(value)
        if depth and kind is list:
            return self._kept(self._list(value, depth - 1))
        if depth and kind is dict and self._is_open and all(type(name) is str for name in value):
            fields = {name: self.node(item, depth - 1) for name, item in value.copy().items()}
            return self._kept({"dict": fields})
        if depth and (field := _carrier_field(value)):
            self._is_snapshot |= field == "value"
            shell = self._leaf(_with(value, field, None))
            return {"shell": shell, "inner": self.node(getattr(value, field), depth - 1)}
        return self._leaf(value)

    def show(self, message: Any) -> Node:
        """Add a message to the conversation. One with no id is new, even if its words are not."""
        if message.id is None and type(message) in messages.TYPES:
            fields = messages.fields_of(message) | {"id": None}
            key, stored = messages.key_of(fields), self._stored_fields(type(message), fields)
            if key and stored:
                return self._say(key, stored)
        return self.node(message)

    def whole(self, value: Any) -> Node:
        """A small value that is unlike any other."""
        return self._as_json(value) or spelled(*self._serde.dumps_typed(value))

    def _as_json(self, value: Any) -> JsonObject | None:
        try:
            return {"json": items.exact_copy(value)} if self._is_open else None
        except ValueError:
            return None

    def _list(self, values: list[Any], depth: int) -> JsonObject:
        known, key_of, fields_of = self._thread.values, messages.key_of, messages.fields_of
        nodes = [
            # The way of every old message at every step, so it is spelled out.
            key
            if type(item) in messages.TYPES and (key := key_of(fields_of(item))) in known
            else self.node(item, depth if type(item) is Send else 0)
            for item in values.copy()
        ]
        if len(nodes) < PAGE:
            return {"list": nodes}
        width = PAGE_OF_NUMBERS if _NUMBERS.issuperset(map(type, values)) else PAGE
        pages, tail = self._paged(nodes, "list", width)
        spine: list[Node] = []
        while pages:
            pages, rest = self._paged(pages, "pages", PAGE)
            spine = rest + spine
        return {"pages": spine, "list": tail} if spine else {"list": tail}

    def _paged(self, nodes: list[Node], field: str, width: int) -> tuple[list[Node], list[Node]]:
        full = len(nodes) - len(nodes) % width
        pages = [self._kept({field: nodes[at : at + width]}, 0) for at in range(0, full, width)]
        return pages, nodes[full:]

    def _kept(self, node: JsonObject, inline_bytes: int = INLINE_NODE_BYTES) -> Node:
        data = plain.encode(node)
        return node if len(data) <= inline_bytes else self._keep(xxh3_128_hexdigest(data), node)

    def _leaf(self, value: Any) -> Node:
        if self._is_open and type(value) in _NUMBERS and -_HUGE < (value or 0) < _HUGE:
            return value
        tag, data = self._serde.dumps_typed(value)
        key = xxh3_128_hexdigest(b"%b:%b" % (tag.encode(), data))
        if self._has(key):
            return key
        node = self._as_json(value) or spelled(tag, data)
        if self._is_open and (outline := messages.outline(value)):
            return self._say(key, outline, value=node) if self._shows else node
        return node if len(data) <= INLINE_LEAF_BYTES else self._keep(key, node)

    def _message(self, message: Any) -> Node:
        fields = messages.fields_of(message).copy()  # the graph may be giving it an id right now
        key = messages.key_of(fields)
        if key is None:
            return self._leaf(message)
        if self._has(key):
            return key
        if not self._is_open or fields["id"] is None:
            return self._keep(key, spelled(*self._serde.dumps_typed(message)))
        if not self._shows:
            return spelled(*self._serde.dumps_typed(message))
        if not (stored := self._stored_fields(type(message), fields)):
            return self._leaf(message)
        nameless = messages.key_of(fields | {"id": None}) or key
        unnamed = self._thread.unnamed.get(nameless, 0) + self._unnamed.get(nameless, 0)
        if unnamed > 0 or (self._is_snapshot and self._has(nameless)):
            self._unnamed[nameless] = self._unnamed.get(nameless, 0) - 1
            return self._keep(key, {"named": nameless, "id": fields["id"]})
        return self._say(key, stored, nameless=nameless)

    def _stored_fields(self, cls: Any, fields: JsonObject) -> JsonObject | None:
        copied = self._as_json(messages.without_defaults(cls, fields))
        return copied and copied["json"]

    def _say(self, key: str, fields: JsonObject, **extra: Json) -> str:
        self._on_message()
        (entry,) = items.split(fields, messages.describe(fields), FRAMEWORK)
        items.add(self._writer, [entry | {"key": key} | extra])
        self._added.add(key)
        self._unnamed[key] = self._unnamed.get(key, 0) + ("nameless" not in extra)
        return key

    def _keep(self, key: str, node: Node) -> str:
        if not self._has(key):
            self._added.add(key)
            self._writer.record("extension", name=VALUE, data={"key": key, "value": node})
        return key

    def _has(self, key: str) -> bool:
        return key in self._thread.values or key in self._added


def decode(node: Node, thread: Thread, serde: SerializerProtocol) -> Any:
    if type(node) is str:
        line = _stored(node, thread)
        if line["kind"] == "record":
            return decode(line["data"]["value"], thread, serde)
        if "value" in line:
            return decode(line["value"], thread, serde)
        return messages.rebuilt(items.join(line["item"], line["holes"], line["message"]["content"]))
    if type(node) is not dict:
        return node
    if "json" in node:
        return node["json"]
    if "serde" in node:
        return loaded(node, serde)
    if "dict" in node:
        return {name: decode(item, thread, serde) for name, item in node["dict"].items()}
    if "named" in node:
        return _with(decode(node["named"], thread, serde), "id", node["id"])
    if "shell" in node:
        shell = decode(node["shell"], thread, serde)
        return _with(shell, _carrier_field(shell) or "", decode(node["inner"], thread, serde))
    found = [item for page in node.get("pages", ()) for item in decode(page, thread, serde)]
    return found + [decode(item, thread, serde) for item in node.get("list", ())]


def keys_in(node: Node, thread: Thread, known: Container[str]) -> Iterator[str]:
    """Every key that `node` needs, but for those in `known` and what only they need."""
    if type(node) is str and node not in known:
        yield node
        line = _stored(node, thread)
        yield from keys_in(line.get("data", line).get("value"), thread, known)
    elif type(node) is dict:
        inner = [node.get("named"), node.get("shell"), node.get("inner"), *node.get("pages", ())]
        for child in (*inner, *node.get("list", ()), *node.get("dict", {}).values()):
            yield from keys_in(child, thread, known)


def _stored(key: str, thread: Thread) -> JsonObject:
    if key in thread.values:
        return thread.lines[thread.values[key]]
    raise DamagedError(
        f"A checkpoint needs the value {key}, which its session lacks. "
        "Go on from an earlier checkpoint, or delete the thread.",
        code="missing_value",
    )


def spelled(tag: str, data: bytes) -> JsonObject:
    return {"serde": [tag, b64encode(data).decode()]}


def loaded(node: JsonObject, serde: SerializerProtocol) -> Any:
    return serde.loads_typed((node["serde"][0], b64decode(node["serde"][1])))


def _carrier_field(value: Any) -> str | None:
    """A `Send` may carry a whole state, and a DeltaChannel's snapshot is a one-field tuple."""
    if type(value) is Send:
        return "arg"
    is_ours = isinstance(value, tuple) and type(value).__module__.startswith("langgraph.")
    return "value" if is_ours and getattr(value, "_fields", None) == ("value",) else None


def _with(value: Any, field: str, inner: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(inner)
    setattr(changed := copy(value), field, inner)
    return changed
