"""Listens on loopback, and lets in only the browser that was given the URL."""

import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from secrets import compare_digest, token_urlsafe

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.errors import BusyError, InvalidValueError
from perdure.store import Store
from perdure.viewer.app import application

# Any port, so that an SSH tunnel works. It is the name that a rebinding site cannot fake.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")

_HEADERS = {
    b"content-security-policy": (
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        b"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    b"x-content-type-options": b"nosniff",
    b"cross-origin-resource-policy": b"same-origin",
    b"cross-origin-opener-policy": b"same-origin",
    b"referrer-policy": b"same-origin",  # with no-referrer, a form's Origin would be "null"
    b"cache-control": b"no-store",
}


def serve(store: Store, *, port: int = 0, on_ready: Callable[[str], object]) -> None:
    """Serve until Ctrl-C. `on_ready` is given the URL, with its token, once the port is open."""
    token = token_urlsafe(24)
    config = uvicorn.Config(
        guarded(application(store, token), token),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # each path holds the token
        proxy_headers=False,
        timeout_graceful_shutdown=2,
        h11_max_incomplete_event_size=256 << 10,  # a URL may hold several long ids
    )
    with _listener(port) as listener, suppress(KeyboardInterrupt):
        on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])


def _listener(port: int) -> socket.socket:
    if type(port) is not int or not 0 <= port <= 65535:
        raise InvalidValueError(f"The port must be a number from 0 to 65535, not {port!r:.80}.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise BusyError(
            f"The viewer cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another, or 0 for any that is free."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS.items()]
            await send(message)

        refusal = _refusal(scope, token)
        await (PlainTextResponse(refusal, 403) if refusal else app)(
            scope, receive, send_with_headers
        )

    return guard


def _refusal(scope: Scope, token: str) -> str | None:
    """The token is in the path and not in a cookie, which every port of the host would get."""
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _LOOPBACK.fullmatch(host):
        return "The viewer answers only to 127.0.0.1 and localhost."
    if origin != f"http://{host}" and (origin or scope["method"] not in ("GET", "HEAD")):
        return "The viewer takes requests only from its own pages."
    if not compare_digest(scope["raw_path"][1:].partition(b"/")[0], token.encode()):
        return "Open the whole URL that `perdure ui` printed. Its token is new at each start."
    return None
