"""Walks along a branch, reading only the part of the log that the walk needs."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, TypeAlias

import msgspec

from perdure.errors import InvalidValueError, NotFoundError
from perdure.log import Record, View, lines
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.fold import Lane, SessionFold, setting_of

SessionView: TypeAlias = View[SessionFold]


class Node(msgspec.Struct, gc=False):
    """The fields of a line that most walks need. Parsing only these is much quicker."""

    kind: str
    seq: int
    id: Any = None
    parentId: Any = None
    type: Any = None
    message: Any = None
    inContext: Any = None


_decode = msgspec.json.Decoder(Node).decode


def _decode_slowly(line: bytes) -> Node:
    record = lines.unpack(line)
    return Node(**{name: record[name] for name in Node.__struct_fields__ if name in record})


def entry_of(node: Node, line: bytes) -> Record:
    """Enough of an entry to make its messages and to tell its settings."""
    if node.type == "message" and not node.inContext:
        return {"type": "message", "id": node.id, "message": node.message}
    return lines.unpack(line)


def checked_entry_id(id: object) -> str:
    if not isinstance(id, str):
        raise InvalidValueError(f"An entry is named by its `id`, which is text, not {id!r:.80}.")
    return id


def find_entry(view: SessionView, id: str) -> Record:
    entry = view.find(keys.ID + checked_entry_id(id))
    if entry is None or entry["kind"] != "entry":
        raise NotFoundError(
            f"Session {view.stream.id!r} has no entry {id!r:.200}.", code="entry_not_found"
        )
    return entry


def find_lane(view: SessionView, name: str) -> Lane:
    lane: Lane | None = view.fold.lanes.get(name)
    if lane is None:
        raise NotFoundError(
            f"Session {view.stream.id!r} has no lane {name!r}. Make one with `create_lane`.",
            code="lane_not_found",
        )
    return lane


def walk(view: SessionView, leaf: str | None, by: int = 0) -> Iterator[tuple[Node, bytes]]:
    """Each entry of a branch with its line, newest first. `leaf` is at or before line `by`."""
    wanted, child_seq = leaf, view.seq + 1
    while wanted is not None:
        by = by or find_entry(view, wanted)["seq"]
        if by >= child_seq:  # a parent always comes before its child
            raise NotFoundError(f"The parents of entry {wanted!r} form a loop.", code="cycle")
        for page in view.pages(by, backwards=True):
            found = None
            for line in reversed(page):
                try:
                    node = _decode(line)
                except msgspec.DecodeError:  # a lone surrogate
                    node = _decode_slowly(line)
                if node.id == wanted and node.kind == "entry":
                    yield (found := node), line
                    if (wanted := node.parentId) is None:
                        return
            if found is None:  # other branches lie between: jump over them
                break
            child_seq = found.seq
        by = 0


def places(view: SessionView, leaf: str | None, by: int = 0) -> "array[int]":
    """The numbers of a branch's lines, from its root on."""
    return array("Q", (node.seq for node, _ in walk(view, leaf, by)))[::-1]


def read_at(view: SessionView, seqs: Iterable[int]) -> Iterator[Record]:
    """The lines with these rising numbers, holding only a page of them at a time."""
    first, page, pages = 0, list[bytes](), iter(list[list[bytes]]())
    for seq in seqs:
        if page and 0 <= seq - first - len(page) < len(page):  # near enough to read on
            while seq >= first + len(page):
                first, page = first + len(page), next(pages)
        elif seq >= first + len(page):
            first, page = seq, next(pages := view.pages(seq))
        yield lines.unpack(page[seq - first])


def entries_of(view: SessionView) -> Iterator[Record]:
    return (line for line in view.records() if line["kind"] == "entry")


def lines_of_type(view: SessionView, *types: str) -> Iterator[Record]:
    """Only a line that holds the first type's name is parsed, so the rest must contain it."""
    mark = types[0].encode()
    found = (lines.unpack(line) for page in view.pages(1) for line in page if mark in line)
    return (line for line in found if line["kind"] in ("entry", "record") and line["type"] in types)


def settings_at(view: SessionView, leaf: str, near: Lane | None = None) -> JsonObject:
    """The settings of the branch that ends at `leaf`.

    The lane `near` knows its own. Its branch is walked in step, and once the two have met, a
    setting that neither walk saw changed is the same on both: going back a little reads little.
    """
    settings: JsonObject = {}
    if not view.fold.changes:
        return settings
    seen: set[str] = set()
    changed_near: set[str] = set()
    beside = chain(walk(view, near.leaf, near.leaf_by) if near else (), repeat(None))
    for (node, line), other in zip(walk(view, leaf), beside, strict=False):
        if change := setting_of(entry_of(node, line)):
            settings.setdefault(*change)
            if len(settings) == len(view.fold.changes):
                break
        has_met = node.id in seen
        seen.add(node.id)
        if other:
            has_met = has_met or other[0].id in seen
            seen.add(other[0].id)
            if change := setting_of(entry_of(*other)):
                changed_near.add(change[0])
        if near and has_met and changed_near <= settings.keys():
            return near.settings | settings
    return settings
