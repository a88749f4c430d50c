"""Walks from an entry to its root, reading only the part of the log that the walk needs."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from perdure.errors import NotFoundError
from perdure.log import Record, View, lines
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.fold import Lane, SessionFold, setting_of

SessionView: TypeAlias = View[SessionFold]


class Node(msgspec.Struct, gc=False):
    """The fields of a line that most walks need. Parsing only these is much quicker."""

    kind: str
    id: Any = None
    parentId: Any = None
    type: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(Node).decode


def _nodes(page: list[bytes]) -> list[Node]:
    try:
        return list(map(_decode, page))
    except msgspec.DecodeError:  # a lone surrogate
        return [Node(*map(lines.unpack(line).get, Node.__struct_fields__)) for line in page]  # type: ignore[arg-type]


def find_entry(view: SessionView, id: str) -> Record:
    entry = view.find(keys.ID + id) if isinstance(id, str) else None
    if entry is None or entry["kind"] != "entry":
        raise NotFoundError(
            f"Session {view.stream.id!r} has no entry {id!r}.", code="entry_not_found"
        )
    return entry


def find_lane(view: SessionView, name: str) -> Lane:
    if name not in view.fold.lanes:
        raise NotFoundError(
            f"Session {view.stream.id!r} has no lane {name!r}. Make one with `create_lane`.",
            code="lane_not_found",
        )
    return view.fold.lanes[name]


def walk(view: SessionView, leaf: str | None, by: int = 0) -> Iterator[tuple[Node, bytes]]:
    """Each entry of a branch with its line, newest first. `leaf` is at or before line `by`."""
    wanted = leaf
    while wanted is not None:
        for page in view.pages(by or find_entry(view, wanted)["seq"], backwards=True):
            before = wanted
            for node, line in zip(reversed(_nodes(page)), reversed(page), strict=True):
                if node.id == wanted and node.kind == "entry":
                    yield node, line
                    if (wanted := node.parentId) is None:
                        return
            if wanted is before and len(page) > 16:  # other branches lie between: jump over them
                break
        else:  # a parent always comes before its child, so it can only be missing
            find_entry(view, wanted)
            raise NotFoundError(f"The parents of entry {wanted!r} form a loop.", code="cycle")
        by = 0


def settings_at(view: SessionView, leaf: str) -> JsonObject:
    for lane in view.fold.lanes.values():
        if lane.leaf == leaf:
            return lane.settings
    settings: JsonObject = {}
    for node, line in walk(view, leaf):
        if len(settings) == len(view.fold.changes):
            break
        entry = (
            {"type": "message", "message": node.message}
            if node.type == "message"
            else lines.unpack(line)
        )
        if change := setting_of(entry):
            settings.setdefault(*change)
    return settings
