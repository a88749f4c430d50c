"""Adds checked lines to one commit on one lane."""

from perdure.errors import BusyError, ConflictError
from perdure.ids import new_id
from perdure.log import Draft, Record
from perdure.plain import Json, JsonObject
from perdure.session import keys
from perdure.session.branch import find_lane, settings_at
from perdure.session.calls import Call
from perdure.session.checks import admit, check_handle, payload
from perdure.session.fold import Lane, SessionFold
from perdure.session.messages import calls_of
from perdure.session.operation import Operation
from perdure.session.shapes import check_message

_NONE: JsonObject = {}


class Writer:
    """It is also the `Past` of the lines that it adds. `lane` changes as they are added."""

    __slots__ = ("_fresh", "draft", "fold", "lane", "name", "now")

    def __init__(self, draft: Draft[SessionFold], lane: str) -> None:
        if lane != "main" and lane not in draft.fold.lanes:
            find_lane(draft.view, lane)
        self.draft, self.fold, self.name, self.now = draft, draft.fold, lane, draft.now
        self.lane = draft.fold.lanes.own(lane, Lane.copy)
        self._fresh: set[str] = set()  # ids that need no look-up, since nothing can have them

    @property
    def operation(self) -> Operation:
        """The open operation, as of the lines added so far."""
        return self.lane.operations[-1]

    def new_id(self) -> str:
        self._fresh.add(id := new_id())
        return id

    def entry(self, provisioned: JsonObject) -> Record:
        """Land an entry at the end of the lane."""
        id = provisioned["id"]
        if id in self.fold.promised:
            self._fresh.add(id)
        line = {"kind": "entry", "lane": self.name, **provisioned}
        line["parentId"], line["timestamp"] = self.lane.leaf, self.now
        admit(line, self.fold, self, self._fresh)
        self._fresh.discard(id)
        return self.draft.add(line)

    def message(self, message: JsonObject) -> Record:
        """`write` a message under a new id. With no operation open, only it can be at fault."""
        if self.lane.operations:
            return self.write({"type": "message", "id": self.new_id(), "message": message})
        check_message(message)
        line = {
            "kind": "entry",
            "lane": self.name,
            "type": "message",
            "id": new_id(),
            "message": message,
            "parentId": self.lane.leaf,
            "timestamp": self.now,
        }
        check_handle(line)
        return self.draft.add(line)

    def write(self, provisioned: JsonObject) -> Record:
        """Land an entry now or, during an operation, at its next safe point."""
        if not self.lane.operations:
            return self.entry(provisioned)
        if provisioned["type"] == "message" and not self.operation.aborting:
            check_message(message := provisioned["message"])
            if calls_of(message):
                raise BusyError(
                    f"Lane {self.name!r} of session {self.draft.view.stream.id!r} has an open run, "
                    "which would carry out this message's tool calls. Add it once that has ended."
                )
        self.progress("write_deferred", target=provisioned)
        return provisioned

    def record(self, record_type: str, **fields: Json) -> Record:
        line = {"kind": "record", "type": record_type, "id": self.new_id(), "lane": self.name}
        return self.add({**line, **fields, "timestamp": self.now})

    def progress(self, record_type: str, fields: JsonObject = _NONE, /, **named: Json) -> Record:
        """A record of the open operation. Its fields are given as they are to `dict`."""
        line = {
            "kind": "record",
            "type": record_type,
            "id": self.new_id(),
            "lane": self.name,
            "runId": self.lane.operations[-1].id,
            **fields,
            **named,
            "timestamp": self.now,
        }
        return self.add(line)

    def note(self, name: str, call: Call | None = None, /, **data: Json) -> Record:
        """An extension record of the open operation, or of one of its calls."""
        if call and (batch := self.operation.batch):
            place = {"assistantEntryId": batch.assistant_id, "toolIndex": call.index}
            data = place | {"toolCallId": call.block["id"]} | data
        return self.progress("extension", name=name, data=data)

    def move(self, lane: str, leaf: str | None) -> None:
        self.add({"kind": "lane", "lane": lane, "leafId": leaf})

    def fact(self, fact: str, **fields: str | None) -> None:
        self.add(
            {"kind": "fact", "fact": fact} | {k: v for k, v in fields.items() if v is not None}
        )

    def add(self, line: Record) -> Record:
        admit(line, self.fold, self, self._fresh)
        return self.draft.add(line)

    def sent_before(self, provisioned: JsonObject) -> Record | None:
        """The entry with this id, landed or not. ConflictError if it has other content."""
        id = provisioned["id"]
        earlier = self.find(keys.ID + id)
        if earlier is None and (carrier := self.find(keys.PROVISIONED + id)):
            earlier = keys.target_in(carrier, id)
        if earlier and not earlier.get("erased") and _timeless(earlier) != _timeless(provisioned):
            raise ConflictError(
                f"Session {self.draft.view.stream.id!r} already has the id {id!r}, with other "
                "content. Give each message an id of its own."
            )
        return earlier

    def find(self, key: str) -> Record | None:
        return self.draft.find(key)

    def has_landed(self, entry_id: str) -> bool:
        if entry_id in self.fold.promised:
            return False
        line = self.find(keys.ID + entry_id)
        return line is not None and line["kind"] == "entry"

    def settings_at(self, entry_id: str) -> JsonObject:
        if entry_id == self.lane.leaf:
            return self.lane.settings
        view = self.draft.view
        return settings_at(view, entry_id, view.fold.lanes.get(self.name))


def _timeless(entry: Record) -> JsonObject:
    """A message sent again has a new time."""
    fields = payload(entry)
    if entry["type"] == "message":
        fields["message"] = fields["message"] | {"timestamp": None}
    return fields
