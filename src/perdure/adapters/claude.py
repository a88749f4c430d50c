"""The Claude Agent SDK: `ClaudeAgentOptions(session_store=PerdureSessionStore(store))`."""

from typing import Any
from urllib.parse import quote

from perdure.adapters import items, needing
from perdure.adapters.sessions import Sessions, note_of
from perdure.plain import MAX_BATCH_BYTES, Json, checked
from perdure.session import keys
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.store.sessions import SessionSummary
from perdure.waiting import offload

with needing("claude", "The adapter for the Claude Agent SDK"):
    from claude_agent_sdk import (
        SessionKey,
        SessionListSubkeysKey,
        SessionStore,
        SessionStoreEntry,
        SessionStoreListEntry,
        SessionSummaryEntry,
        fold_session_summary,
    )

__all__ = ["PerdureSessionStore"]

FRAMEWORK = "claude"


class PerdureSessionStore(SessionStore):
    """Keeps each transcript as the session `PROJECT/SESSION`, or `PROJECT/SESSION/SUBPATH`."""

    def __init__(self, store: Store) -> None:
        self._sessions = Sessions(store, FRAMEWORK)

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        def decide(writer: Writer) -> None:
            added, copies = [], checked(entries, "entries", MAX_BATCH_BYTES)
            for entry, copy in zip(entries, copies, strict=True):
                uuid = entry.get("uuid")
                id = uuid if isinstance(uuid, str) else None
                if not (id and writer.find(keys.ID + id)):  # the SDK sends a failed batch again
                    items.add(writer, items.split(copy, _describe(copy), FRAMEWORK), id)
                    added.append(entry)
            if added and not key.get("subpath"):
                self._summarise(writer, key, added)

        metadata = {"subpath": None, **key}
        await offload(lambda: self._sessions.commit(_id_of(key), decide, **metadata))

    def _summarise(self, writer: Writer, key: SessionKey, added: list[SessionStoreEntry]) -> None:
        before: Any = note_of(writer.draft.view)
        after = checked(fold_session_summary(before, key, added), "summary")
        if after != before:
            self._sessions.note(writer, after)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        def load(view: SessionView) -> list[SessionStoreEntry] | None:
            return [stored.item for stored in items.newest_first(view, FRAMEWORK)][::-1] or None

        return await offload(self._sessions.look, _id_of(key), load)

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        return [
            {"session_id": each.metadata["session_id"], "mtime": each.updated}
            for each in await offload(self._main_transcripts, project_key)
        ]

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        def summaries() -> list[Any]:
            return [
                note | {"mtime": each.updated}
                for each in self._main_transcripts(project_key)
                if (note := self._sessions.look(each.id, note_of))
            ]

        return await offload(summaries)

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        below = await offload(self._sessions.listed, _id_of(key) + "/")
        return [each.metadata["subpath"] for each in below]

    async def delete(self, key: SessionKey) -> None:
        def delete() -> None:
            # The main transcript goes last, so that what a crash leaves is still listed.
            for each in () if key.get("subpath") else self._sessions.listed(_id_of(key) + "/"):
                self._sessions.delete(each.id)
            self._sessions.delete(_id_of(key))

        await offload(delete)

    def _main_transcripts(self, project_key: str) -> list[SessionSummary]:
        listed = self._sessions.listed(_escaped(project_key) + "/")
        return [each for each in listed if not each.metadata["subpath"]]


def _id_of(key: Any) -> str:
    id = f"{_escaped(key['project_key'])}/{_escaped(key['session_id'])}"
    return f"{id}/{key['subpath']}" if key.get("subpath") else id


def _escaped(part: str) -> str:
    return quote(part, safe="", errors="surrogatepass")


def _describe(entry: Json) -> list[items.Said]:
    role, message = entry.get("type"), entry.get("message")
    if role not in ("user", "assistant") or not isinstance(message, dict):
        return []
    content, path = message.get("content"), ("message", "content")
    results, parts = [], items.texts(content, *path)
    for index, block in enumerate(content if isinstance(content, list) else ()):
        match block:
            case {"type": "tool_use", "id": id, "name": name}:
                parts.append(items.call(id, name, *path, index, "input"))
            case {"type": "tool_result", "tool_use_id": id}:
                output = items.texts(block.get("content"), *path, index, "content")
                results.append(items.result(id, "", output, is_error=bool(block.get("is_error"))))
    return [*results, items.said(role, parts)] if parts else results
