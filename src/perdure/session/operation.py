"""The progress of one open operation, folded from its records and its lane's entries.

A published operation never changes: the fold takes a `copy` first, once for each commit.
"""

import msgspec
from msgspec.structs import replace

from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.calls import Batch, Call
from perdure.session.messages import calls_of
from perdure.session.shapes import CALL_NOTES, unknown_extension
from perdure.session.totals import Usage

DEFAULT_POLL_MS = 5000
MAX_POLL_MS = 86_400_000


class Step(msgspec.Struct, frozen=True):
    """The newest request to a model."""

    kind: str
    attempt: int
    result_id: str
    reason: str | None
    has_landed: bool
    forgiven: int = 0  # attempts that Ctrl-C cut short
    error: JsonObject | None = None


class Outage(msgspec.Struct, frozen=True):
    """The fetches of a deferred reply that have failed in a row."""

    since: int
    count: int = 0
    message: str = ""  # of the last


class Operation(msgspec.Struct):
    id: str
    intent: JsonObject
    source_leaf: str | None
    started_at: int
    kind: str = ""  # this and `agent` are read from the intent
    agent: str | None = None  # the agent that started it, by which a worker can go on with it
    aborting: bool = False
    # Entries that have not landed, by id, under "initial", "steer", "followUp" and "write".
    queues: dict[str, dict[str, JsonObject]] = {}
    step: Step | None = None
    batch: Batch | None = None
    newest: JsonObject | None = None
    deferred: JsonObject | None = None
    failure: JsonObject | None = None
    fetched_id: str | None = None
    outage: Outage | None = None
    answered_at: int = 0  # when the last request or fetch ended
    overflow_used: bool = False
    has_result: bool = False  # the summary that a compaction or a navigation is for
    needs_reply: bool = True
    answer_id: str | None = None  # the newest reply
    answer_stop: str | None = None
    has_output: bool = False  # that reply gave valid typed output
    output_errors: int = 0
    turns: int = 0
    usage: Usage = Usage()
    parked_at: int | None = None  # when it began to wait for a person, or for its first driver
    parked_ms: int = 0

    def __post_init__(self) -> None:
        data = self.intent.get("resumeData")
        name = data.get("agent") if isinstance(data, dict) else None
        self.kind, self.agent = self.intent["kind"], name if isinstance(name, str) else None

    def copy(self) -> "Operation":
        other: Operation = self.__copy__()  # type: ignore[attr-defined]
        other.queues = {}
        for name, items in self.queues.items():
            other.queues[name] = items.copy()
        if (batch := self.batch) and batch.unanswered:
            other.batch = batch.copy()
        return other

    def pending(self, queue: str) -> list[JsonObject]:
        return list(self.queues[queue].values()) if queue in self.queues else []

    def open_calls(self) -> list[Call]:
        return list(self.batch.open_calls()) if self.batch else []

    def is_waiting(self) -> bool:
        """For a person. A decided call, or one that was cut off, is work to be done."""
        waits = False
        for call in self.batch.open_calls() if self.batch and not self.aborting else ():
            if call.is_waiting:
                waits = True
            elif call.started or call.decision:
                return False
        return waits

    def poll_ms(self) -> int:
        """How long to leave between two fetches of its deferred reply."""
        return poll_ms_of(self.deferred or {})

    def due(self) -> int | None:
        """The time from which a driver may find something to do. None while only a person can."""
        if self.deferred and not self.aborting:
            return self.answered_at + self.poll_ms()
        if self.is_waiting() and not any(call.child_waits for call in self.open_calls()):
            return None
        return self.started_at

    def elapsed_ms(self, now: int) -> int:
        return (self.parked_at or now) - self.started_at - self.parked_ms

    def _dequeue(self, entry_id: str, *among: str) -> str | None:
        """Returns the queue that held the entry."""
        found = None
        for queue in among:
            if entry_id in self.queues.get(queue, ()):
                del self.queues[queue][entry_id]
                found = found or queue
                if not self.queues[queue]:
                    del self.queues[queue]
        return found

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
                    self._unpark(record["timestamp"])
            case "abort_requested":
                self.aborting = True
            case "queue_enqueued" | "write_deferred" if not landed:
                queue = record["queue"] if record["type"] == "queue_enqueued" else "write"
                self.queues.setdefault(queue, {})[record["target"]["id"]] = record["target"]
            case "queue_cancelled":
                self._dequeue(record["entryId"], "steer", "followUp")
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
        self._unpark(record["timestamp"])

    def _park_if_waiting(self, now: int) -> None:
        if self.parked_at is None and self.is_waiting():
            if not any(call.child_polls for call in self.open_calls()):
                self.parked_at = now

    def _unpark(self, now: int) -> None:
        if self.parked_at is not None:
            self.parked_ms, self.parked_at = self.parked_ms + now - self.parked_at, None

    def _used(self, record: Record) -> None:
        self.usage, entry_id = self.usage.plus(record["usage"]), record.get("entryId")
        self.answered_at = record["timestamp"]
        if record["cause"] == "deferred_fetch":
            self.fetched_id, failure = entry_id, record.get("failure", {})
            before, self.outage = self.outage or Outage(self.answered_at), None
            if failure.get("retry"):
                self.outage = Outage(before.since, before.count + 1, failure["message"])
            if self.failure and self.failure["entryId"] == entry_id and not self.failure["source"]:
                self.failure = self.failure | {"source": "deferred_fetch"}
        elif "failure" in record and self.step and self.step.result_id == entry_id:
            self.step = replace(self.step, error=record["failure"])

    def _extended(self, name: str, data: JsonObject, now: int) -> None:
        if name == "torn":
            self._torn(is_hole="lost" in data)
        elif name == "paused":
            self._paused(data)
        elif name not in CALL_NOTES:
            raise unknown_extension(name)
        elif self.batch and self.batch.assistant_id == data["assistantEntryId"]:
            call = self.batch.calls[data["toolIndex"]]
            if name == "rerun":
                call = replace(call, reruns=call.reruns + 1, is_untouched=False)
            elif name == "child":
                if call.started:  # a repair may have lost its start
                    waits, polls = data["waits"], bool(data.get("polls"))
                    call = replace(call, child_began=True, child_waits=waits, child_polls=polls)
            else:
                call = replace(call, **{name: data})
            self._set(call)
            if call.is_waiting:
                self._park_if_waiting(now)
            elif name != "decision" and not data.get("woken"):  # a driver has taken it up
                self._unpark(now)

    def _torn(self, *, is_hole: bool) -> None:
        """One commit cannot both approve a call and start it, but a repaired hole can."""
        for call in self.open_calls():
            if call.started:
                self._set(replace(call, is_untouched=False))
            elif is_hole or not call.is_waiting:
                self._set(replace(call, in_doubt=True, held=None, decision=None))

    def _paused(self, data: JsonObject) -> None:
        if data["step"] and self.step:
            self.step = replace(self.step, forgiven=self.step.forgiven + 1)
        for call in self.open_calls():
            if call.index in data["toolIndexes"]:
                is_untouched = call.index in (data.get("untouched") or ())
                self._set(replace(call, reruns=call.reruns - 1, is_untouched=is_untouched))

    def _set(self, call: Call) -> None:
        if not (batch := self.batch):
            return
        if not batch.unanswered:  # `copy` shares a batch that is over
            self.batch = batch = batch.copy()
        elif call.has_result and not batch.calls[call.index].has_result:
            batch.unanswered.remove(call.index)
        batch.calls[call.index] = call

    def landed(self, entry: Record, *, is_own: bool) -> None:
        """An entry is the operation's own if it extends the operation's lane."""
        id = entry["id"]
        queue = self._dequeue(id, *self.queues) if self.queues else None
        step, is_attempted = self.step, False
        if step and step.result_id == id:
            self.step, is_attempted = Step(step.kind, step.attempt, id, step.reason, True), True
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
        if message is None:
            return
        if "output" in entry:
            self.has_output = entry["output"] == "valid"
            self.output_errors += not self.has_output
        newest["role"] = role = message["role"]
        if role != "assistant":
            if role in ("user", "toolResult") or queue not in (None, "write"):
                self.needs_reply = True
            return
        if (stop := message.get("stopReason")) is not None:
            newest["stopReason"] = stop
        if queue != "write":  # what someone appended meanwhile is not the model's answer
            self.answer_id, self.answer_stop = id, stop
            self.needs_reply, self.has_output = False, entry.get("output") == "valid"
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
            calls = [Call(*pair) for pair in enumerate(blocks)]
            is_unique = len({block["id"] for block in blocks}) == len(blocks)
            self.batch = Batch(id, calls, stop == "length", list(range(len(calls))), is_unique)

    def _answer(self, entry: Record, *, may_match_by_call: bool) -> None:
        batch = self.batch
        if not batch or not (call := batch.answered_by(entry, may_match_by_call)):
            return
        terminates = entry.get("terminate") is True
        self._set(replace(call, has_result=True, terminates=terminates))
        if batch.unanswered:
            self._park_if_waiting(entry["timestamp"])
        all_terminate = terminates and not batch.unanswered
        if self.has_output or (all_terminate and all(each.terminates for each in batch.calls)):
            self.needs_reply = False

    def moved(self) -> None:
        """The lane left this operation's entries behind."""
        self.newest = self.deferred = self.failure = self.batch = None


def poll_ms_of(handle: JsonObject) -> int:
    return int(min(max(handle.get("pollAfterMs") or DEFAULT_POLL_MS, 1), MAX_POLL_MS))
