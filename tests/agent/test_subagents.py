import asyncio
import os

import pytest

from perdure import Agent, tool
from perdure.testing import call, say, script
from tests.support.agents import Gate, Recording, die, killed, once_then_done, priced, results


def boss(clerk, **options):
    model = Recording(priced(call("clerk", prompt="Pay.")), priced(say("all done")))
    return Agent(model, tools=[clerk.as_tool("clerk")], **options)


def child_of(store, session):
    return store.session(results(session)[0]["details"]["sessionId"], create=False)


def test_a_sub_agent_has_its_own_session_and_its_cost_is_the_parents_too(store, session, drive):
    result = drive(boss(Agent(script(priced(say("paid"))))).run, session, "go")
    assert results(session)[0].text == "paid"
    assert [m.text for m in child_of(store, session).messages()] == ["Pay.", "paid"]
    assert result.usage.cost == pytest.approx(0.03)


def test_a_sub_agent_resumes_where_it_stopped(store, session, ledger, drive):
    parent = os.getpid()
    pay = tool(name="pay")(lambda: ledger.add("paid"))
    check = tool(name="check", replay="safe")(lambda: os.getpid() == parent or die())
    agent = boss(Agent(script(call("pay"), call("check"), say("paid")), tools=[pay, check]))
    killed(lambda: agent.run(session, "go"))
    assert drive(agent.resume, session).text == "all done"
    assert ledger.lines == ["paid"]
    assert len(store.sessions()) == 2


@pytest.mark.parametrize("through", ["parent", "child"])
def test_approvals_pass_up_and_decisions_down(store, session, ledger, drive, through):
    pay = tool(name="pay", approval=True)(lambda: ledger.add("paid"))
    agent = boss(boss(Agent(once_then_done("pay"), tools=[pay])))
    (pending,) = drive(agent.run, session, "go").pending
    assert drive(agent.resume, session).pending == [pending]
    assert {each.status for each in store.sessions()} == {"waiting"}
    (session if through == "parent" else store.session(pending.session_id)).approve(pending.id)
    assert session.in_flight().status == "interrupted"
    assert drive(agent.resume, session).status == "completed"
    assert ledger.lines == ["paid"]


def test_an_abort_reaches_a_running_sub_agent(store, session, background, drive):
    gate = Gate()

    async def hang(request):
        gate.reached.set()
        await asyncio.sleep(600)

    running = background(drive, boss(Agent(hang)).run, session, "go")
    gate.wait()
    session.abort()
    assert running.result(30).status == "aborted"
    assert child_of(store, session).messages()[-1].stop_reason == "aborted"


def test_an_abort_closes_a_waiting_sub_agent(store, session):
    agent = boss(Agent(once_then_done("pay"), tools=[tool(name="pay", approval=True)(lambda: 1)]))
    agent.run(session, "go")
    session.abort()
    assert agent.resume(session).status == "aborted"
    assert {each.status for each in store.sessions()} == {"idle"}


def test_a_sub_agent_spends_no_more_than_its_parent_has_left(session):
    looping = Agent(script(priced(call("tick"))), tools=[tool(name="tick")(lambda: 1)])
    result = boss(looping, max_tokens=500).run(session, "go")
    assert (result.error_code, result.usage.tokens) == ("max_tokens", 500)
