"""ProviderModel with the real Anthropic and OpenAI clients, against a loopback server."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import weakref
from base64 import b64encode

import pytest
from pydantic_ai import messages as ai
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from perdure.agent.model import History, Request, ToolSpec
from perdure.agent.providers import ProviderModel
from perdure.errors import InvalidValueError, ModelError
from perdure.plain import to_plain
from perdure.session.messages import Message, image
from perdure.waiting.threads import background_loop
from tests.support.provider import MODELS, OVERFLOW, Call, Failure, Provider, Reply, Think

every_api = pytest.mark.parametrize("api", MODELS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
HELLO = Message.user("Hello")
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [ToolSpec("look_up", "Find an order.", SCHEMA)]


@pytest.fixture
def server():
    with Provider() as server:
        yield server


def ask(model, *messages, stream=False, **fields):
    if stream:
        fields["on_delta"] = lambda kind, text: None
    # With no output limit, Pydantic AI streams from Anthropic even when nobody listens.
    fields["settings"] = {"max_tokens": 4000} | fields.get("settings", {})
    request = Request(messages=History(list(messages or [HELLO])), tools=TOOLS, **fields)
    return Message(json.loads(json.dumps(to_plain(asyncio.run(model(request))))))  # as if stored


def failure(model, *messages, **fields):
    with pytest.raises(ModelError) as caught:
        ask(model, *messages, **fields)
    return caught.value


def result(call_id, *content, is_error=False):
    fields = {"role": "toolResult", "toolCallId": call_id, "toolName": "look_up"}
    return Message(to_plain(Message.user(*content)) | fields | {"isError": is_error})


def calling(*ids, name="look_up", arguments=None, **fields):
    block = {"type": "toolCall", "name": name, "arguments": arguments or {}}
    return Message.assistant(*(block | {"id": call_id} for call_id in ids), **fields)


def sent(server):
    return json.dumps(server.requests[-1], ensure_ascii=False)


@every_api
@both_ways
def test_a_reply_is_stored_and_goes_back_as_it_came(server, api, stream):
    model = ProviderModel(server.model(api))
    thoughts = [Think("First."), Think("", redacted=True), Think("Then.")]
    calls = [Call("look_up", {"order": "7"}), Call("look_up", {"order": "é"})]
    server.script(Reply(*thoughts, "Looking.", *calls), Reply("Done."))

    reply = ask(model, stream=stream, instructions="Be brief.")
    assert (reply["provider"], reply["model"]) == (model.provider, MODELS[api])
    assert (reply.text, reply.stop_reason) == ("Looking.", "toolUse")
    assert [(c.id, c.arguments) for c in reply.tool_calls] == [(c.id, c.arguments) for c in calls]
    assert bool(server.requests[0].get("stream")) == stream
    assert "Be brief." in sent(server) and "Find an order." in sent(server)

    last = ask(model, HELLO, reply, *(result(call.id, "Found") for call in calls), stream=stream)
    assert (last.text, last.stop_reason) == ("Done.", "stop")
    assert all(call.id in sent(server) for call in calls)
    if api == "openai-chat":
        assert server.requests[-1]["messages"][1]["reasoning_content"] == "First.Then."
    else:
        places = [sent(server).index(thought.signature) for thought in thoughts]
        assert places == sorted(places)


@pytest.mark.parametrize("api", ["anthropic", "openai"])
def test_the_server_rejects_an_altered_signature_and_an_unpaired_call(server, api):
    model, thought, call = ProviderModel(server.model(api)), Think("Hm."), Call("look_up")
    server.script(Reply(thought, call))
    reply = ask(model)
    altered = Message(json.loads(json.dumps(to_plain(reply)).replace(thought.signature, "AAAA")))
    assert "invalid" in str(failure(model, HELLO, altered, result(call.id, "Found")))
    assert "tool" in str(failure(model, HELLO, reply, HELLO))
    assert len(server.rejected) == 2


@every_api
@pytest.mark.parametrize("author", MODELS)
def test_another_model_gets_the_calls_but_not_the_thinking(server, author, api):
    thought, call = Think("A private thought."), Call("look_up", {"order": "7"})
    server.script(Reply(thought, "Looking.", call), Reply("Done."))
    reply = ask(ProviderModel(server.model(author)))
    other = ProviderModel(server.model(api, "another-model"))
    assert ask(other, HELLO, reply, result(call.id, "Found")).text == "Done."
    assert "Looking." in sent(server) and call.id in sent(server)
    assert not any(text in sent(server) for text in (thought.text, thought.signature, thought.id))


@every_api
def test_a_history_that_providers_would_refuse_is_made_acceptable(server, api):
    model, long_id = ProviderModel(server.model(api)), "call_1|fc_" + "x" * 400
    history = [
        Message({"role": "user", "content": ""}),
        Message.assistant(),
        Message.user(" ", "half \ud83d"),
        Message.assistant("\n", {"type": "thinking", "thinking": "Only this."}),
        calling(long_id, "same", "", name="multi.tool", arguments={"\udc00": ["\ud83d"]}),
        result(long_id),
        result("same", "", is_error=True),
        result("", "half \udc00"),
        calling("same", "same"),
        result("same", "one"),
        result("same", "two"),
    ]
    server.script(Reply("Fine."), Reply("Fine."))
    assert ask(model, *history, instructions="\ud83d").text == "Fine."
    assert "half \ufffd" in sent(server)
    ask(ProviderModel(server.model(api)), *history, instructions="\ud83d")
    assert server.requests[0] == server.requests[1], "or a restart would miss the prompt cache"


@every_api
def test_images_reach_the_provider_from_prompts_and_results(server, api):
    server.script(Reply("A cat."))
    prompt = Message.user("See", image(b"prompt-pixels"), image(b"<svg/>", "image/svg+xml"))
    shot = result("c1", "Here", image(b"result-pixels", "image/jpeg"))
    ask(ProviderModel(server.model(api)), prompt, calling("c1"), shot)
    assert b64encode(b"prompt-pixels").decode() in sent(server)
    assert b64encode(b"result-pixels").decode() in sent(server)
    assert "image/svg+xml that this model cannot read" in sent(server)


def test_pis_packed_reasoning_items_are_unpacked(server):
    item = {"type": "reasoning", "id": "rs_1", "encrypted_content": "sealed", "summary": []}
    reply = Message.assistant(
        {"type": "thinking", "thinking": "Hm.", "thinkingSignature": json.dumps(item)},
        {"type": "text", "text": "Looking.", "textSignature": "msg_1"},
        {"type": "toolCall", "id": "call_1|fc_1", "name": "look_up", "arguments": {}},
        api="openai-responses",
        provider="openai",
        model="gpt-5.5",
    )
    server.signed["sealed"] = "Hm."
    server.script(Reply("Done."))
    ask(ProviderModel(server.model("openai")), HELLO, reply, result("call_1|fc_1", "Found"))
    items = server.requests[0]["input"][1:]
    assert [item.get("id") for item in items] == ["rs_1", "msg_1", "fc_1", None]
    assert items[2]["call_id"] == items[3]["call_id"] == "call_1"


@pytest.mark.parametrize("name", ["GoogleModel", "SomeOtherModel"])
def test_thought_signatures_and_unknown_parts_come_back_to_pydantic_ai(name):
    def signed(text):
        return {"provider_name": "function", "provider_details": {"thought_signature": text}}

    parts = [
        ai.ThinkingPart("Hm.", **signed("b25l")),
        ai.NativeToolCallPart("web_search", {"q": "x"}, "s1", provider_name="function"),
        ai.TextPart("Looking.", **signed("dHdv")),
        ai.ToolCallPart("look_up", {"order": "7"}, "c1", **signed("dGhyZWU=")),
    ]
    seen = []

    def answer(messages, info):
        seen[:] = messages
        return ai.ModelResponse(parts, provider_name="function")

    model = ProviderModel(type(name, (FunctionModel,), {})(answer))
    reply = ask(model)
    ask(model, HELLO, reply, result("c1", "Found"))
    if name == "GoogleModel":
        assert reply.tool_calls[0]["thoughtSignature"] == "dGhyZWU="
        seen[1].parts[0].signature = None  # Gemini's adapter reads only the details
    assert seen[1].parts == parts


@both_ways
def test_cached_tokens_are_counted_and_priced_once(server, stream):
    server.script(Reply("Hi", input=1000, output=100, read=20_000, written=4000))
    model = ProviderModel(server.model("anthropic"))
    usage = ask(model, stream=stream).usage
    cost = {"input": 0.003, "output": 0.0015, "cacheRead": 0.006, "cacheWrite": 0.015}
    assert usage.pop("cost") == pytest.approx(cost | {"total": 0.0255})
    tokens = {"input": 1000, "output": 100, "cacheRead": 20_000, "cacheWrite": 4000}
    assert usage == tokens | {"totalTokens": 25_100}
    assert model.is_priced and model.context_window >= 200_000


@every_api
@both_ways
def test_an_unknown_price_is_left_out(server, api, stream):
    server.script(Reply("Hi", input=7, read=5))
    model = ProviderModel(server.model(api, "home-made"))
    usage = ask(model, stream=stream).usage
    assert (usage["input"], usage["cacheRead"]) == (7, 5)
    assert "cost" not in usage and not model.is_priced and model.context_window is None


@every_api
@pytest.mark.parametrize(
    "raw", ['{"order": "7', "[1]", '{"n": NaN}', '{"a":' * 199 + "1" + "}" * 199]
)
def test_malformed_arguments_are_kept_as_text(server, api, raw):
    model = ProviderModel(server.model(api))
    server.script(Reply(Call("look_up", raw)), Reply("Sorry."))
    reply = ask(model, stream=True)
    [call] = reply.tool_calls
    assert (call.arguments, call["malformedArguments"]) == ({}, raw)
    assert ask(model, HELLO, reply, result(call.id, "Bad", is_error=True)).text == "Sorry."


@every_api
@both_ways
def test_a_reply_that_the_limit_cut_says_so(server, api, stream):
    server.script(Reply("Paying", Call("look_up", {"order": "7"}), length=True))
    assert ask(ProviderModel(server.model(api)), stream=stream).stop_reason == "length"


@every_api
@both_ways
@pytest.mark.parametrize("cut", [True, "clean"])
def test_a_cut_connection_is_a_failure_to_retry(server, api, stream, cut):
    server.script(Reply("Paying", Call("look_up", {"order": "7"}), cut=cut))
    assert failure(ProviderModel(server.model(api)), stream=stream).retry
    assert len(server.requests) == 1


def test_a_cut_is_noticed_in_a_stream_that_nobody_asked_for(server):
    server.script(Reply(Call("look_up", {"order": "7"}), cut="clean"))
    assert failure(ProviderModel(server.model("anthropic")), settings={"max_tokens": 60_000}).retry
    assert server.requests[0]["stream"]


@every_api
@both_ways
def test_failures_say_what_to_do_and_the_sdk_does_not_retry(server, api, stream):
    model = ProviderModel(server.model(api))
    cases = [
        (Failure(429, "rate_limit_error", headers={"retry-after": "7"}), (True, 7, False)),
        (Failure(500), (True, 0, False)),
        (Failure(529, "overloaded_error"), (True, 0, False)),
        (OVERFLOW, (False, 0, True)),
        (Failure(413, "request_too_large"), (False, 0, True)),
        (Failure(401, "authentication_error"), (False, 0, False)),
        (Failure(404, "not_found_error"), (False, 0, False)),
    ]
    if api != "anthropic":
        cases.append((Failure(429, "insufficient_quota"), (False, 0, False)))
    for answer, expected in cases:
        server.script(answer)
        error = failure(model, stream=stream)
        assert (error.retry, error.retry_after, error.overflow) == expected, answer
        assert answer.message in str(error)
    assert len(server.requests) == len(cases)


@every_api
@both_ways
def test_a_timeout_is_a_failure_to_retry(server, api, stream):
    server.script(Reply("Late", hold=(hold := threading.Event())))
    assert failure(ProviderModel(server.model(api)), stream=stream, settings={"timeout": 0.1}).retry
    hold.set()


@every_api
def test_deltas_arrive_before_the_reply_ends(server, api):
    hold, deltas = threading.Event(), []

    def listen(kind, text):
        deltas.append((kind, text))
        hold.set()

    server.script(Reply("Hello!", hold=hold), Reply(Think("Hmmm"), "Hi"))
    model = ProviderModel(server.model(api))
    ask(model, on_delta=listen, settings={"timeout": 20})
    ask(model, on_delta=listen)
    thinking = [("thinking", "Hm"), ("thinking", "mm")]
    assert deltas == [("text", "Hel"), ("text", "lo!"), *thinking, ("text", "H"), ("text", "i")]


def test_settings_and_the_thinking_level_reach_the_provider(server):
    server.answer = lambda body: Reply("Hi")
    claude, gpt = ProviderModel(server.model("anthropic")), ProviderModel(server.model("openai"))
    ask(claude, settings={"max_tokens": 20_000, "cache": True}, thinking_level="low")
    assert server.requests[-1]["max_tokens"] == 20_000 and "cache_control" in sent(server)
    assert server.requests[-1]["output_config"]["effort"] == "low"
    ask(claude, thinking_level="off")
    assert server.requests[-1].get("thinking", {"type": "disabled"})["type"] == "disabled"
    ask(gpt, settings={"max_tokens": 50, "thinking": "high"}, thinking_level="low")
    assert server.requests[-1]["max_output_tokens"] == 50
    assert server.requests[-1]["reasoning"]["effort"] == "high"
    assert "max_tokens" in str(failure(gpt, settings={"max_output": 50}))


@both_ways
def test_a_background_reply_is_deferred_and_fetched_by_its_handle(server, stream):
    server.script(Reply("At last."), Reply("Never."))
    options = {"settings": {"openai_background": True}, "stream": stream}
    first = ask(ProviderModel(server.model("openai")), **options)
    model = ProviderModel(server.model("openai"))  # as after a restart
    second = ask(model, deferred=first["deferred"], **options)
    assert first.stop_reason == second.stop_reason == "deferred"
    assert second["deferred"]["id"] in server.jobs and second["deferred"]["pollAfterMs"] > 0
    server.ready = True
    last = ask(model, deferred=second["deferred"], **options)
    assert (last.text, last.usage["totalTokens"], len(server.requests)) == ("At last.", 120, 1)

    handle = ask(model, **options)["deferred"]
    asyncio.run(model.cancel(handle))
    ended = ask(model, deferred=handle)
    assert ended.stop_reason == "error" and "cancelled" in ended["errorMessage"]
    other = ProviderModel(server.model("anthropic"))
    assert "belongs to openai:gpt-5.5" in str(failure(other, deferred=handle))


def test_a_fallback_model_keeps_the_signatures_of_whichever_answered(server):
    model = ProviderModel(FallbackModel(server.model("openai"), server.model("anthropic")))
    thought, call = Think("Hm."), Call("look_up")
    server.script(Failure(500), Reply(thought, call), Failure(500), Reply("Done."))
    reply = ask(model)
    assert reply["model"] == model.model_id and reply.usage["cost"]["total"] > 0
    assert ask(model, HELLO, reply, result(call.id, "Found")).text == "Done."
    assert thought.signature in sent(server)
    server.script(Failure(401), Failure(500))
    assert failure(model).retry


def test_one_model_serves_many_loops_and_a_cancel_interrupts_it(server):
    model, hold = ProviderModel(server.model("openai-chat")), threading.Event()
    request = Request(messages=[HELLO])
    server.script(*(Reply(text) for text in "abcd"), Reply("Late", hold=hold), Reply("e"))
    texts = [ask(model).text, ask(model).text]
    texts.append(asyncio.run_coroutine_threadsafe(model(request), background_loop()).result().text)
    texts.append(ask(model).text)

    async def interrupted():
        task = asyncio.create_task(model(request))
        while len(server.replies) > 1:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(interrupted())
    assert [*texts, ask(model).text] == list("abcde")
    hold.set()


def test_a_crowd_of_requests_overlaps_but_lets_the_loop_turn_between_starts():
    steps, everyone = [], asyncio.Barrier(20)

    async def answer(messages, info):
        steps.append("start")
        asyncio.get_running_loop().call_soon(steps.append, "turn")
        await everyone.wait()
        return ai.ModelResponse([ai.TextPart("Hi")])

    async def crowd():
        await asyncio.gather(*(model(Request(messages=[HELLO])) for _ in range(20)))

    model = ProviderModel(FunctionModel(answer))
    asyncio.run_coroutine_threadsafe(crowd(), background_loop()).result()
    assert steps == ["start", "turn"] * 20


def test_each_message_is_converted_once_and_ended_conversations_are_let_go():
    replies = []

    def answer(messages, info):
        replies.append(weakref.ref(messages[1]))
        return ai.ModelResponse([ai.TextPart(str(len(messages)))])

    def text(history):
        return asyncio.run(model(Request(messages=history))).text

    model, source = ProviderModel(FunctionModel(answer)), [HELLO, Message.assistant("Hi"), HELLO]
    short = History(source)
    assert text(short) == "3"
    source += [Message.assistant("Hi"), HELLO]
    ask(model, *source)  # another conversation in between
    assert text(History(source)) == "5"
    assert replies[0]() is replies[2]() is not None
    assert text(short) == "3"
    del source, short
    ask(model, HELLO, Message.assistant("Hi"), HELLO)
    assert not any(reply() for reply in replies[:-1])


@every_api
def test_a_string_names_the_provider(server, api, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.script(Reply("Hi"))
    assert ask(ProviderModel(f"{api}:{MODELS[api]}")).text == "Hi"


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("anthropic:claude-sonnet-4-6", "ANTHROPIC_API_KEY"),
        ("openai:gpt-5.5", "OPENAI_API_KEY"),
        ("nowhere:model", "PROVIDER:MODEL"),
        ("gpt-5.5", "PROVIDER:MODEL"),
        (7, "not int"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(model, advice, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    with pytest.raises(InvalidValueError, match=advice):
        ProviderModel(model)


@pytest.mark.parametrize("missing", ["pydantic_ai", "anthropic"])
def test_a_missing_package_names_its_extra(missing):
    code = f"""import sys; sys.modules[{missing!r}] = None
from perdure.agent.providers import ProviderModel
ProviderModel("anthropic:claude-sonnet-4-6")"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MissingExtraError" in errors and "perdure[anthropic]" in errors.splitlines()[-1]
