import asyncio
import operator
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from enum import StrEnum
from itertools import count
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt

import perdure
from perdure.adapters.langgraph import PerdureSaver
from perdure.adapters.langgraph import thread as threads
from perdure.log import View
from tests.adapters.graphs import THREAD, delta, say, state_with, tool_agent

CHANNELS = pytest.mark.parametrize(
    "channel", [add_messages, delta(3), delta(1000)], ids=["list", "snapshots", "deltas"]
)


@pytest.mark.anyio
async def test_the_conformance_suite_with_every_capability(store):
    @checkpointer_test(name="perdure")
    async def factory():
        for listed in store.sessions():
            store.session(listed.id).delete()
        yield PerdureSaver(store)

    report = await validate(factory)
    assert {name: each.failures for name, each in report.results.items() if each.failures} == {}
    assert report.passed_all()
    assert [each.detected for each in report.results.values()] == [True] * 8


def echo(saver, channel=add_messages):
    def reply(state):
        return {"messages": [AIMessage(state["messages"][-1].text.upper())]}

    return StateGraph(state_with(channel)).add_node(reply).add_edge(START, "reply").compile(saver)


def texts(graph, config=THREAD):
    return [message.text for message in graph.get_state(config).values.get("messages", [])]


def shown(store, id="t"):
    return [message.text for message in store.session(id).messages()]


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@CHANNELS
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_interrupts_subgraphs_and_time_travel_match_the_in_memory_saver(store, channel, durability):
    def build(saver):
        def ask(state):
            return {"messages": [AIMessage(f"{interrupt('first?')} {interrupt('second?')}")]}

        state = state_with(channel)
        inner = StateGraph(state).add_node(ask).add_edge(START, "ask").compile()
        graph = StateGraph(state).add_node("inner", inner).add_node("echo", echo(None, channel))
        return graph.add_edge(START, "echo").add_edge("echo", "inner").compile(saver)

    def story(saver):
        def go(input, config=THREAD):
            build(saver()).invoke(input, config, durability=durability)

        for prompt in ("a", "b"):
            for input in (say(prompt), Command(resume="yes"), Command(resume="no")):
                go(input)
        past = [each for each in build(saver()).get_state_history(THREAD) if each.next][1]
        go(None, build(saver()).update_state(past.config, say("edited")))
        return [
            ([m.text for m in each.values["messages"]], each.next, each.metadata["step"])
            for each in build(saver()).get_state_history(THREAD)
        ]

    theirs = InMemorySaver()
    assert story(lambda: PerdureSaver(store)) == story(lambda: theirs)


@CHANNELS
def test_the_session_shows_the_branch_that_the_thread_is_on(store, channel):
    graph = echo(PerdureSaver(store), channel)
    graph.invoke(say("yes"), THREAD, durability="sync")
    earlier = graph.get_state(THREAD).config
    for prompt in ("yes", "no"):
        asyncio.run(graph.ainvoke(say(prompt), THREAD, durability="sync"))
    assert shown(store) == texts(graph) == ["yes", "YES", "yes", "YES", "no", "NO"]

    graph.invoke(say("else"), earlier, durability="sync")
    assert shown(store) == texts(graph) == ["yes", "YES", "else", "ELSE"]


@CHANNELS
def test_copying_pruning_and_deleting_runs_keep_the_state(store, channel):
    saver = PerdureSaver(store)
    graph, expected = echo(saver, channel), []
    for word in "abcde":
        graph.invoke(say(word), THREAD | {"metadata": {"run_id": word}}, durability="sync")
        expected += [word, word.upper()]
    saver.copy_thread("t", "copy")
    with pytest.raises(perdure.ConflictError, match="exists"):
        saver.copy_thread("t", "copy")
    saver.delete_for_runs(["b", "d"])
    assert {each.metadata["run_id"] for each in saver.list(None)} == set("ace")
    graph.update_state(THREAD, say("f"))
    saver.prune(["t"])

    assert len(list(saver.list(THREAD))) == 1
    assert texts(graph, {"configurable": {"thread_id": "copy"}}) == expected
    graph.invoke(say("g"), THREAD, durability="sync")
    assert texts(echo(PerdureSaver(store), channel)) == shown(store) == [*expected, "f", "g", "G"]


def test_what_is_pruned_leaves_the_disk(tmp_path):
    with perdure.open(tmp_path) as store:
        graph = echo(saver := PerdureSaver(store))
        graph.invoke({"messages": [HumanMessage("secret", id="s")]}, THREAD)
        graph.update_state(THREAD, {"messages": [RemoveMessage("s")]})
        graph.invoke(say("next"), THREAD)
        saver.prune(["t"])
        assert texts(graph) == ["SECRET", "next", "NEXT"]
    assert b"secret" not in stored_bytes(tmp_path)


class Colour(StrEnum):
    RED = "red"


class Reply(AIMessage):
    mood: str = "calm"


class Box(TypedDict):
    value: Any


VALUES = [
    None,
    [None, True, 1, 1.0, -0.0, float("inf"), 2**63, "", "x" * 500, b"\xff"],
    {"json": {"list": [{"serde": 1}]}, "pages": (1, 2), "deep": [[[[[[[[Colour.RED]]]]]]]]},
    {1: date(2026, 1, 2), 2: {Decimal("1.10")}},
    list(range(3000)),
    [[None] * 9] * 80 + [{"n": n} for n in range(600)],
    [Send("node", {"messages": [HumanMessage("hi", id="1")]})],
    [
        Reply("sub", mood="glad"),
        ToolMessage("t", tool_call_id="c", artifact=Decimal(1), status="error"),
        ToolMessage("t", tool_call_id="c", artifact=0),
        AIMessage([{"type": "thinking", "thinking": "hm"}, "so"], extra=1, name="n"),
        AIMessage("", tool_calls=[{"name": "f", "args": {"a": Colour.RED}, "id": None}]),
        RemoveMessage("gone"),
    ],
]


@pytest.mark.parametrize("value", VALUES, ids=count())
def test_a_value_comes_back_as_langgraphs_own_serializer_gives_it_back(store, value):
    def build():
        graph = StateGraph(Box).add_node("copy", lambda state: state)
        return graph.add_edge(START, "copy").compile(PerdureSaver(store))

    build().invoke({"value": value}, THREAD)
    serde = JsonPlusSerializer()
    expected = serde.loads_typed(serde.dumps_typed(value))
    assert repr(build().get_state(THREAD).values["value"]) == repr(expected)


def test_a_message_that_is_changed_in_place_is_stored_again(store):
    def mark(state):
        first = state["messages"][0]
        first.additional_kwargs["seen"] = True if first.additional_kwargs else 1
        return {"messages": [AIMessage("marked")]}

    graph = StateGraph(state_with()).add_sequence([("one", mark), ("two", mark)])
    graph = graph.add_edge(START, "one").compile(PerdureSaver(store))
    graph.invoke(say("hi"), THREAD, durability="sync")
    history = [each.values["messages"] for each in graph.get_state_history(THREAD)][:3]
    assert repr([each[0].additional_kwargs.get("seen") for each in history]) == "[True, 1, None]"


def test_plain_dicts_in_the_messages_channel_are_shown(store):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    reply = {"role": "assistant", "content": "Hello"}
    graph = StateGraph(State).add_node("reply", lambda _: {"messages": [reply]})
    graph = graph.add_edge(START, "reply").compile(PerdureSaver(store))
    for _ in range(2):
        graph.invoke({"messages": [{"role": "user", "content": "Hi"}]}, THREAD, durability="sync")
    assert graph.get_state(THREAD).values["messages"][1::2] == [reply, reply]
    assert shown(store) == ["Hi", "Hello"] * 2


class Lagging(PerdureSaver):
    """Lets the calls that LangGraph makes in the background overtake each other."""

    pick = random.Random(1)

    def put(self, *args):
        time.sleep(self.pick.random() / 200)
        return super().put(*args)

    def put_writes(self, *args, **kwargs):
        time.sleep(self.pick.random() / 100)
        super().put_writes(*args, **kwargs)


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize(
    "channel", [add_messages, operator.add, delta(3), delta(1000)], ids=["list", "add", "3", "1000"]
)
@pytest.mark.parametrize(
    "made", [AIMessage, lambda text: ("ai", text), lambda text: {"role": "ai", "content": text}]
)
def test_the_conversation_is_whole_and_in_order_however_calls_arrive(
    tmp_path, durability, channel, made
):
    words = ["a", "b", "b", "c", "a", "go"]
    nodes = [(f"n{n}", lambda _, w=word: {"messages": [made(w)]}) for n, word in enumerate(words)]
    graph = StateGraph(state_with(channel)).add_sequence(nodes).add_edge(START, "n0")
    with perdure.open(tmp_path) as store:
        for _ in range(2):
            graph.compile(Lagging(store)).invoke(say("go"), THREAD, durability=durability)
        assert shown(store) == ["go", *words] * 2


def test_a_list_that_is_trimmed_still_shows_each_message(store):
    channel = lambda old, new: (old + new)[-2:]  # noqa: E731
    graph = StateGraph(state_with(channel)).add_node("idle", lambda _: {})
    graph = graph.add_edge(START, "idle").compile(PerdureSaver(store))
    for word in "abcda":
        graph.invoke(say(word), THREAD)
    assert shown(store) == list("abcda")


def test_nothing_is_stored_behind_the_back_of_a_serializer_that_encrypts(tmp_path):
    class Cipher:
        def encrypt(self, data):
            return "xor", bytes(byte ^ 90 for byte in data)

        def decrypt(self, _, data):
            return self.encrypt(data)[1]

    with perdure.open(tmp_path) as store:
        saver = PerdureSaver(store, serde=EncryptedSerializer(Cipher()))
        repeat = tool("repeat", description="-")(saver.guard(lambda word: word))
        graph = tool_agent(saver, repeat, {"word": "secret"})
        graph.invoke(say("secret"), THREAD | {"metadata": {"user": "secret"}})
        assert texts(graph) == ["secret", "", "secret", "done"]
    assert b"secret" not in stored_bytes(tmp_path)


def test_storage_grows_with_what_is_new(tmp_path):
    def size_after(turns):
        def step(state):
            n = len(state["messages"])
            call = {"name": "work", "args": {}, "id": f"c{n // 2}"}
            if n % 2:
                return {"messages": [AIMessage("", tool_calls=[call])]}
            return {"messages": [ToolMessage(f"{n:16}" * 100, tool_call_id=call["id"])]}

        graph = StateGraph(state_with()).add_node(step).add_edge(START, "step")
        graph.add_conditional_edges(
            "step", lambda s: END if len(s["messages"]) > 2 * turns else "step"
        )
        with perdure.open(tmp_path / str(turns)) as store:
            graph.compile(PerdureSaver(store)).invoke(say("go"), THREAD, durability="sync")
            assert len(shown(store)) == 2 * turns + 1
        return len(stored_bytes(tmp_path / str(turns)))

    small = size_after(200)
    assert small < 2_000_000
    assert size_after(1000) < 5.5 * small


def test_savers_that_share_a_thread_see_each_others_writes_and_deletions(store, location):
    with perdure.open(location) as other:
        graphs = [echo(PerdureSaver(each)) for each in (store, other)]
        for turn, word in enumerate("abcd"):
            graphs[turn % 2].invoke(say(word), THREAD)
        assert "".join(texts(graphs[0])) == "aAbBcCdD"
        graphs[1].checkpointer.delete_thread("t")
        graphs[1].invoke(say("a"), THREAD)
        assert texts(graphs[0]) == ["a", "A"]


def test_memory_is_bounded_over_many_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "CACHED_BYTES", 1 << 20)
    with perdure.open(tmp_path) as store:
        graph = echo(PerdureSaver(store))

        def converse(n):
            config = {"configurable": {"thread_id": n}}
            for word in "ab":
                graph.invoke(say(word * 50_000), config)
            return len(texts(graph, config))

        tracemalloc.start()
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(converse, range(60))) == {4}
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/perdure/*")])
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 6 << 20


def test_a_turn_does_not_read_the_history_of_threads_that_outgrow_memory(store, monkeypatch):
    monkeypatch.setattr(threads, "CACHED_BYTES", 1 << 20)
    pages, read = View.pages, []

    def counted(*args, **kwargs):
        for page in pages(*args, **kwargs):
            read.extend(map(len, page))
            yield page

    monkeypatch.setattr(View, "pages", counted)
    graph = StateGraph(Box).add_node("write", lambda state: {"value": state["value"] * 10_000})
    graph = graph.add_edge(START, "write").compile(PerdureSaver(store))
    for turn in range(30):
        for id in "abc":
            config = {"configurable": {"thread_id": id}}
            graph.invoke({"value": f"{id}{turn:4}"}, config, durability="sync")
    assert sum(read) < 90 * 100_000
    history = [each.values["value"] for each in graph.get_state_history(config) if not each.next]
    assert history == [f"c{turn:4}" * 10_000 for turn in reversed(range(30))]


@CHANNELS
def test_a_thread_whose_lines_leave_memory_at_every_step_is_the_same(store, channel, monkeypatch):
    monkeypatch.setattr(threads, "CACHED_BYTES", 0)
    graph = echo(saver := PerdureSaver(store), channel)
    for word in "abc":
        graph.invoke(say(word), THREAD)
    saver.prune(["t"])
    graph.invoke(say("d"), THREAD)
    assert "".join(texts(graph)) == "".join(shown(store)) == "aAbBcCdD"
