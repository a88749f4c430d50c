"""Pages about sessions. A transcript's first page reads only the end of the log."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from starlette.responses import Response

from perdure.errors import NotFoundError
from perdure.log import lines
from perdure.session import context
from perdure.session.branch import SessionView, entry_of, find_entry, find_lane, walk
from perdure.session.fold import Lane
from perdure.session.handle import Session
from perdure.store import Store
from perdure.store.attention import Item, of_session
from perdure.store.sessions import STATUSES
from perdure.viewer.links import Fields
from perdure.viewer.pages import ROWS, Page, listed, raw
from perdure.viewer.transcript import pictures_in, turn_of
from perdure.viewer.tree import Outline


def listing(store: Store, query: Fields) -> Page:
    return listed("sessions", store.sessions, STATUSES, query)


def transcript(store: Store, query: Fields) -> Page:
    session = _session(store, query)
    flight, view = session.in_flight(), session.journal.read()
    lane = find_lane(view, session.lane_name)
    status = flight.status if flight else view.fold.summary(view.header).status
    is_context = query.get("view") == "context"
    return "session.html", {
        "id": session.id,
        "lane": query.get("lane"),
        "header": view.header,
        "fold": view.fold,
        "status": status,
        "flight": flight,
        "queued": session.queued(),
        "items": list(attention(store, session)),
        "is_context": is_context,
        "leaf": None,
        "found": query.get("at"),
        **(_context(view, lane, query) if is_context else _history(session, view, lane, query)),
    }


def attention(store: Store, session: Session) -> Iterator[Item]:
    """Its own items, and those of the sub-agents that it waits for."""
    for id in dict.fromkeys([session.id, *(call.session_id for call in session.pending())]):
        view = store.session(id).journal.read()
        if view.position:
            yield from of_session(store, view.fold.summary(view.header))


def _history(session: Session, view: SessionView, lane: Lane, query: Fields) -> dict[str, Any]:
    """The page ends at `to`, or holds the entry `at`, or comes `after` one, on `leaf`'s branch."""
    leaf = query.get("leaf", lane.leaf)
    end = query.get("to", leaf)
    if start := query.get("at", query.get("after")):
        with Outline.of(session.journal) as (tree, view):
            end, leaf = tree.onward(start, leaf, ROWS // 2 if "at" in query else ROWS)
    found = islice(walk(view, end, lane.leaf_by if end == lane.leaf else 0), ROWS)
    entries = [lines.unpack(line) for _, line in found][::-1]
    earlier = entries[0]["parentId"] if entries else None
    return {
        "turns": list(map(turn_of, entries)),
        "leaf": None if leaf == lane.leaf else leaf,
        "earlier": earlier and {"to": earlier},
        "later": end != leaf and {"after": end},
    }


def _context(view: SessionView, lane: Lane, query: Fields) -> dict[str, Any]:
    skip = query.number("skip")
    items = _end_of_context(view, lane, skip + ROWS + 1)[::-1]
    return {
        "turns": [turn_of(each.message, each.entry_id) for each in items[skip : skip + ROWS][::-1]],
        "earlier": len(items) > skip + ROWS and {"view": "context", "skip": skip + ROWS},
        "later": skip and {"view": "context", "skip": max(skip - ROWS, 0)},
    }


def _end_of_context(view: SessionView, lane: Lane, count: int) -> list[context.Item]:
    """An edit follows its target, so what comes after the last compaction stands on its own."""
    recent = [entry_of(*each) for each in islice(walk(view, lane.leaf, lane.leaf_by), 2 * count)]
    if all(entry["type"] != "compaction" for entry in recent):
        if len(items := context.items_of(recent[::-1], {})) >= count:
            return items
    return context.context(view, lane.leaf, lane.leaf_by, {})


def outline(store: Store, query: Fields) -> Page:
    session = _session(store, query)
    with Outline.of(session.journal) as (tree, view):
        stretches, shown = list(tree.stretches()), query.number("rows", ROWS)
        leaf = query.get("leaf", find_lane(view, session.lane_name).leaf)
        return "outline.html", {
            "id": session.id,
            "lane": query.get("lane"),
            "leaf": query.get("leaf"),
            "fold": view.fold,
            "rows": tree.rows(view, leaf, stretches[-shown:]),
            "more": len(stretches) > shown and 4 * shown,
            "bars": tree.bars(),
        }


def entry(store: Store, query: Fields) -> Response:
    return raw(_session(store, query).entry(query["entry"]).__plain__())


def image(store: Store, query: Fields) -> Response:
    pictures = pictures_in(find_entry(_session(store, query).journal.read(), query["entry"]))
    if picture := dict(enumerate(pictures)).get(query.number("number")):
        return Response(picture.content(), media_type=picture.type)
    raise NotFoundError("This entry has no such picture.")


def _session(store: Store, query: Fields) -> Session:
    return store.session(query["id"], create=False).lane(query.get("lane", "main"))
