"""Work that its caller dropped without ending it. The same process must be able to go on."""

import asyncio
import itertools
import sys
import threading
from contextlib import suppress

import pytest

import perdure
from perdure.testing import call, say, script
from perdure.waiting import offload
from tests.support.patience import until


class Stall:
    """Hangs in the first event loop that comes to it."""

    def __init__(self):
        self.calls = 0

    async def __call__(self):
        self.calls += 1
        await asyncio.sleep(600 if self.calls == 1 else 0)


def in_a_model(store, stall):
    async def model(request):
        await stall()
        return "Done."

    return lambda: perdure.Agent(model).arun(store.session("s"), "Go.", id="only")


def in_a_tool(store, stall):
    @perdure.tool(replay="safe")
    async def look() -> None:
        await stall()

    agent = perdure.Agent(script(call("look"), say("Done.")), tools=[look])
    return lambda: agent.arun(store.session("s"), "Go.", id="only")


def in_a_step(store, stall):
    @perdure.step(replay="safe")
    async def look():
        await stall()

    @perdure.workflow(name=f"stalled in {store.log.location}")
    async def flow():
        await look()

    return lambda: store.arun(flow, id="only")


def in_a_command(store, stall):
    async def handler(draft, command):
        await stall()

    return lambda: store.state("s", {}).aexecute("only", None, handler)


def close_a_loop_under(start, stall):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)  # it would report its tasks in some later test
    task = loop.create_task(start())
    while not stall.calls:
        assert not task.done()
        loop.run_until_complete(asyncio.sleep(0.005))
    loop.close()


@pytest.mark.parametrize("prepare", [in_a_model, in_a_tool, in_a_step, in_a_command])
def test_work_goes_on_after_its_event_loop_was_closed(store, prepare):
    start = prepare(store, stall := Stall())
    close_a_loop_under(start, stall)

    def has_finished():
        with suppress(perdure.BusyError):
            asyncio.run(start())
            return True

    until(has_finished)
    assert stall.calls == 2


def test_a_task_that_catches_ctrl_c_can_run_its_agent_again(store):
    def strike(frame, event, _):
        if event == "call" and frame.f_code is offload.__code__:
            raise KeyboardInterrupt

    async def model(request):
        if not requests:
            sys.setprofile(strike)
        requests.append(request)
        return "Done."

    async def main():
        with pytest.raises(KeyboardInterrupt):
            await agent.arun(session, "Go.", id="only")
        await asyncio.to_thread(until, lambda: session.in_flight().status == "interrupted")
        return await agent.arun(session, "Go.", id="only")

    agent, session, requests = perdure.Agent(model), store.session("s"), []
    assert asyncio.run(main()).text == "Done."


def test_a_payment_is_not_repeated_after_its_event_loop_was_closed(store):
    stall = Stall()

    @perdure.step
    async def pay():
        await stall()

    @perdure.workflow(name=f"pays in {store.log.location}")
    async def flow():
        await pay()

    close_a_loop_under(lambda: store.arun(flow, id="r"), stall)
    until(lambda: store.get_run("r").status == "interrupted")
    with pytest.raises(perdure.UnknownOutcomeError):
        store.resume("r")
    assert stall.calls == 1


def test_the_collector_may_end_a_transaction_at_any_point_of_another(tmp_path):
    def unfinished(board):
        with board.transaction() as draft:
            draft["n"] = -1
            yield

    def add_one(board):
        with board.transaction() as draft:
            draft["n"] += 1

    def collect_at_each_point():
        for step in itertools.count():
            next(garbage := unfinished(dropped))
            places = itertools.count()

            def on_event(*_, step=step, places=places, garbage=garbage):
                if next(places) == step:
                    garbage.close()  # as the collector would

            sys.setprofile(on_event)
            add_one(busy)
            sys.setprofile(None)
            garbage.close()
            add_one(dropped)
            if next(places) <= step:
                break
        counts.append(step + 1)

    store, counts = perdure.open(tmp_path), []
    busy, dropped = store.state("busy", {"n": 0}), store.state("dropped", {"n": 0})
    threading.Thread(target=collect_at_each_point, daemon=True).start()  # since it might hang
    until(lambda: counts)
    assert busy.read()["n"] == dropped.read()["n"] == counts[0] > 50
    store.close()
