"""What stands in for a lost line. It takes the form that the lines around it call for."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from perdure.agent.entries import key_of
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.calls import print_of
from perdure.session.checks import payload
from perdure.session.ledger import Ledger
from perdure.session.messages import calls_of

LOST = "[An entry was lost here: its line in the log was damaged.]"
LOST_RESULT = "[This result was lost: its line in the log was damaged. The outcome is unknown.]"
MAX_CALLS = 1000


def copy_of(id: str, ledger: Ledger) -> JsonObject | None:
    """The entry itself, if a record carried it before it landed."""
    for record in ledger.fold.promised.get(id, ()):
        for target in keys.targets_of(record):
            if target["id"] == id:
                return target
    return None


def placeholder(id: str, parent: str | None, ledger: Ledger, later: list[Record]) -> JsonObject:
    """Calls and results stay paired, so that a model can still be shown the branch."""
    promise = next(iter(ledger.fold.promised.get(id, ())), {})
    step = promise.get("step") or promise.get("intent", {}).get("kind")
    entry: JsonObject = {"id": id, "lost": True}
    if step == "compaction":
        root = deque(ledger.branch(parent), 1)  # with no summary, nothing may be left out
        kept = root[0]["id"] if root else id
        return entry | {"type": step, "summary": LOST, "tokensBefore": 0, "firstKeptEntryId": kept}
    if step in ("branch_summary", "navigation"):
        return entry | {"type": "branch_summary", "fromId": "root", "summary": LOST}
    results, awaited = _results_after(id, later), _awaited_after(parent, ledger)
    unanswered = [call for call in awaited if call["id"] not in results]
    own = {call: name for call, name in results.items() if all(c["id"] != call for c in awaited)}
    calls = _calls(id, own, later)
    if promise.get("type") == "tool_started":
        message = _result(promise["toolCallId"], promise["toolName"])
        entry["outcome"] = {"call": print_of(promise), "key": key_of(promise), "known": False}
    elif step == "assistant" or calls:
        content = [{"type": "text", "text": LOST}, *calls]
        stop = "toolUse" if calls else "stop"
        message = {"role": "assistant", "content": content, "stopReason": stop}
    elif unanswered:
        message = _result(unanswered[0]["id"], unanswered[0]["name"])
    else:
        message = {"role": "custom", "customType": "perdure.lost", "content": LOST, "display": True}
    message |= {"lost": True, "timestamp": ledger.fold.updated}
    return entry | {"type": "message", "message": message}


def lost_intent(record: Record, ledger: Ledger, gap_seq: int) -> JsonObject:
    """What an operation was started for, judged by its first record and what landed before it."""
    if record["type"] == "step_attempt" and record.get("compactionReason") == "manual":
        return {"kind": "compaction", "resultEntryId": record["resultEntryId"]}

    def is_prompt(entry: Record) -> bool:
        is_user = entry["type"] == "message" and entry["message"]["role"] == "user"
        return is_user and bool(entry["seq"] > gap_seq)

    branch = ledger.branch(ledger.fold.lanes[record["lane"]].leaf)
    prompts = list(map(payload, takewhile(is_prompt, branch)))[::-1]
    messages = [entry["message"] for entry in prompts]
    return {"kind": "run", "originalPrompt": messages, "initialMessages": prompts}


def _result(call_id: str, name: str) -> JsonObject:
    content = [{"type": "text", "text": LOST_RESULT}]
    call = {"toolCallId": call_id, "toolName": name}
    return {"role": "toolResult", **call, "content": content, "isError": True}


def _results_after(id: str, later: Iterable[Record]) -> dict[str, str]:
    """The tool's name by the call's id, for the results that follow this entry."""
    results, leaf = {}, id
    for line in later:
        if line["kind"] == "entry" and line.get("parentId") == leaf:
            leaf = line["id"]
            if line["type"] == "message":
                if (message := line["message"])["role"] != "toolResult":
                    break
                results[message["toolCallId"]] = str(message.get("toolName"))
    return results


def _awaited_after(leaf: str | None, ledger: Ledger) -> list[JsonObject]:
    """The calls that have no result by this entry."""
    answered = set()
    for entry in ledger.branch(leaf):
        if entry["type"] != "message":
            break
        if (message := entry["message"])["role"] != "toolResult":
            calls = [] if message.get("stopReason") in ("error", "aborted") else calls_of(message)
            return [call for call in calls if call["id"] not in answered]
        answered.add(message["toolCallId"])
    return []


def _calls(id: str, results: dict[str, str], later: Iterable[Record]) -> list[JsonObject]:
    """The calls that a lost reply is known to have made, each at its index."""
    started = {
        line["toolIndex"]: (line["toolCallId"], line["toolName"], line["effectiveArgs"])
        for line in later
        if line["kind"] == "record" and line["type"] == "tool_started"
        if line["assistantEntryId"] == id and 0 <= line["toolIndex"] < MAX_CALLS
    }
    known = {call[0] for call in started.values()}
    others = deque(each for each in results.items() if each[0] not in known)
    calls = []
    for index in range(max(max(started, default=-1) + 1, len(started) + len(others))):
        other = others.popleft() if others and index not in started else (f"{id}-{index}", "lost")
        call_id, name, arguments = started.get(index, (*other, {}))
        calls.append({"type": "toolCall", "id": call_id, "name": name, "arguments": arguments})
    return calls
