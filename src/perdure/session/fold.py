"""What a session's lines add up to: lanes, facts, totals and pending work, never the history.

The fold looks nothing up. Where a line's meaning depends on older lines, `checks.admit` looked
them up when the line was written, and left the answer on it as `_landed` or `_settings`.
"""

from typing import Any, Self, get_args

import msgspec
from msgspec.structs import replace

from perdure import plain
from perdure.errors import VersionError
from perdure.log import Fold, Kind, Record, Summary
from perdure.plain import JsonObject
from perdure.session.keys import CARRIERS, keys_of, targets_of
from perdure.session.layered import Layered
from perdure.session.messages import text_of
from perdure.session.operation import Operation
from perdure.session.shapes import ENTRIES, FACTS, RECORDS
from perdure.session.totals import Usage

LAST_TIME = 2**53  # the format has no limit, but listings need one


class Lane(msgspec.Struct):
    leaf: str | None = None
    leaf_by: int = 0  # the leaf is on this line or before it
    settings: JsonObject = {}  # of model, thinkingLevel and activeToolNames, those that are set
    operations: list[Operation] = []  # open ones, oldest first; all but the last are zombies
    next_run: dict[str, JsonObject] = {}
    last_finish: Record | None = None
    in_doubt: bool = False  # a torn commit may have held a reply and the start of its calls

    @property
    def operation(self) -> Operation | None:
        return self.operations[-1] if self.operations else None

    def copy(self) -> "Lane":
        other: Lane = self.__copy__()  # type: ignore[attr-defined]
        if self.operations:
            other.operations = [each.copy() for each in self.operations]
        other.next_run = self.next_run.copy()
        return other

    def land(self, entry: Record, *, is_own: bool) -> None:
        self.next_run.pop(entry["id"], None)
        for operation in self.operations:
            operation.landed(entry, is_own=is_own)


class SessionFold(Fold):
    """Copies share their lanes and labels, so a lane is `own`ed before it is changed."""

    lanes: Layered[Lane] = msgspec.field(default_factory=lambda: Layered({"main": Lane()}))
    busy: list[str] = []  # the lanes that have an open operation
    seq: int = 0
    updated: int = 0
    name: str | None = None
    title: str | None = None  # the start of the first thing that a user said
    labels: Layered[str] = msgspec.field(default_factory=Layered)
    message_count: int = 0
    entry_count: int = 0
    usage: Usage = Usage()
    changes: list[str] = []  # the settings that have been set anywhere
    promised: dict[str, list[Record]] = {}  # ids that have not landed, and the records naming them
    has_decisions: bool = False  # a person has decided some call; see `keys.DECIDED`
    has_unknown: bool = False  # some call's outcome was unknown; see `keys.OUTCOME`

    def copy(self) -> Self:
        other: Self = self.__copy__()  # type: ignore[attr-defined]
        other.lanes, other.promised = self.lanes.copy(), self.promised.copy()
        return other

    def dump(self) -> bytes:
        return plain.encode(replace(self, lanes=self.lanes.whole(), labels=self.labels.whole()))

    @classmethod
    def load(cls, checkpoint: bytes) -> Self:
        return msgspec.convert(plain.decode(checkpoint), cls, dec_hook=_layered)

    def apply(self, line: Record) -> None:
        kind, self.seq = line["kind"], line["seq"]
        if kind == "entry" and line["type"] in ENTRIES:
            self._entry(line)
        elif kind == "record" and line["type"] in RECORDS:
            self._record(line)
        elif kind == "lane":
            self._move(line)
        elif kind == "fact" and line["fact"] in FACTS:
            self._fact(line)
        else:
            what = line.get("type") or line.get("fact") or ""
            raise VersionError(f"This perdure does not know the {kind} {what!r}.")
        if kind in ("entry", "record") and self.updated < (time := line["timestamp"]) < LAST_TIME:
            self.updated = time

    def _entry(self, entry: Record) -> None:
        id, name = entry["id"], entry.get("lane")
        self.entry_count += 1
        if entry["type"] == "message":
            self.message_count += 1
            if self.title is None and entry["message"]["role"] == "user":
                self.title = text_of(entry["message"].get("content"))[:120]
            if "outcome" in entry or "childOutcomes" in entry:
                self.has_unknown = True
        if (change := setting_of(entry)) and change[0] not in self.changes:
            self.changes = [*self.changes, change[0]]
        for record in self.promised.pop(id, ()):
            if record["lane"] != name:
                self.lanes.own(record["lane"], Lane.copy).land(entry, is_own=False)
        if name is not None:
            lane = self.lanes.own(name, Lane.copy)
            lane.leaf, lane.leaf_by = id, entry["seq"]
            if change:
                lane.settings = {**lane.settings, change[0]: change[1]}
            if lane.operations or lane.next_run:
                lane.land(entry, is_own=True)

    def _record(self, record: Record) -> None:
        lane, record_type = self.lanes.own(record["lane"], Lane.copy), record["type"]
        run_id, landed = record.get("runId"), record.get("_landed", ())
        for id in promised_by(record):
            if id not in landed:
                self.promised[id] = [*self.promised.get(id, ()), record]
        match record_type:
            case "usage" | "usage_record":
                self.usage = self.usage.plus(record["usage"])
            case "operation_started":
                if not lane.operations:
                    self.busy = [*self.busy, record["lane"]]
                lane.operations = [*lane.operations, _started(record)]
            case "operation_finished":
                lane.operations = [each for each in lane.operations if each.id != run_id]
                if not lane.operations:
                    self.busy = [name for name in self.busy if name != record["lane"]]
                lane.last_finish = record
                self._forget(record["runId"])
            case "queue_enqueued" if record["queue"] == "nextRun":
                if not landed:
                    lane.next_run[record["target"]["id"]] = record["target"]
                return
            case "queue_cancelled":
                lane.next_run.pop(record["entryId"], None)
                self.promised.pop(record["entryId"], None)
            case "extension":
                self.has_decisions |= record["name"] == "decision"
                _note(lane, record)
        for operation in lane.operations:
            if operation.id == run_id:
                operation.apply(record)

    def _forget(self, run_id: str) -> None:
        for id, records in list(self.promised.items()):
            self.promised[id] = [
                each for each in records if (each.get("runId") or each["id"]) != run_id
            ]
            if not self.promised[id]:
                del self.promised[id]

    def _move(self, line: Record) -> None:
        name, leaf = line["lane"], line.get("leafId")
        self.lanes.setdefault(name, Lane())
        lane = self.lanes.own(name, Lane.copy)
        if leaf != lane.leaf:
            for operation in lane.operations:
                operation.moved()
        lane.leaf, lane.leaf_by, lane.settings = leaf, line["seq"], line.get("_settings", {})

    def _fact(self, fact: Record) -> None:
        if fact["fact"] == "name":
            self.name = fact.get("name")
            return
        self.labels = self.labels.copy()
        if fact.get("label") is None:
            self.labels.pop(fact["targetId"], None)
        else:
            self.labels[fact["targetId"]] = fact["label"]

    def after_tear(self, now: int) -> list[Record]:
        return [
            {
                "kind": "record",
                "type": "extension",
                "id": f"torn-{now}-{self.seq}-{operation.id}",
                "lane": name,
                "timestamp": now,
                "runId": operation.id,
                "name": "torn",
                "data": {},
            }
            for name, operation in self.open_operations().items()
        ]

    def open_operations(self) -> dict[str, Operation]:
        return {name: self.lanes[name].operations[-1] for name in self.busy}

    def due(self) -> int | None:
        due = None
        for name in self.busy:
            operation = self.lanes[name].operations[-1]
            if operation.agent and (time := operation.due()) is not None:
                due = time if due is None else min(due, time)
        return due

    def summary(self, header: JsonObject) -> Summary:
        operations, finish = self.open_operations(), self.lanes["main"].last_finish
        driven = [
            name for name, each in operations.items() if not (each.is_waiting() or each.deferred)
        ]
        if operations:
            status = "running" if len(driven) == len(operations) else "waiting"
        else:
            status = "failed" if finish and finish["outcome"] == "failed" else "idle"
        details = {
            "name": self.name,
            "title": self.title,
            "messages": self.message_count,
            "tokens": self.usage.tokens,
            "cost": self.usage.cost,
            "parent": header.get("parentSessionId"),
            "lanes": driven,
            "agents": {name: each.agent for name, each in operations.items() if each.agent},
        }
        created, metadata = min(header["createdAt"], LAST_TIME), header.get("metadata") or {}
        updated = max(created, self.updated)
        return Summary(header["id"], status, created, updated, self.due(), metadata, details)


def setting_of(entry: Record) -> tuple[str, object] | None:
    """The setting that an entry changes, and its new value."""
    match entry["type"]:
        case "message":
            message = entry["message"]
            if "model" in message and message["role"] == "assistant":
                if message.get("provider") and message["model"]:
                    return "model", {"provider": message["provider"], "modelId": message["model"]}
        case "model_change":
            return "model", {"provider": entry["provider"], "modelId": entry["modelId"]}
        case "thinking_level_change":
            return "thinkingLevel", entry["thinkingLevel"]
        case "active_tools_change":
            return "activeToolNames", entry["activeToolNames"]
    return None


def promised_by(record: Record) -> list[str]:
    """The ids of the entries that a record says will land."""
    record_type = record["type"]
    if record_type in ("step_attempt", "tool_started"):
        return [record["resultEntryId"]]
    if record_type == "operation_started" and (intent := record["intent"])["kind"] != "run":
        id = (
            intent["resultEntryId"]
            if intent["kind"] == "compaction"
            else intent.get("summaryEntryId")
        )
        return [] if id is None else [id]
    return [target["id"] for target in targets_of(record)] if record_type in CARRIERS else []


def _started(record: Record) -> Operation:
    landed = record.get("_landed", ())
    operation = Operation(
        record["id"], record["intent"], record.get("sourceLeafId"), record["timestamp"]
    )
    operation.parked_at = operation.started_at
    operation.has_result = bool(landed) and operation.kind != "run"
    if missing := {each["id"]: each for each in targets_of(record) if each["id"] not in landed}:
        operation.queues = {"initial": missing}
    return operation


def _note(lane: Lane, record: Record) -> None:
    name, operation = record["name"], lane.operation
    if name == "torn" and operation and operation.kind == "run":
        step = operation.step
        awaits_reply = step is not None and step.kind == "assistant" and not step.has_landed
        lane.in_doubt |= awaits_reply or operation.deferred is not None or "lost" in record["data"]
    elif name == "decision" and record["data"].get("settlesDoubt"):
        lane.in_doubt = False


def _layered(annotation: Any, items: object) -> Layered[Any]:
    if get_args(annotation) == (str,):
        return Layered(msgspec.convert(items, dict[str, str]))
    return Layered(msgspec.convert(items, dict[str, Lane]))


SESSIONS = Kind("sessions", SessionFold, keys_of)
