"""Takes one entry's content out of a session's lines, with each copy that the log makes of it.

What pairs a call with its result stays, and so do ids, parents, times and usage. An entry and
the records that carried it are changed alike, so they still match.
"""

from perdure.errors import InvalidValueError
from perdure.log import Record
from perdure.plain import Json, JsonObject
from perdure.session.calls import print_of
from perdure.session.context import Projectors, edited, messages_of
from perdure.session.keys import targets_of
from perdure.session.messages import calls_of, text_of

ERASED = "[erased]"

_ENTRY_KEEPS = (
    *("kind", "lane", "type", "id", "parentId", "seq", "timestamp"),
    *("terminate", "outcome", "childOutcomes", "output", "usage", "inContext", "lost"),
    *("tokensBefore", "firstKeptEntryId", "fromId", "targetId", "customType"),
)
_MESSAGE_KEEPS = (
    *("role", "timestamp", "usage", "api", "provider", "model", "stopReason"),
    *("toolCallId", "toolName", "isError", "customType", "display"),
    *("exitCode", "cancelled", "truncated", "excludeFromContext", "tokensBefore", "fromId"),
)
_HANDLE_KEEPS = ("provider", "modelId", "api", "id", "expiresAt", "pollAfterMs")


class Eraser:
    """Give `scrub` each line in order. `reply_id` is the reply that a tool's result answers."""

    def __init__(
        self, entry: Record, reply_id: str | None, framework: Json, projectors: Projectors
    ) -> None:
        if entry["type"].endswith("_change"):
            raise InvalidValueError(
                f"Entry {entry['id']!r} is a {entry['type']}, which has no content to erase."
            )
        if entry["type"] == "custom" and entry["customType"].partition(".")[0] == framework:
            raise _belongs_to_framework(entry["id"])
        self._id, self._reply_id = entry["id"], reply_id
        self._seq: int | None = entry.get("seq") if framework else None
        self._message: JsonObject = entry["message"] if entry["type"] == "message" else {}
        # Every form in which a compaction may have copied it, the edited ones too.
        alone = {"timestamp": None} | entry | {"systemMessage": None, "retainedTail": None}
        self._forms = [self._message, *messages_of(alone, projectors)]

    def scrub(self, line: Record) -> Record:
        if line["kind"] == "entry":
            if self._seq and "holes" in line and 0 <= line["seq"] - self._seq < line.get("span", 1):
                raise _belongs_to_framework(self._id)
            return self._entry(line)
        if line["kind"] == "record":
            self._record(line)
        return line

    def _entry(self, entry: Record) -> Record:
        if entry["id"] == self._id:
            return _blank_entry(entry)
        if entry["type"] == "context_edit" and entry["targetId"] == self._id:
            if self._message and (edit := entry.get("replacement")):
                self._forms.append(edited(self._message, edit))
            return _blank_entry(entry)
        if entry["type"] == "compaction":
            if tail := entry.get("retainedTail"):
                entry["retainedTail"] = [_blank(m) if m in self._forms else m for m in tail]
            if self._message.get("role") == "system" and entry.get("systemMessage"):
                entry["systemMessage"] = _less(entry["systemMessage"], self._message)
        return entry

    def _record(self, record: Record) -> None:
        match record["type"]:
            case "operation_started" if record["intent"]["kind"] == "run":
                self._intent(record["intent"], targets_of(record))
            case "queue_enqueued" | "write_deferred":
                record["target"] = self._entry(record["target"])
            case "tool_started" if record["assistantEntryId"] == self._id:
                record["call"], record["effectiveArgs"] = print_of(record), {}
            case "usage" | "usage_record":
                if record.get("entryId") == self._id:
                    record.pop("details", None)
                self._error(record.get("failure"))
            case "operation_finished":
                self._error(record.get("error"))
            case "extension" if record["name"] == "decision":
                self._decision(record["data"])

    def _intent(self, intent: JsonObject, targets: list[JsonObject]) -> None:
        if any(target["id"] == self._id for target in targets):
            # A prompt that is not another entry's is this one's, perhaps before a hook changed it.
            others = [each.get("message") for each in targets if each["id"] != self._id]
            intent["originalPrompt"] = [
                message if message in others else _blank(message)
                for message in intent["originalPrompt"]
            ]
        intent["initialMessages"] = list(map(self._entry, targets))

    def _error(self, error: Json) -> None:
        said = self._message.get("errorMessage")
        if said and isinstance(error, dict) and str(said) in str(error.get("message")):
            error["message"] = ERASED

    def _decision(self, data: JsonObject) -> None:
        if data["assistantEntryId"] == self._id and "arguments" in data:
            data["arguments"] = {}
        call = data["assistantEntryId"], data["toolCallId"]
        if call == (self._reply_id, self._message.get("toolCallId")):
            data |= {field: ERASED for field in ("result", "reason") if data.get(field)}


def _belongs_to_framework(id: str) -> InvalidValueError:
    return InvalidValueError(
        f"Entry {id!r} holds part of a framework's own item, which would not load without it. "
        "Remove it with the framework, or delete the session."
    )


def _blank_entry(entry: Record) -> Record:
    blank = _only(entry, _ENTRY_KEEPS) | {"erased": True}
    match entry["type"]:
        case "message":
            blank["message"] = _blank(entry["message"])
        case "branch_summary":
            blank["summary"] = ERASED
        case "compaction":
            blank["summary"] = ERASED
            if (tail := entry.get("retainedTail")) is not None:
                blank["retainedTail"] = list(map(_blank, tail))
        case "context_edit":
            edit = entry.get("replacement")
            blank["replacement"] = edit and {"content": _blank_content(edit.get("content"))}
    return blank


def _blank(message: Json) -> Json:
    if not isinstance(message, dict):
        return ERASED
    blank, role = _only(message, _MESSAGE_KEEPS), message.get("role")
    if isinstance(handle := message.get("deferred"), dict):
        blank["deferred"] = _only(handle, _HANDLE_KEEPS)
    if role == "bashExecution":
        return blank | {"command": ERASED, "output": ERASED}
    if role in ("compactionSummary", "branchSummary"):
        return blank | {"summary": ERASED}
    return blank | {"content": _blank_content(message.get("content"))}


def _blank_content(content: Json) -> Json:
    if isinstance(content, str):
        return ERASED
    calls = calls_of({"role": "assistant", "content": content})
    return [
        {"type": "text", "text": ERASED},
        *(_only(call, ("type", "id", "name", "namespace")) | {"arguments": {}} for call in calls),
    ]


def _less(merged: JsonObject, system: JsonObject) -> JsonObject:
    """A compaction's merged system message, less what one system message put into it."""
    less, text = dict(merged), text_of(system.get("content"))
    if text and text in (whole := text_of(merged.get("content"))):
        less["content"] = whole.replace(text, ERASED)
    if sections := merged.get("sections"):
        own = (system.get("sections") or {}).items()
        less["sections"] = dict(section for section in sections.items() if section not in own)
    if tools := merged.get("toolsAdded"):
        less["toolsAdded"] = [t for t in tools if t not in (system.get("toolsAdded") or ())]
    return less


def _only(fields: JsonObject, names: tuple[str, ...]) -> JsonObject:
    return {name: value for name, value in fields.items() if name in names}
