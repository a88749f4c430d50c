"""Pages about runs. A timeline reads only the records that it shows."""

from collections.abc import Iterator
from itertools import islice

from starlette.responses import Response

from perdure.errors import NotFoundError
from perdure.log import View
from perdure.store import Store
from perdure.store.attention import Item, of_run
from perdure.viewer.chart import Spending
from perdure.viewer.links import Fields
from perdure.viewer.pages import ROWS, Page, listed, raw, sessions
from perdure.viewer.timeline import rows_of
from perdure.workflows.control.trace import need_text
from perdure.workflows.fold import FINISHED, STATUSES, RunFold
from perdure.workflows.sessions import session_of

RECORDS = 200


def listing(store: Store, query: Fields) -> Page:
    return listed("runs", store.runs, STATUSES, query)


def timeline(store: Store, query: Fields) -> Page:
    run = store.get_run(query["id"])
    info, view = run.info(), run.journal.read()
    found = query.number("at")
    last = min(found + RECORDS // 2 if found else query.number("to", view.seq), view.seq)
    first = max(last - RECORDS + 1, 1)
    is_dead = (info.status, view.fold.status, last) == ("interrupted", "running", view.seq)
    rows = rows_of(view, first, last, is_dead=is_dead)
    began = min((row.began for row in rows if row.began), default=0)
    return "run.html", {
        "run": info,
        "is_open": info.status not in FINISHED,
        "needs": list(map(need_text, info.needs[:5])),
        "items": list(islice(_attention(store, view), ROWS)),
        "rows": rows,
        "found": found,
        "began": began,
        "span": max((row.ended for row in rows), default=0) - began,
        "earlier": first > 1 and {"to": first - 1},
        "later": last < view.seq and {"to": last + RECORDS if last + RECORDS < view.seq else None},
    }


def _attention(store: Store, view: View[RunFold]) -> Iterator[Item]:
    """Its own items, and those of the agents that it waits for."""
    yield from of_run(store, view.fold.summary(view.header))
    for need in view.fold.needs:
        if need["kind"] == "approval":
            yield from sessions.attention(store, session_of(store.log, need))


def spending(store: Store, query: Fields) -> Page:
    with Spending.of(store.get_run(query["id"]).journal) as (spent, _):
        return "spending.html", {"bars": spent.bars()}


def record(store: Store, query: Fields) -> Response:
    try:
        return raw(store.get_run(query["id"]).journal.read().record(query.number("seq")))
    except IndexError:
        raise NotFoundError("This run has no such record.") from None
