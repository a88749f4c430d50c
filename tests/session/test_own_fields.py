"""The fields that perdure adds to the format are checked like all others."""

import pytest

from perdure import Agent, InvalidValueError, tool
from tests.support.agents import once_then_done

MESSAGE = {"type": "message", "id": "e", "message": {"role": "user", "content": "Hi"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"outcome": "won"},
        {"outcome": {"call": "c", "known": False}},
        {"outcome": {"call": [], "known": True}},
        {"childOutcomes": [{"call": "c", "known": False}]},
        {"childOutcomes": {"call": "c", "known": True}},
        {"output": {"a": 1}},
    ],
)
def test_an_entry_with_a_misshapen_field_is_refused(store, fields):
    with pytest.raises(InvalidValueError) as refusal:
        store.session("s").commit(lambda writer: writer.entry(MESSAGE | fields))
    assert refusal.value.code == "invalid_entry"


@pytest.mark.parametrize(
    "write",
    [
        lambda w, call: w.note("paused"),
        lambda w, call: w.note("paused", step=True, toolIndexes=3),
        lambda w, call: w.note("rerun", call, toolIndex=1),
        lambda w, call: w.note("rerun", call, toolIndex=-1),
        lambda w, call: w.note("decision", call, verdict="resolve"),
        lambda w, call: w.note("decision", call, verdict="maybe", name="x", call="y"),
        lambda w, call: w.note("decision", call, verdict="approve", arguments=[]),
        lambda w, call: w.progress("usage", usage={}, cause="assistant", failure={}),
        lambda w, call: w.progress("operation_finished", outcome="failed", spent=3),
    ],
)
def test_a_misshapen_record_is_refused(store, write):
    session = store.session("s")
    pay = tool(name="pay", approval=True)(lambda: 1)
    Agent(once_then_done("pay"), tools=[pay]).run(session, "go")
    with pytest.raises(InvalidValueError) as refusal:
        session.commit(lambda writer: write(writer, writer.operation.open_calls()[0]))
    assert refusal.value.code == "invalid_record"
