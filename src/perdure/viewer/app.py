"""Routes. All pages lie in one folder, so that relative links keep the token."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from xxhash import xxh3_128_hexdigest

from perdure.errors import ConflictError, InvalidValueError, NotFoundError, PerdureError
from perdure.store import Store
from perdure.viewer import actions
from perdure.viewer.links import Fields, link
from perdure.viewer.pages import Page, overview, runs, sessions, states
from perdure.viewer.rendering import render

PAGES: dict[str, Callable[[Store, Fields], Page | Response]] = {
    "": overview.home,
    "count": overview.count,
    "search": overview.search,
    "sessions": sessions.listing,
    "session": sessions.transcript,
    "session-outline": sessions.outline,
    "entry": sessions.entry,
    "image": sessions.image,
    "runs": runs.listing,
    "run": runs.timeline,
    "run-spending": runs.spending,
    "record": runs.record,
    "states": states.listing,
    "state": states.document,
}

_STATUSES = {NotFoundError: 404, InvalidValueError: 400, ConflictError: 409}


def application(store: Store, token: str) -> Starlette:
    def html(template: str, context: dict[str, Any], status: int = 200) -> Response:
        body = render(template, location=store.log.location, **context)
        return Response(body, status, {"etag": f'"{xxh3_128_hexdigest(body)}"'}, "text/html")

    def show(request: Request) -> Response:
        if (name := request.path_params["page"]) not in PAGES:
            raise NotFoundError("The viewer has no such page.")
        page = PAGES[name](store, Fields(request.scope["query_string"]))
        if isinstance(page, Response):
            return page
        response = html(*page)
        is_known = request.headers.get("if-none-match") == response.headers["etag"]
        return Response(status_code=304) if is_known else response

    async def act(request: Request) -> Response:
        target, form = Fields(request.scope["query_string"]), Fields(await request.body())
        await run_in_threadpool(actions.perform, store, target, form.get("text", ""))
        return RedirectResponse(link(target["kind"], id=target["id"]), 303)

    def explain(_: Request, error: Exception) -> Response:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 503)
        return html("error.html", {"error": str(error)}, status)

    routes = [
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        Route("/act", act, methods=["POST"]),
        Route("/{page:path}", show),
    ]
    return Starlette(
        routes=[Mount(f"/{token}", routes=routes)], exception_handlers={PerdureError: explain}
    )
