"""A chat service that streams to the browser. Kill it in mid-reply, start it again, and watch.

    MODEL=anthropic:claude-sonnet-4-6 uvicorn examples.streaming_service:app

It has no log-in: whoever knows a chat's id can read it and write to it.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated
from uuid import UUID

from fastapi import Body, FastAPI, Header
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import perdure

store = perdure.open()
agent = perdure.Agent(os.environ["MODEL"], name="chat")
tasks: set[asyncio.Task] = set()
readers: dict[asyncio.Queue, str] = {}  # each open stream, and the chat that it reads


def spawn(work) -> asyncio.Task:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task


def pass_on(chat: str, event) -> None:
    """Deltas are never stored, so they go straight to this process's readers."""
    if event.type == "text_delta":
        for queue in (queue for queue, read in readers.items() if read == chat):
            queue.put_nowait(ServerSentEvent(event="delta", data=event.text))


async def drive(chat: str) -> None:
    on_event = partial(asyncio.get_running_loop().call_soon_threadsafe, pass_on, chat)
    while True:
        try:
            await agent.aresume(store.session(chat), on_event=on_event)
            return
        except perdure.BusyError:  # its driver may end, or die, before it sees the new message
            await asyncio.sleep(0.2)


@asynccontextmanager
async def resume_chats(app: FastAPI) -> AsyncIterator[None]:
    for status in ("running", "interrupted"):
        for summary in await store.asessions(prefix="chat-", status=status):
            spawn(drive(summary.id))
    yield


app = FastAPI(lifespan=resume_chats)


@app.put("/chats/{chat}/messages/{id}", status_code=202)
async def send(chat: UUID, id: UUID, text: Annotated[str, Body(embed=True)]) -> None:
    """The message is durable before the answer goes out, and counts once if it is sent twice."""
    await agent.asubmit(store.session(f"chat-{chat}"), text, id=str(id))
    spawn(drive(f"chat-{chat}"))


@app.get("/chats/{chat}/events", response_class=EventSourceResponse)
async def events(
    chat: UUID, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """A browser that reconnects says where it was, and gets no gap and no repeat."""
    queue: asyncio.Queue[ServerSentEvent] = asyncio.Queue()

    async def follow() -> None:
        async for event in store.session(f"chat-{chat}").afollow(last_event_id):
            if message := event.message:
                data = {"role": message.role, "text": message.get("errorMessage") or message.text}
                queue.put_nowait(ServerSentEvent(id=str(event.position), data=data))

    readers[queue], following = f"chat-{chat}", spawn(follow())
    try:
        yield ServerSentEvent(retry=500)
        while True:
            yield await queue.get()
    finally:
        following.cancel()
        del readers[queue]


@app.get("/", response_class=HTMLResponse)
def page() -> str:
    return """<!doctype html><title>Chat</title>
<main style="white-space: pre-wrap"><div id="log"></div><p id="draft"></p></main>
<form id="form"><input id="text" aria-label="Message" required autofocus></form>
<script>
  const chat = `/chats/${localStorage.chat ??= crypto.randomUUID()}`;
  const events = new EventSource(`${chat}/events`);
  events.addEventListener("delta", ({data}) => draft.textContent += JSON.parse(data));
  events.onerror = () => draft.textContent = "";
  events.onmessage = ({data}) => {
    const {role, text} = JSON.parse(data);
    if (role == "assistant") draft.textContent = "";
    log.appendChild(document.createElement("p")).textContent = `${role}: ${text}`;
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    const url = `${chat}/messages/${crypto.randomUUID()}`;
    const body = JSON.stringify({text: text.value}), headers = {"Content-Type": "application/json"};
    form.reset();
    while (!await fetch(url, {method: "PUT", headers, body}).catch(() => null))
      await new Promise(again => setTimeout(again, 500));
  };
</script>"""
