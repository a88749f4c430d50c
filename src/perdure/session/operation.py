"""The progress of one open operation, folded from its records and its lane's entries.

The fold copies an operation shallowly before changing it, so every method here replaces lists
and dicts and never changes one in place.
"""

import msgspec
from msgspec.structs import replace

from perdure.errors import VersionError
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.messages import calls_of
from perdure.session.totals import Usage


class Call(msgspec.Struct, frozen=True):
    index: int
    block: JsonObject
    started: Record | None = None
    has_result: bool = False
    terminates: bool = False
    reruns: int = 0  # after crashes; Ctrl-C takes one off
    held: JsonObject | None = None  # why it waits for a person
    decision: JsonObject | None = None
    child_waits: bool = False  # it runs a sub-agent, which is waiting
    in_doubt: bool = False  # its start may have been in a torn commit

    @property
    def is_waiting(self) -> bool:
        return not self.has_result and (self.child_waits or bool(self.held and not self.decision))


class Batch(msgspec.Struct, frozen=True):
    """The calls of the newest reply that has any."""

    assistant_id: str
    calls: list[Call]
    truncated: bool

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls if not call.has_result]


class Step(msgspec.Struct, frozen=True):
    """The newest request to a model."""

    kind: str
    attempt: int
    result_id: str
    reason: str | None
    has_landed: bool
    forgiven: int = 0  # attempts that Ctrl-C cut short
    error: JsonObject | None = None


class Operation(msgspec.Struct):
    id: str
    intent: JsonObject
    source_leaf: str | None
    started_at: int
    aborting: bool = False
    # Entries that have not landed, by id, under "initial", "steer", "followUp" and "write".
    queues: dict[str, dict[str, JsonObject]] = {}
    step: Step | None = None
    batch: Batch | None = None
    newest: JsonObject | None = None
    deferred: JsonObject | None = None
    failure: JsonObject | None = None
    fetched_id: str | None = None
    overflow_used: bool = False
    has_result: bool = False  # the summary that a compaction or a navigation is for
    needs_reply: bool = True
    answer_id: str | None = None  # the newest reply
    answer_stop: str | None = None
    has_output: bool = False  # that reply gave valid typed output
    output_errors: int = 0
    turns: int = 0
    usage: Usage = Usage()
    parked_at: int | None = None  # when it began to wait for a person
    parked_ms: int = 0

    @property
    def kind(self) -> str:
        kind: str = self.intent["kind"]
        return kind

    @property
    def agent(self) -> str | None:
        """The name of the agent that started it, by which a worker can go on with it."""
        data = self.intent.get("resumeData")
        return data.get("agent") if isinstance(data, dict) else None

    def pending(self, queue: str) -> list[JsonObject]:
        return list(self.queues[queue].values()) if queue in self.queues else []

    def open_calls(self) -> list[Call]:
        return self.batch.open_calls() if self.batch else []

    def is_waiting(self) -> bool:
        """For a person. A decided call, or one that was cut off, is work to be done."""
        calls = self.open_calls()
        if self.aborting or not any(call.is_waiting for call in calls):
            return False
        return not any((call.started or call.decision) and not call.is_waiting for call in calls)

    def elapsed_ms(self, now: int) -> int:
        return (self.parked_at or now) - self.started_at - self.parked_ms

    def enqueue(self, queue: str, target: JsonObject) -> None:
        self.queues = {**self.queues, queue: {**self.queues.get(queue, {}), target["id"]: target}}

    def dequeue(self, entry_id: str, *, among: tuple[str, ...] | None = None) -> None:
        for queue, items in self.queues.items():
            if entry_id in items and (among is None or queue in among):
                rest = {id: target for id, target in items.items() if id != entry_id}
                self.queues = {
                    name: kept for name, kept in {**self.queues, queue: rest}.items() if kept
                }

    def apply(self, record: Record) -> None:
        landed = record.get("_landed", ())
        match record["type"]:
            case "step_attempt":
                self._attempted(record, record["resultEntryId"] in landed)
            case "usage" | "usage_record":
                self._used(record)
            case "tool_started":
                if self.batch and self.batch.assistant_id == record["assistantEntryId"]:
                    call = self.batch.calls[record["toolIndex"]]
                    self._set(
                        replace(call, started=record, has_result=call.has_result or bool(landed))
                    )
            case "abort_requested":
                self.aborting = True
            case "queue_enqueued" | "write_deferred" if not landed:
                self.enqueue(record.get("queue", "write"), record["target"])
            case "queue_cancelled":
                self.dequeue(record["entryId"], among=("steer", "followUp"))
            case "extension":
                self._extended(record["name"], record["data"], record["timestamp"])

    def _attempted(self, record: Record, has_landed: bool) -> None:
        attempt, reason = record["attempt"], record.get("compactionReason")
        forgiven = self.step.forgiven if self.step and attempt > 1 else 0
        self.step = Step(
            record["step"], attempt, record["resultEntryId"], reason, has_landed, forgiven
        )
        if reason == "overflow":
            self.overflow_used = True
        if self.failure and self.failure["entryId"] == record["resultEntryId"]:
            self.failure = self.failure | {"source": "step"}
        if self.parked_at is not None:
            self.parked_ms += record["timestamp"] - self.parked_at
            self.parked_at = None

    def _used(self, record: Record) -> None:
        self.usage, entry_id = self.usage.plus(record["usage"]), record.get("entryId")
        if record["cause"] == "deferred_fetch":
            self.fetched_id = entry_id
            if self.failure and self.failure["entryId"] == entry_id and not self.failure["source"]:
                self.failure = self.failure | {"source": "deferred_fetch"}
        elif "failure" in record and self.step and self.step.result_id == entry_id:
            self.step = replace(self.step, error=record["failure"])

    def _extended(self, name: str, data: JsonObject, now: int) -> None:
        if name == "torn":
            for call in self.open_calls():
                if not call.started and not call.is_waiting:
                    self._set(replace(call, in_doubt=True, held=None, decision=None))
        elif name == "paused":
            if data["step"] and self.step:
                self.step = replace(self.step, forgiven=self.step.forgiven + 1)
            for call in self.open_calls():
                if call.index in data["toolIndexes"]:
                    self._set(replace(call, reruns=call.reruns - 1))
        elif name in ("held", "decision", "rerun", "child"):
            if self.batch and self.batch.assistant_id == data["assistantEntryId"]:
                call = self.batch.calls[data["toolIndex"]]
                if name == "rerun":
                    self._set(replace(call, reruns=call.reruns + 1))
                elif name == "child":
                    self._set(replace(call, child_waits=data["waits"]))
                else:
                    self._set(replace(call, **{name: data}))
                if self.batch.calls[call.index].is_waiting:
                    self.parked_at = self.parked_at or now
        else:
            raise VersionError(f"This perdure does not know the extension record {name!r}.")

    def _set(self, call: Call) -> None:
        if self.batch:
            calls = self.batch.calls.copy()
            calls[call.index] = call
            self.batch = Batch(self.batch.assistant_id, calls, self.batch.truncated)

    def landed(self, entry: Record, *, is_own: bool) -> None:
        """An entry is the operation's own if it extends the operation's lane."""
        id, queue = entry["id"], None
        if self.queues:
            queue = next((name for name, items in self.queues.items() if id in items), None)
            self.dequeue(id)
        step = self.step
        is_attempted = step is not None and step.result_id == id
        if step and is_attempted:
            self.step = Step(step.kind, step.attempt, id, step.reason, True)
        message = entry["message"] if entry["type"] == "message" else None
        if message is None:
            if id in (self.intent.get("resultEntryId"), self.intent.get("summaryEntryId")):
                self.has_result = True
        elif queue not in (None, "write"):
            self.overflow_used = False
        if is_own:
            self._extend(entry, message, queue, is_attempted)
        if message and message["role"] == "toolResult":
            self._answer(entry, may_match_by_call=is_own and queue != "write")

    def _extend(
        self, entry: Record, message: JsonObject | None, queue: str | None, is_attempted: bool
    ) -> None:
        id, was_deferred = entry["id"], self.deferred is not None
        self.newest = newest = {"entryId": id, "type": entry["type"]}
        if entry["type"] != "context_edit":
            self.deferred = self.failure = None
        if "output" in entry:
            self.has_output = entry["output"] == "valid"
            self.output_errors += not self.has_output
        if message is None:
            return
        newest["role"] = role = message["role"]
        if role != "assistant":
            if role in ("user", "toolResult") or queue not in (None, "write"):
                self.needs_reply = True
            return
        self.answer_id, self.answer_stop = id, message.get("stopReason")
        self.needs_reply, self.has_output = False, entry.get("output") == "valid"
        if (stop := self.answer_stop) is not None:
            newest["stopReason"] = stop
        if stop == "deferred":
            self.deferred = message.get("deferred")
        elif queue is None:
            self.turns += 1
        if stop == "error" and queue != "write":
            fetched = "deferred_fetch" if was_deferred or self.fetched_id == id else None
            self.failure = {
                "entryId": id,
                "source": "step" if is_attempted else fetched,
                "message": message,
            }
        if blocks := calls_of(message):
            self.batch = Batch(id, [Call(*pair) for pair in enumerate(blocks)], stop == "length")

    def _answer(self, entry: Record, *, may_match_by_call: bool) -> None:
        calls = self.open_calls()
        for call in calls:
            if call.started and call.started["resultEntryId"] == entry["id"]:
                break
        else:  # a blocked call has a result but no start
            call_id = entry["message"]["toolCallId"]
            matching = [call for call in calls if call.block["id"] == call_id]
            if not matching or not may_match_by_call:
                return
            call = matching[0]
        terminates = entry.get("terminate") is True
        self._set(replace(call, has_result=True, terminates=terminates))
        if self.has_output or (
            terminates and self.batch and all(call.terminates for call in self.batch.calls)
        ):
            self.needs_reply = False

    def moved(self) -> None:
        """The lane left this operation's entries behind."""
        self.newest = self.deferred = self.failure = self.batch = None
