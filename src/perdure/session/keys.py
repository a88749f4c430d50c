"""The keys by which a session's older lines are found."""

from collections.abc import Callable

from perdure.log import Record
from perdure.plain import JsonObject

# Entries and records share one space of ids.
ID = "id:"
# The rest are followed by the id of what they concern.
PROVISIONED = "provisioned:"  # an entry, in the records that carried it before it landed
QUEUED = "queued:"  # an entry
CANCELLED = "cancelled:"  # an entry
FINISHED = "finished:"  # an operation
DECIDED = "decided:"  # a tool call
OUTCOME = "outcome:"  # a fingerprint, in results that leave such a call unknown or settle it

# The records that can carry provisioned entries.
CARRIERS = ("queue_enqueued", "write_deferred", "operation_started")


def tool_key(started: Record) -> str:
    return f"tool:{started['toolIndex']}:{started['assistantEntryId']}"


def targets_of(record: Record) -> list[JsonObject]:
    """The provisioned entries that a record carries."""
    if record["type"] in ("queue_enqueued", "write_deferred"):
        return [record["target"]]
    if record["type"] == "operation_started" and record["intent"]["kind"] == "run":
        return list(record["intent"]["initialMessages"])
    return []


def target_in(record: Record, id: str) -> JsonObject:
    return next(target for target in targets_of(record) if target["id"] == id)


def taker_of(carrier: Record) -> str | None:
    """The operation that took what a record carries. None for what was left for the next run."""
    taker: str | None = carrier.get("id" if carrier["type"] == "operation_started" else "runId")
    return taker


def outcomes_in(line: Record) -> list[JsonObject]:
    """What a result says of calls whose outcome is or was unknown: a sub-agent's, and its own."""
    if ("outcome" not in line and "childOutcomes" not in line) or line.get("type") != "message":
        return []
    return [*line.get("childOutcomes", ()), *filter(None, [line.get("outcome")])]


def outcome_of(fingerprint: str, find: Callable[[str], Record | None]) -> JsonObject | None:
    """The last word on that call."""
    found = outcomes_in(find(OUTCOME + fingerprint) or {})
    return next((each for each in reversed(found) if each["call"] == fingerprint), None)


def keys_of(line: Record) -> list[str]:
    kind = line["kind"]
    if kind == "entry":
        if outcomes := outcomes_in(line):
            return [ID + line["id"], *(OUTCOME + each["call"] for each in outcomes)]
        return [ID + line["id"]]
    if kind != "record":
        return []
    keys = [ID + line["id"]]
    match line["type"]:
        case "step_attempt" | "usage":
            pass
        case "tool_started":
            keys.append(tool_key(line))
        case "operation_finished":
            keys.append(FINISHED + line["runId"])
        case "queue_enqueued":
            keys += (PROVISIONED + line["target"]["id"], QUEUED + line["target"]["id"])
        case "queue_cancelled":
            keys.append(CANCELLED + line["entryId"])
        case "extension" if line["name"] == "decision":
            keys.append(DECIDED + line["data"]["toolCallId"])
        case _:
            keys += (PROVISIONED + target["id"] for target in targets_of(line))
    return keys
