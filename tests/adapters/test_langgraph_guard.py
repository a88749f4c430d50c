import asyncio
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, Send, interrupt

import perdure
from perdure.adapters.langgraph import PerdureSaver, guard
from tests.adapters.graphs import THREAD, say, state_with, tool_agent


class Stop(BaseException):
    """Ends a run as Ctrl-C does."""


class Bank:
    """An agent whose tool raises `first` the first time."""

    def __init__(self, store, first, *, awaits=False, calls=1, told=False, **options):
        self.keys, self.awaits, self.saver = [], awaits, PerdureSaver(store)

        def pay(
            order: str, id: Annotated[str, InjectedToolCallId], s: Annotated[dict, InjectedState]
        ):
            self.keys.append(perdure.current().key)
            if first and len(self.keys) == 1:
                raise first
            return "paid"

        async def apay(order: str):
            return pay(order, "", {})

        refund = tool("refund", description="-")(
            self.saver.guard(**options)(apay if awaits else pay)
        )
        made = [{"order": "7"}] * calls
        self.graph = tool_agent(self.saver, refund, *made, handle_tool_errors=told)

    def run(self, input=None):
        if self.awaits:
            return asyncio.run(self.graph.ainvoke(input, THREAD))["messages"][-2].text
        return self.graph.invoke(input, THREAD)["messages"][-2].text


@pytest.mark.parametrize("awaits", [False, True])
@pytest.mark.parametrize("first", [Stop, TimeoutError])
@pytest.mark.parametrize("again", [None, say("Refund it, I said")], ids=["resumed", "asked again"])
def test_a_call_of_unknown_outcome_is_not_repeated_until_it_is_resolved(
    store, awaits, first, again
):
    bank = Bank(store, first, awaits=awaits)
    with pytest.raises(first):
        bank.run(say("Refund"))
    with pytest.raises(perdure.UnknownOutcomeError, match=bank.keys[0]):
        bank.run(again)
    (blocked,) = store.runs(status="blocked")
    store.get_run(blocked.id).resolve(result="paid by hand")

    assert bank.run(again) == "paid by hand"
    assert len(bank.keys) == 1
    assert bank.run(say("And once more")) == "paid"
    assert len(set(bank.keys)) == 2


def test_a_model_that_was_told_of_an_exception_repeats_the_call_only_once_approved(store):
    bank = Bank(store, TimeoutError, told=True)
    assert "TimeoutError" in bank.run(say("Refund"))
    assert "UnknownOutcomeError" in bank.run(say("Again"))
    store.get_run(store.runs()[0].id).resolve(retry=True)
    assert bank.run(say("Again")) == "paid"
    assert bank.keys == [bank.keys[0]] * 2


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (Stop, {"replay": "safe"}),
        (TimeoutError, {"replay": "safe"}),
        (TimeoutError, {"recover": lambda _: None}),
        (perdure.ToolError, {}),
    ],
)
def test_a_call_that_may_run_again_keeps_its_key(store, first, options):
    bank = Bank(store, first, **options)
    with pytest.raises(first):
        bank.run(say("Refund"))
    assert bank.run() == "paid"
    assert bank.keys == [bank.keys[0]] * 2


def test_equal_calls_side_by_side_each_run_and_go_with_their_thread(store):
    bank = Bank(store, None, calls=3)
    bank.run(say("Refund thrice"))
    assert len(set(bank.keys)) == len(store.runs()) == 3
    bank.saver.delete_thread("t")
    assert store.runs() == []


@pytest.mark.parametrize("nested", [False, True])
def test_a_node_that_starts_over_gets_the_results_of_the_calls_that_it_had_made(store, nested):
    saver, sent = PerdureSaver(store), []

    @saver.guard
    def send(text):
        sent.append(text)
        return ToolMessage(f"sent {len(sent)}", tool_call_id="c"), 1

    def node(state):
        receipts = [send("hi"), send("hi")]
        assert type(receipts[0]) is tuple
        interrupt("go on?")
        return {"messages": [message for message, _ in receipts]}

    graph = StateGraph(state_with()).add_node(node).add_edge(START, "node")
    if nested:
        graph = StateGraph(state_with()).add_node("in", graph.compile()).add_edge(START, "in")
    graph.compile(saver).invoke(say("go"), THREAD)
    messages = graph.compile(saver).invoke(Command(resume=True), THREAD)["messages"]
    assert [message.text for message in messages] == ["go", "sent 1", "sent 2"]
    assert send("outside a graph")[0].text == "sent 3"


def test_a_guarded_node_may_interrupt_before_its_effect(store):
    saver, sent = PerdureSaver(store), []

    @saver.guard
    def node(state):
        sent.append(interrupt("to whom?"))
        return Command(update={"messages": [AIMessage("sent")]})

    graph = StateGraph(state_with()).add_node(node).add_edge(START, "node").compile(saver)
    assert graph.invoke(say("go"), THREAD)["__interrupt__"][0].value == "to whom?"
    assert graph.invoke(Command(resume="Ann"), THREAD)["messages"][-1].text == "sent"
    assert sent == ["Ann"]


def test_a_task_of_the_functional_api_is_guarded(store):
    saver = PerdureSaver(store)

    @task
    @saver.guard
    def pay(order):
        raise TimeoutError

    flow = entrypoint(checkpointer=saver)(lambda order: pay(order).result())
    with pytest.raises(TimeoutError):
        flow.invoke("7", THREAD)
    with pytest.raises(perdure.UnknownOutcomeError):
        flow.invoke(None, THREAD)


def test_a_call_whose_checkpoint_is_not_stored_does_not_run(store, monkeypatch):
    monkeypatch.setattr(guard, "CHECKPOINT_PATIENCE_SECONDS", 0.05)
    bank = Bank(store, None)
    with pytest.raises(perdure.ConflictError, match='durability="exit"'):
        bank.graph.invoke(say("Refund"), THREAD, durability="exit")
    assert bank.keys == []


@pytest.mark.parametrize(
    "result",
    [
        {"messages": ("assistant", "hi")},
        [(), {1: ([("a", 1)], [2])}],
        Command(update=[("messages", ("ai", "hi"))], goto=(Send("b", {"pair": (1, 2)}),)),
    ],
)
def test_tuples_anywhere_in_a_result_stay_tuples(store, result):
    saver, seen = PerdureSaver(store), []
    give = saver.guard(lambda: result)

    def node(_):
        seen.append(give())
        interrupt("go on?")

    graph = StateGraph(state_with()).add_node(node).add_edge(START, "node").compile(saver)
    graph.invoke(say("go"), THREAD)
    graph.invoke(Command(resume=True), THREAD)
    assert seen == [result, result]
