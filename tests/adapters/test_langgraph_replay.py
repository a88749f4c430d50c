"""A guarded call stays the same call, whatever happens to its thread and its run."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import perdure
from perdure.adapters.langgraph import PerdureSaver
from tests.adapters.graphs import THREAD

COPY = {"configurable": {"thread_id": "copy"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


def started(saver, node):
    graph = StateGraph(State).add_sequence([("first", lambda _: {}), ("node", node)])
    graph = graph.add_edge(START, "first").compile(saver)
    try:
        asyncio.run(graph.ainvoke({"log": []}, THREAD))
    except TimeoutError:
        return graph
    assert graph.get_state(THREAD).interrupts
    return graph


def resume(graph, answer=None, config=THREAD):
    return graph.invoke(answer and Command(resume=answer), config)["log"]


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_each_call_gets_its_own_answer(store, is_cut_off):
    saver = PerdureSaver(store)

    @saver.guard(recover=lambda _: "yes")
    def pay(who):
        answer = interrupt(who)
        if is_cut_off and who == "Ann":
            raise TimeoutError
        return answer

    graph = started(saver, lambda _: {"log": [pay("Ann"), pay("Bob")]})
    if is_cut_off:
        with pytest.raises(TimeoutError):
            resume(graph, "yes")
    else:
        resume(graph, "yes")
    assert resume(graph, "no") == ["yes", "no"]


@pytest.mark.parametrize("upkeep", ["prune", "copy", "edit"])
def test_a_finished_call_of_a_paused_thread_is_not_repeated(store, upkeep):
    saver, paid = PerdureSaver(store), []
    pay = saver.guard(lambda s: paid.append(s) or "paid")
    graph = started(saver, lambda s: {"log": [pay(s), interrupt("go on?")]})
    if upkeep == "copy":
        saver.copy_thread("t", "copy")
        assert resume(graph, "copied", COPY) == ["paid", "copied"]
    else:
        assert store.prune(keep=0)
        if upkeep == "edit":
            graph.update_state(THREAD, {"log": ["note"]})
        saver.prune(["t"])
    assert resume(graph, "yes")[-2:] == ["paid", "yes"]
    assert len(paid) == 1


@pytest.fixture
def cut_off(store):
    saver, calls = PerdureSaver(store), []

    @saver.guard
    def pay(s):
        calls.append(s)
        raise TimeoutError

    yield started(saver, pay)
    assert len(calls) == 1


def test_editing_the_state_does_not_settle_an_unknown_outcome(store, cut_off):
    for note in "ab":
        cut_off.update_state(THREAD, {"log": [note]}, as_node="first")
        with pytest.raises(perdure.UnknownOutcomeError):
            resume(cut_off)
    store.get_run(store.runs()[0].id).resolve(result={"log": ["paid"]})
    assert resume(cut_off) == ["a", "b", "paid"]


def test_a_copy_has_its_own_unknown_outcome(store, cut_off):
    cut_off.checkpointer.copy_thread("t", "copy")
    cut_off.checkpointer.delete_thread("t")
    with pytest.raises(perdure.UnknownOutcomeError):
        resume(cut_off, config=COPY)
    store.get_run(store.runs()[0].id).resolve(result={"log": ["paid"]})
    assert resume(cut_off, config=COPY) == ["paid"]


def test_a_call_whose_cancelled_run_was_pruned_is_refused(store, cut_off):
    store.get_run(store.runs()[0].id).cancel()
    store.prune(keep=0)
    with pytest.raises(perdure.ConflictError, match="deleted"):
        resume(cut_off)


def test_a_call_that_was_cut_off_is_listed_as_an_unknown_outcome(store, cut_off):
    (item,) = store.attention()
    assert (item.reason, item.name, item.actions) == (
        "unknown_outcome",
        "pay",
        ("resolve", "cancel"),
    )


@pytest.mark.parametrize("name", ["state", "store", "config", "writer", "runtime", "self"])
def test_an_argument_counts_whatever_its_name(store, name):
    saver, places = PerdureSaver(store), ["NY"]
    file = saver.guard(
        lambda state="", store="", config="", writer="", runtime="", self="": (
            state + store + config + writer + runtime + self
        )
    )
    graph = started(
        saver, lambda _: {"log": [*(file(**{name: p}) for p in places), interrupt("?")]}
    )
    places.insert(0, "CA")
    assert resume(graph, "yes") == ["CA", "NY", "yes"]


def test_the_objects_of_a_method_are_not_mixed_up(store):
    saver = PerdureSaver(store)

    class Bank:
        def __init__(self, name):
            self.name, self.calls = name, 0

        @saver.guard
        def pay(self):
            self.calls += 1
            return self.name

    a, b, c = map(Bank, "abc")
    banks = [a, b]
    graph = started(saver, lambda _: {"log": [*(bank.pay() for bank in banks), interrupt("?")]})
    banks[:] = c, b, a
    with pytest.raises(perdure.ConflictError, match="another name"):
        resume(graph, "yes")
    banks[:] = b, a, c
    assert resume(graph, "yes") == ["b", "a", "c", "yes"]
    assert [bank.calls for bank in banks] == [1, 1, 1]


def test_calls_side_by_side_get_their_own_answers_and_still_overlap(store):
    saver = PerdureSaver(store)

    @saver.guard
    async def ask(who):
        return interrupt(who)

    @saver.guard
    async def meet(wait):
        await asyncio.wait_for(wait(), 5)

    async def node(_):
        answers = await asyncio.gather(*map(ask, "abcde"))
        event = asyncio.Event()
        await asyncio.gather(meet(event.wait), meet(lambda: asyncio.sleep(0, event.set())))
        return {"log": answers}

    graph = started(saver, node)
    for who in "abcde":
        assert graph.get_state(THREAD).interrupts[0].value == who
        asyncio.run(graph.ainvoke(Command(resume=who), THREAD))
    assert graph.get_state(THREAD).values["log"] == list("abcde")
