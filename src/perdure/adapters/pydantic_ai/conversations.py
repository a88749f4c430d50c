"""Pydantic AI's `ConversationStore`, with a session for each conversation.

A fork gets a copy of its history under the same entry ids. So each session stands alone, and
deleting one erases it without touching another.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter

from perdure.adapters import items
from perdure.adapters.sessions import Sessions, note_of
from perdure.adapters.steps import storage_step
from perdure.errors import InvalidValueError, NotFoundError
from perdure.plain import Json, JsonObject, checked
from perdure.session import keys
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.waiting import offload
from perdure.workflows import in_workflow, uuid

FRAMEWORK = "pydantic-ai"
HINTS = 10_000

_RECORD = TypeAdapter(ConversationRecord)


class PerdureConversationStore(ConversationStore):
    """Keeps each conversation as the session with its id."""

    def __init__(self, store: Store) -> None:
        self._sessions = Sessions(store, FRAMEWORK)
        # Entries are asked for by id alone, nearly always one that was handed out just before.
        self._homes: OrderedDict[str, str] = OrderedDict()
        self._mutex = threading.Lock()

    async def fork(
        self, conversation_id: str, *, new_conversation_id: str | None = None, **options: Any
    ) -> Conversation:
        """As in any store. In a workflow, the id that it makes up is the same in each replay."""
        if new_conversation_id is None and in_workflow():
            new_conversation_id = str(uuid())
        return await super().fork(
            conversation_id, new_conversation_id=new_conversation_id, **options
        )

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        note = await storage_step("conversation: read", lambda _: self._note_of(conversation_id))
        return _RECORD.validate_python(note) if note else None

    async def read_records(
        self, *, scope: str | None = None, limit: int | None = None
    ) -> Sequence[ConversationRecord]:
        def notes(_: object) -> list[JsonObject]:
            return list(map(_dumped, self._records(scope, limit)))

        return list(map(_RECORD.validate_python, await storage_step("conversation: list", notes)))

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        return (await offload(self._history, entry_id, 1))[0]

    async def read_history(
        self, head_id: str | None, *, limit: int | None = None
    ) -> list[ConversationEntry]:
        return [] if head_id is None or limit == 0 else await offload(self._history, head_id, limit)

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        def write(key: str | None) -> str:
            return self._write(record, new_entries, expected_revision, key)

        # A replay has made up another revision, and has to go on with the one that was stored.
        record.revision = await storage_step("conversation: save", write)

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        def decide(writer: Writer, key: str | None) -> JsonObject:
            stored = _RECORD.validate_python(_at_revision(writer.draft.view, expected_revision))
            note = _dumped(changed := replace(stored, **details))
            if key and changed == stored:  # the step is being repeated
                return note
            if any(getattr(stored, name) != value for name, value in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            self._note(writer, note)
            return note

        def write(key: str | None) -> JsonObject:
            return self._sessions.commit(conversation_id, partial(decide, key=key))

        return _RECORD.validate_python(await storage_step("conversation: update", write))

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        def nothing(view: SessionView, key: str | None) -> None:
            if view.position or not key:  # a step that is repeated finds it gone
                _at_revision(view, expected_revision)

        def delete(key: str | None) -> None:
            self._sessions.rewrite(conversation_id, partial(nothing, key=key))

        await storage_step("conversation: delete", delete)

    # Reading

    def _note_of(self, id: str) -> JsonObject | None:
        if note := self._sessions.look(id, note_of):
            self._remember(id, *note["branches"], note["head_id"])
            note["conversation_id"] = id  # the session may be a copy
        return note

    def _records(self, scope: str | None, limit: int | None) -> list[ConversationRecord]:
        found: list[ConversationRecord] = []
        for listed in self._sessions.listed(**({} if scope is None else {"scope": scope})):
            if limit is not None and len(found) >= limit:
                found = _newest(found, limit)
                # A record is made before its session is written, so no later one can be newer.
                if not found or found[-1].updated_at.timestamp() * 1000 > listed.updated + 1:
                    break
            if note := self._note_of(listed.id):
                found.append(_RECORD.validate_python(note))
        return _newest(found, limit)

    def _history(self, head_id: str, limit: int | None) -> list[ConversationEntry]:
        view = self._home_of(head_id)
        stored = list(islice(items.newest_first(view, FRAMEWORK, head_id), limit))[::-1]
        self._remember(view.stream.id, stored[0].parent_id)
        messages = ModelMessagesTypeAdapter.validate_python([each.item for each in stored])
        return [
            ConversationEntry(id=each.id, parent_id=each.parent_id, message=message)
            for each, message in zip(stored, messages, strict=True)
        ]

    def _home_of(self, entry_id: str, likely: str | None = None) -> SessionView:
        def candidates() -> Iterator[str]:
            yield from filter(None, (likely, self._homes.get(entry_id)))
            yield from (listed.id for listed in self._sessions.listed())

        for view in map(self._sessions.read, candidates()):
            if view.find(keys.ID + entry_id):
                return view
        raise NotFoundError(f"No conversation has the entry {entry_id!r}.", code="entry_not_found")

    def _remember(self, conversation_id: str, *entry_ids: str | None) -> None:
        with self._mutex:
            for entry_id in filter(None, entry_ids):
                self._homes[entry_id] = conversation_id
                self._homes.move_to_end(entry_id)
            while len(self._homes) > HINTS:
                self._homes.popitem(last=False)

    # Writing

    def _write(
        self,
        record: ConversationRecord,
        new: Sequence[ConversationEntry],
        revision: str | None,
        key: str | None,
    ) -> str:
        """Returns the revision. A step's `key` serves as one, which makes a repeat harmless."""
        id, note = record.conversation_id, _dumped(record) | {"revision": key or record.revision}
        messages = ModelMessagesTypeAdapter.dump_python([each.message for each in new], mode="json")
        own = [
            items.Stored(entry.id, entry.parent_id, message)
            for entry, message in zip(new, messages, strict=True)
        ]
        added = [(each, _split(each)) for each in [*self._inherited(record, new), *own]]

        def decide(writer: Writer) -> None:
            if key and (note_of(writer.draft.view) or {}).get("revision") == key:
                return
            stored = _at_revision(writer.draft.view, revision) or note
            if stored["scope"] != record.scope:
                raise InvalidValueError(f"The scope of conversation {id!r} cannot be changed.")
            for each, entries in added:
                _go_to(writer, each.parent_id)
                items.add(writer, entries, each.id)
            _go_to(writer, record.head_id)
            self._note(writer, note | {"title": stored["title"], "metadata": stored["metadata"]})

        self._sessions.commit(id, decide, scope=record.scope)
        self._remember(id, *(entry.id for entry in new))
        return key or record.revision

    def _inherited(
        self, record: ConversationRecord, new: Sequence[ConversationEntry]
    ) -> list[items.Stored]:
        """The entries of other conversations that this record builds on, oldest first."""
        base = new[0].parent_id if new else record.head_id
        if base is None:
            return []
        view = self._sessions.read(record.conversation_id)
        if base == view.fold.lanes["main"].leaf or view.find(keys.ID + base):
            return []
        try:
            branch = items.newest_first(self._home_of(base, record.forked_from), FRAMEWORK, base)
            return list(takewhile(lambda each: not view.find(keys.ID + each.id), branch))[::-1]
        except NotFoundError:
            raise ConversationConflict(record.conversation_id) from None

    def _note(self, writer: Writer, note: JsonObject) -> None:
        self._sessions.note(writer, note)
        if note["title"] != writer.fold.name:
            writer.fact("name", name=note["title"])


def _at_revision(view: SessionView, revision: str | None) -> JsonObject | None:
    note = note_of(view)
    if (note and note["revision"]) != revision:
        raise ConversationConflict(view.stream.id)
    return note


def _go_to(writer: Writer, entry_id: str | None) -> None:
    if entry_id != writer.lane.leaf:
        if entry_id is not None and not writer.has_landed(entry_id):
            raise ConversationConflict(writer.draft.view.stream.id)
        writer.move(writer.name, entry_id)


def _newest(records: list[ConversationRecord], limit: int | None) -> list[ConversationRecord]:
    return sorted(records, key=lambda record: record.updated_at, reverse=True)[:limit]


def _dumped(record: ConversationRecord) -> JsonObject:
    note: JsonObject = checked(_RECORD.dump_python(record, mode="json"), "record")
    return note


def _split(stored: items.Stored) -> list[JsonObject]:
    message = checked(stored.item, "message")
    return items.split(message, _describe(message), FRAMEWORK)


def _describe(message: Json) -> list[items.Said]:
    said, reply = [], []
    for index, part in enumerate(message["parts"]):
        content = ("parts", index, "content")
        match part:
            case {"part_kind": "text"}:
                reply.append(items.text(*content))
            case {"part_kind": "thinking"}:
                reply.append(items.thinking(*content))
            case {"part_kind": "tool-call", "tool_call_id": id, "tool_name": name}:
                reply.append(items.call(id, name, "parts", index, "args"))
            case {"part_kind": "system-prompt"}:
                said.append(items.said("system", [items.text(*content)]))
            case {"part_kind": "user-prompt"}:
                said.append(items.said("user", items.texts(part["content"], *content)))
            case {"part_kind": "retry-feedback"} | {"part_kind": "retry-prompt", "tool_name": None}:
                said.append(items.said("user", [items.text(*content)]))
            case {"part_kind": "tool-return" | "retry-prompt" as kind, "tool_call_id": id}:
                failed = kind == "retry-prompt" or part.get("outcome", "success") != "success"
                output = [items.text(*content)]
                said.append(items.result(id, part["tool_name"], output, is_error=failed))
    return [*said, items.said("assistant", reply)] if reply else said
