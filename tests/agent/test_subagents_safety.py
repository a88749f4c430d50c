"""What holds for an agent's own calls holds for its sub-agents' too."""

import asyncio
import sys
import threading
import time
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

import perdure
from perdure import Agent, BusyError, ConflictError, Message, tool
from perdure.testing import call, say, script
from tests.support.agents import calls, die, killed, once_then_done, priced, results


def at_each_prompt(name, **arguments):
    return lambda request: (
        call(name, **arguments) if request.messages[-1].role == "user" else say("done")
    )


def above(agent, depth=1):
    """Its models never word a task in the same way twice."""
    for _ in range(depth):

        def model(request):
            return at_each_prompt("clerk", prompt=f"Pay. {time.time_ns()}")(request)

        agent = Agent(model, tools=[agent.as_tool("clerk")], name="boss")
    return agent


def approving(ledger):
    pay = tool(name="pay", approval=True)(lambda: ledger.add("paid"))
    return above(Agent(once_then_done("pay"), tools=[pay]))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("mishap", ["kill", "timeout"])
def test_a_later_sub_agent_does_not_repeat_an_unknown_outcome(session, ledger, mishap, depth):
    def pay(order: int) -> str:
        ledger.add(perdure.current().key)
        if len(ledger.lines) == 1:
            raise die() if mishap == "kill" else TimeoutError()
        return "paid"

    agent = above(Agent(at_each_prompt("pay", order=7), tools=[pay]), depth)
    killed(lambda: agent.run(session, "go")) if mishap == "kill" else agent.run(session, "go")
    (pending,) = agent.run(session, "again").pending
    assert (pending.reason, len(ledger.lines)) == ("unknown_outcome", 1)
    assert ("may or may not" in results(session)[0].text) == (mishap == "kill")
    fork = session.fork("fork", before=session.branch(newest_first=True, limit=2)[1].id)
    assert [each.reason for each in agent.run(fork, "again").pending] == ["unknown_outcome"]

    session.approve(pending.id)
    assert agent.resume(session).status == "completed"
    assert agent.run(session, "a new payment").status == "completed"
    first, repeat, new = ledger.lines
    assert first == repeat != new


def test_a_parent_does_not_repeat_its_sub_agents_unknown_outcome(session, ledger):
    def pay() -> str:
        ledger.add("paid")
        raise TimeoutError

    clerk = Agent(once_then_done("pay"), tools=[pay]).as_tool("clerk")
    agent = Agent(script(call("clerk", prompt="Pay."), call("pay")), tools=[clerk, pay])
    assert [each.reason for each in agent.run(session, "go").pending] == ["unknown_outcome"]
    assert ledger.lines == ["paid"]


@pytest.fixture
def numbering(ledger):
    """A sub-agent whose model calls every first call `call_0`."""

    def model(request):
        arguments = {"dollars": request.messages[0].text}
        block = {"type": "toolCall", "id": "call_0", "name": "pay", "arguments": arguments}
        return say("ok") if request.messages[1:] else Message.assistant(block)

    pay = tool(name="pay", approval=True)(lambda dollars: ledger.add(dollars))
    return Agent(model, tools=[pay]).as_tool("clerk")


def test_calls_of_parallel_sub_agents_are_told_apart(session, ledger, numbering):
    both = calls(call("clerk", prompt="9000"), call("clerk", prompt="5"))
    agent = Agent(script(both, say("done")), tools=[numbering])
    large, small = agent.run(session, "go").pending
    with pytest.raises(ConflictError, match="Several"):
        session.approve("call_0")
    session.approve(small.id)
    assert (agent.resume(session).pending, ledger.lines) == ([large], ["5"])


def test_an_approval_sent_twice_does_not_pass_the_next_sub_agents_call(session, ledger, numbering):
    replies = call("clerk", prompt="5"), call("clerk", prompt="9000"), say("done")
    agent = Agent(script(*replies), tools=[numbering])
    (first,) = agent.run(session, "go").pending
    for _ in range(2):
        session.approve(first.id)
        assert agent.resume(session).status == "waiting"
    assert ledger.lines == ["5"]


def test_a_call_is_decided_only_through_its_own_family(store, session, ledger):
    (pending,) = approving(ledger).run(session, "go").pending
    (other := store.session("other")).append("Hello")
    with pytest.raises(perdure.NotFoundError):
        other.approve(pending.id)
    session.approve(pending.id.partition("@")[0])
    assert session.pending() == []


def test_a_new_prompt_does_not_drop_an_approval(session, ledger, drive):
    agent = approving(ledger)
    session.approve(agent.run(session, "go").pending[0].id)
    with pytest.raises(BusyError, match="resume"):
        drive(agent.run, session, "Any news?")
    assert (agent.resume(session).status, ledger.lines) == ("completed", ["paid"])


def test_a_worker_goes_on_though_the_approver_was_killed_midway(store, session, ledger):
    agent = approving(ledger)
    (pending,) = agent.run(session, "go").pending
    store.worker(agent).run(until_idle=True)
    before = session.info().position

    def approve():
        sys.setprofile(lambda frame, *_: frame.f_code.co_name == "wake_callers" and die())
        session.approve(pending.id)

    killed(approve)
    assert (session.pending(), session.info().position) == ([], before)
    store.worker(agent).run(until_idle=True)
    assert (session.in_flight(), ledger.lines) == (None, ["paid"])


def test_a_result_given_for_a_waiting_sub_agent_closes_it(store, session, ledger):
    agent = approving(ledger)
    agent.run(session, "go")
    session.resolve(session.in_flight().calls[0].id, "done by hand")
    assert session.pending() == []
    store.worker(agent).run(until_idle=True)
    assert ([each.text for each in results(session)], ledger.lines) == (["done by hand"], [])
    assert {each.status for each in store.sessions()} == {"idle"}


class Answer(BaseModel):
    answer: str
    reasoning: str = Field(exclude=True)


@dataclass
class Tag:
    name: str

    def __post_init__(self):
        self.name = f"#{self.name}"


@pytest.mark.parametrize(
    ("output", "given", "shown"),
    [
        (Answer, {"answer": "a", "reasoning": "b"}, '{"answer":"a"}'),
        (Tag, {"name": "x"}, '{"name":"#x"}'),
        (int | None, {"value": None}, "null"),
    ],
)
def test_typed_output_reaches_the_parent_though_it_would_not_come_back(
    session, output, given, shown
):
    agent = above(Agent(script(call("final_result", **given)), output=output))
    assert (agent.run(session, "go").text, results(session)[0].text) == ("done", shown)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("way", ["run", "resume"])
def test_an_agent_that_lacks_the_sub_agent_closes_it_and_keeps_the_doubt(
    store, session, ledger, way, depth
):
    pay = tool(name="pay")(lambda: ledger.add("paid") or die())
    agent = above(Agent(at_each_prompt("pay"), tools=[pay]), depth)
    killed(lambda: agent.run(session, "go"))
    other = Agent(lambda request: "Hello.")
    assert (other.run(session, "Hi") if way == "run" else other.resume(session)).text == "Hello."
    assert {each.status for each in store.sessions()} == {"idle"}
    assert [each.reason for each in agent.run(session, "again").pending] == ["unknown_outcome"]
    assert ledger.lines == ["paid"]


def test_a_budget_that_stops_one_sub_agent_lets_anothers_tool_finish(store, ledger):
    has_begun = threading.Event()

    async def pay(who: str) -> str:
        if who == "slow":
            has_begun.set()
            await asyncio.sleep(0.5)
        else:
            await asyncio.to_thread(has_begun.wait, 60)
        return ledger.add(who)

    def model(request):
        last = request.messages[-1]
        return priced(call("pay", who=last.text) if last.role == "user" else say("done"))

    both = priced(calls(call("clerk", prompt="quick"), call("clerk", prompt="slow")))
    agent = Agent(script(both, say("done")), tools=[Agent(model, tools=[pay]).as_tool("clerk")])

    @perdure.workflow
    def job() -> str:
        return agent.run(None, "go").text

    with pytest.raises(perdure.RunFailedError):
        store.run(job, budget=perdure.Budget(tokens=300))
    assert ledger.lines == ["quick", "slow"]


def test_an_exit_inside_a_sub_agent_starts_nothing_more(session, ledger):
    clerk = Agent(once_then_done("leave"), tools=[tool(name="leave")(lambda: sys.exit())])
    gate = threading.Event()
    send = tool(name="send")(lambda n: gate.wait(3) or ledger.add(n))
    reply = calls(call("clerk", prompt="Go."), call("send", n=1), call("send", n=2))
    agent = Agent(script(reply), tools=[clerk.as_tool("clerk"), send], max_parallel_tools=2)
    with pytest.raises(SystemExit):
        agent.run(session, "go")
    assert ([each.reason for each in session.in_flight().calls], ledger.lines) == (
        ["started", "started", "ready"],
        [],
    )
    gate.set()


def test_closing_a_sub_agent_reports_its_own_run(store, session, ledger):
    agent = approving(ledger)
    child = store.session(agent.run(session, "go").pending[0].session_id)
    child.abort()
    Agent(lambda request: "Unrelated.").run(child, "Something else.")
    session.abort()
    agent.resume(session)
    assert [each.text for each in results(session)] == ["The sub-agent aborted."]
