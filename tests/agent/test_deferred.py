"""Workers and workflows ask again for a deferred reply, however deep it lies."""

import pytest

from perdure import Agent, BusyError, Message, tool, workflow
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
    assert nested(Slow(asked), 1).run(session, "go").poll_ms == kept
    listed = {each.id: each for each in store.sessions()}[session.id]
    (due,) = store.log.due(session.journal.kind, listed.updated + kept)
    assert due.due == listed.updated + kept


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
