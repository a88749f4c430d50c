"""What reading a log that may be damaged gives: lines, gaps between them, and problems."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeAlias, TypeVar

import msgspec

from perdure import plain
from perdure.log import Record
from perdure.plain import JsonObject

T = TypeVar("T")

# Called now and then with how much is done and how much there is, if that is known.
Progress: TypeAlias = Callable[[int, int | None], object]

WINDOW = 256  # lines; what explains a gap stands close behind it

LINE_START = re.compile(rb'\{"(?:kind|type)":')
_FIELD = re.compile(rb'"(kind|id|parentId|lane)": ?(?:"([ !#-\[\]-~]{1,1000})"|null)')


class Problem(msgspec.Struct, frozen=True):
    """`line` counts from 1, as an editor does. What is not damage is only worth a mention."""

    line: int
    code: str
    detail: str
    remedy: str
    is_damage: bool = True

    @classmethod
    def of(cls, line: int, error: ValueError, remedy: str, is_damage: bool = True) -> "Problem":
        code = getattr(error, "code", "invalid_record")
        return cls(line, code, str(error).removesuffix(f" ({code})"), remedy, is_damage)


def in_order(problems: list[Problem]) -> list[Problem]:
    """Reading ahead finds some problems early."""
    return sorted(problems, key=lambda problem: problem.line)


class Gap(msgspec.Struct):
    """Where `count` lines were lost, with the fields that could still be read of them."""

    line: int
    count: int = 1
    kind: str | None = None
    lane: str | None = None
    ids: list[str] = []
    parents: list[str | None] = []
    is_torn: bool = False  # the end of the log, which was never acknowledged

    @classmethod
    def of_bytes(cls, line: int, raw: bytes) -> "Gap":
        found: dict[bytes, list[str | None]] = {
            b"kind": [],
            b"id": [],
            b"parentId": [],
            b"lane": [],
        }
        for field in islice(_FIELD.finditer(raw), WINDOW):
            found[field[1]].append(field[2].decode() if field[2] else None)
        kind = found[b"kind"][0] if found[b"kind"] and raw.startswith(b'{"kind"') else None
        lane = next(iter(found[b"lane"]), None)
        return cls(line, 1, kind, lane, list(filter(None, found[b"id"])), found[b"parentId"])

    @classmethod
    def of_record(cls, line: int, record: Record) -> "Gap":
        texts = {name: value for name, value in record.items() if isinstance(value, str)}
        ids = [texts["id"]] if "id" in texts else []
        has_parent = "parentId" in texts or record.get("parentId") is None
        parents = [texts.get("parentId")] if has_parent else []
        return cls(line, 1, texts.get("kind"), texts.get("lane"), ids, parents)


# A line that could be read, with its number, or a place where some could not.
Item: TypeAlias = tuple[int, Record] | Gap


class Unreadable(Exception):
    def __init__(self, code: str, detail: str) -> None:
        self.code, self.detail = code, detail


def parsed(raw: bytes) -> JsonObject:
    """A line that nothing vouches for, as an object that can be stored, or `Unreadable`."""
    try:
        record = plain.decode(raw)
    except UnicodeDecodeError:
        detail = "The line is not UTF-8: it is damaged, or was saved in another encoding"
        raise Unreadable("invalid_encoding", detail) from None
    except ValueError:
        raise Unreadable("invalid_json", "The line is not valid JSON") from None
    if type(record) is not dict:
        raise Unreadable("not_json_object", "The line is not a JSON object")
    limit = plain.MAX_DEPTH
    if len(raw) > 2 * limit and len(raw.replace(b"{", b"").replace(b"[", b"")) < len(raw) - limit:
        try:
            for value in record.values():
                plain.checked(value)
        except ValueError:
            raise Unreadable("too_deep", f"A value is nested more than {limit} deep") from None
    return record


def parsed_or_none(raw: bytes) -> JsonObject | None:
    try:
        return parsed(raw)
    except Unreadable:
        return None


class Lookahead(Generic[T]):
    """An iterable that can show what comes next. Iterate over it once."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._seen: deque[T] = deque()

    def __iter__(self) -> Iterator[T]:
        seen = self._seen
        while seen:
            yield seen.popleft()
        for item in self._items:
            yield item
            while seen:
                yield seen.popleft()

    def upcoming(self) -> Iterator[T]:
        for index in range(WINDOW):
            if index == len(self._seen):
                self._seen.extend(islice(self._items, 1))
                if index == len(self._seen):
                    return
            yield self._seen[index]

    def take(self, item: T) -> None:
        """Leave out an upcoming item."""
        self._seen.remove(item)
