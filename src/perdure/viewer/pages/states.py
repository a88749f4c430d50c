"""Pages about shared state. A document is browsed a level at a time, since it may be huge."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from perdure.errors import NotFoundError
from perdure.plain import decode
from perdure.store import Store
from perdure.viewer.links import Fields
from perdure.viewer.pages import ROWS, Page, listed

VERSIONS = 20


class Child(NamedTuple):
    key: str | int
    path: str
    value: Any = None
    size: int | None = None  # of an object or a list


def listing(store: Store, query: Fields) -> Page:
    return listed("states", store.states, (), query)


def document(store: Store, query: Fields) -> Page:
    state = store.state(query["id"])
    if not state.exists():
        raise NotFoundError(f"There is no state {state.name!r} in {store.log.location}.")
    versions = state.versions()
    version = query.number("version", versions[-1])
    steps, value = _descend(state.read(version), query.get("path", "[]"))
    newest = versions[-1] - (versions[-1] - version) // VERSIONS * VERSIONS
    after, skip, size = max(newest - VERSIONS, versions[0]), query.number("skip"), _size(value)
    differences, seen = state.diff(version), query.number("seen")
    return "state.html", {
        "id": state.name,
        "versions": versions,
        "version": version,
        "pinned": query.get("version"),
        "changes": state.changes(after, newest - after)[::-1],
        "has_oldest": newest - VERSIONS < versions[0],
        "earlier": newest - VERSIONS >= versions[0] and {"version": newest - VERSIONS},
        "later": newest < versions[-1] and {"version": newest + 1},
        "differences": differences[seen : seen + ROWS],
        "changed": len(differences),
        "seen": seen,
        "path": query.get("path"),
        "trail": [Child(step, json.dumps(steps[: n + 1])) for n, step in enumerate(steps)],
        "value": value,
        "children": None if size is None else _children(value, steps, skip),
        "total": size,
        "skip": skip,
        "size": ROWS,
    }


def _descend(value: Any, path: str) -> tuple[list[str | int], Any]:
    try:
        steps = list(decode(path.encode()))
        for step in steps:
            value = value[step]
    except (ValueError, LookupError, TypeError):
        raise NotFoundError(f"This version has nothing at {path:.200}.") from None
    return steps, value


def _children(value: Any, steps: list[str | int], skip: int) -> list[Child]:
    if isinstance(value, Mapping):
        pairs = [(key, value[key]) for key in islice(value, skip, skip + ROWS)]
    else:
        pairs = list(enumerate(value[skip : skip + ROWS], skip))
    return [Child(key, json.dumps([*steps, key]), each, _size(each)) for key, each in pairs]


def _size(value: Any) -> int | None:
    is_container = isinstance(value, Mapping | Sequence) and not isinstance(value, str)
    return len(value) if is_container else None
