"""What a replay makes of handoffs, approvals, agents within agents and typed outputs."""

import pytest
from agents import Agent, Runner, RunState, function_tool, handoff
from agents.testing import ScriptedModel, assistant_message, function_call

import perdure
from perdure.adapters.openai_agents import durable
from tests.adapters.stopping import Stop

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


def replayed(store, work):
    """What `work` gives in a workflow, which must be what it gives in a replay."""
    seen = []

    @perdure.workflow
    async def twice() -> None:
        seen.append(await work())
        if len(seen) == 1:
            raise Stop

    with pytest.raises(Stop):
        store.run(twice, id="r")
    store.run(twice, id="r")
    assert seen[0] == seen[1]
    return seen[0]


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
