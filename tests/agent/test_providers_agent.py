"""The agent through the real Anthropic and OpenAI clients."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from perdure.formats import import_file
from tests.support.needs import missing
from tests.support.provider import MODELS, OVERFLOW, Call, Failure, Provider, Reply, Think

PUBLIC = Path(__file__).parents[3] / "shared" / "samples" / "public"
every_api = pytest.mark.parametrize("api", MODELS)


@pytest.fixture
def server():
    with Provider() as server:
        yield server
    assert server.rejected == []


@pytest.fixture
def store(tmp_path):
    with perdure.open(tmp_path / "store") as store:
        yield store


@pytest.fixture
def session(store):
    return store.session("s")


@pytest.fixture
def refund():
    @perdure.tool
    def refund(order: str = "every order") -> str:
        """Refund an order."""
        refund.paid.append(order)
        return f"Refunded {order}."

    refund.paid = []
    return refund


@every_api
def test_a_run_and_then_a_streamed_async_one(server, session, refund, api):
    agent = perdure.Agent(server.model(api), tools=[refund], model_settings={"max_tokens": 4321})
    thought = Think("Both.")
    server.script(
        Reply(thought, Call("refund", {"order": "7"}), Call("refund", {"order": "8"})),
        Reply("Done."),
        Reply("Welcome."),
    )
    result = agent.run(session, "Refund 7 and 8")
    assert (result.text, sorted(refund.paid), result.usage.tokens) == ("Done.", ["7", "8"], 240)
    assert result.usage.cost > 0

    async def deltas():
        stream = agent.astream(session, "Thanks")
        return [event.text async for event in stream if event.type == "text_delta"]

    assert asyncio.run(deltas()) == ["Welc", "ome."]
    last = json.dumps(server.requests[-1])
    assert "4321" in last and (thought.text if api == "openai-chat" else thought.signature) in last


@every_api
def test_no_tool_runs_on_a_cut_or_malformed_call(server, session, refund, api):
    server.script(
        Reply(Call("refund", {"order": "7"}), cut="clean"),
        Failure(429, "rate_limit_error", headers={"retry-after": "0"}),
        Reply(Call("refund", ""), length=True),
        Reply(Call("refund", '{"order": "7')),
        Reply("I give up."),
    )
    agent = perdure.Agent(server.model(api), tools=[refund], retry_delay=0.001)
    assert agent.stream(session, "Refund 7").result().text == "I give up."
    assert refund.paid == []


def test_a_change_of_provider_in_mid_session(server, session, refund):
    claude, gpt = server.model("anthropic"), server.model("openai")
    agent = perdure.Agent(claude, models=[gpt], tools=[refund])
    thoughts = [Think(f"Thought {n}.") for n in range(3)]
    for order, (thought, model) in enumerate(zip(thoughts, [claude, gpt, claude], strict=True)):
        session.set_model(model.system, model.model_name)
        server.script(Reply(thought, Call("refund", {"order": str(order)})), Reply("Done."))
        assert agent.run(session, "Refund").message["provider"] == model.system

    def signed(request):
        return [thought.signature in json.dumps(request) for thought in thoughts]

    assert signed(server.requests[3]) == [False, True, False]
    assert signed(server.requests[5]) == [True, False, True]
    assert refund.paid == ["0", "1", "2"]


@every_api
def test_an_overflow_is_compacted_once(server, session, api):
    session.extend(["An old question. " * 99, perdure.Message.assistant("An old answer. " * 99)])
    agent = perdure.Agent(server.model(api), compaction=perdure.Compaction(keep=10))
    server.script(OVERFLOW, Reply("They talked."), Reply("Here."))
    assert agent.run(session, "A new question").text == "Here."
    last = json.dumps(server.requests[-1])
    assert "They talked." in last and "A new question" in last and "An old question" not in last


def test_a_cost_limit_on_an_unpriced_model_is_refused(server, session):
    with pytest.raises(perdure.InvalidValueError, match="No price"):
        perdure.Agent(server.model("openai-chat", "home-made"), max_cost=1).run(session, "Hi")


def test_a_background_reply_waits_and_is_asked_for_once(server, store):
    def agent():
        return perdure.Agent(server.model("openai"), model_settings={"openai_background": True})

    server.script(Reply("At last."), Reply("Never."))
    kept, dropped = store.session("kept"), store.session("dropped")
    assert agent().run(kept, "Think hard").status == agent().resume(kept).status == "waiting"
    assert agent().run(dropped, "Think hard").status == "waiting"
    dropped.abort()
    assert agent().resume(dropped).status == "aborted"
    server.ready = True
    result = agent().resume(kept)
    assert (result.text, result.usage.tokens) == ("At last.", 120)
    assert [job["status"] for job in server.jobs.values()] == ["completed", "cancelled"]
    assert result.usage.cost == pytest.approx(result.message.usage["cost"]["total"])


def imported(store, server, name):
    """The server honours the signatures in the file, as the service that issued them would."""
    path = PUBLIC / f"{name}.jsonl"
    if not path.exists():
        missing(f"The sample {path.name}", f"put it in {PUBLIC}")
    for line in path.read_text().splitlines():
        content = json.loads(line).get("message", {}).get("content")
        for block in content if isinstance(content, list) else ():
            if block.get("thinkingSignature"):
                server.signed[block["thinkingSignature"]] = block["thinking"]
    import_file(store, path, id=name)
    return store.session(name)


@every_api
@pytest.mark.parametrize("name", ["before-compaction", "large-session"])
def test_every_provider_accepts_a_real_imported_session(server, store, name, api):
    session = imported(store, server, name)
    server.script(Reply("Continuing."))
    agent = perdure.Agent(server.model(api), compaction=perdure.Compaction(threshold=10**7))
    assert agent.run(session, "Go on").text == "Continuing."
    assert len(json.dumps(server.requests[0])) > 300_000


CONTINUE = """
import os, signal, sys, perdure

@perdure.tool
def release(version: str) -> str:
    "Publish a release."
    with open(sys.argv[2], "a") as ledger:
        print(version, file=ledger)
    os.kill(os.getpid(), signal.SIGKILL)

agent = perdure.Agent("anthropic:claude-opus-4-5", tools=[release])
result = agent.run(perdure.open(sys.argv[1]).session("before-compaction"), "Release it", id="1")
print(result.status, result.text)
"""


def test_a_real_session_is_continued_killed_inside_a_tool_and_resumed(server, store, tmp_path):
    session = imported(store, server, "before-compaction")
    before, old_signatures = session.messages(), set(server.signed)
    thought, call = Think("Time to publish."), Call("release", {"version": "1.0"})
    steps = [Reply(thought, call), Reply("Check whether 1.0 went out.")]
    server.answer = lambda body: steps.pop(0) if body.get("tools") else Reply("A summary.")

    def run():
        command = [sys.executable, "-c", CONTINUE, tmp_path / "store", tmp_path / "ledger"]
        env = os.environ | server.env
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)

    assert run().returncode == -signal.SIGKILL
    assert session.in_flight().status == "interrupted"
    assert run().stdout == "completed Check whether 1.0 went out.\n"

    assert (tmp_path / "ledger").read_text() == "1.0\n"
    messages = session.messages()
    assert messages[: len(before)] == before and session.in_flight() is None
    _, _, result, _ = messages[len(before) :]
    assert result.tool_call_id == call.id and "unknown" in result.text
    last = json.dumps(server.requests[-1])
    assert thought.signature in last and any(signature in last for signature in old_signatures)


@pytest.mark.skipif(
    not {"PERDURE_TEST_BASE_URL", "PERDURE_TEST_MODEL"} <= os.environ.keys(),
    reason="set PERDURE_TEST_BASE_URL and PERDURE_TEST_MODEL to test against a real model",
)
def test_a_real_model(session, refund, monkeypatch):
    """The model is a name at an OpenAI-compatible server, or starts with anthropic: or openai:."""
    model = os.environ["PERDURE_TEST_MODEL"]
    for provider in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{provider}_BASE_URL", os.environ["PERDURE_TEST_BASE_URL"])
    if model.partition(":")[0] not in MODELS:
        model = f"openai-chat:{model}"
    agent = perdure.Agent(model, tools=[refund], max_turns=6)
    first = agent.run(session, 'Refund order "7" with the tool. Then say that it is done.')
    assert (first.status, first.error, refund.paid) == ("completed", None, ["7"])
    stream = agent.stream(session, "Which order did you refund? Use no tool.")
    text = "".join(event.text for event in stream if event.type == "text_delta")
    assert "7" in text and stream.result().usage.tokens > 0
