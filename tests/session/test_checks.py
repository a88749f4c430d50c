"""Each check of the format, by its code. A refused line changes nothing."""

import pytest

import perdure
from perdure.session.shapes import check_seq

CALL = {"type": "toolCall", "id": "c", "name": "t", "arguments": {}}
USER = {"role": "user", "content": "hi"}
RUN = {"kind": "run", "originalPrompt": [], "initialMessages": []}


def target(id, message=USER):
    return {"type": "message", "id": id, "message": message}


def entry(id="new", parent="reply", message=USER, **fields):
    place = {"kind": "entry", "lane": "main", "parentId": parent, "timestamp": 1}
    return place | target(id, message) | fields


def record(record_type, id="new", **fields):
    place = {"kind": "record", "lane": "main", "timestamp": 1, "runId": "run"}
    return place | {"type": record_type, "id": id} | fields


def attempt(number, step="assistant", result="r", **fields):
    return (
        record("step_attempt", f"try{number}", step=step, attempt=number, resultEntryId=result)
        | fields
    )


def start(id="start", **fields):
    call = {"assistantEntryId": "reply", "toolIndex": 0, "toolCallId": "c", "toolName": "t"}
    return record("tool_started", id, effectiveArgs={}, resultEntryId="r", **call | fields)


def steer(message=USER):
    return record("queue_enqueued", "queued", queue="steer", target=target("q", message))


def cancel(**fields):
    return record("queue_cancelled", "cancel", entryId="q", **fields)


FINISH = record("operation_finished", "finish", outcome="completed")
MANUAL = attempt(1, "compaction", compactionReason="manual")
COMPACTION = record(
    "operation_started", runId=None, intent={"kind": "compaction", "resultEntryId": "r"}
)
DEFERRED = {"role": "assistant", "content": [], "stopReason": "deferred"}

# All the lines of a case are valid but the last.
CASES = [
    ("not_json_object", [[]]),
    ("invalid_kind", [{}]),
    ("invalid_kind", [{"kind": 1}]),
    ("unknown_mutation_kind", [{"kind": "other"}]),
    ("invalid_entry", [entry(type="other")]),
    ("invalid_entry", [entry(id=5)]),
    ("invalid_entry", [entry(message={"content": "no role"})]),
    ("invalid_entry", [entry(message={"role": "system", "toolsAdded": ["t"]})]),
    ("invalid_entry", [entry(type="context_edit", targetId="")]),
    ("invalid_entry", [entry(type="compaction", summary="", tokensBefore=1, retainedTail=[0])]),
    ("invalid_record", [record("other")]),
    ("invalid_record", [record("operation_started", intent={"kind": "other"})]),
    ("invalid_record", [record("usage", cause="tool", usage={"input": "1"})]),
    ("invalid_record", [record("usage", cause="tool", usage={"cost": {"total": 10**400}})]),
    ("invalid_record", [record("extension", name="decision", data={})]),
    ("invalid_lane", [{"kind": "lane", "leafId": None}]),
    ("invalid_fact", [{"kind": "fact", "fact": "label", "label": "x"}]),
    ("unknown_fact_type", [{"kind": "fact", "fact": "other"}]),
    ("invalid_timestamp", [entry(timestamp=-1)]),
    ("invalid_timestamp", [entry(timestamp=1.5, type="custom", customType="")]),
    ("invalid_custom_type", [entry(type="custom", customType="")]),
    ("duplicate_id", [entry("reply", lane="gone")]),
    ("duplicate_id", [entry("run")]),
    ("duplicate_id", [record("abort_requested", "reply")]),
    ("references_missing_lane", [entry(parent="gone", lane="gone")]),
    ("references_missing_lane", [record("abort_requested", "reply", lane="gone")]),
    ("does_not_chain_to_lane_leaf", [entry(parent="gone")]),
    ("does_not_chain_to_lane_leaf", [entry(parent=None)]),
    ("references_missing_parent", [entry(parent="null", lane=None)]),
    ("references_missing_parent", [entry(parent="run", lane=None)]),
    ("references_missing_lane_target", [{"kind": "lane", "lane": "x", "leafId": "gone"}]),
    ("references_missing_label_target", [{"kind": "fact", "fact": "label", "targetId": "gone"}]),
    ("invalid_deferred_handle", [entry(message=DEFERRED)]),
    ("invalid_deferred_handle", [steer(DEFERRED)]),
    ("unknown_operation", [record("abort_requested", runId="gone")]),
    ("record_after_finish", [FINISH, FINISH | {"id": "again"}]),
    ("record_after_finish", [FINISH, record("usage", cause="tool", usage={})]),
    ("invalid_compaction_reason", [attempt(2, "compaction")]),
    ("invalid_compaction_reason", [attempt(1, compactionReason="manual")]),
    ("non_consecutive_attempt", [attempt(2)]),
    ("non_consecutive_attempt", [attempt(1), attempt(1, id="again")]),
    ("non_consecutive_attempt", [attempt(1), attempt(3)]),
    ("non_consecutive_attempt", [MANUAL, attempt(2)]),
    ("inconsistent_step", [MANUAL, attempt(2, "compaction", "other", compactionReason="manual")]),
    ("inconsistent_step", [MANUAL, attempt(2, "compaction", compactionReason="overflow")]),
    ("duplicate_tool_invocation", [start(), start("again", toolName="other")]),
    ("tool_call_mismatch", [start(assistantEntryId="gone")]),
    ("tool_call_mismatch", [start(toolIndex=-1)]),
    ("tool_call_mismatch", [start(toolIndex=1)]),
    ("tool_call_mismatch", [start(toolCallId="other")]),
    ("queue_after_abort", [record("abort_requested"), steer()]),
    ("invalid_queue_cancellation", [cancel()]),
    ("invalid_queue_cancellation", [steer(), cancel(runId=None)]),
    ("invalid_queue_cancellation", [steer(), entry("q"), cancel()]),
    ("invalid_queue_cancellation", [steer(), cancel(), entry("q")]),
    ("provisioned_entry_mismatch", [steer(), entry("q", extra=1)]),
    ("provisioned_entry_mismatch", [entry("q", extra=1), steer()]),
    ("provisioned_entry_mismatch", [steer(), FINISH, entry("q", extra=1)]),
    ("provisioned_entry_mismatch", [attempt(1), entry("r")]),
    ("provisioned_entry_mismatch", [start(), entry("r")]),
    ("provisioned_entry_mismatch", [COMPACTION, entry("r")]),
]


def add(session, line):
    session.commit(lambda writer: writer.add(line.copy()))


@pytest.fixture
def session(store):
    session = store.session("s")
    add(session, record("operation_started", "run", runId=None, intent=RUN))
    add(session, entry("reply", None, {"role": "assistant", "content": [CALL]}))
    return session


@pytest.mark.parametrize(("code", "lines"), CASES, ids=[code for code, _ in CASES])
def test_a_bad_line_is_refused_by_its_code(session, code, lines):
    for line in lines[:-1]:
        add(session, line)
    before = session.info(), session.reduction()
    with pytest.raises(perdure.InvalidValueError, match=code) as refused:
        add(session, lines[-1])
    assert refused.value.code == code
    assert (session.info(), session.reduction()) == before


@pytest.mark.parametrize("seq", [None, 0, 2**53, True, 1.0, "1"])
def test_invalid_seq(seq):
    with pytest.raises(perdure.InvalidValueError, match="invalid_seq"):
        check_seq({"seq": seq}, 1)


def test_non_consecutive_seq():
    with pytest.raises(perdure.InvalidValueError, match="non_consecutive_seq"):
        check_seq({"seq": 3}, 2)


@pytest.mark.parametrize("next_attempt", [1, 2])
def test_both_dialects_of_numbering_attempts_are_accepted(session, next_attempt):
    add(session, attempt(1))
    add(session, entry("r", message={"role": "assistant", "content": []}))
    add(session, attempt(next_attempt, result="r2", id="next"))
    assert session.reduction()["laneState"]["operation"]["step"]["attempts"] == next_attempt


def test_corrections_may_be_negative_and_unknown_fields_are_kept(session):
    add(session, record("usage_record", cause="other", usage={"totalTokens": -5}, mine={"a": 1}))
    add(session, {"kind": "fact", "fact": "name", "name": "n", "timestamp": "not ours"})
    assert session.stats().usage.tokens == -5
    assert session.records("run")[-1]["mine"] == {"a": 1}
    assert session.info().name == "n"


def test_a_field_named_with_a_lone_surrogate_is_kept_and_hides_no_fault(session):
    odd = {"\ud800": 1}
    with pytest.raises(perdure.InvalidValueError, match="invalid_record"):
        add(session, odd | record("usage", cause="hook", usage=odd | {"input": "1"}))
    add(session, odd | record("usage", cause="hook", usage=odd))
    assert session.records("run")[-1]["usage"] == odd


def test_a_refused_commit_leaves_labels_and_lanes_as_they_were(session):
    def decide(writer):
        writer.fact("label", targetId="reply", label="mine")
        writer.add(entry())
        writer.add(entry())

    before = session.info()
    with pytest.raises(perdure.InvalidValueError, match="duplicate_id"):
        session.commit(decide)
    assert (session.info(), before.labels) == (before, {})
