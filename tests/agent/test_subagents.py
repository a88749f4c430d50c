import asyncio
import os

import pytest

from perdure import Agent, Hooks, InvalidValueError, tool
from perdure.testing import call, say, script
from tests.support.agents import (
    Gate,
    Recording,
    calls,
    die,
    killed,
    once_then_done,
    priced,
    results,
)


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


def test_parallel_sub_agents_share_what_their_parent_has_left(session, drive):
    looping = Agent(script(priced(call("tick"))), tools=[tool(name="tick")(lambda: 1)])
    four = priced(calls(*(call("clerk", prompt=f"Part {n}") for n in range(4))))
    agent = Agent(script(four), tools=[looping.as_tool("clerk")], max_tokens=2000)
    result = drive(agent.run, session, "go")
    assert result.error_code == "max_tokens"
    assert 2000 <= result.usage.tokens <= 2300  # the others may each have a request under way


def test_a_waiting_sub_agents_cost_is_counted_once(session):
    pay = tool(name="pay", approval=True)(lambda: 1)
    agent = boss(boss(Agent(script(priced(call("pay")), priced(say("paid"))), tools=[pay])))
    result = agent.run(session, "go")
    assert result.usage.tokens == session.in_flight().usage.tokens == 300
    session.approve(result.pending[0].id)
    assert agent.resume(session).usage.tokens == 600


def test_a_sub_agent_that_works_in_order_shows_one_waiting_call_at_a_time(session, ledger):
    pay = tool(name="pay", approval=True)(lambda n: ledger.add(n))
    model = Recording(calls(call("pay", n=1), call("pay", n=2)), say("paid"))
    agent = boss(Agent(model, tools=[pay], max_parallel_tools=1))
    for n in (1, 2):
        (pending,) = agent.run(session, "go", id="m").pending
        assert pending.arguments == {"n": n}
        session.approve(pending.id)
    assert (agent.resume(session).text, ledger.lines) == ("all done", ["1", "2"])


def test_a_sub_agent_that_another_driver_holds_is_waited_for(store, session, background):
    gate = Gate()
    clerk = Agent(once_then_done("pay"), tools=[tool(name="pay", approval=True)(gate.hold)])
    agent = boss(clerk)
    (pending,) = agent.run(session, "go").pending
    session.approve(pending.id)
    background(clerk.resume, store.session(pending.session_id))
    gate.wait()
    parent = background(agent.resume, session)
    with pytest.raises(TimeoutError):
        parent.result(0.1)
    gate.open()
    assert parent.result(30).text == "all done"


def test_a_sub_agent_that_raises_lets_the_other_calls_finish(session, background):
    gate, errors = Gate(), [ZeroDivisionError()]

    def flaky(request):
        if errors:
            gate.wait()
            raise errors.pop()

    clerk = Agent(script(say("paid")), hooks=Hooks(before_model=flaky))
    model = Recording(calls(call("clerk", prompt="Pay."), call("slow")), say("done"))
    slow = tool(name="slow")(lambda: gate.hold() or "kept")
    agent = Agent(model, tools=[clerk.as_tool("clerk"), slow])
    running = background(agent.run, session, "go")
    gate.wait()
    with pytest.raises(TimeoutError):
        running.result(0.1)
    gate.open()
    with pytest.raises(ZeroDivisionError):
        running.result(30)
    assert [each.text for each in results(session)] == ["kept"]
    assert agent.resume(session).text == "done"


def test_a_cost_limit_on_a_sub_agent_with_no_price_is_refused_at_once(session):
    def free(request):
        return say("hi")

    free.is_priced = False
    with pytest.raises(InvalidValueError, match="No price"):
        boss(Agent(free), max_cost=1).run(session, "go")
    assert not session.info().exists
