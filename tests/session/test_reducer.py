"""The incremental fold gives what the format's reducer defines over whole slices."""

import json
import random
from pathlib import Path

import pytest

import perdure
from perdure.formats import import_file
from perdure.session.fold import SessionFold

SAMPLES = Path(__file__).parents[1] / "samples" / "sessions"
DEFAULTS = {"model": None, "thinkingLevel": "off", "activeToolNames": None}
HANDLE = {"provider": "p", "modelId": "m", "api": "a", "id": "h"}


def role(entry):
    return entry["message"]["role"] if entry["type"] == "message" else None


def stop(entry):
    return entry["message"].get("stopReason") if role(entry) == "assistant" else None


def calls(entry):
    blocks = entry["message"]["content"] if role(entry) == "assistant" else []
    return [block for block in blocks if block["type"] == "toolCall"]


class Slices:
    """Everything, worked out afresh from all the lines."""

    def __init__(self, lines, lane):
        self.lane, self.leaf = lane, None
        self.entries = {line["id"]: line for line in lines if line["kind"] == "entry"}
        for line in lines:
            if line.get("lane") == lane and line["kind"] != "record":
                self.leaf = line["id"] if line["kind"] == "entry" else line["leafId"]
        self.branch, at = [], self.leaf
        while at:
            self.branch.insert(0, self.entries[at])
            at = self.entries[at]["parentId"]
        self.records = [r for r in lines if r["kind"] == "record" and r["lane"] == lane]
        finished = {r["runId"] for r in self.records if r["type"] == "operation_finished"}
        started = [r for r in self.records if r["type"] == "operation_started"]
        self.open = [r for r in started if r["id"] not in finished]
        self.start = self.open[-1] if self.open else None
        self.own = [e for e in self.branch if self.start and e["seq"] > self.start["seq"]]

    def of(self, record_type):
        run = self.start["id"]
        return [r for r in self.records if r["type"] == record_type and r.get("runId") == run]

    def initial(self):
        return self.start["intent"].get("initialMessages", []) if self.start else []

    def pending(self, queue, records):
        gone = {r["entryId"] for r in self.records if r["type"] == "queue_cancelled"}
        gone |= self.entries.keys()
        return [
            r["target"]
            for r in records
            if r.get("queue") == queue and r["target"]["id"] not in gone
        ]

    def reduction(self):
        settings = dict(DEFAULTS)
        for entry in self.branch:
            if entry["type"] == "thinking_level_change":
                settings["thinkingLevel"] = entry["thinkingLevel"]
            elif role(entry) == "assistant":
                settings["model"] = {"provider": "p", "modelId": entry["message"]["model"]}
        waiting = [t for t in self.pending("nextRun", self.records) if t not in self.initial()]
        return {
            "laneState": {
                "lane": self.lane,
                "leafId": self.leaf,
                "operation": self.start and self.operation(),
                "pendingNextRun": waiting,
            },
            "effectiveConfiguration": settings,
            "terminalFailure": self.start and self.failure(),
        }

    def operation(self):
        intent, landed, aborting = (
            self.start["intent"],
            self.entries,
            bool(self.of("abort_requested")),
        )
        queued, attempts, step = self.of("queue_enqueued"), self.of("step_attempt"), None
        if attempts and (last := attempts[-1])["resultEntryId"] not in landed:
            step = {"kind": last["step"], "attempts": last["attempt"]}
            step |= {k: last[k] for k in ("resultEntryId", "compactionReason") if k in last}
        inputs = [t["id"] for t in self.initial() + [r["target"] for r in queued]]
        newest_input = max((landed[id]["seq"] for id in inputs if id in landed), default=0)
        overflows = [r["seq"] for r in attempts if r.get("compactionReason") == "overflow"]
        unedited, newest = self.unedited(), None
        if self.own:
            last = self.own[-1]
            newest = {"entryId": last["id"], "type": last["type"], "role": role(last)}
            newest = {k: v for k, v in (newest | {"stopReason": stop(last)}).items() if v}
        results = {"result": intent.get("resultEntryId"), "summary": intent.get("summaryEntryId")}
        return {
            "id": self.start["id"],
            "kind": intent["kind"],
            "intent": intent,
            "aborting": aborting,
            "missingInitialMessages": [t for t in self.initial() if t["id"] not in landed],
            "pendingSteer": [] if aborting else self.pending("steer", queued),
            "pendingFollowUp": [] if aborting else self.pending("followUp", queued),
            "pendingWrites": self.pending(None, self.of("write_deferred")),
            "step": step,
            "toolBatch": self.batch(),
            "deferred": HANDLE if unedited and stop(unedited[-1]) == "deferred" else None,
            "overflowRecoveryUsed": any(seq > newest_input for seq in overflows),
            "newestOwn": newest,
            "targets": {name: id in landed for name, id in results.items() if id},
        }

    def unedited(self):
        return [entry for entry in self.own if entry["type"] != "context_edit"]

    def written(self):
        return {r["target"]["id"] for r in self.of("write_deferred")}

    def batch(self):
        reply = next((entry for entry in reversed(self.own) if calls(entry)), None)
        if reply is None:
            return None
        later = [e for e in self.own if e["seq"] > reply["seq"] and e["id"] not in self.written()]
        states = []
        for index, call in enumerate(calls(reply)):
            state, result = {"toolIndex": index, "toolCall": call}, None
            for start in self.of("tool_started"):
                if (start["assistantEntryId"], start["toolIndex"]) == (reply["id"], index):
                    state["started"] = {
                        k: v for k, v in start.items() if k not in ("kind", "_landed")
                    }
                    result = self.entries.get(start["resultEntryId"])
            answers = (e for e in later if e.get("message", {}).get("toolCallId") == call["id"])
            result = result or next(answers, None)
            state["resultExists"] = result is not None
            states.append(
                state | ({"terminate": True} if result and result.get("terminate") else {})
            )
        return {
            "assistantEntryId": reply["id"],
            "calls": states,
            "truncated": stop(reply) == "length",
            "unresolved": not all(state["resultExists"] for state in states),
        }

    def failure(self):
        own = self.unedited()
        if not own or stop(last := own[-1]) != "error" or last["id"] in self.written():
            return None
        fetched = [r["entryId"] for r in self.of("usage") if r["cause"] == "deferred_fetch"]
        if any(r["resultEntryId"] == last["id"] for r in self.of("step_attempt")):
            source = "step"
        elif last["id"] in fetched or (len(own) > 1 and stop(own[-2]) == "deferred"):
            source = "deferred_fetch"
        else:
            return None
        return {"entryId": last["id"], "source": source, "message": last["message"]}


def user(id):
    return {"type": "message", "id": id, "message": {"role": "user", "content": id}}


def reply(rng, id):
    reason = rng.choice(["stop", "toolUse", "toolUse", "length", "error", "error", "deferred"])
    count = rng.randint(1, 3) if reason in ("toolUse", "length") else 0
    blocks = [
        {"type": "toolCall", "id": f"{id}.{n}", "name": "t", "arguments": {}} for n in range(count)
    ]
    message = {"role": "assistant", "provider": "p", "model": id, "stopReason": reason}
    message["content"] = [{"type": "text", "text": "hm"}, *blocks]
    message |= {"deferred": HANDLE} if reason == "deferred" else {}
    return {"type": "message", "id": id, "message": message}


def result(rng, id, call):
    message = {"role": "toolResult", "toolCallId": call["id"], "toolName": "t", "content": []}
    return {"type": "message", "id": id, "message": message} | rng.choice([{}, {"terminate": True}])


def summary(kind, id):
    return {"type": kind, "id": id, "summary": "s", "tokensBefore": 1, "fromId": "root"}


def valid_lines(rng, now, id):
    """The lines that could come next on a lane."""

    def entry(provisioned):
        return {"kind": "entry", "parentId": now.leaf, **provisioned}

    def record(record_type, **fields):
        return {"kind": "record", "type": record_type, "id": "r" + id, **fields}

    waiting = now.reduction()["laneState"]["pendingNextRun"]
    yield entry(rng.choice([user(id), reply(rng, id), reply(rng, id)]))
    yield entry({"type": "thinking_level_change", "id": id, "thinkingLevel": id})
    yield record("queue_enqueued", queue="nextRun", target=user(id))
    if now.leaf:
        yield entry({"type": "context_edit", "id": id, "targetId": now.leaf, "replacement": None})
    taken = [t for start in now.open for t in start["intent"].get("initialMessages", [])]
    if free := [target for target in waiting if target not in taken]:
        yield record("queue_cancelled", entryId=free[0]["id"])
    if not now.start or rng.random() < 0.1:  # over an open one, it makes a zombie
        run = {"kind": "run", "originalPrompt": [], "initialMessages": [*waiting, user(id)]}
        compaction = {"kind": "compaction", "resultEntryId": id}
        navigation = {
            "kind": "navigation",
            "targetId": None,
            "summarize": True,
            "summaryEntryId": id,
        }
        for intent in (run, run, run, compaction, navigation):
            yield record("operation_started", sourceLeafId=now.leaf, intent=intent)
    before = now.open[0]["seq"] if now.open else float("inf")
    if rng.random() < 0.3:
        older = [each["id"] for each in now.entries.values() if each["seq"] < before]
        yield {"kind": "lane", "leafId": rng.choice([None, *older])}
    if now.start:
        for line in progress(rng, now, id):
            yield (
                entry(line)
                if "id" in line
                else record(line.pop("type"), runId=now.start["id"], **line)
            )


def progress(rng, now, id):
    """Provisioned entries, and records without their common fields."""
    state = now.operation()
    if rng.random() < 0.3:
        yield {"type": "operation_finished", "outcome": "completed"}
        yield {"type": "abort_requested"}
    if not state["aborting"]:
        yield {
            "type": "queue_enqueued",
            "queue": rng.choice(["steer", "followUp"]),
            "target": user(id),
        }
    yield {"type": "write_deferred", "target": rng.choice([user(id), reply(rng, id)])}
    for name in ("missingInitialMessages", "pendingSteer", "pendingFollowUp", "pendingWrites"):
        yield from state[name][:1]
    for target in state["pendingSteer"][-1:]:
        yield {"type": "queue_cancelled", "entryId": target["id"]}
    named = rng.choice([now.leaf, f"e{int(id[1:]) + 1}"])
    yield {"type": "usage", "cause": "deferred_fetch", "entryId": named, "usage": {"input": 1}}
    if state["targets"] == {"result": False}:
        yield summary("compaction", state["intent"]["resultEntryId"])
    if state["targets"] == {"summary": False}:
        yield summary("branch_summary", state["intent"]["summaryEntryId"])

    if step := state["step"]:
        result_id, is_reply = step["resultEntryId"], step["kind"] == "assistant"
        yield from [reply(rng, result_id) if is_reply else summary("compaction", result_id)] * 3
        again = (
            {"resultEntryId": id}
            if is_reply
            else {k: step[k] for k in ("resultEntryId", "compactionReason")}
        )
        yield {
            "type": "step_attempt",
            "step": step["kind"],
            "attempt": step["attempts"] + 1,
            **again,
        }
    else:
        first = {"type": "step_attempt", "attempt": 1, "resultEntryId": id}
        yield first | {"step": "assistant"}
        yield first | {"step": "compaction", "compactionReason": rng.choice(["overflow", "manual"])}

    batch = state["toolBatch"] or {"calls": []}
    place = batch.get("assistantEntryId")
    begun = {
        r["toolIndex"]
        for r in now.records
        if r["type"] == "tool_started" and r["assistantEntryId"] == place
    }
    for call in batch["calls"]:
        if call["resultExists"]:
            continue
        block = call["toolCall"]
        yield result(rng, call["started"]["resultEntryId"] if "started" in call else id, block)
        yield {"type": "write_deferred", "target": result(rng, id, block)}
        if call["toolIndex"] not in begun:
            yield {
                "type": "tool_started",
                "assistantEntryId": place,
                "toolIndex": call["toolIndex"],
                "toolCallId": block["id"],
                "toolName": "t",
                "effectiveArgs": {},
                "resultEntryId": id,
                "replay": "never",
            }


@pytest.mark.parametrize("seed", range(8))
def test_the_fold_agrees_with_whole_slices_and_with_its_checkpoints(location, seed):
    rng = random.Random(seed)
    with perdure.open(location) as store:
        session, resumed = store.session("s"), SessionFold()
        lines = [{"kind": "lane", "lane": "side", "leafId": None}]
        session.commit(lambda writer: writer.add(lines[0]))
        resumed.apply(lines[0])
        for number in range(250):
            lane = rng.choice(["main", "main", "main", "side"])
            line = rng.choice(list(valid_lines(rng, Slices(lines, lane), f"e{number}")))
            line = json.loads(json.dumps(line)) | {"lane": lane, "timestamp": number}
            session.commit(lambda writer, line=line: writer.add(line))
            lines.append(line)
            assert session.lane(lane).reduction() == Slices(lines, lane).reduction()
            resumed = SessionFold.load(resumed.dump())
            resumed.apply(line)
            assert resumed == session.journal.read().fold
    with perdure.open(location) as store:
        assert store.session("s").journal.read().fold == resumed


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("v4-*.jsonl")), ids=lambda path: path.stem)
def test_the_samples_reduce_as_their_writer_did(store, sample):
    expected = json.loads(sample.with_suffix(".expected.json").read_text())
    session = store.session(import_file(store, sample).id)
    for name, lane in expected["lanes"].items():
        assert session.lane(name).reduction(expected["reducerDefaults"]) == lane["reduction"]
