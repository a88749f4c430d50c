"""`max_seconds` counts work, and not the wait for a person or for a worker."""

import time

import pytest

from perdure import Agent, Message, tool
from perdure.testing import call, say, script
from tests.support.agents import calls, once_then_done


@pytest.mark.parametrize("worker", ["tool", "sub-agent", "sub-agent's tool"])
@pytest.mark.parametrize(("seconds", "error"), [(1, None), (200, "max_seconds")])
def test_work_after_an_approval_counts(session, later, worker, seconds, error):
    work = tool(name="work", approval=worker != "sub-agent")(lambda prompt: later(seconds))
    if worker != "tool":
        clerk = Agent(once_then_done("work", prompt=""), tools=[work])
        work = clerk.as_tool("work", approval=worker == "sub-agent")
    agent = Agent(once_then_done("work", prompt="Go."), tools=[work], max_seconds=100)
    (pending,) = agent.run(session, "go").pending
    later(1000)
    session.approve(pending.id)
    later(1000)
    assert agent.resume(session).error_code == error


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("seconds", "error"), [(1, None), (200, "max_seconds")])
def test_work_beside_a_waiting_call_counts(session, later, order, seconds, error):
    tools = [tool(name="pay", approval=True)(lambda: 1), tool(name="work")(lambda: later(seconds))]
    both = calls(*[call("pay"), call("work")][::order])
    agent = Agent(script(both, say("done")), tools=tools, max_seconds=100)
    (pending,) = agent.run(session, "go").pending
    later(1000)
    session.approve(pending.id)
    assert agent.resume(session).error_code == error


def test_the_wait_for_a_sub_agents_deferred_reply_counts(session, later):
    def model(request):
        pending = Message.assistant(stopReason="deferred", deferred={"id": "job"})
        return say("ready") if request.deferred else pending

    clerk = Agent(model).as_tool("clerk")
    agent = Agent(once_then_done("clerk", prompt="Go."), tools=[clerk], max_seconds=100)
    assert agent.run(session, "go").status == "waiting"
    later(200)
    assert agent.resume(session).error_code == "max_seconds"


def test_time_in_the_queue_does_not_count(session, later):
    agent = Agent(script(say("done")), name="a", max_seconds=100)
    agent.submit(session, "go")
    later(1000)
    assert agent.resume(session).text == "done"


@pytest.mark.parametrize("limit", [1e12, float("inf")])
def test_a_limit_may_be_as_good_as_none(session, drive, limit):
    agent = Agent(lambda request: time.sleep(0.01) or "done", max_seconds=limit)
    assert drive(agent.run, session, "go").text == "done"
