"""The tools of an MCP server, through the official SDK, under the same rule as any other tool."""

import asyncio
import os
import re
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

from perdure.agent.tools import Approval, Tool, ToolResult
from perdure.effects.current import running
from perdure.errors import InvalidValueError, MissingExtraError, PerdureError, ToolError
from perdure.plain import JsonObject, encode
from perdure.session.messages import Block, text_of
from perdure.waiting.threads import background_loop

try:
    import httpx2
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise MissingExtraError.naming("mcp", "Using an MCP server") from error

T = TypeVar("T")

KEY = "perdure/idempotencyKey"  # in the `_meta` of each call
START_TIMEOUT = 60.0


class MCPError(PerdureError):
    """An MCP server failed. Unlike ToolError, this does not say that nothing happened."""


class MCPServer:
    """`server` is a URL, or a command as a list, which is started and spoken to over its pipes.

    It connects at first use, and again after the connection is lost. `timeout` is for one call.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._server: str | mcp.StdioServerParameters
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            # The rest of a URL or a command may hold a secret, and errors are shown to the model.
            self._server, self._name = server, urlsplit(server).netloc.rpartition("@")[2]
        elif server and not isinstance(server, str):
            self._name, *args = (os.fspath(word) for word in server)
            self._server = mcp.StdioServerParameters(
                command=self._name, args=args, env=dict(env or {}), cwd=os.fspath(cwd or ".")
            )
        else:
            raise InvalidValueError(
                'An MCP server is an http(s) URL, or a command as a list: ["python", "server.py"].'
            )
        self._headers, self._timeout = dict(headers or {}), timeout
        self._connection: _Connection | None = None  # used only on the background loop

    def tools(
        self,
        *,
        only: Collection[str] | None = None,
        safe: Collection[str] = (),
        approval: bool | Collection[str] | Mapping[str, Approval] = False,
        recover: Mapping[str, Callable[[str], Any]] | None = None,
        prefix: str = "",
    ) -> list[Tool[..., ToolResult]]:
        """Each option names tools as the server does. None runs twice unless it is in `safe`.

        A server's own hints, such as `readOnlyHint`, are not trusted with that.
        """
        listed, recover = _submit(self._list()).result(), recover or {}
        if isinstance(approval, bool):
            approval = list(listed) if approval else ()
        options = {"only": only or (), "safe": safe, "approval": approval, "recover": recover}
        for option, names in options.items():
            # A misspelt name must not quietly leave a tool without its approval.
            if unknown := set(names) - listed.keys():
                raise InvalidValueError(
                    f"{option} takes a list of the server's tools, and {min(unknown)!r} is not "
                    f"one. It has: {', '.join(listed) or 'none'}."
                )
        rules = approval if isinstance(approval, Mapping) else dict.fromkeys(approval, True)
        return [
            Tool(
                self._caller(name),
                name=re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name)[:64],
                description=found.description or found.title or name,
                parameters=found.input_schema,
                replay="safe" if name in safe else "never",
                recover=recover.get(name),
                approval=rules.get(name, False),
            )
            for name, found in listed.items()
            if only is None or name in only
        ]

    async def atools(self, **options: Any) -> list[Tool[..., ToolResult]]:
        return await asyncio.to_thread(self.tools, **options)

    def close(self) -> None:
        """Disconnect, and end the server's process if this started one."""
        _submit(self._disconnect()).result()

    async def aclose(self) -> None:
        await asyncio.wrap_future(_submit(self._disconnect()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _caller(self, name: str) -> Callable[..., Any]:
        async def call(**arguments: Any) -> ToolResult:
            return await asyncio.wrap_future(_submit(self._call(name, arguments)))

        return call

    async def _list(self) -> dict[str, types.Tool]:
        client, cursor = await self._connected().client(), None
        found: dict[str, types.Tool] = {}
        try:
            while True:
                page = await client.list_tools(cursor=cursor)
                found |= {tool.name: tool for tool in page.tools}
                if not (cursor := page.next_cursor):
                    return found
        except mcp.MCPError as error:
            raise MCPError(
                f"The MCP server {self._name} listed no tools: {error.message}"
            ) from error

    async def _call(self, name: str, arguments: JsonObject) -> ToolResult:
        connection, call = self._connected(), running.get()
        try:
            client = await connection.client()
        except MCPError as error:
            raise ToolError(f"{error} The call was not sent.") from error
        meta: Any = {KEY: call.key} if call else None
        try:
            result = await client.call_tool(name, arguments, self._timeout, meta=meta)
        except mcp.MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                connection.closing.set()
            raise MCPError(f"The MCP server {self._name} failed: {error.message}") from error
        content = [_block(part) for part in result.content]
        if result.structured_content is not None and not content:
            content = [_text(encode(result.structured_content).decode())]
        if result.is_error:  # a server reports any exception so, even one raised after paying
            raise MCPError(text_of(content) or f"{name} failed.")
        return ToolResult([Block(block) for block in content] or "", result.structured_content)

    def _connected(self) -> "_Connection":
        if self._connection is None or not self._connection.is_usable:
            self._connection = _Connection(self._server, self._headers, self._name)
        return self._connection

    async def _disconnect(self) -> None:
        if connection := self._connection:
            connection.closing.set()
            await asyncio.wait([connection.task])


class _Connection:
    """The SDK's client must be entered and left by one task, so it has a task of its own."""

    def __init__(
        self, server: str | mcp.StdioServerParameters, headers: dict[str, str], name: str
    ) -> None:
        self.closing, self._settled = asyncio.Event(), asyncio.Event()
        self._client: mcp.Client | None = None
        self._name, self._failure = name, "it was closed"
        self.task = asyncio.create_task(self._hold(server, headers))

    @property
    def is_usable(self) -> bool:
        return self.task.get_loop() is background_loop() and not self.closing.is_set()

    async def client(self) -> mcp.Client:
        await self._settled.wait()
        if self._client is None:
            raise MCPError(f"Cannot connect to the MCP server {self._name}: {self._failure}.")
        return self._client

    async def _hold(self, server: Any, headers: dict[str, str]) -> None:
        try:
            async with asyncio.timeout(START_TIMEOUT) as start, AsyncExitStack() as stack:
                if isinstance(server, str):
                    timeout = httpx2.Timeout(START_TIMEOUT, read=None)  # a tool may take long
                    http = httpx2.AsyncClient(headers=headers, timeout=timeout)
                    await stack.enter_async_context(http)
                    server = streamable_http_client(server, http_client=http)
                self._client = await stack.enter_async_context(mcp.Client(server))
                start.reschedule(None)
                self._settled.set()
                await self.closing.wait()
        except Exception as error:
            self._failure = _reason(error)
        finally:
            self._client = None
            self.closing.set()
            self._settled.set()


def _submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
    """One loop holds the connection, so that sync callers and any async ones can share it."""
    return asyncio.run_coroutine_threadsafe(work, background_loop())


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return getattr(error, "message", None) or str(error) or type(error).__name__


def _block(part: types.ContentBlock) -> JsonObject:
    match part:
        case types.TextContent(text=text):
            return _text(text)
        case types.ImageContent():
            return {"type": "image", "data": part.data, "mimeType": part.mime_type}
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return _text(text)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            if (blob.mime_type or "").startswith("image/"):
                return {"type": "image", "data": blob.blob, "mimeType": blob.mime_type}
            return _text(f"(the resource {blob.uri}, of type {blob.mime_type}, cannot be shown)")
        case types.ResourceLink():
            return _text(f"{part.name}: {part.uri}")
    return _text(f"({part.type} content cannot be shown)")


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}
