"""A lane's context as a model is sent it, kept up to date as entries land."""

from collections.abc import Iterable

from perdure.agent.model import History
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView, entry_of, walk
from perdure.session.context import (
    Projectors,
    context,
    estimate_tokens,
    merged_system,
    messages_of,
)
from perdure.session.messages import Message, calls_of, text_of

_RESHAPING = ("compaction", "context_edit")
_NO_RESULT = "No result was recorded for this call. It may or may not have run."
_SUMMARIES = {
    "compactionSummary": "This is a summary of the conversation so far:",
    "branchSummary": "This is a summary of another line of work that was tried and left:",
}


class Transcript:
    """Whatever was cut, hidden or forked, each call is followed by one result, in call order."""

    def __init__(self, lane: str, projectors: Projectors, max_result_chars: int) -> None:
        self._lane, self._projectors, self._max_chars = lane, projectors, max_result_chars
        self._clear()

    def _clear(self) -> None:
        self._leaf: str | None = None
        self._sent: list[Message] = []
        self._systems: list[JsonObject] = []
        self._calls: list[JsonObject] = []  # of the newest reply, until the next or a request
        self._results: dict[str, JsonObject] = {}
        self._after: list[JsonObject] = []  # what came between those calls and their results
        self._measured, self._unmeasured = 0, list[JsonObject]()
        self.replies = 0

    def history(self) -> History:
        self._close_calls()
        return History(self._sent)

    def system_text(self) -> str:
        if not self._systems or not (merged := merged_system(self._systems)):
            return ""
        sections = merged.get("sections", {}).values()
        return "\n\n".join(filter(None, [merged["content"], *map(str, sections)]))

    def tokens(self, landing: Iterable[JsonObject] = ()) -> int:
        """The provider's last count, and an estimate for all that has come since."""
        self._measured += sum(map(estimate_tokens, self._unmeasured))
        self._unmeasured.clear()
        tokens = self._measured
        for message in landing:
            tokens = _counted(message) or tokens + estimate_tokens(self._clipped(message))
        return tokens

    def absorb(self, lines: Iterable[Record]) -> None:
        """Take in the driver's own commit, which spares `sync` from reading it back."""
        for line in lines:
            if line["kind"] == "entry":
                if line["parentId"] != self._leaf or line["type"] in _RESHAPING:
                    return
                self._land(line)

    def sync(self, view: SessionView) -> None:
        lane = view.fold.lanes[self._lane]
        if lane.leaf == self._leaf:
            return
        newer: list[Record] = []
        for node, line in walk(view, lane.leaf, lane.leaf_by) if self._leaf else ():
            if node.id == self._leaf:
                for entry in reversed(newer):
                    self._land(entry)
                return
            if node.type in _RESHAPING:
                break
            newer.append(entry_of(node, line))
        self._clear()
        items = context(view, lane.leaf, lane.leaf_by, self._projectors)
        counted_id = _last_counted(view, self._lane)
        for item in items:
            self._add(item.message, item.entry_id == counted_id)
        self._leaf = lane.leaf

    def _land(self, entry: Record) -> None:
        for message in messages_of(entry, self._projectors):
            self._add(message, True)
        self._leaf = entry["id"]

    def _add(self, message: JsonObject, is_counted: bool) -> None:
        role = message["role"]
        if role == "assistant":
            if message.get("stopReason") in ("error", "aborted"):
                return
            if self._calls or self._results or self._after:
                self._close_calls()
            self._sent.append(Message(message))
            self._calls, self.replies = calls_of(message), self.replies + 1
            if is_counted and (count := _counted(message)):
                self._measured, self._unmeasured = count, []
                return
        elif role == "toolResult":
            self._results.setdefault(message["toolCallId"], message := self._clipped(message))
        elif role == "system":
            self._systems.append(message)
        elif said := _as_user(message):
            self._after.append(said)
        self._unmeasured.append(message)

    def _close_calls(self) -> None:
        """A result with no call before it is dropped here, and a call with no result gets one."""
        for call in self._calls:
            self._sent.append(Message(self._results.get(call["id"]) or _missing(call)))
        for said in self._after:
            self._sent.append(Message(said))
        self._calls, self._results, self._after = [], {}, []

    def _clipped(self, message: JsonObject) -> JsonObject:
        content = message.get("content")
        if message["role"] != "toolResult" or len(text := text_of(content)) <= self._max_chars:
            return message
        others = [b for b in content if b.get("type") != "text"] if type(content) is list else []
        return message | {
            "content": [{"type": "text", "text": clip(text, self._max_chars)}, *others]
        }


def clip(text: str, limit: int) -> str:
    """Keeps both ends: a command's verdict is usually at the end of its output."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return (
        f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[len(text) - half :]}"
    )


def _last_counted(view: SessionView, name: str) -> str | None:
    """The newest reply, unless a compaction or an edit has since changed what it counted."""
    lane = view.fold.lanes[name]
    for node, _ in walk(view, lane.leaf, lane.leaf_by):
        if node.type in _RESHAPING:
            break
        if node.type == "message" and node.message["role"] == "assistant":
            return str(node.id)
    return None


def _counted(message: JsonObject) -> int:
    if message["role"] != "assistant" or type(usage := message.get("usage")) is not dict:
        return 0
    return int(total) if isinstance(total := usage.get("totalTokens"), (int, float)) else 0


def _missing(call: JsonObject) -> JsonObject:
    content = [{"type": "text", "text": _NO_RESULT}]
    names = {"toolCallId": call["id"], "toolName": call["name"]}
    return {"role": "toolResult", **names, "content": content, "isError": True}


def _as_user(message: JsonObject) -> JsonObject | None:
    role = message["role"]
    if role == "user":
        return message
    if role == "custom":
        content = message.get("content") or ""
    elif role in _SUMMARIES:
        content = f"{_SUMMARIES[role]}\n\n{message.get('summary')}"
    elif role == "bashExecution" and not message.get("excludeFromContext"):
        ending = (
            "was cancelled"
            if message.get("cancelled")
            else f"exited with {message.get('exitCode')}"
        )
        content = f"I ran `{message.get('command')}`, which {ending}:\n\n{message.get('output')}"
    else:
        return None
    return {"role": "user", "content": content, "timestamp": message.get("timestamp")}
