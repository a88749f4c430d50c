"""Writing to a session. Each call is one commit, and is durable on return.

While an operation is open on the lane, an entry is held and lands at the next safe point.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, Self

from perdure.errors import BusyError, ConflictError, InvalidValueError, NotFoundError
from perdure.ids import checked_id
from perdure.plain import Json, JsonObject, checked
from perdure.session.branch import Node, find_entry, walk
from perdure.session.context import EDITABLE_ROLES, compaction_of, context
from perdure.session.handle.base import Handle, as_content, as_message
from perdure.session.messages import Block, Entry, Message, calls_of
from perdure.session.shapes import check_provisioned
from perdure.session.writer import Writer
from perdure.waiting import twin


class Writing(Handle):
    def append(self, message: Message | Mapping[str, Any] | str, *, id: str | None = None) -> Entry:
        """Add a message. One that is sent twice with the same `id` counts once."""
        copy = as_message(message)
        if id is None:
            return Entry(self.commit(lambda writer: writer.message(copy)))
        return self._write({"type": "message", "message": copy}, id)

    def extend(self, messages: Iterable[Message | Mapping[str, Any] | str]) -> list[Entry]:
        """Add all of the messages or none."""
        if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
            raise InvalidValueError("`extend` takes a list of messages. For one, use `append`.")
        copies = [as_message(message) for message in messages]
        return self.commit(lambda writer: [Entry(writer.message(copy)) for copy in copies])

    def append_custom(self, custom_type: str, data: Json = None, *, id: str | None = None) -> Entry:
        """Add data of your own. The model sees it only through a projector for its type."""
        entry = {"type": "custom", "customType": checked(custom_type, "custom_type")}
        return self._write(entry | {"data": checked(data, "data")}, id)

    def set_model(self, provider: str, model_id: str) -> Entry:
        return self._set("model_change", provider=provider, modelId=model_id)

    def set_thinking_level(self, level: str) -> Entry:
        return self._set("thinking_level_change", thinkingLevel=level)

    def set_active_tools(self, names: Sequence[str]) -> Entry:
        """An agent offers only these of its tools from here on."""
        return self._set("active_tools_change", activeToolNames=names)

    def _set(self, entry_type: str, **fields: object) -> Entry:
        return self._write({"type": entry_type, **checked(fields, entry_type)})

    def _write(self, fields: JsonObject, id: str | None = None) -> Entry:
        if id is None:
            return Entry(
                self.commit(lambda writer: writer.write({"id": writer.new_id(), **fields}))
            )
        entry = {"id": checked(checked_id(id)), **fields}
        check_provisioned(entry)

        def decide(writer: Writer) -> Entry:
            earlier = writer.sent_before(entry)
            if earlier and id not in writer.fold.promised and not writer.has_landed(id):
                raise ConflictError(f"The message {id!r} was withdrawn. Send it with a new id.")
            return Entry(earlier or writer.write(entry))

        return self.commit(decide)

    def compact(self, summary: str, *, keep_from: str | None = None) -> Entry:
        """From now on the model sees `summary`, and then the entries from `keep_from`.

        A cut between a call and its result moves back to the call. Nothing is deleted.
        """
        summary = checked(summary, "summary")

        def decide(writer: Writer) -> Entry:
            view, lane = writer.draft.view, writer.lane
            # What a run adds before this lands is not in the summary, so it has to be kept.
            first = lane.leaf if keep_from is None and lane.operations else keep_from
            if first is not None:
                first = self._cut(writer, first)
            elif lane.operations:  # the lane is empty, and a submitted prompt is still to land
                first = next(iter(writer.operation.queues.get("initial", ())), None)
            items = context(view, lane.leaf, lane.leaf_by, self.projectors)
            return Entry(
                writer.write({"id": writer.new_id(), **compaction_of(items, summary, first)})
            )

        return self.commit(decide)

    def _cut(self, writer: Writer, first: str) -> str:
        """`first`, or the reply before it if that has a result at or after it, or may get one."""
        earlier = self._back(writer, first)
        splits = bool(writer.lane.operations and writer.operation.open_calls())
        for node in earlier:
            if (role := _role(node)) in ("assistant", "toolResult"):
                splits = role == "toolResult"
            if node.id == first:
                break
        replies = (node.id for node in earlier if _role(node) == "assistant")
        return next(replies, first) if splits else first

    def edit(self, entry_id: str, content: str | Block | Sequence[Any]) -> Entry:
        """Show the model other content in place of one message's. The original stays.

        A reply keeps its tool calls, unless the new content has calls of its own.
        """
        return self._edit(entry_id, as_content(content))

    def hide(self, entry_id: str) -> Entry:
        """Leave one message out of what the model sees. The original stays."""
        return self._edit(entry_id, None)

    def _edit(self, entry_id: str, content: Json) -> Entry:
        def decide(writer: Writer) -> Entry:
            compaction = None
            for node in self._back(writer, entry_id):
                if node.id == entry_id:
                    break
                compaction = compaction or (node.id if node.type == "compaction" else None)
            copies = compaction and find_entry(writer.draft.view, compaction).get("retainedTail")
            if copies and node.message in copies:
                raise InvalidValueError(
                    f"The model sees a copy of entry {entry_id!r} in an imported compaction, which "
                    f"no edit can reach. First compact again with keep_from={entry_id!r}."
                )
            if _role(node) not in EDITABLE_ROLES:
                raise InvalidValueError(
                    f"Entry {entry_id!r} cannot be edited: only a message with one of the roles "
                    f"{', '.join(EDITABLE_ROLES)} can."
                )
            replacement = None if content is None else {"content": _keeping(node.message, content)}
            edit = {"type": "context_edit", "targetId": entry_id, "replacement": replacement}
            return Entry(writer.write({"id": writer.new_id(), **edit}))

        return self.commit(decide)

    def _back(self, writer: Writer, entry_id: str) -> Iterator[Node]:
        """The lane's branch, newest first. Raises where that entry should have come and did not."""
        view, lane = writer.draft.view, writer.lane
        seq = find_entry(view, entry_id)["seq"]
        nodes = (node for node, _ in walk(view, lane.leaf, lane.leaf_by))
        for node in takewhile(lambda node: node.seq >= seq, nodes):
            yield node
            if node.seq == seq:
                yield from nodes
                return
        raise NotFoundError(
            f"Entry {entry_id!r} is on another branch than lane {self.lane_name!r}.",
            code="entry_not_found",
        )

    def move(self, entry_id: str | None) -> None:
        """Go back, or across, to any entry, and continue from there. None is before the first."""

        def decide(writer: Writer) -> None:
            if writer.lane.operations:
                raise BusyError(
                    f"Lane {self.lane_name!r} of session {self.id!r} has an open operation. "
                    "Resume it or abort it, or make another lane."
                )
            leaf = None if entry_id is None else find_entry(writer.draft.view, entry_id)["id"]
            writer.move(self.lane_name, leaf)

        self.commit(decide)

    def create_lane(self, name: str, *, at: str | None = None) -> Self:
        """Start a lane at an entry, by default this lane's leaf, and return the session on it."""
        created = self.lane(name)

        def decide(writer: Writer) -> None:
            if name in writer.fold.lanes:
                raise ConflictError(
                    f"Session {self.id!r} has a lane {name!r}. Use `lane({name!r})`."
                )
            leaf = writer.lane.leaf if at is None else find_entry(writer.draft.view, at)["id"]
            writer.move(checked(name), leaf)

        self.commit(decide)
        return created

    def rename(self, name: str | None) -> None:
        self.commit(lambda writer: writer.fact("name", name=checked(name, "name")))

    def label(self, entry_id: str, label: str | None) -> None:
        def decide(writer: Writer) -> None:
            target = find_entry(writer.draft.view, entry_id)["id"]
            writer.fact("label", targetId=target, label=checked(label, "label"))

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


def _keeping(message: JsonObject, content: str | list[JsonObject]) -> Json:
    """`content`, with the calls of the message that it replaces, since they have results."""
    calls = calls_of(message)
    if not calls or calls_of(message | {"content": content}):
        return content
    return [*([{"type": "text", "text": content}] if isinstance(content, str) else content), *calls]


def _role(node: Node) -> str | None:
    return node.message["role"] if node.type == "message" else None
