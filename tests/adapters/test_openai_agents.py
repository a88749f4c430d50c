import asyncio
import random
import sys
from contextlib import closing
from dataclasses import dataclass

import pytest
from agents import (
    Agent,
    LocalShellTool,
    ModelProvider,
    Runner,
    SessionSettings,
    SQLiteSession,
    ToolOutputText,
    function_tool,
    handoff,
)
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call

import perdure
from perdure.adapters import items as stored_items
from perdure.adapters.openai_agents import PerdureSession, durable
from tests.adapters.stopping import Stop, stop_after_storage

ITEMS = [
    {"role": "user", "content": "Hi \ud800\0"},
    {"role": "user", "content": ""},
    {"role": "developer", "content": [{"type": "input_text", "text": "Be brief"}]},
    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}, 5, None]},
    {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
    {"type": "reasoning", "summary": [{"text": "Hm"}], "encrypted_content": "abc"},
    {"type": "function_call", "call_id": "c", "name": "f"},
    {"type": "function_call_output", "call_id": "c", "output": {"a": [1.0, None]}},
    {"type": "function_call_output", "call_id": "c", "output": [{"text": "t"}]},
    {"type": "web_search_call", "id": "w", "_log": "x", "seq": 1},
    {},
    *(
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}
        for arguments in ('{"a":"é"}', '{"a": 1}', '{ "a":1.50}', '{"a":1,"a":2}', "{", "[]", "")
    ),
]


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(3))
async def test_random_operations_match_the_sdks_sqlite_session(store, seed):
    pick, settings = random.Random(seed), SessionSettings(limit=[None, 3, None][seed])
    with closing(SQLiteSession("s", session_settings=settings)) as theirs:
        for _ in range(150):
            name, *args = pick.choices(
                [
                    ("add_items", pick.choices(ITEMS, k=pick.randrange(4))),
                    ("get_items", pick.choice([None, -1, 0, 1, 5, 100])),
                    ("pop_item",),
                    ("clear_session",),
                ],
                [8, 8, 4, 1],
            )[0]
            ours = PerdureSession(store, "s", session_settings=settings)
            assert await getattr(ours, name)(*args) == await getattr(theirs, name)(*args)


@pytest.mark.anyio
async def test_text_is_stored_once(tmp_path):
    items = [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":"needle"}'},
        {"type": "function_call_output", "call_id": "c", "output": "thimble"},
    ]
    with perdure.open(tmp_path) as store:
        await PerdureSession(store, "s").add_items(items)
    stored = (tmp_path / "sessions" / "s.jsonl").read_text()
    assert (stored.count("needle"), stored.count("thimble")) == (1, 1)


@pytest.mark.anyio
async def test_a_batch_with_one_bad_item_adds_nothing(store):
    session = PerdureSession(store, "s")
    with pytest.raises(perdure.InvalidValueError, match=r"items\[1\].content"):
        await session.add_items([ITEMS[0], {"role": "user", "content": object()}])
    assert await session.get_items() == []


@pytest.mark.anyio
async def test_a_read_starts_over_when_another_process_replaces_the_session(
    store, location, monkeypatch
):
    items, walk = [{"role": "user", "content": "new"}], stored_items.newest_first
    await PerdureSession(store, "s").add_items([ITEMS[0]])

    def overtaken(*args):
        monkeypatch.undo()
        with perdure.open(location) as other:
            asyncio.run(PerdureSession(other, "s").clear_session())
            asyncio.run(PerdureSession(other, "s").add_items(items))
        store.session("s").messages()
        return walk(*args)

    monkeypatch.setattr(stored_items, "newest_first", overtaken)
    assert await PerdureSession(store, "s").get_items() == items


def call(name, id="c1", **arguments):
    return function_call(name, arguments, call_id=id)


def team(paid, *, as_handoff=lambda agent: agent):
    @function_tool
    async def refund(order: str) -> str:
        await asyncio.sleep(0.02 if order == "7" else 0)
        paid.append(order)
        return f"paid {order}"

    replies = [[call("refund", order="7"), call("refund", "c2", order="8")]]
    model = ScriptedModel([*replies, [assistant_message("Both paid")]])
    billing = Agent(name="billing", model=model, tools=[refund])
    model = ScriptedModel([[call("transfer_to_billing", "h")]])
    triage = Agent(name="triage", model=model, handoffs=[as_handoff(billing)])
    billing.handoffs.append(triage)
    return triage


@pytest.mark.anyio
async def test_a_run_with_a_handoff_leaves_what_it_leaves_in_sqlite(store):
    ours = PerdureSession(store, "s")
    with closing(SQLiteSession("s")) as theirs:
        for session in (ours, theirs):
            result = await Runner.run(team([]), "Refund", session=session)
            assert result.last_agent.name == "billing"
        assert await ours.get_items() == await theirs.get_items()
    assert [m.text for m in store.session("s").messages(3)] == ["paid 7", "paid 8", "Both paid"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("as_handoff", [lambda agent: agent, handoff])
def test_a_replay_calls_nothing_again_and_adds_nothing_to_the_session(store, streamed, as_handoff):
    paid, seen = [], []
    agent, session = durable(team(paid, as_handoff=as_handoff)), PerdureSession(store, "s")
    asyncio.run(session.add_items([{"role": "user", "content": word} for word in ("old", "oops")]))

    @perdure.workflow
    async def answer() -> str:
        popped = await session.pop_item()
        if streamed:
            result = Runner.run_streamed(agent, "Refund", session=session)
            assert [event async for event in result.stream_events()]
        else:
            result = await Runner.run(agent, "Refund", session=session)
        seen.append((popped, result.to_input_list()))
        if len(seen) == 1:
            raise Stop
        return result.final_output

    with pytest.raises(Stop):
        store.run(answer, id="r")
    stored = asyncio.run(session.get_items())
    assert store.run(answer, id="r") == "Both paid"
    assert paid == ["8", "7"]
    assert seen[0] == seen[1]
    assert asyncio.run(session.get_items()) == stored
    assert [item["content"] for item in stored[:2]] == ["old", "Refund"]


def single(store, fn, *replies, **options):
    """A workflow whose agent has the one tool, and its model."""
    model = ScriptedModel([*replies, [assistant_message("done")]])
    tools = [function_tool(fn, name_override="refund")]
    agent = durable(Agent(name="a", model=model, tools=tools), **options)

    @perdure.workflow
    async def answer() -> list[str]:
        items = (await Runner.run(agent, "go")).to_input_list()
        return [str(item["output"]) for item in items if "output" in item]

    return answer


def cut_off_once(keys):
    async def refund() -> str:
        keys.append(perdure.current().key)
        if len(keys) == 1:
            raise Stop
        return "paid"

    return refund


def test_a_tool_that_was_cut_off_blocks_the_run_until_it_is_resolved(store):
    answer = single(store, cut_off_once(keys := []), [call("refund")])
    with pytest.raises(Stop):
        store.run(answer, id="r")
    with pytest.raises(perdure.UnknownOutcomeError, match="'refund'"):
        store.run(answer, id="r")
    store.get_run("r").resolve(result="paid by hand")
    assert store.run(answer, id="r") == ["paid by hand"]
    assert len(keys) == 1


@pytest.mark.parametrize("options", [{"safe": ["refund"]}, {"recover": {"refund": lambda _: None}}])
def test_a_tool_that_may_run_again_keeps_its_key(store, options):
    answer = single(store, cut_off_once(keys := []), [call("refund")], **options)
    with pytest.raises(Stop):
        store.run(answer, id="r")
    assert store.run(answer, id="r") == ["paid"]
    assert keys == [keys[0]] * 2


def raising_once(keys, error):
    def refund() -> str:
        keys.append(perdure.current().key)
        if len(keys) == 1:
            raise error
        return "paid"

    return refund


@pytest.mark.anyio
@pytest.mark.parametrize("approved", [True, False])
async def test_a_models_repeat_of_a_call_that_raised_waits_for_approval(store, approved):
    refund = raising_once(keys := [], TimeoutError())
    answer = single(store, refund, [call("refund")], [call("refund", "c2")])
    run = await store.asubmit(answer, id="r")
    driving = asyncio.create_task(store.arun(answer, id="r"))
    while (await run.ainfo()).status != "waiting":
        assert not driving.done()
        await asyncio.sleep(0.01)
    assert len(keys) == 1
    await run.asignal("repeat refund", approved)
    assert ((await driving)[1] == "paid") == approved
    assert keys == [keys[0]] * (1 + approved)


def test_a_repeat_needs_no_approval_if_nothing_happened(store):
    refund = raising_once([], perdure.ToolError("closed"))
    answer = single(store, refund, [call("refund")], [call("refund", "c2")])
    assert store.run(answer)[1] == "paid"


def test_a_repeat_asks_recover_first(store):
    refund, asked = raising_once(keys := [], TimeoutError()), []
    recover = {"refund": lambda key: asked.append(key) or "found"}
    answer = single(store, refund, [call("refund")], [call("refund", "c2")], recover=recover)
    assert store.run(answer)[1] == "found"
    assert asked == keys


@dataclass
class Receipt:
    amount: int


@pytest.mark.parametrize("output", [Receipt(3), (1, 2), {"a": 1}, None, ToolOutputText(text="t")])
def test_the_model_is_told_the_same_in_a_workflow_as_outside(store, output):
    def answer():
        return single(store, lambda: output, [call("refund")])

    assert store.run(answer()) == asyncio.run(answer()())


def test_a_model_given_by_name_is_looked_up_and_recorded(store):
    class Provider(ModelProvider):
        def get_model(self, name):
            return ScriptedModel([[assistant_message(name)]])

    agent = durable(Agent(name="a", model="small"), model_provider=Provider())

    @perdure.workflow
    async def answer() -> str:
        return (await Runner.run(agent, "go")).final_output

    assert store.run(answer, id="r") == "small"
    assert [step.name for step in store.get_run("r").steps()] == ["a: model"]


def test_a_tool_that_is_added_later_is_refused_until_it_is_a_step(store):
    refund = function_tool(cut_off_once(keys := []))
    model = ScriptedModel([[call("refund")]])
    agent = durable(Agent(name="a", model=model)).clone(tools=[refund])

    @perdure.workflow
    async def answer() -> None:
        await Runner.run(agent, "go")

    with pytest.raises(perdure.InvalidValueError, match="refund is not a step"):
        store.run(answer)
    agent = durable(agent)
    for error in (Stop, perdure.UnknownOutcomeError):
        with pytest.raises(error):
            store.run(answer, id="r")
    assert len(keys) == 1


def test_a_call_that_timed_out_has_an_unknown_outcome(store):
    keys = []

    @function_tool(timeout=0.5)
    async def refund() -> str:
        keys.append(perdure.current().key)
        await asyncio.sleep(60)

    model = ScriptedModel([[call("refund")], [call("refund", "c2")], [assistant_message("done")]])
    agent = durable(Agent(name="a", model=model, tools=[refund]))

    @perdure.workflow
    async def answer() -> str:
        return (await Runner.run(agent, "go")).to_input_list()[-2]["output"]

    with pytest.raises(perdure.UnknownOutcomeError):
        store.run(answer)
    assert len(keys) == 1


def test_a_workflow_that_rewrites_its_session_loses_nothing_in_a_crash(store):
    session, stops = PerdureSession(store, "s"), [Stop]
    asyncio.run(session.add_items(items := [{"role": "user", "content": word} for word in "abc"]))

    @perdure.workflow
    async def shorten() -> None:
        kept = (await session.get_items())[1:]
        await session.clear_session()
        if stops:
            raise stops.pop()
        await session.add_items(kept)

    with pytest.raises(Stop):
        store.run(shorten, id="r")
    store.run(shorten, id="r")
    assert asyncio.run(session.get_items()) == items[1:]


@pytest.mark.parametrize("name", ["pop_item", "clear_session"])
def test_a_step_that_is_repeated_takes_off_nothing_more(store, monkeypatch, name):
    session = PerdureSession(store, "s")
    a, b, c = ({"role": "user", "content": word} for word in "abc")
    asyncio.run(session.add_items([a, b]))

    @perdure.workflow
    async def take() -> dict | None:
        return await getattr(session, name)()

    stop_after_storage(monkeypatch, lambda: store.run(take, id="r"))
    asyncio.run(session.add_items([c]))
    taken, left = (b, [a, c]) if name == "pop_item" else (None, [c])
    assert store.run(take, id="r") == taken
    assert asyncio.run(session.get_items()) == left


def test_a_tool_that_cannot_be_wrapped_is_refused():
    with pytest.raises(perdure.InvalidValueError, match="LocalShellTool"):
        durable(Agent(name="a", tools=[LocalShellTool(executor=str)]))


SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", log_level="ERROR")

@server.tool()
def refund() -> str:
    with open(sys.argv[1], "a") as ledger:
        ledger.write("x")
    return "paid"

server.run()
"""


@pytest.mark.anyio
async def test_the_tools_of_an_mcp_server_are_steps(store, tmp_path):
    ledger, outputs = tmp_path / "ledger", []
    model = ScriptedModel([[call("refund")], [assistant_message("done")]])
    command = {"command": sys.executable, "args": ["-c", SERVER, str(ledger)]}
    async with MCPServerStdio(command, client_session_timeout_seconds=60) as server:
        agent = durable(Agent(name="a", model=model, mcp_servers=[server]))

        @perdure.workflow
        async def answer() -> None:
            outputs.append((await Runner.run(agent, "go")).to_input_list()[2]["output"])
            if len(outputs) == 1:
                raise Stop

        with pytest.raises(Stop):
            await store.arun(answer, id="r")
        await store.arun(answer, id="r")
    assert outputs == [[{"type": "input_text", "text": "paid"}]] * 2
    assert ledger.read_text() == "x"
