"""Each page is a function from a store and a query to a template and what it shows."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from starlette.responses import Response

from perdure.display import visible
from perdure.plain import Json
from perdure.viewer.links import Fields
from perdure.viewer.text import json_text

Page: TypeAlias = tuple[str, dict[str, Any]]

ROWS = 50


def paged(rows: Sequence[Any], skip: int) -> dict[str, Any]:
    """`rows` goes at least one beyond this page, if there are more."""
    return {"rows": rows[skip : skip + ROWS], "total": len(rows), "skip": skip, "size": ROWS}


def listed(
    section: str, find: Callable[..., Sequence[Any]], statuses: Sequence[str], query: Fields
) -> Page:
    status, skip = query.get("status") if statuses else None, query.number("skip")
    rows = find(limit=skip + ROWS + 1, **({"status": status} if status else {}))
    about = {"section": section, "status": status, "statuses": statuses}
    return "listing.html", about | paged(rows, skip)


def raw(value: Json) -> Response:
    """All of a value that a page shows only the start of."""
    return Response(visible(json_text(value, indent=2)), media_type="text/plain")
