"""The agent loop. A turn is one reply of the model and one call of a tool that has an effect."""

import asyncio
import statistics
from itertools import pairwise
from time import perf_counter
from unittest.mock import patch

import perdure
from benchmarks import inputs, peers
from perdure.testing import call, say


def _agent(results, is_async=False, thinking=0):
    def reply(request):
        turn = len(request.messages) // 2
        return call("work", turn=turn) if turn < len(results) else say("Done.")

    async def areply(request):
        if thinking:
            await asyncio.sleep(thinking)
        return reply(request)

    def work(turn: int) -> str:
        return results[turn]

    async def awork(turn: int) -> str:
        return results[turn]

    model, tool = (areply, awork) if is_async else (reply, work)
    return perdure.Agent(model, tools=[perdure.tool(name="work")(tool)], max_turns=None)


def _outputs(session):
    return [message.text for message in session.messages() if message.role == "toolResult"]


def turns(trial, n, is_async=False):
    results = inputs.texts(n)
    agent = _agent(results, is_async)
    with trial.new_store() as store:
        session = store.session("chat")

        async def awaited():
            with trial.timed(n):
                return await agent.arun(session, "Go.")

        if is_async:
            result = asyncio.run(awaited())
        else:
            with trial.timed(n):
                result = agent.run(session, "Go.")
        assert result.text == "Done." and _outputs(session) == results
    trial.weigh(n)


def turns_dbos(trial, n):
    results = inputs.texts(n)
    with peers.dbos(trial) as dbos:

        @dbos.step()
        def think(history):
            turn = len(history) // 2
            return {"role": "assistant", "turn": turn if turn < n else None}

        @dbos.step()
        def work(turn):
            return results[turn]

        @dbos.workflow()
        def converse():
            history = [{"role": "user", "content": "Go."}]
            while (reply := think(history))["turn"] is not None:
                history += [reply, {"role": "tool", "content": work(reply["turn"])}]
            return len(history)

        dbos.launch()
        with trial.timed(n):
            length = converse()
    assert length == 2 * n + 1


def crowd(trial, n):
    """`n` agents at once, each making five calls, with a model that takes 50 ms."""
    results, beats = inputs.texts(5), []
    agent = _agent(results, is_async=True, thinking=0.05)

    async def beat():
        while True:
            beats.append(perf_counter())
            await asyncio.sleep(0.001)

    async def converse(sessions):
        heart = asyncio.create_task(beat())
        await asyncio.sleep(0)
        with trial.timed(n * len(results)):
            await asyncio.gather(*(agent.arun(session, "Go.") for session in sessions))
        beats.append(perf_counter())
        heart.cancel()

    with trial.new_store() as store:
        sessions = [store.session(f"chat-{i}") for i in range(n)]
        asyncio.run(converse(sessions))
        assert all(_outputs(session) == results for session in sessions)
    trial.figures["rate"] = 1 / trial.figures["time"]
    trial.figures["stall"] = max(later - earlier for earlier, later in pairwise(beats))


def provider_share(trial, n):
    """The time between two requests of the real Anthropic client, after `n` earlier messages."""
    from perdure.agent.providers import client
    from tests.support.provider import Call, Provider, Reply

    results, spans, request = inputs.texts(15), [], client.model_request

    async def timed_request(*arguments, **options):
        began = perf_counter()
        response = await request(*arguments, **options)
        spans.append((began, perf_counter()))
        return response

    @perdure.tool
    def work(turn: int) -> str:
        return results[turn]

    with Provider() as server, trial.new_store() as store:
        calls = (Reply(Call("work", {"turn": turn})) for turn in range(len(results)))
        server.script(*calls, Reply("Done."))
        session = store.session("chat")
        session.extend(inputs.messages(n))
        agent = perdure.Agent(server.model("anthropic"), tools=[work])
        with patch.object(client, "model_request", timed_request), trial.timed(len(results)):
            result = agent.run(session, "Go.")
        assert result.text == "Done." and _outputs(session) == results
    gaps = (later[0] - earlier[1] for earlier, later in pairwise(spans))
    trial.figures["time"] = statistics.median(gaps)
