"""A workflow's code may block, start threads and start other runs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import perdure
from perdure import step, workflow
from perdure.testing import call, say
from perdure.waiting.threads import background_loop


async def model(request):
    """Like a provider's, it does its work on the clients' loop."""
    reply = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, say("hello")), background_loop())
    return await asyncio.wrap_future(reply)


def test_async_code_may_make_blocking_calls_at_any_depth(store):
    inner = perdure.Agent(model)

    @perdure.tool
    async def ask() -> str:
        return inner.run(store.session("inner"), "Hi").text

    async def asking(request):
        last = request.messages[-1]
        return call("ask") if last.role == "user" else say(last.text)

    async def double(text):
        return perdure.Agent(model).run(store.session("double"), "Hi").text + text

    @step
    async def deep() -> list[str]:
        return perdure.map(double, ["!"])

    @workflow
    async def flow():
        return [perdure.Agent(asking, tools=[ask]).run(None, "Go").text, await deep()]

    assert store.run(flow) == ["hello", ["hello!"]]


def test_an_async_model_may_make_blocking_calls(store):
    async def relaying(request):
        return perdure.Agent(model).run(store.session("inner"), "Hi").message

    assert perdure.Agent(relaying).run(store.session("outer"), "Go").text == "hello"


def in_pool(fn):
    with ThreadPoolExecutor() as pool, suppress(Exception):
        pool.submit(fn).result()


def in_thread(fn):
    thread = threading.Thread(target=in_pool, args=[fn])
    thread.start()
    thread.join()


@pytest.mark.parametrize("elsewhere", [in_pool, in_thread])
def test_a_step_on_the_workflows_own_thread_is_refused(store, world, elsewhere):
    act = step(name="act")(lambda: world.do("act"))
    with pytest.raises(perdure.PerdureError, match=r"act on a thread.*perdure\.map"):
        store.run(workflow(name="flow")(lambda: elsewhere(act)), id="r")
    assert world.done == []
    outer = step(name="outer")(lambda: elsewhere(act))
    store.run(workflow(name="flow")(lambda: outer()), id="r")
    assert world.done == ["act"]


def test_a_step_on_an_unrelated_thread_is_a_plain_function(store):
    act = step(name="act")(lambda: "plain")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert store.run(workflow(name="flow")(lambda: pool.submit(act).result())) == "plain"


def test_prune_spares_a_run_that_an_unfinished_one_started(store, world):
    act = step(name="act")(lambda: world.do("act"))
    inner = workflow(name="inner")(lambda: act())

    def use(store):
        outer = workflow(name="outer")(lambda: [store.run(inner, id="inner"), world.die()])
        store.run(outer, id="outer")

    world.spawn(use).join(30)
    assert store.prune(keep=0) == []
    use(store)
    assert world.done == ["act"]
    assert sorted(store.prune(keep=0)) == ["inner", "outer"]


def test_a_loop_of_the_workflows_own_may_not_make_calls_that_could_swap(store):
    @step
    async def draw(n: int) -> int:
        return n

    async def both(*numbers):
        return [*await asyncio.gather(*map(draw, numbers)), await draw(0), await draw(0)]

    flow = workflow(name="flow")(lambda numbers: asyncio.run(both(*numbers)))
    assert store.run(flow, [1, 2]) == [1, 2, 0, 0]
    with pytest.raises(perdure.PerdureError, match="same call of draw from two tasks"):
        store.run(flow, [1, 1])
