"""The SDK's `Session` protocol on a session of ours."""

from itertools import islice
from typing import Any

from agents import SessionSettings, TResponseInputItem

from perdure.adapters import items as stored
from perdure.adapters.sessions import Sessions
from perdure.adapters.steps import storage_step
from perdure.ids import checked_id
from perdure.plain import MAX_BATCH_BYTES, Json, checked
from perdure.session import keys
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.waiting import offload
from perdure.workflows import in_workflow

FRAMEWORK = "openai-agents"

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


class PerdureSession:
    """Use it as `Runner.run(agent, prompt, session=PerdureSession(store, id))`."""

    def __init__(
        self,
        store: Store,
        session_id: str,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = checked_id(session_id, "session's id")
        if isinstance(session_settings, dict):
            session_settings = SessionSettings(**session_settings)
        self.session_settings: SessionSettings | None = session_settings or SessionSettings()
        self._sessions = Sessions(store, FRAMEWORK)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The newest `limit` items, oldest first."""
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        count = None if limit is None or limit < 0 else limit
        if not in_workflow():
            return await offload(self._items, None, count)
        leaf = await storage_step("session: read", self._leaf)
        return await offload(self._items, leaf, count) if leaf else []

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Add all of the items or none."""
        if items:
            await storage_step("session: add", lambda key: self._add(items, key))

    async def pop_item(self) -> TResponseInputItem | None:
        """Take the newest item off the conversation. It stays in the log, on a branch."""
        return await storage_step("session: pop", self._pop)  # type: ignore[no-any-return]

    async def clear_session(self) -> None:
        """Erase the session. In a workflow the items stay on a branch, for a replay to read."""
        await storage_step("session: clear", self._clear)

    def _leaf(self, _: object) -> str | None:
        """A workflow records this in place of the items, since a branch never changes."""
        return self._sessions.read(self.session_id).fold.lanes["main"].leaf

    def _items(self, leaf: str | None, count: int | None) -> list[TResponseInputItem]:
        def find(view: SessionView) -> list[TResponseInputItem]:
            if leaf and not view.find(keys.ID + leaf):  # the session has been erased since
                return []
            return [each.item for each in islice(stored.newest_first(view, FRAMEWORK, leaf), count)]

        return self._sessions.look(self.session_id, find)[::-1]

    def _add(self, items: list[TResponseInputItem], key: str | None) -> None:
        copies = checked(items, "items", MAX_BATCH_BYTES)
        names = {item.get("call_id"): item.get("name") for item in copies if _is_call(item)}
        first, *rest = (stored.split(item, _describe(item, names), FRAMEWORK) for item in copies)

        def decide(writer: Writer) -> None:
            if not (key and writer.has_landed(key)):
                stored.add(writer, first, key)
                for entries in rest:
                    stored.add(writer, entries)

        self._sessions.commit(self.session_id, decide)

    def _pop(self, key: str | None) -> TResponseInputItem | None:
        def decide(writer: Writer) -> TResponseInputItem | None:
            earlier = key and writer.find(keys.ID + key)
            leaf = earlier["data"]["from"] if earlier else writer.lane.leaf
            newest = leaf and next(stored.newest_first(writer.draft.view, FRAMEWORK, leaf), None)
            if newest and not earlier:
                _go_back(writer, newest.parent_id, key)
            return newest.item if newest else None

        return self._sessions.commit(self.session_id, decide)

    def _clear(self, key: str | None) -> None:
        def decide(writer: Writer) -> None:
            if writer.lane.leaf and not writer.find(f"{keys.ID}{key}"):
                _go_back(writer, None, key)

        if key:
            self._sessions.commit(self.session_id, decide)
        else:
            self._sessions.delete(self.session_id)


def _go_back(writer: Writer, leaf: str | None, key: str | None) -> None:
    """A step leaves its key, so that its repeat takes off nothing more."""
    if key:
        writer.record(
            "extension", id=key, name=f"{FRAMEWORK}.back", data={"from": writer.lane.leaf}
        )
    writer.move(writer.name, leaf)


def _is_call(item: Json) -> bool:
    return isinstance(item, dict) and "arguments" in item and isinstance(item.get("call_id"), str)


def _describe(item: Json, names: dict[str, Json]) -> list[stored.Said]:
    match item:
        case {"type": "function_call", "call_id": id, "name": name}:
            return [stored.said("assistant", [stored.call(id, name, "arguments")])]
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            return [stored.result(id, names.get(id), stored.texts(output, "output"))]
        case {"type": "reasoning", "summary": [_, *_] as summary}:
            thoughts = [stored.thinking(*part.path) for part in stored.texts(summary, "summary")]
            return [stored.said("assistant", thoughts)]
        case {"role": str(role), "content": content} if role in _ROLES:
            return [stored.said(_ROLES[role], stored.texts(content, "content"))]
    return []
