"""What a replay makes of handoffs, approvals, agents within agents and typed outputs."""

import asyncio
from dataclasses import dataclass
from typing import Any

import pytest
from agents import Agent, AgentOutputSchema, Runner, RunState, Usage, function_tool, handoff
from agents.testing import ScriptedModel, assistant_message, function_call

import perdure
from perdure.adapters.openai_agents import durable
from tests.adapters.stopping import Stop, replayed

DONE = [assistant_message("done")]


def call(name, id="c1", **arguments):
    return [function_call(name, arguments, call_id=id)]


def agent(name, *replies, **options):
    return Agent(name=name, model=ScriptedModel(list(replies)), **options)


def paying(keys, **options):
    @function_tool(**options)
    def pay(amount: int) -> str:
        keys.append(perdure.current().key)
        return "paid"

    return pay


async def approving(first, *, as_json=True):
    state = (await Runner.run(first, "go")).to_state()
    if as_json:
        state = await RunState.from_json(first, state.to_json())
    (interruption,) = state.get_interruptions()
    state.approve(interruption)
    return (await Runner.run(first, state)).final_output


def test_a_state_that_is_restored_after_a_handoff_goes_on_in_steps(store):
    pay = paying(keys := [], needs_approval=True)
    billing = agent("billing", call("pay", amount=1), DONE, tools=[pay])
    triage = durable(agent("triage", call("transfer_to_billing", "h"), handoffs=[handoff(billing)]))
    assert replayed(store, lambda: approving(triage)) == "done"
    assert len(keys) == 1


def boss_of(clerk, *calls, **options):
    replies = [call("clerk", id, input="go") for id in calls or ["s1"]]
    return durable(agent("boss", *replies, DONE, tools=[clerk.as_tool("clerk", "Pays", **options)]))


async def output_of(first):
    return (await Runner.run(first, "go")).final_output


@pytest.mark.parametrize("options", [{}, {"on_stream": lambda event: None}])
def test_each_call_of_an_agent_that_is_a_tool_has_its_own_key(store, options):
    calls = call("pay", amount=1) + call("pay", "c2", amount=2), call("pay", "c3", amount=1)
    boss = boss_of(durable(agent("clerk", *calls, DONE, tools=[paying(keys := [])])), **options)
    assert replayed(store, lambda: output_of(boss)) == "done"
    assert len(keys) == len(set(keys)) == 3


@pytest.mark.parametrize("as_json", [False, True])
def test_an_approval_within_an_agent_that_is_a_tool_is_replayed(store, as_json):
    pay = paying(keys := [], needs_approval=True)
    boss = boss_of(durable(agent("clerk", call("pay", amount=1), DONE, tools=[pay])))
    assert replayed(store, lambda: approving(boss, as_json=as_json)) == "done"
    assert len(keys) == 1


def test_an_agent_that_is_a_tool_must_be_durable():
    with pytest.raises(perdure.InvalidValueError, match=r"durable\(agent\).as_tool"):
        boss_of(agent("clerk"))


def test_a_repeat_of_an_agent_that_failed_midway_waits_for_approval(store):
    calls = call("pay", amount=1), call("pay", "c2", amount=1)
    clerk = durable(agent("clerk", *calls, tools=[paying(keys := [])]))
    boss = boss_of(clerk, "s1", "s2", max_turns=1)

    @perdure.workflow
    async def answer() -> str:
        return await output_of(boss)

    run = store.submit(answer)
    store.worker(answer).run(until_idle=True)
    assert run.status == "waiting"
    run.signal("repeat clerk", False)
    assert store.run(answer, id=run.id) == "done"
    assert len(keys) == 1


def test_the_calls_of_an_agent_within_a_step_have_keys_that_outlast_a_crash(store):
    keys, stops = [], [Stop]

    @perdure.step(replay="safe")
    async def delegate() -> None:
        calls = [call("pay", f"c{len(keys) + n}", amount=1) for n in range(2)]
        await output_of(durable(agent("clerk", *calls, DONE, tools=[paying(keys)])))
        if stops:
            raise stops.pop()

    @perdure.workflow
    async def answer() -> None:
        await delegate()

    with pytest.raises(Stop):
        store.run(answer, id="r")
    store.run(answer, id="r")
    assert keys[0] != keys[1]
    assert keys[:2] == keys[2:]


@dataclass
class Receipt:
    amount: int


@pytest.mark.parametrize(
    ("returns", "output_type"),
    [
        (Receipt, AgentOutputSchema(Any, strict_json_schema=False)),
        (Any, Receipt),
        (Any, AgentOutputSchema(Receipt)),
    ],
)
def test_a_tools_output_that_ends_the_run_keeps_its_type(store, returns, output_type):
    @function_tool
    def pay(amount: int) -> returns:
        return Receipt(amount)

    options = {"output_type": output_type, "tool_use_behavior": "stop_on_first_tool"}
    clerk = durable(agent("clerk", call("pay", amount=1), tools=[pay], **options))
    assert replayed(store, lambda: output_of(clerk)) == Receipt(1)


@pytest.mark.parametrize("approved", [False, True])
def test_run_sync_is_refused_before_any_effect(store, approved):
    pay = paying(keys := [], needs_approval=approved)
    clerk, start = durable(agent("clerk", call("pay", amount=1), DONE, tools=[pay])), "go"
    if approved:
        start = asyncio.run(Runner.run(clerk, "go")).to_state()
        start.approve(*start.get_interruptions())

    @perdure.workflow
    def answer() -> None:
        try:
            Runner.run_sync(clerk, start)
        finally:  # the SDK leaves its loop open
            asyncio.get_event_loop().close()
            asyncio.set_event_loop(None)

    with pytest.raises(perdure.PerdureError, match="run_sync"):
        store.run(answer)
    assert keys == []


@pytest.mark.parametrize("streamed", [False, True])
def test_a_budget_stops_an_agent_that_a_tool_runs(store, streamed):
    replies = [call("pay", f"c{n}", amount=n) for n in range(5)]
    model = ScriptedModel([*replies, DONE], default_usage=Usage(requests=1, total_tokens=100))
    clerk = durable(Agent(name="clerk", model=model, tools=[paying(keys := [])]))

    @function_tool
    async def delegate() -> None:
        if streamed:
            assert [event async for event in Runner.run_streamed(clerk, "go").stream_events()]
        else:
            await Runner.run(clerk, "go")

    @perdure.workflow
    async def answer() -> str:
        return await output_of(durable(agent("boss", call("delegate"), DONE, tools=[delegate])))

    with pytest.raises(perdure.RunFailedError, match="used 200 tokens"):
        store.run(answer, id="r", budget=perdure.Budget(tokens=200))
    assert len(keys) == 2
    with pytest.raises(perdure.UnknownOutcomeError, match="'delegate'"):
        store.run(answer, id="r", budget=perdure.Budget(tokens=10_000))


def test_a_step_in_a_handoffs_callback_runs_once(store):
    paged = []

    @perdure.step
    async def page_billing() -> None:
        paged.append("billing")

    to_billing = handoff(agent("billing", DONE), on_handoff=lambda ctx: page_billing())
    triage = durable(agent("triage", call("transfer_to_billing"), handoffs=[to_billing]))
    assert replayed(store, lambda: output_of(triage)) == "done"
    assert paged == ["billing"]
