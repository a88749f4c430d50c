"""What each line of a session must look like, whatever came before it."""

from types import NoneType
from typing import Any, TypeAlias

from perdure.errors import InvalidValueError, VersionError
from perdure.log import Record
from perdure.plain import Json, JsonObject

# The types that each field may have. An absent field counts as null.
Shape: TypeAlias = dict[str, tuple[type, ...]]

TEXT, INT, OBJECT, LIST, BOOL = (str,), (int,), (dict,), (list,), (bool,)
NUMBER = (int, float)
OR_NULL = (NoneType,)
_NAMES = {str: "text", int: "a number", dict: "an object", list: "a list", bool: "true or false"}

ENTRIES: dict[str, Shape] = {
    "message": {"message": OBJECT, "terminate": BOOL + OR_NULL},
    "model_change": {"provider": TEXT, "modelId": TEXT},
    "thinking_level_change": {"thinkingLevel": TEXT},
    "active_tools_change": {"activeToolNames": LIST},
    "compaction": {
        "summary": TEXT,
        "tokensBefore": NUMBER,
        "firstKeptEntryId": TEXT + OR_NULL,
        "retainedTail": LIST + OR_NULL,
        "systemMessage": OBJECT + OR_NULL,
    },
    "branch_summary": {"fromId": TEXT, "summary": TEXT},
    "context_edit": {"targetId": TEXT, "replacement": OBJECT + OR_NULL},
    "custom": {"customType": TEXT},
}

_USAGE: Shape = {"usage": OBJECT, "cause": TEXT, "runId": TEXT + OR_NULL, "entryId": TEXT + OR_NULL}
RECORDS: dict[str, Shape] = {
    "operation_started": {"sourceLeafId": TEXT + OR_NULL, "intent": OBJECT},
    "abort_requested": {"runId": TEXT},
    "operation_finished": {
        "runId": TEXT,
        "outcome": TEXT,
        "error": OBJECT + OR_NULL,
        "answerId": TEXT + OR_NULL,
        "turns": INT + OR_NULL,
    },
    "step_attempt": {"runId": TEXT, "step": TEXT, "attempt": INT, "resultEntryId": TEXT},
    "tool_started": {
        "runId": TEXT,
        "assistantEntryId": TEXT,
        "toolIndex": INT,
        "toolCallId": TEXT,
        "toolName": TEXT,
        "effectiveArgs": OBJECT,
        "resultEntryId": TEXT,
        "key": TEXT + OR_NULL,
        "childSessionId": TEXT + OR_NULL,
    },
    "queue_enqueued": {"queue": TEXT, "runId": TEXT + OR_NULL, "target": OBJECT},
    "queue_cancelled": {"entryId": TEXT, "runId": TEXT + OR_NULL},
    "write_deferred": {"runId": TEXT, "target": OBJECT},
    "usage": _USAGE,
    "usage_record": _USAGE,
    "extension": {"name": TEXT, "runId": TEXT + OR_NULL, "data": OBJECT},
}

INTENTS: dict[str, Shape] = {
    "run": {
        "originalPrompt": LIST,
        "initialMessages": LIST,
        "systemPromptOverride": TEXT + OR_NULL,
    },
    "compaction": {"resultEntryId": TEXT, "customInstructions": TEXT + OR_NULL},
    "navigation": {
        "targetId": TEXT + OR_NULL,
        "summarize": BOOL,
        "summaryEntryId": TEXT + OR_NULL,
        "customInstructions": TEXT + OR_NULL,
        "label": TEXT + OR_NULL,
    },
}

# The `data` of the extension records that concern one call.
_CALL: Shape = {"assistantEntryId": TEXT, "toolIndex": INT, "toolCallId": TEXT}
CALL_NOTES: dict[str, Shape] = {
    "held": _CALL | {"reason": TEXT, "repeats": TEXT + OR_NULL},
    "decision": _CALL | {"verdict": TEXT},
    "rerun": _CALL,
    "child": _CALL | {"waits": BOOL},
}
EXTENSIONS: dict[str, Shape] = CALL_NOTES | {
    "paused": {"step": BOOL, "toolIndexes": LIST, "untouched": LIST + OR_NULL},
    "torn": {},
}
_VERDICTS: dict[str, Shape] = {
    "approve": {"arguments": OBJECT + OR_NULL},
    "deny": {"reason": TEXT + OR_NULL},
    "resolve": {"result": TEXT},
}
_FAILURE: Shape = {"message": TEXT, "after": NUMBER + OR_NULL}

FACTS: dict[str, Shape] = {
    "name": {"name": TEXT + OR_NULL},
    "label": {"targetId": TEXT, "label": TEXT + OR_NULL},
}

_ENTRY_LINE: Shape = {"lane": TEXT + OR_NULL, "parentId": TEXT + OR_NULL}
_RECORD_LINE: Shape = {"id": TEXT, "lane": TEXT}
_LANE_LINE: Shape = {"lane": TEXT, "leafId": TEXT + OR_NULL}
_TOOL_CALL: Shape = {"id": TEXT, "name": TEXT, "arguments": OBJECT + OR_NULL}
_TOOL_RESULT: Shape = {"toolCallId": TEXT}
_REPLY: Shape = {"stopReason": TEXT + OR_NULL}
_HANDLE: Shape = {"pollAfterMs": NUMBER + OR_NULL}
_SYSTEM: Shape = {
    "sections": OBJECT + OR_NULL,
    "toolsAdded": LIST + OR_NULL,
    "toolsRemoved": LIST + OR_NULL,
}
COUNTS = ("input", "output", "cacheRead", "cacheWrite", "totalTokens")
_TOKENS: Shape = dict.fromkeys(COUNTS, NUMBER + OR_NULL) | {"cost": OBJECT + OR_NULL}
_ROLES_WITH_CONTENT = ("user", "assistant", "toolResult", "system", "custom")


def refuse(code: str, detail: str) -> InvalidValueError:
    return InvalidValueError(f"{detail} ({code})", code=code)


def unknown_extension(name: str) -> VersionError:
    return VersionError(f"This perdure does not know the extension record {name!r}.")


def check_shape(line: Json) -> None:
    """Everything but `seq`, which the log gives to our own lines; see `check_seq`."""
    if type(line) is not dict:
        raise refuse("not_json_object", "The line is not a JSON object")
    kind = line.get("kind")
    if kind == "entry":
        _fields(line, _ENTRY_LINE, "invalid_entry")
        _check_payload(line, "invalid_entry")
    elif kind == "record":
        _check_record(line)
    elif kind == "lane":
        _fields(line, _LANE_LINE, "invalid_lane")
        return
    elif kind == "fact":
        if type(line.get("fact")) is str and line["fact"] not in FACTS:
            raise refuse("unknown_fact_type", f"There is no fact {line['fact']!r}")
        _tagged(line, "fact", FACTS, "invalid_fact")
        return
    elif type(kind) is str:
        raise refuse("unknown_mutation_kind", f"There is no kind of line {kind!r}")
    else:
        raise refuse("invalid_kind", "The line has no `kind`")
    if type(line.get("timestamp")) is not int or line["timestamp"] < 0:
        raise refuse("invalid_timestamp", "`timestamp` must be a whole number of at least 0")
    if kind == "entry":
        _check_custom_type(line)


def check_seq(line: Record, expected: int) -> None:
    seq = line.get("seq")
    if type(seq) is not int or not 1 <= seq < 2**53:
        raise refuse("invalid_seq", "`seq` must be a whole number from 1 to 2^53-1")
    if seq != expected:
        raise refuse("non_consecutive_seq", f"`seq` is {seq} where {expected} should follow")


def check_provisioned(entry: Json, code: str = "invalid_entry") -> None:
    """An entry's type, id and payload: all that it has before it lands."""
    _check_payload(entry, code)
    _check_custom_type(entry)


def _check_custom_type(entry: JsonObject) -> None:
    if entry["type"] == "custom" and not entry["customType"]:
        raise refuse("invalid_custom_type", "`customType` must not be empty")


def _check_payload(entry: Json, code: str) -> None:
    if type(entry) is not dict or type(entry.get("id")) is not str:
        raise refuse(code, "An entry needs an `id` that is text")
    entry_type = _tagged(entry, "type", ENTRIES, code)
    if entry_type == "message":
        check_message(entry["message"], code)
        if "outcome" in entry:
            _check_outcome(entry, code)
        if "output" in entry and entry["output"] not in ("valid", "invalid"):
            raise refuse(code, "`output` must be valid or invalid")
    elif entry_type == "context_edit":
        if not entry["targetId"]:
            raise refuse(code, "`targetId` must not be empty")
        if entry.get("replacement") is not None:
            _check_content(entry["replacement"].get("content"), code)
    elif entry_type == "active_tools_change":
        if any(type(name) is not str for name in entry["activeToolNames"]):
            raise refuse(code, "Tool names must be text")
    elif entry_type == "compaction":
        for message in entry.get("retainedTail") or ():
            check_message(message, code)
        if entry.get("systemMessage") is not None:
            check_message(entry["systemMessage"], code)


def _check_outcome(entry: JsonObject, code: str) -> None:
    _fields(entry, {"outcome": OBJECT}, code)
    _fields(entry["outcome"], {"call": TEXT, "known": BOOL}, code)
    if not entry["outcome"]["known"]:
        _fields(entry["outcome"], {"key": TEXT}, code)


def check_message(message: Json, code: str = "invalid_entry") -> None:
    if type(message) is not dict or type(role := message.get("role")) is not str:
        raise refuse(code, "A message must be an object with a `role` that is text")
    if role in _ROLES_WITH_CONTENT and type(content := message.get("content")) is not str:
        _check_content(content, code)
    if role == "toolResult":
        _fields(message, _TOOL_RESULT, code)
    elif role == "system":
        _fields(message, _SYSTEM, code)
        for tool in (*(message.get("toolsAdded") or ()), *(message.get("toolsRemoved") or ())):
            if type(tool) is not dict or type(tool.get("name")) is not str:
                raise refuse(code, "Each tool that a system message adds or removes needs a `name`")
    elif role == "assistant" and "stopReason" in message:
        _fields(message, _REPLY, code)
        if type(message.get("deferred")) is dict:
            _fields(message["deferred"], _HANDLE, code)


def check_usage(usage: Json, code: str = "invalid_record") -> None:
    if type(usage) is not dict:
        raise refuse(code, "`usage` must be an object")
    _fields(usage, _TOKENS, code)
    _fields(cost := usage.get("cost") or {}, {"total": NUMBER + OR_NULL}, code)
    for amount in (cost.get("total"), *map(usage.get, COUNTS)):
        if amount and abs(amount) > 2**63:  # or their sum could be more than a float holds
            raise refuse(code, "`usage` has an amount beyond 2^63")


def _check_content(content: Json, code: str) -> None:
    if content is None or type(content) is str:
        return
    if type(content) is not list:
        raise refuse(code, "`content` must be text or a list of blocks")
    for block in content:
        if type(block) is not dict:
            raise refuse(
                code, 'Each block of `content` must be an object, such as {"type": "text"}'
            )
        if block.get("type") == "toolCall":
            _fields(block, _TOOL_CALL, code)


def _check_record(record: Record) -> None:
    code = "invalid_record"
    _fields(record, _RECORD_LINE, code)
    record_type = _tagged(record, "type", RECORDS, code)
    if record_type == "step_attempt":
        _one_of(record, "step", ("assistant", "compaction", "branch_summary"))
    elif record_type in ("usage", "usage_record"):
        check_usage(record["usage"])
        if "failure" in record:
            _fields(record, {"failure": OBJECT}, code)
            _fields(record["failure"], _FAILURE, code)
    elif record_type == "operation_finished" and "spent" in record:
        check_usage(record["spent"])
    elif record_type == "extension":
        _fields(record["data"], EXTENSIONS.get(record["name"], {}), code)
        if record["name"] == "decision":
            _tagged(record["data"], "verdict", _VERDICTS, code)
    elif record_type == "operation_started":
        if _tagged(record["intent"], "kind", INTENTS, code) == "run":
            for target in record["intent"]["initialMessages"]:
                check_provisioned(target, code)
    elif record_type in ("queue_enqueued", "write_deferred"):
        check_provisioned(record["target"], code)
        if record_type == "queue_enqueued":
            _one_of(record, "queue", ("steer", "followUp", "nextRun"))
            if record["queue"] != "nextRun":
                _fields(record, {"runId": TEXT}, code)


def _one_of(record: Record, field: str, allowed: tuple[str, ...]) -> None:
    if record[field] not in allowed:
        raise refuse("invalid_record", f"`{field}` must be one of {', '.join(allowed)}")


def _tagged(value: JsonObject, tag: str, shapes: dict[str, Shape], code: str) -> Any:
    name = value.get(tag)
    if type(name) is not str or name not in shapes:
        raise refuse(code, f"`{tag}` must be one of {', '.join(shapes)}, not {name!r:.80}")
    _fields(value, shapes[name], code)
    return name


def _fields(value: JsonObject, shape: Shape, code: str) -> None:
    for field, types in shape.items():
        if type(value.get(field)) not in types:
            found = "is missing" if field not in value else "has the wrong type"
            raise refuse(code, f"`{field}` {found}: it must be {_NAMES[types[0]]}")
