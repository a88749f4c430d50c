"""The sessions that belong to one framework. Their metadata says which."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from perdure.errors import ConflictError, NotFoundError
from perdure.log import Moved, lines
from perdure.plain import Json, JsonObject
from perdure.session.branch import SessionView, walk
from perdure.session.fold import SESSIONS
from perdure.session.handle import Session
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.store.sessions import SessionSummary

T = TypeVar("T")

# Its leaf holds what a framework keeps beside the conversation, so no search is needed for it.
NOTES = "notes"
TRIES = 10
HANDLES = 64


class Sessions:
    """Ids are shared with all other sessions, so none is read or changed unless it is ours."""

    def __init__(self, store: Store, framework: str) -> None:
        self.store, self.framework = store, framework
        # Kept, since each new handle's first write asks the system for the working folder.
        self.session = lru_cache(HANDLES)(self._session)

    def _session(self, id: str, **metadata: Json) -> Session:
        header = {"metadata": {"framework": self.framework, **metadata}}
        return Session(self.store.log.journal(SESSIONS, id), header=header)

    def listed(self, prefix: str = "", **metadata: Json) -> list[SessionSummary]:
        return self.store.sessions(prefix=prefix, metadata={"framework": self.framework} | metadata)

    def read(self, id: str) -> SessionView:
        return self.owned(self.store.log.journal(SESSIONS, id).read())

    def look(self, id: str, find: Callable[[SessionView], T]) -> T:
        """`find` starts over if another process rewrites or deletes the session under it."""
        for _ in range(TRIES):
            with suppress(Moved):
                return find(self.read(id))
        return find(self.read(id))

    def commit(self, id: str, decide: Callable[[Writer], T], **metadata: Json) -> T:
        def checked(writer: Writer) -> T:
            self.owned(writer.draft.view)
            return decide(writer)

        return self.session(id, **metadata).commit(checked)

    def delete(self, id: str) -> None:
        self.rewrite(id, lambda _: None)

    def rewrite(self, id: str, change: Callable[[SessionView], list[JsonObject] | None]) -> None:
        """Replace a session's lines, or with None the session, losing no write made meanwhile."""
        session = self.session(id)

        def replace(stamp: str) -> None:
            view = self.read(id)
            if (records := change(view)) is None:
                session.journal.delete(stamp)
            else:
                session.journal.replace(stamp, view.header, records)

        try:
            session.rewrite(replace)
        except NotFoundError:
            change(self.read(id))  # it may object to the absence

    def owned(self, view: SessionView) -> SessionView:
        if view.position and (view.header.get("metadata") or {}).get("framework") != self.framework:
            raise ConflictError(
                f"Session {view.stream.id!r} was not made by the {self.framework} adapter, and "
                "was left as it is. Use another id, or another store."
            )
        return view

    def note(self, writer: Writer, data: JsonObject) -> None:
        """Replace the session's note."""
        if NOTES not in writer.fold.lanes:
            writer.move(NOTES, None)
        notes = Writer(writer.draft, NOTES)
        custom_type = f"{self.framework}.note"
        notes.entry(
            {"type": "custom", "id": notes.new_id(), "customType": custom_type, "data": data}
        )


def note_of(view: SessionView) -> JsonObject | None:
    lane = view.fold.lanes.get(NOTES)
    for _, line in walk(view, lane.leaf, lane.leaf_by) if lane else ():
        note: JsonObject = lines.unpack(line)["data"]
        return note
    return None
