"""What each line of a session must look like, whatever came before it."""

import json
from types import NoneType
from typing import Annotated, Any, Literal, TypeAlias, get_args

from msgspec import Meta, Struct, UnsetType, ValidationError, convert, defstruct

from perdure.errors import InvalidValueError, VersionError
from perdure.log import Record
from perdure.plain import Json, JsonObject, well_formed
from perdure.session.keys import outcomes_in

Shape: TypeAlias = Any  # a struct that a value is converted to, only to see that it fits


def _shape(base: Shape = Struct, /, **types: Any) -> Shape:
    """A field may be left out if its type allows None, or `UnsetType` where null will not do."""
    fields = [
        (name, each, None) if {NoneType, UnsetType} & {*get_args(each)} else (name, each)
        for name, each in types.items()
    ]
    return defstruct("Shape", fields, bases=(base,), kw_only=True, gc=False)


_OUTCOME = _shape(call=str, known=bool)
_ENTRY = _shape(id=str, lane=str | None, parentId=str | None)
ENTRIES: dict[str, Shape] = {
    "message": _shape(
        _ENTRY,
        message=dict,
        terminate=bool | None,
        outcome=_OUTCOME | UnsetType,
        childOutcomes=list[_OUTCOME] | UnsetType,  # type: ignore[valid-type]
        output=Literal["valid", "invalid"] | UnsetType,
    ),
    "model_change": _shape(_ENTRY, provider=str, modelId=str),
    "thinking_level_change": _shape(_ENTRY, thinkingLevel=str),
    "active_tools_change": _shape(_ENTRY, activeToolNames=list[str]),
    "compaction": _shape(
        _ENTRY,
        summary=str,
        tokensBefore=int | float,
        firstKeptEntryId=str | None,
        retainedTail=list | None,
        systemMessage=dict | None,
    ),
    "branch_summary": _shape(_ENTRY, fromId=str, summary=str),
    "context_edit": _shape(
        _ENTRY, targetId=Annotated[str, Meta(min_length=1)], replacement=dict | None
    ),
    "custom": _shape(_ENTRY, customType=str),
}
_UNKNOWN_OUTCOME = _shape(key=str)

COUNTS = ("input", "output", "cacheRead", "cacheWrite", "totalTokens")
# Or a sum of them could be more than a float holds.
_AMOUNT = Annotated[float, Meta(ge=-(2.0**63), le=2.0**63)] | None
_USAGE = _shape(**dict.fromkeys(COUNTS, _AMOUNT), cost=_shape(total=_AMOUNT) | None)

_RECORD = _shape(id=str, lane=str)
_PROGRESS = _shape(_RECORD, runId=str)
_USAGE_RECORD = _shape(
    _RECORD,
    usage=_USAGE,
    cause=str,
    runId=str | None,
    entryId=str | None,
    failure=_shape(message=str, after=int | float | None) | UnsetType,
)
RECORDS: dict[str, Shape] = {
    "operation_started": _shape(_RECORD, sourceLeafId=str | None, intent=dict),
    "abort_requested": _PROGRESS,
    "operation_finished": _shape(
        _PROGRESS,
        outcome=str,
        error=dict | None,
        answerId=str | None,
        turns=int | None,
        spent=_USAGE | UnsetType,
    ),
    "step_attempt": _shape(
        _PROGRESS,
        step=Literal["assistant", "compaction", "branch_summary"],
        attempt=int,
        resultEntryId=str,
    ),
    "tool_started": _shape(
        _PROGRESS,
        assistantEntryId=str,
        toolIndex=int,
        toolCallId=str,
        toolName=str,
        effectiveArgs=dict,
        resultEntryId=str,
        key=str | None,
        childSessionId=str | None,
    ),
    "queue_enqueued": _shape(
        _RECORD, queue=Literal["steer", "followUp", "nextRun"], runId=str | None, target=dict
    ),
    "queue_cancelled": _shape(_RECORD, entryId=str, runId=str | None),
    "write_deferred": _shape(_PROGRESS, target=dict),
    "usage": _USAGE_RECORD,
    "usage_record": _USAGE_RECORD,
    "extension": _shape(_RECORD, name=str, runId=str | None, data=dict),
}
_COMPOUND_RECORDS = {"extension", "operation_started", "queue_enqueued", "write_deferred"}

_INTENTS: dict[str, Shape] = {
    "run": _shape(originalPrompt=list, initialMessages=list, systemPromptOverride=str | None),
    "compaction": _shape(resultEntryId=str, customInstructions=str | None),
    "navigation": _shape(
        targetId=str | None,
        summarize=bool,
        summaryEntryId=str | None,
        customInstructions=str | None,
        label=str | None,
    ),
}

# The `data` of the extension records that concern one call.
_CALL = _shape(assistantEntryId=str, toolIndex=int, toolCallId=str)
CALL_NOTES: dict[str, Shape] = {
    "held": _shape(_CALL, reason=str, repeats=str | None),
    "decision": _CALL,
    "rerun": _CALL,
    "child": _shape(_CALL, waits=bool),
}
EXTENSIONS: dict[str, Shape] = CALL_NOTES | {
    "paused": _shape(step=bool, toolIndexes=list, untouched=list | None),
    "torn": _shape(),
}
_VERDICTS: dict[str, Shape] = {
    "approve": _shape(arguments=dict | None),
    "deny": _shape(reason=str | None),
    "resolve": _shape(result=str),
}

FACTS: dict[str, Shape] = {
    "name": _shape(name=str | None),
    "label": _shape(targetId=str, label=str | None),
}

_LANE = _shape(lane=str, leafId=str | None)
_HANDLE = _shape(pollAfterMs=int | float | None)
_TOOLS = list[_shape(name=str)] | None  # type: ignore[misc, valid-type]
_SYSTEM = _shape(sections=dict | None, toolsAdded=_TOOLS, toolsRemoved=_TOOLS)
_ROLES_WITH_CONTENT = {"user", "assistant", "toolResult", "system", "custom"}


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
        _check_payload(line, "invalid_entry")
    elif kind == "record":
        if _tagged(line, "type", RECORDS, "invalid_record") in _COMPOUND_RECORDS:
            _check_parts(line)
    elif kind == "lane":
        _fit(line, _LANE, "invalid_lane")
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
    if type(time := line.get("timestamp")) is not int or time < 0:
        raise refuse("invalid_timestamp", "`timestamp` must be a whole number of at least 0")
    if line["type"] == "custom":
        _check_custom_type(line)


def check_seq(line: Record, expected: int) -> None:
    seq = line.get("seq")
    if type(seq) is not int or not 1 <= seq < 2**53:
        raise refuse("invalid_seq", "`seq` must be a whole number from 1 to 2^53-1")
    if seq != expected:
        raise refuse("non_consecutive_seq", f"`seq` is {seq} where {expected} should follow")


def check_provisioned(entry: Json, code: str = "invalid_entry") -> None:
    """An entry's type, id and payload: all that it has before it lands."""
    if type(entry) is not dict:
        raise refuse(code, "An entry must be an object")
    _check_payload(entry, code)
    _check_custom_type(entry)


def _check_custom_type(entry: JsonObject) -> None:
    if entry["type"] == "custom" and not entry["customType"]:
        raise refuse("invalid_custom_type", "`customType` must not be empty")


def _check_payload(entry: JsonObject, code: str) -> None:
    entry_type = _tagged(entry, "type", ENTRIES, code)
    if entry_type == "message":
        check_message(entry["message"], code)
        for outcome in outcomes_in(entry):
            if not outcome["known"]:
                _fit(outcome, _UNKNOWN_OUTCOME, code)
    elif entry_type == "context_edit" and entry.get("replacement") is not None:
        _check_content(entry["replacement"].get("content"), code)
    elif entry_type == "compaction":
        for message in entry.get("retainedTail") or ():
            check_message(message, code)
        if entry.get("systemMessage") is not None:
            check_message(entry["systemMessage"], code)


def check_message(message: Json, code: str = "invalid_entry") -> None:
    if type(message) is not dict or type(role := message.get("role")) is not str:
        raise refuse(code, "A message must be an object with a `role` that is text")
    if role in _ROLES_WITH_CONTENT and type(content := message.get("content")) is not str:
        _check_content(content, code)
    if role == "assistant" and "stopReason" in message:
        if type(stop := message["stopReason"]) is not str and stop is not None:
            raise refuse(code, "`stopReason` must be text")
        if "deferred" in message and type(message["deferred"]) is dict:
            _fit(message["deferred"], _HANDLE, code)
    elif role == "toolResult" and type(message.get("toolCallId")) is not str:
        raise refuse(code, "A tool's result needs a `toolCallId` that is text")
    elif role == "system":
        _fit(message, _SYSTEM, code)


def check_usage(usage: Json) -> None:
    _fit(usage, _USAGE, "invalid_record")


def _check_content(content: Json, code: str) -> None:
    if type(content) is not list:
        if content is None or type(content) is str:
            return
        raise refuse(code, "`content` must be text or a list of blocks")
    for block in content:
        if type(block) is not dict:
            raise refuse(
                code, 'Each block of `content` must be an object, such as {"type": "text"}'
            )
        if block.get("type") == "toolCall":
            if type(block.get("id")) is not str or type(block.get("name")) is not str:
                raise refuse(code, "A tool call needs an `id` and a `name` that are text")
            if type(arguments := block.get("arguments")) is not dict and arguments is not None:
                raise refuse(code, "A tool call's `arguments` must be an object")


def _check_parts(record: Record) -> None:
    code, record_type = "invalid_record", record["type"]
    if record_type == "extension":
        if record["name"] in EXTENSIONS:
            _fit(record["data"], EXTENSIONS[record["name"]], code)
        if record["name"] == "decision":
            _tagged(record["data"], "verdict", _VERDICTS, code)
    elif record_type == "operation_started":
        if _tagged(record["intent"], "kind", _INTENTS, code) == "run":
            for target in record["intent"]["initialMessages"]:
                check_provisioned(target, code)
    else:
        check_provisioned(record["target"], code)
        if record_type == "queue_enqueued" and record["queue"] != "nextRun":
            _fit(record, _PROGRESS, code)


def _tagged(value: JsonObject, tag: str, shapes: dict[str, Shape], code: str) -> Any:
    name = value.get(tag)
    if type(name) is not str or name not in shapes:
        raise refuse(code, f"`{tag}` must be one of {', '.join(shapes)}, not {name!r:.80}")
    _fit(value, shapes[name], code)
    return name


def _fit(value: Json, shape: Shape, code: str) -> None:
    try:
        convert(value, shape)
    except ValidationError as error:
        raise refuse(code, f"A field is missing or wrong: {error!s:.200}") from None
    except UnicodeEncodeError:  # msgspec cannot compare a name that has a lone surrogate
        _fit(json.loads(well_formed(json.dumps(value, ensure_ascii=False))), shape, code)
