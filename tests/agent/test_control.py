"""Talking to a run: steering, aborting and approving."""

import asyncio
import random
import time

import pytest

import perdure
from perdure import Agent, tool
from perdure.testing import call, say
from tests.support.agents import Gate, Recording, assert_paired, calls, once_then_done, results


@pytest.fixture
def elsewhere(location):
    """The same session, as another process sees it."""
    with perdure.open(location) as store:
        yield store.session("s")


def test_messages_land_at_their_safe_points(session, elsewhere, background, drive):
    gate, model = Gate(), once_then_done("hold")
    agent = Agent(model, tools=[gate.hold])
    running = background(drive, agent.run, session, "go")
    gate.wait()
    elsewhere.next_run("tomorrow")
    elsewhere.follow_up("afterwards")
    assert elsewhere.steer("now", id="m") == elsewhere.steer("now", id="m")
    held = elsewhere.append("a note")
    assert elsewhere.cancel_queued(elsewhere.steer("never mind").id)
    assert [each.queue for each in elsewhere.queued()] == ["nextRun", "steer", "followUp", "write"]
    gate.open()
    running.result()
    assert model.seen == ["go", "", "null", "a note", "now", "done", "afterwards"]
    assert session.entry(held.id).message.text == "a note"
    assert not elsewhere.cancel_queued("m")
    agent.run(session, "next")
    assert model.seen[-2:] == ["tomorrow", "next"]


def test_no_message_is_lost_in_a_race_with_the_end_of_a_run(session, elsewhere, background):
    agent, sent = Agent(lambda request: say("ok")), [f"m{n}" for n in range(60)]

    def send():
        for text in sent:
            time.sleep(random.Random(text).random() / 300)
            (elsewhere.steer if int(text[1:]) % 2 else elsewhere.follow_up)(text)

    sending = background(send)
    while not sending.done():
        agent.run(session, "go")
    sending.result()
    agent.run(session, "go")
    assert sorted(m.text for m in session.messages() if m.text.startswith("m")) == sorted(sent)


def test_many_senders_share_a_lane_with_if_busy(location, session, background):
    agent = Agent(lambda request: say("ok"))

    def send(sender):
        with perdure.open(location) as store:
            for n in range(10):
                for _ in range(2):
                    text = f"m{sender}.{n}"
                    agent.run(store.session("s"), text, id=text, if_busy=("queue", "steer")[n % 2])

    for sending in [background(send, sender) for sender in range(3)]:
        sending.result()
    texts = [m.text for m in session.messages()]
    assert sorted(t for t in texts if t != "ok") == [
        f"m{s}.{n}" for s in range(3) for n in range(10)
    ]
    assert texts[-1] == "ok"


@pytest.mark.parametrize("kind", ["sync model", "async model", "async tool"])
def test_abort_interrupts(session, elsewhere, background, drive, kind):
    gate = Gate()

    async def hang(request=None):
        gate.reached.set()
        await asyncio.sleep(600)

    model = {"sync model": lambda r: gate.hold(), "async model": hang}.get(
        kind, once_then_done("hang")
    )
    running = background(drive, Agent(model, tools=[hang]).run, session, "go")
    gate.wait()
    steer = elsewhere.steer("too late", id="late")
    elsewhere.next_run("survives")
    assert elsewhere.abort() == [steer]
    assert running.result(30).status == "aborted"
    gate.open()
    assert session.messages()[-1].stop_reason == "aborted"
    assert ["unknown" in m.text for m in results(session)] == [True] * (kind == "async tool")
    with pytest.raises(perdure.ConflictError, match="withdrawn"):
        elsewhere.steer("too late", id="late")
    model = Recording(say("ok"))
    Agent(model).run(session, "again")
    assert model.seen[-2:] == ["survives", "again"]


def test_abort_keeps_the_result_of_a_sync_tool_and_starts_no_other(session, ledger):
    def pay(n: int) -> str:
        ledger.add(n)
        session.abort()
        return "paid"

    model = Recording(calls(call("pay", n=1), call("pay", n=2)))
    assert Agent(model, tools=[pay], max_parallel_tools=1).run(session, "go").status == "aborted"
    assert ledger.lines == ["1"]
    assert [m.is_error for m in results(session)] == [False, True]
    assert_paired(session.messages())


@pytest.fixture
def agent(ledger):
    @tool(approval=lambda amount, currency: amount > 100 and currency == "EUR")
    def pay(amount: int, currency: str = "EUR") -> str:
        ledger.add(amount)
        return "paid"

    return Agent(
        Recording(calls(call("pay", amount=500), call("pay", amount=5)), say("done")), tools=[pay]
    )


def test_a_call_waits_for_approval_with_no_process_alive(
    store, agent, session, elsewhere, ledger, drive
):
    result = drive(agent.run, session, "go")
    (pending,) = result.pending
    assert (result.status, store.sessions()[0].status, ledger.lines) == (
        "waiting",
        "waiting",
        ["5"],
    )
    assert (pending.tool, pending.arguments, pending.reason) == ("pay", {"amount": 500}, "approval")
    assert drive(agent.resume, session).pending == elsewhere.pending() == [pending]
    elsewhere.approve(pending.id, arguments={"amount": 400}, by="ada")
    with pytest.raises(perdure.ConflictError, match="ada chose to approve"):
        session.deny(pending.id, "no")
    assert drive(agent.resume, elsewhere).status == "completed"
    assert ledger.lines == ["5", "400"]


def test_a_denied_call_tells_the_model_why(agent, session, ledger):
    session.deny(agent.run(session, "go").pending[0].id, "too much")
    agent.resume(session)
    assert ledger.lines == ["5"]
    assert results(session)[-1].text.endswith("too much")


def test_a_pending_approval_is_never_dropped_silently(agent, session, ledger):
    pending = agent.run(session, "go").pending
    with pytest.raises(perdure.BusyError, match="approve"):
        agent.run(session, "something else")
    assert agent.run(session, "and then", if_busy="queue").pending == pending
    assert [each.message.text for each in session.abort()] == ["and then"]
    with pytest.raises(perdure.NotFoundError):
        session.approve(pending[0].id)
    assert agent.run(session, "something else").text == "done"
    assert ledger.lines == ["5"]


def test_one_at_a_time_keeps_the_order_across_an_approval(agent, session, ledger):
    agent = Agent(agent.model_for(None).fn, tools=agent.tools.values(), max_parallel_tools=1)
    session.approve(agent.run(session, "go").pending[0].id)
    agent.resume(session)
    assert ledger.lines == ["500", "5"]


def test_a_predicate_that_fails_blocks_the_call(session, ledger):
    pay = tool(name="pay", approval=lambda: 1 / 0)(lambda: ledger.add("paid"))
    Agent(once_then_done("pay"), tools=[pay]).run(session, "go")
    assert (ledger.lines, results(session)[0].is_error) == ([], True)
