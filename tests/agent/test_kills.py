"""An agent is killed at every commit and inside every tool, and again while it resumes."""

from pathlib import Path

import pytest

import perdure
from perdure import Agent, Compaction, ModelError, tool
from perdure.testing import call, crash_everywhere, say
from tests.support.agents import Ledger, Recording, assert_paired, calls

ledger, acknowledged = Ledger(Path("ledger")), Ledger(Path("acknowledged"))


@pytest.fixture(params=["files", "postgres"])
def new_store(request):
    return request.getfixturevalue("postgres").new_store if request.param == "postgres" else None


@tool(replay="safe")
def look_up(order: int) -> str:
    return "$42"


@tool
def pay(order: int) -> str:
    ledger.add(order)
    return "paid"


@tool(approval=True)
async def pay_more(order: int) -> str:
    return pay(order)


def check(store):
    assert len(ledger.lines) == len(set(ledger.lines))
    texts = [message.text for message in store.session("s").messages()]
    assert all(texts.count(text) == 1 for text in acknowledged.lines)
    assert texts[-1] == "done"
    for summary in store.sessions():
        assert summary.status == "idle"
        messages = store.session(summary.id).messages()
        asked = [each.id for message in messages for each in message.tool_calls]
        assert sorted(asked) == sorted(m.tool_call_id for m in messages if m.role == "toolResult")


def refund(store):
    session = store.session("s")
    session.append("Hello", id="hello")
    acknowledged.add("Hello")
    model = Recording(call("look_up", order=7), call("pay", order=7), say("done"))
    assert Agent(model, tools=[look_up, pay]).run(session, "Refund 7", id="m").text == "done"


def test_a_refund_survives_any_two_kills(crash_test):
    assert crash_test(refund, check, twice=True).trials > 150


def test_a_refund_survives_any_kill_on_postgresql(crash_test, postgres):
    assert crash_test(refund, check, new_store=postgres.new_store).trials > 15


def everything(store):
    """Steering, an approval, parallel tools, a sub-agent and an overflow."""
    session = store.session("s")

    @tool(replay="safe")
    def interrupt() -> str:
        session.steer("Use euros.", id="steer")
        acknowledged.add("Use euros.")
        return "ok"

    def model(request):
        assert_paired(request.messages)
        if len(request.messages) == 1 and request.messages[0].text == "Refund all":
            first = call("pay", order=1), call("interrupt"), call("clerk", prompt="Order 3")
            return calls(*first, call("pay_more", order=2))
        if "the gist" not in request.messages[0].text:
            raise ModelError("too long", overflow=True)
        return say("done")

    clerk = Agent(Recording(call("pay_more", order=3), say("did it")), tools=[pay_more])
    tools = [pay, pay_more, interrupt, clerk.as_tool("clerk")]
    return session, Agent(
        model, tools=tools, compaction=Compaction(summarise=lambda *_: "the gist")
    )


def everything_sync(store):
    session, agent = everything(store)
    while pending := agent.run(session, "Refund all", id="m").pending:
        session.approve(pending[0].id)


async def everything_async(store):
    session, agent = everything(store)
    while pending := (await agent.arun(session, "Refund all", id="m")).pending:
        await session.aapprove(pending[0].id)


@pytest.mark.parametrize("scenario", [everything_sync, everything_async])
def test_every_feature_survives_any_kill(crash_test, new_store, scenario):
    def check_all(store):
        check(store)
        session = store.session("s")
        assert session.context()[0].text == "the gist"
        assert acknowledged.lines
        told = [m.text for s in store.sessions() for m in store.session(s.id).messages()]
        assert told.count("paid") <= len(ledger.lines)
        assert told.count("paid") + sum("outcome is unknown" in text for text in told) == 3

    assert crash_test(scenario, check_all, new_store=new_store).trials > 30


def test_without_the_intent_record_the_kit_sees_a_second_payment(monkeypatch):
    add = perdure.session.writer.Writer.add

    def forgetful(writer, line):
        """The driver acts on its intent, and the log never hears of it."""
        if line.get("type") != "tool_started":
            return add(writer, line)
        writer.fold.apply(line | {"seq": writer.draft.seq})
        return line

    monkeypatch.setattr(perdure.session.writer.Writer, "add", forgetful)
    kinds = {problem.kind for problem in crash_everywhere(refund, check).problems}
    assert kinds == {"repeated_effect", "check"}
