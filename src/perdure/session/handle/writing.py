"""Writing to a session. Each call is one commit, and is durable on return.

While an operation is open on the lane, an entry is held and lands at the next safe point.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from perdure.errors import BusyError, ConflictError, InvalidValueError, NotFoundError
from perdure.ids import checked_id
from perdure.plain import Json, JsonObject, checked
from perdure.session.branch import Node, find_entry, walk
from perdure.session.context import EDITABLE_ROLES, compaction_of, context
from perdure.session.handle.base import Handle, as_message
from perdure.session.messages import Entry, Message
from perdure.session.shapes import check_provisioned
from perdure.session.writer import Writer
from perdure.waiting import twin


class Writing(Handle):
    def append(self, message: Message | Mapping[str, Any] | str, *, id: str | None = None) -> Entry:
        """Add a message. One that is sent twice with the same `id` counts once."""
        return self._write({"type": "message", "message": as_message(message)}, id)

    def extend(self, messages: Iterable[Message | Mapping[str, Any] | str]) -> list[Entry]:
        """Add all of the messages or none."""
        if isinstance(messages, str | Mapping | Message):
            raise InvalidValueError("`extend` takes a list of messages. For one, use `append`.")
        copies = [as_message(message) for message in messages]

        def decide(writer: Writer) -> list[Entry]:
            entries = ({"type": "message", "id": writer.new_id(), "message": m} for m in copies)
            return [Entry(writer.write(entry)) for entry in entries]

        return self.commit(decide)

    def append_custom(self, custom_type: str, data: Json = None, *, id: str | None = None) -> Entry:
        """Add data of your own. The model sees it only through a projector for its type."""
        entry = {"type": "custom", "customType": custom_type, "data": checked(data, "data")}
        return self._write(entry, id)

    def set_model(self, provider: str, model_id: str) -> Entry:
        return self._write({"type": "model_change", "provider": provider, "modelId": model_id})

    def set_thinking_level(self, level: str) -> Entry:
        return self._write({"type": "thinking_level_change", "thinkingLevel": level})

    def set_active_tools(self, names: Sequence[str]) -> Entry:
        """An agent offers only these of its tools from here on."""
        return self._write(
            {"type": "active_tools_change", "activeToolNames": checked(names, "names")}
        )

    def _write(self, fields: JsonObject, id: str | None = None) -> Entry:
        if id is None:
            return Entry(
                self.commit(lambda writer: writer.write({"id": writer.new_id(), **fields}))
            )
        entry = {"id": checked_id(id), **fields}
        check_provisioned(entry)
        return Entry(self.commit(lambda writer: writer.sent_before(entry) or writer.write(entry)))

    def compact(self, summary: str, *, keep_from: str | None = None) -> Entry:
        """From now on the model sees `summary`, and then the entries from `keep_from`.

        A cut at a tool's result moves back to its call. Nothing is deleted.
        """

        def decide(writer: Writer) -> Entry:
            view, lane = writer.draft.view, writer.lane
            first = keep_from and self._on_branch(writer, keep_from, back_to_call=True).id
            if lane.operations and not first:  # what the run adds meanwhile is not in the summary
                first = lane.leaf and self._on_branch(writer, lane.leaf, back_to_call=True).id
            items = context(view, lane.leaf, lane.leaf_by, self.projectors)
            return Entry(
                writer.write({"id": writer.new_id(), **compaction_of(items, summary, first)})
            )

        return self.commit(decide)

    def edit(self, entry_id: str, content: str | Sequence[Any]) -> Entry:
        """Show the model other content in place of one message's. The original stays."""
        replacement = {"content": as_message(content).get("content")}
        return self._edit(entry_id, replacement)

    def hide(self, entry_id: str) -> Entry:
        """Leave one message out of what the model sees. The original stays."""
        return self._edit(entry_id, None)

    def _edit(self, entry_id: str, replacement: JsonObject | None) -> Entry:
        def decide(writer: Writer) -> Entry:
            node = self._on_branch(writer, entry_id)
            if node.type != "message" or node.message["role"] not in EDITABLE_ROLES:
                raise InvalidValueError(
                    f"Entry {entry_id!r} cannot be edited: only a message with one of the roles "
                    f"{', '.join(EDITABLE_ROLES)} can."
                )
            edit = {"type": "context_edit", "targetId": entry_id, "replacement": replacement}
            return Entry(writer.write({"id": writer.new_id(), **edit}))

        return self.commit(decide)

    def _on_branch(self, writer: Writer, entry_id: str, *, back_to_call: bool = False) -> Node:
        view, lane = writer.draft.view, writer.lane
        find_entry(view, entry_id)
        nodes = (node for node, _ in walk(view, lane.leaf, lane.leaf_by))
        found = next((node for node in nodes if node.id == entry_id), None)
        if found is None:
            raise NotFoundError(
                f"Entry {entry_id!r} is on another branch than lane {self.lane_name!r}.",
                code="entry_not_found",
            )
        if back_to_call and _role(found) == "toolResult":
            return next((node for node in nodes if _role(node) == "assistant"), found)
        return found

    def move(self, entry_id: str | None) -> None:
        """Go back, or across, to any entry, and continue from there. None is before the first."""

        def decide(writer: Writer) -> None:
            if writer.lane.operations:
                raise BusyError(
                    f"Lane {self.lane_name!r} of session {self.id!r} has an open operation. "
                    "Resume it or abort it, or make another lane."
                )
            if entry_id is not None:
                find_entry(writer.draft.view, entry_id)
            writer.move(self.lane_name, entry_id)

        self.commit(decide)

    def create_lane(self, name: str, *, at: str | None = None) -> Self:
        """Start a lane at an entry, by default this lane's leaf, and return the session on it."""
        created = self.lane(name)

        def decide(writer: Writer) -> None:
            if name in writer.fold.lanes:
                raise ConflictError(
                    f"Session {self.id!r} has a lane {name!r}. Use `lane({name!r})`."
                )
            writer.move(
                name, writer.lane.leaf if at is None else find_entry(writer.draft.view, at)["id"]
            )

        self.commit(decide)
        return created

    def rename(self, name: str | None) -> None:
        self.commit(lambda writer: writer.fact("name", name=name))

    def label(self, entry_id: str, label: str | None) -> None:
        def decide(writer: Writer) -> None:
            writer.fact(
                "label", targetId=find_entry(writer.draft.view, entry_id)["id"], label=label
            )

        self.commit(decide)

    aappend = twin(append)
    aextend = twin(extend)
    aappend_custom = twin(append_custom)
    aset_model = twin(set_model)
    aset_thinking_level = twin(set_thinking_level)
    aset_active_tools = twin(set_active_tools)
    acompact = twin(compact)
    aedit = twin(edit)
    ahide = twin(hide)
    amove = twin(move)
    acreate_lane = twin(create_lane)
    arename = twin(rename)
    alabel = twin(label)


def _role(node: Node) -> str | None:
    return node.message["role"] if node.type == "message" else None
