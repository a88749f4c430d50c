"""The tool calls of one reply, and how far each has come."""

from collections.abc import Iterator

import msgspec

from perdure.effects.values import fingerprint
from perdure.log import Record
from perdure.plain import JsonObject


class Call(msgspec.Struct, frozen=True):
    index: int
    block: JsonObject
    started: Record | None = None
    has_result: bool = False
    terminates: bool = False
    reruns: int = 0  # after crashes; Ctrl-C takes one off
    held: JsonObject | None = None  # why it waits for a person
    decision: JsonObject | None = None
    child_began: bool = False  # it runs a sub-agent, whose session has been made
    child_waits: bool = False
    child_polls: bool = False  # for a deferred reply, which takes time of the run's own
    in_doubt: bool = False  # its start may have been in a torn commit
    is_untouched: bool = False  # its driver was stopped between the intent and the work

    @property
    def child_id(self) -> str | None:
        """The session of the sub-agent that it started."""
        return self.started.get("childSessionId") if self.started else None

    @property
    def is_resolved(self) -> bool:
        """A person has given its result."""
        return self.decision is not None and self.decision["verdict"] == "resolve"

    @property
    def is_waiting(self) -> bool:
        if self.child_waits:
            return not (self.has_result or self.is_resolved)
        return self.held is not None and not (self.has_result or self.decision)


class Batch(msgspec.Struct, frozen=True):
    """The calls of the newest reply that has any."""

    assistant_id: str
    calls: list[Call]
    truncated: bool
    unanswered: list[int]  # the indexes of the calls that have no result
    has_unique_ids: bool  # as in every reply but an imported one

    def copy(self) -> "Batch":
        calls, unanswered = self.calls.copy(), self.unanswered.copy()
        return Batch(self.assistant_id, calls, self.truncated, unanswered, self.has_unique_ids)

    def open_calls(self) -> Iterator[Call]:
        """Lazily, since a reply may have thousands and most readers need the first few."""
        return map(self.calls.__getitem__, self.unanswered.copy())

    def answered_by(self, entry: Record, may_match_by_call: bool) -> Call | None:
        """The call whose start names this result, or else the first with its id."""
        call_id, first = entry["message"]["toolCallId"], None
        for call in self.open_calls():
            if call.started and call.started["resultEntryId"] == entry["id"]:
                return call
            if first is None and call.block["id"] == call_id:  # a blocked call has no start
                first = call
                if self.has_unique_ids:
                    break
        return first if may_match_by_call else None


def call_print(name: str, arguments: JsonObject) -> str:
    """Equal for the very same call."""
    return fingerprint([name, arguments])


def print_of(started: Record) -> str:
    """That of the call which this record starts. An erasure leaves it in place of the arguments."""
    return str(started.get("call") or call_print(started["toolName"], started["effectiveArgs"]))
