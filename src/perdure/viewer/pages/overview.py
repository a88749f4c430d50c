"""Pages about the whole store."""

from perdure.errors import PerdureError
from perdure.store import Store
from perdure.store.search import search as find
from perdure.viewer.links import Fields
from perdure.viewer.pages import ROWS, Page, paged

RECENT = 5


def home(store: Store, query: Fields) -> Page:
    return "home.html", {
        **paged(store.attention(), query.number("skip")),
        "sessions": store.sessions(limit=RECENT),
        "runs": store.runs(limit=RECENT),
    }


def count(store: Store, query: Fields) -> Page:
    return "count.html", {"total": len(store.attention())}


def search(store: Store, query: Fields) -> Page:
    text, skip, damage = query.get("q", ""), query.number("skip"), list[PerdureError]()
    hits = find(store, text, skip + ROWS + 1, on_damage=damage.append)
    by_id = text and not skip
    return "search.html", {
        "text": text,
        **paged(hits, skip),
        "damage": damage[:RECENT],
        "sessions": store.sessions(prefix=text, limit=RECENT) if by_id else [],
        "runs": store.runs(prefix=text, limit=RECENT) if by_id else [],
    }
