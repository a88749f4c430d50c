import asyncio
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    Tool,
    ToolCallPart,
    ToolReturnPart,
    UserError,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.external_events import wait_for_external_event
from pydantic_ai.models.function import FunctionModel

import perdure
from perdure.adapters.pydantic_ai import PerdureConversationStore, PerdureDurability
from perdure.ids import new_id
from perdure.workflows.fold import RUNS
from tests.adapters.stopping import Stop, stop_after_storage


class Engine:
    """Recovers a run from a copy of its log that ends before the run did."""

    name = "perdure"

    def __init__(self, store):
        self.store, self.workflows = store, {}

    def durability(self):
        return PerdureDurability()

    async def run(self, agent, prompt):
        @perdure.workflow
        async def converse() -> str:
            return (await agent.run(prompt)).output

        return await self.drive(converse, new_id())

    async def recover(self, run, *, after=None):
        view, kept, units = self.store.log.journal(RUNS, run.id).read(), [], 0
        for record in view.records():
            if units == after or record.get("status") in ("completed", "failed"):
                break
            kept.append(record)
            units += record.get("kind") == "step" and record["state"] == "completed"
        self.store.log.journal(RUNS, id := new_id()).create(view.header, kept)
        return await self.drive(self.workflows[run.id], id)

    async def drive(self, workflow, id):
        self.workflows[id] = workflow
        try:
            output = await self.store.arun(workflow, id=id)
        except Exception as error:
            output = error
        steps = self.store.get_run(id).steps()
        units, failed = ([s.name for s in steps if s.state == x] for x in ("completed", "failed"))
        return EngineRun(id, output, units, failed=failed)


class TestDurableEngine(DurableEngineSuite):
    @pytest.fixture
    def engine(self, store):
        return Engine(store)


def agent_with(tool, *calls, **options):
    def model(messages, _):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(tool.__name__, each) for each in calls or [{}]])
        return ModelResponse([TextPart(" ".join(str(part.content) for part in messages[-1].parts))])

    durability = PerdureDurability(**options)
    return Agent(FunctionModel(model), name="a", tools=[tool], capabilities=[durability])


def workflow_of(agent):
    @perdure.workflow
    async def answer() -> str:
        return (await agent.run("go")).output

    return answer


@pytest.mark.parametrize("can_recover", [True, False])
def test_a_call_that_timed_out_is_not_simply_repeated(store, can_recover):
    keys, stops = [], [Stop]

    async def refund() -> str:
        keys.append(perdure.current().key)
        await asyncio.sleep(60)

    def model(messages, _):
        if len(messages) == 3 and stops:
            raise stops.pop()
        if len(messages) < 5:
            return ModelResponse([ToolCallPart("refund", {})])
        return ModelResponse([TextPart(messages[-1].parts[0].content)])

    durability = PerdureDurability(recover={"refund": str} if can_recover else None)
    tools = [Tool(refund, timeout=0.05)]
    answer = workflow_of(
        Agent(FunctionModel(model), name="a", tools=tools, capabilities=[durability])
    )
    with pytest.raises(Stop):
        store.run(answer, id="r")
    store.get_run("r").signal("repeat refund", False)
    assert (keys[0] if can_recover else "was not repeated") in store.run(answer, id="r")
    assert len(keys) == 1


@pytest.mark.parametrize("deletes", [True, False])
def test_a_change_of_a_conversation_can_be_repeated(store, monkeypatch, deletes):
    conversations = PerdureConversationStore(store)
    messages = [ModelRequest([UserPromptPart("Hi")])]
    asyncio.run(conversations.save(Conversation(conversation_id="c", messages=messages)))
    options = {"expected_revision": asyncio.run(conversations.read_record("c")).revision}

    @perdure.workflow
    async def change() -> None:
        if deletes:
            await conversations.delete_record("c", **options)
        else:
            await conversations.write_details(
                "c", {"title": "New"}, expected={"title": None}, **options
            )

    stop_after_storage(monkeypatch, lambda: store.run(change, id="r"))
    store.run(change, id="r")
    titles = [record.title for record in asyncio.run(conversations.read_records())]
    assert titles == ([] if deletes else ["New"])


def test_of_parallel_tools_only_the_one_that_was_cut_off_is_in_doubt(store):
    ran = []

    async def refund(order: int) -> str:
        ran.append(order)
        if order == 1:
            await asyncio.sleep(0.3)
            raise Stop
        return f"paid {order}"

    answer = workflow_of(agent_with(refund, {"order": 1}, {"order": 2}))
    with pytest.raises(Stop):
        store.run(answer, id="r")
    with pytest.raises(perdure.UnknownOutcomeError, match="'refund'"):
        store.run(answer, id="r")
    store.get_run("r").resolve(result="by hand")
    assert store.run(answer, id="r") == "by hand paid 2"
    assert sorted(ran) == [1, 2]


def test_a_safe_tool_runs_again_with_its_key(store):
    keys = []

    def look_up() -> str:
        keys.append(perdure.current().key)
        raise Stop if len(keys) == 1 else ModelRetry("try later")

    answer = workflow_of(agent_with(look_up, safe=["look_up"]))
    with pytest.raises(Stop):
        store.run(answer, id="r")
    assert store.run(answer, id="r") == "try later"
    assert keys == [keys[0]] * 2


def test_a_budget_counts_the_models_tokens(store):
    answer = workflow_of(agent_with(lambda: "x"))
    with pytest.raises(perdure.RunFailedError, match="token"):
        store.run(answer, budget=perdure.Budget(tokens=1))


def test_a_resume_token_is_a_signal(store):
    answers = []

    class Asks(AbstractCapability):
        async def before_run(self, ctx):
            async def ask(token):
                await store.get_run("r").asignal(token, "yes")

            answers.append(await wait_for_external_event("approval", ask=ask))

    model = FunctionModel(lambda *_: ModelResponse([TextPart("done")]))
    agent = Agent(model, name="a", capabilities=[Asks(), PerdureDurability()])
    assert store.run(workflow_of(agent), id="r") == "done"
    assert answers == ["yes"]


def test_a_replay_saves_no_turn_twice_and_goes_on_saving(store):
    agent, conversations, stops = agent_with(lambda: "x"), PerdureConversationStore(store), [Stop]

    @perdure.workflow
    async def chat() -> None:
        conversation = await conversations.load("c") or Conversation(conversation_id="c")
        await conversations.save(result := await agent.run("one", conversation=conversation))
        if stops:
            raise stops.pop()
        await conversations.save(await agent.run("two", conversation=result.conversation))

    with pytest.raises(Stop):
        store.run(chat, id="r")
    store.run(chat, id="r")
    assert [m.text for m in store.session("c").messages()] == ["one", "", "x", "x", "two", "two"]


AT = {"timestamp": datetime(2026, 1, 2, tzinfo=UTC)}
MESSAGES = [
    ModelRequest([SystemPromptPart("Be brief", **AT), UserPromptPart("Hi \0", **AT)]),
    ModelRequest([UserPromptPart(["See", BinaryContent(b"\xff", media_type="audio/wav")], **AT)]),
    ModelRequest([]),
    ModelResponse(
        [
            ThinkingPart("Hm", signature="s"),
            ToolCallPart("f", {"a": 1}, "c1"),
            ToolCallPart("f", '{"a":  2}', "c2"),
            ToolCallPart("f", None, "c3"),
        ],
        **AT,
    ),
    ModelRequest(
        [
            ToolReturnPart("f", {"b": [1.5, None]}, "c1", **AT),
            ToolReturnPart("f", None, "c2", **AT),
            ToolReturnPart("f", "Again", "c3", outcome="retried", **AT),
        ]
    ),
    ModelResponse([TextPart("Done")], model_name="m", **AT),
]


async def operate(conversations, pick):
    """One random operation, and what can be seen of it apart from ids and times."""
    id, other = pick.choices("abcd", k=2)
    scope, at = pick.choice([None, None, None, "x", "y"]), pick.randrange(4)
    added, limit = pick.choices(MESSAGES, k=pick.randrange(3)), pick.choice([None, None, 0, 2])
    loaded = await conversations.load(id, limit=limit) or Conversation(conversation_id=id)
    revision = pick.choice([loaded.revision] * 6 + ["stale"])
    record = await conversations.read_record(id)
    match pick.choice(["save"] * 4 + ["rewrite", "branch", "back", "fork", "update", "delete"]):
        case "save":
            loaded.messages.extend(added)
            loaded.revision = revision
            return [entry.message for entry in await conversations.save(loaded, scope=scope)]
        case "rewrite":
            messages = loaded.messages[:at] + added
            await conversations.save(
                Conversation(messages=messages, conversation_id=id, revision=revision)
            )
        case "branch":
            return (await conversations.branch(id, at=at, expected_revision=revision)).messages
        case "back" if record and record.branches:
            tip = record.branches[0]
            await conversations.branch(id, from_entry=tip, expected_revision=revision)
        case "fork":
            return (await conversations.fork(id, at=at, new_conversation_id=other)).messages
        case "update":
            expected = {"expected_title": None} if at % 2 else {"metadata": {"n": at}}
            return (await conversations.update(id, title=other, **expected)).title
        case "delete":
            await conversations.delete(id, scope=scope)
    return None


async def contents(conversations, **query):
    return [
        (
            (each.conversation_id, each.scope, each.title, each.metadata, each.forked_from),
            [
                [entry.message for entry in await conversations.read_history(tip)]
                for tip in (each.head_id, *each.branches)
            ],
        )
        for each in await conversations.list_conversations(**query)
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(3))
async def test_random_operations_match_the_in_memory_store(store, seed):
    theirs = InMemoryConversationStore()
    for step in range(80):
        seen = []
        for each in (PerdureConversationStore(store), theirs):
            try:
                outcome = await operate(each, random.Random(f"{seed}/{step}"))
            except UserError as error:
                outcome = type(error)
            query = [{}, {"limit": 2}, {"scope": "x"}][step % 3]
            seen.append((outcome, await contents(each, **query)))
        assert seen[0] == seen[1], step


@pytest.mark.anyio
async def test_a_fork_keeps_its_entries_ids_after_its_source_is_deleted(store):
    first = PerdureConversationStore(store)
    entries = await first.save(Conversation(messages=list(MESSAGES), conversation_id="a"))
    await first.fork("a", at=5, new_conversation_id="b")
    await first.delete("a")

    assert await PerdureConversationStore(store).read_entry(entries[4].id) == entries[4]
    with pytest.raises(LookupError):
        await first.read_entry(entries[5].id)
    assert [(m.role, m.text) for m in store.session("b").messages(3)] == [
        ("toolResult", '{"b":[1.5,null]}'),
        ("toolResult", ""),
        ("toolResult", "Again"),
    ]


@pytest.mark.anyio
async def test_of_writers_that_race_one_wins(store, location):
    await PerdureConversationStore(store).save(start := Conversation(conversation_id="a"))

    async def save(message):
        async with perdure.open(location) as own:
            await PerdureConversationStore(own).save(replace(start, messages=[message]))

    outcomes = await asyncio.gather(*map(save, MESSAGES), return_exceptions=True)
    assert sum(isinstance(each, ConversationConflict) for each in outcomes) == len(MESSAGES) - 1
    loaded = await PerdureConversationStore(store).load("a")
    assert loaded.messages == [MESSAGES[outcomes.index(None)]]


@pytest.mark.anyio
async def test_a_copy_of_the_whole_session_is_a_conversation_of_its_own(store):
    conversations = PerdureConversationStore(store)
    await conversations.save(Conversation(messages=list(MESSAGES), conversation_id="a"))
    store.session("a").fork("b", tree=True)
    copy = await conversations.load("b")
    assert (copy.conversation_id, copy.messages) == ("b", MESSAGES)
