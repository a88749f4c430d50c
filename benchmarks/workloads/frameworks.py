"""Each framework's loop. `kept` is where it stores: "perdure", its "own" store, or "memory"."""

import asyncio
from contextlib import ExitStack, closing

import perdure
from benchmarks import inputs, peers


def langgraph(trial, n, kept, channel):
    from langgraph.checkpoint.memory import InMemorySaver

    from perdure.adapters.langgraph import PerdureSaver

    results = inputs.texts(n)
    with ExitStack() as stack:
        saver = {
            "perdure": lambda: PerdureSaver(stack.enter_context(trial.new_store())),
            "own": lambda: stack.enter_context(peers.checkpointer(trial)),
            "memory": InMemorySaver,
        }[kept]()
        graph = peers.graph(channel, results).compile(saver)
        with trial.timed(n):
            graph.invoke({"messages": [("user", "Go.")]}, peers.THREAD, durability="sync")
        history = graph.get_state(peers.THREAD).values["messages"]
    assert [message.content for message in history[2::2]] == results
    trial.weigh(n)


def _drive(trial, store, converse, n, in_workflow):
    async def timed():
        with trial.timed(n):
            await (store.arun(perdure.workflow(converse)) if in_workflow else converse())

    asyncio.run(timed())


def openai_agents(trial, n, kept, in_workflow=False):
    import agents
    from agents.testing import assistant_message, function_call

    from perdure.adapters.openai_agents import PerdureSession, durable

    results, turns = inputs.texts(n), iter(range(n))

    class Model(agents.Model):  # the SDK's scripted model would add the cost of copying its input
        stream_response = None

        async def get_response(self, *_, **__):
            if (turn := next(turns, None)) is None:
                item = assistant_message("Done.")
            else:
                item = function_call("work", {"turn": turn}, call_id=f"call{turn}")
            return agents.ModelResponse([item], agents.Usage(), None)

    @agents.function_tool
    async def work(turn: int) -> str:
        return results[turn]

    async def converse() -> None:
        await agents.Runner.run(agent, "Go.", session=session, max_turns=n + 1)

    agent = agents.Agent(name="worker", model=Model(), tools=[work])
    agent = durable(agent) if in_workflow else agent
    own = agents.SQLiteSession("chat", trial.file if kept == "own" else ":memory:")
    with trial.new_store() as store, closing(own):
        session = PerdureSession(store, "chat") if kept == "perdure" else own
        _drive(trial, store, converse, n, in_workflow)
        assert [item["output"] for item in asyncio.run(session.get_items())[2::2]] == results


def pydantic_ai(trial, n, kept, in_workflow=False):
    """It stores when a run ends, so here a turn is a run: load, call the tool, answer, save."""
    from pydantic_ai import Agent
    from pydantic_ai.conversation import Conversation
    from pydantic_ai.conversation_store import InMemoryConversationStore
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage, UsageLimits

    from perdure.adapters.pydantic_ai import PerdureConversationStore, PerdureDurability

    results = inputs.texts(n)

    async def reply(history, _):
        turn, place = divmod(len(history), 4)
        part = ToolCallPart("work", {"turn": turn}) if place == 1 else TextPart("Done.")
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))  # or it counts words

    async def work(turn: int) -> str:
        return results[turn]

    async def converse() -> None:
        for _ in range(n):
            past = await conversations.load("chat") or Conversation(conversation_id="chat")
            result = await agent.run("Go.", conversation=past, usage_limits=unlimited)
            await conversations.save(result)

    unlimited = UsageLimits(request_limit=None)
    capabilities = [PerdureDurability()] if in_workflow else []
    agent = Agent(FunctionModel(reply), name="worker", tools=[work], capabilities=capabilities)
    with trial.new_store() as store:
        is_ours = kept == "perdure"
        conversations = PerdureConversationStore(store) if is_ours else InMemoryConversationStore()
        _drive(trial, store, converse, n, in_workflow)
        history = asyncio.run(conversations.load("chat")).messages
    assert [message.parts[0].content for message in history[2::4]] == results


def claude(trial, n, kept):
    """Its loop is in another program, so only the mirroring of entries can be timed."""
    from claude_agent_sdk import InMemorySessionStore

    from perdure.adapters.claude import PerdureSessionStore

    key = {"project_key": "project", "session_id": "chat"}
    entries = [
        {"type": message["role"], "uuid": f"entry-{i}", "message": message}
        for i, message in enumerate(inputs.messages(n))
    ]

    async def mirror(entry):
        await transcripts.append(key, [entry])

    with trial.new_store() as store:
        transcripts = PerdureSessionStore(store) if kept == "perdure" else InMemorySessionStore()
        trial.each(mirror, entries)
        assert asyncio.run(transcripts.load(key)) == entries
