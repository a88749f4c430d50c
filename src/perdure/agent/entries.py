"""The entries that an agent writes: replies, tool results, and what it says in their place."""

from collections.abc import Sequence
from typing import Any

import msgspec

from perdure.agent.tools import ToolResult
from perdure.effects.values import Codec
from perdure.errors import InvalidValueError
from perdure.plain import MAX_RECORD_BYTES, JsonObject, checked, encode
from perdure.session.calls import Call, print_of
from perdure.session.messages import Block, blocks
from perdure.session.totals import Usage
from perdure.session.writer import Writer

NO_USAGE = Usage().stored()

UNKNOWN = (
    "The outcome is unknown: {why}, so it may or may not have taken effect. Find out before you "
    "try it again."
)


def key_of(started: JsonObject) -> str:
    """The idempotency key: that of an earlier call if this one repeats it."""
    key: str = started.get("key") or started["resultEntryId"]
    return key


def storable(fields: JsonObject) -> JsonObject:
    """Refuse now what the log would refuse later, when it would take other work down with it."""
    if len(encode(fields)) > MAX_RECORD_BYTES - 8192:
        raise InvalidValueError("It is larger than 64 MiB, the limit for one record.")
    return fields


def returned(value: Any) -> JsonObject:
    """What a tool returned, as the fields of its result."""
    if not isinstance(value, ToolResult):
        return storable({"content": _content(value)})
    fields = {"content": _content(value.content), "terminate": bool(value.terminate)}
    if value.details is not None:
        fields["details"] = checked(value.details, "details")
    return storable(fields)


def _content(value: Any) -> list[JsonObject]:
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, Block) for part in parts):
        return blocks(parts)
    try:  # the model reads it as text, so it need not be able to come back as its type
        data = msgspec.to_builtins(value, str_keys=True, enc_hook=_dumped)
    except (TypeError, RecursionError) as error:
        raise InvalidValueError(f"result cannot be stored: {error}.", path="result") from error
    return blocks([encode(checked(data, "result")).decode()])


def _dumped(value: Any) -> Any:
    return Codec(type(value)).dump(value, "result")


def told(text: str, *, is_error: bool = True) -> JsonObject:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def told_unknown(why: str) -> JsonObject:
    return told(UNKNOWN.format(why=why))


def write_result(
    writer: Writer,
    call: Call,
    fields: JsonObject,
    known: bool = True,
    of_child: Sequence[JsonObject] = (),
) -> None:
    """Land a call's result, and note the outcomes that it leaves unknown or settles."""
    block, started, fields = call.block, call.started, dict(fields)
    entry = {"type": "message", "id": started["resultEntryId"] if started else writer.new_id()}
    if fields.pop("terminate", False):
        entry["terminate"] = True
    if fields.get("output") in ("valid", "invalid"):
        entry["output"] = fields.pop("output")
    if started and (not known or "key" in started):
        entry["outcome"] = {"call": print_of(started), "key": key_of(started), "known": known}
    elif call.held and call.held.get("repeats") and call.decision and not fields.get("isError"):
        entry["outcome"] = {"call": call.held["repeats"], "known": True}  # a person gave the result
    if of_child:
        entry["childOutcomes"] = of_child
    entry["message"] = {
        "role": "toolResult",
        "toolCallId": block["id"],
        "toolName": block["name"],
        "isError": False,
        **fields,
        "timestamp": writer.now,
    }
    writer.entry(entry)


def write_unknown(writer: Writer, call: Call, why: str) -> None:
    write_result(writer, call, told_unknown(why), known=False)


def write_ending(writer: Writer, id: str, stop_reason: str, error: str | None = None) -> None:
    """An assistant message that marks why no reply came. Models are never sent it."""
    message: JsonObject = {"role": "assistant", "content": [], "stopReason": stop_reason}
    message["usage"] = NO_USAGE
    model = writer.lane.settings.get("model", {"provider": "", "modelId": ""})
    message |= {"api": "", "provider": model["provider"], "model": model["modelId"]}
    message |= {"timestamp": writer.now} | ({"errorMessage": error} if error else {})
    writer.entry({"type": "message", "id": id, "message": message})
