"""Workers and workflows ask again for a deferred reply, however deep it lies."""

import time

import pytest

from perdure import Agent, BusyError, Compaction, Hooks, Message, tool, workflow
from perdure.testing import call, say, script
from tests.support.agents import calls
from tests.support.patience import until


class Slow:
    """Has its answer at the third look."""

    def __init__(self, poll_ms=20):
        self.handle, self.asked = {"id": "job", "pollAfterMs": poll_ms}, []

    def __call__(self, request):
        self.asked.append(request.deferred)
        later = Message.assistant(stopReason="deferred", deferred=self.handle)
        return say("ready") if len(self.asked) > 3 else later


def nested(model, depth):
    agent = Agent(model, name="agent")
    for _ in range(depth):
        replies = script(call("clerk", prompt="Think."), say("ready"))
        agent = Agent(replies, tools=[agent.as_tool("clerk")], name="agent")
    return agent


@pytest.mark.parametrize("depth", range(3))
def test_a_worker_fetches_the_reply_and_never_repeats_the_request(store, session, depth):
    agent = nested(model := Slow(20.5), depth)
    result = agent.run(session, "go", id="first")
    assert (result.status, result.poll_ms, result.pending) == ("waiting", 20, [])
    with pytest.raises(BusyError, match="a deferred reply"):
        agent.run(session, "other")
    with store.worker(agent):
        until(lambda: session.in_flight() is None)
    assert agent.run(session, "go", id="first").text == "ready"
    assert model.asked == [None, *[model.handle] * 3]


@pytest.mark.parametrize(("asked", "kept"), [(None, 5000), (-3, 1), (1e300, 86_400_000)])
def test_any_delay_that_a_provider_asks_for_can_be_stored(store, session, asked, kept):
    assert nested(Slow(asked), 0).run(session, "go").poll_ms == kept
    (listed,) = store.sessions()
    (due,) = store.log.due(session.journal.kind, listed.updated + kept)
    assert due.due == listed.updated + kept


@pytest.mark.parametrize("depth", range(2))
def test_a_worker_asks_no_sooner_than_it_was_told_whatever_other_lanes_do(store, session, depth):
    session.append("Hello")
    side, agent = session.create_lane("side"), nested(model := Slow(60_000), depth)
    agent.run(session, "go")
    (other := Agent(script(say("done")), name="other")).submit(side, "go")
    store.worker(agent, other).run(until_idle=True)
    assert (side.messages()[-1].text, model.asked) == ("done", [None])


def test_a_reply_that_cannot_be_fetched_for_an_hour_fails_the_run(session, drive, later):
    def model(request):
        if request.deferred:
            raise KeyError("no such job")
        return Slow()(request)

    model.cancel = (cancelled := []).append
    agent = Agent(model, max_attempts=3)
    agent.run(session, "go")
    earlier = [drive(agent.resume, session) for _ in range(5)]
    assert {(each.status, each.error) for each in earlier} == {
        ("waiting", "KeyError: 'no such job'")
    }
    later(3600)
    last = drive(agent.resume, session)
    assert (last.error_code, last.error) == ("model_error", "KeyError: 'no such job'")
    assert cancelled == [Slow().handle]


@pytest.mark.parametrize(("looks", "ending"), [(0, "max_seconds"), (2, None)])
def test_a_late_reply_gets_one_more_look_before_the_time_limit_ends_the_run(session, looks, ending):
    Agent(model := Slow()).run(session, "go")
    for _ in range(looks):
        Agent(model).resume(session)
    time.sleep(0.02)
    result = Agent(model, max_seconds=0.01).resume(session)
    assert (result.error_code, session.in_flight()) == (ending, None)


def test_a_hook_sees_the_reply_and_not_its_handle(session):
    agent = Agent(Slow(), hooks=Hooks(after_model=lambda reply: say(reply.text.upper())))
    assert agent.run(session, "go").status == "waiting"
    assert [agent.resume(session).text for _ in range(3)] == ["", "", "READY"]


def test_a_deferred_summary_is_waited_for(session, drive):
    session.extend(["one", say("two"), "three", say("four")])
    agent = Agent(model := Slow(1), compaction=Compaction(keep=1))
    assert drive(agent.compact, session).status == "completed"
    assert (session.context()[0].text, model.asked) == ("ready", [None, *[model.handle] * 3])


def test_a_workflow_fetches_the_reply_while_another_call_waits_for_a_person(store):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    clerk = Agent(model := Slow()).as_tool("clerk")
    both = calls(call("clerk", prompt="Think."), call("pay"))
    agent = Agent(script(both, say("done")), tools=[clerk, pay])

    @workflow
    def job() -> str:
        return agent.run(store.session("chat"), "go").text

    handle = store.submit(job)
    with store.worker(job):
        until(lambda: len(model.asked) == 4)
        until(lambda: len(store.session("chat").in_flight().calls) == 1)
        (pending,) = store.session("chat").pending()
        store.session("chat").approve(pending.id)
        assert handle.result(timeout=30) == "done"
