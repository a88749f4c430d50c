"""Pages about runs. A timeline reads only the records that it shows."""

from starlette.responses import Response

from perdure.errors import NotFoundError
from perdure.store import Store
from perdure.store.attention import Item
from perdure.viewer.chart import Spending
from perdure.viewer.links import Fields
from perdure.viewer.pages import ROWS, Page, raw
from perdure.viewer.timeline import rows_of
from perdure.workflows.control.trace import RunInfo, need_text
from perdure.workflows.fold import FINISHED, STATUSES

RECORDS = 200


def listing(store: Store, query: Fields) -> Page:
    status, skip = query.get("status"), query.number("skip")
    found = store.runs(status=status, limit=skip + ROWS + 1)
    return "listing.html", {
        "section": "runs",
        "rows": found[skip : skip + ROWS],
        "total": len(found),
        "skip": skip,
        "size": ROWS,
        "status": status,
        "statuses": STATUSES,
    }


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
        "items": [] if info.status in ("running", "completed", "aborted") else _about(store, info),
        "rows": rows,
        "found": found,
        "began": began,
        "span": max((row.ended for row in rows), default=0) - began,
        "earlier": first > 1 and {"to": first - 1},
        "later": last < view.seq and {"to": last + RECORDS if last + RECORDS < view.seq else None},
    }


def _about(store: Store, run: RunInfo) -> list[Item]:
    """Its own items, and those of the agents that it waits for."""
    wanted = {("run", run.id), *(("session", need.get("session")) for need in run.needs)}
    return [item for item in store.attention() if (item.kind, item.id) in wanted]


def spending(store: Store, query: Fields) -> Page:
    with Spending.of(store.get_run(query["id"]).journal) as (spent, _):
        return "spending.html", {"bars": spent.bars()}


def record(store: Store, query: Fields) -> Response:
    try:
        return raw(store.get_run(query["id"]).journal.read().record(query.number("seq")))
    except IndexError:
        raise NotFoundError("This run has no such record.") from None
