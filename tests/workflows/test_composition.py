import asyncio
import threading
import time
from dataclasses import dataclass
from functools import partial

import pytest

import perdure
from perdure import UnknownOutcomeError, step, workflow


@step
def double(n: int) -> int:
    return 2 * n


@step
async def halve(n: int) -> float:
    return 10 / n


def drive(store, *workflows):
    store.worker(*workflows).run(until_idle=True)


def test_map_keeps_order_and_its_limit(store):
    together, inside, peak = threading.Barrier(3, timeout=20), set(), []

    @step
    def work(n):
        inside.add(n)
        together.wait()
        peak.append(len(inside))
        inside.remove(n)
        return n

    assert store.run(workflow(lambda: perdure.map(work, range(9), limit=3))) == list(range(9))
    assert max(peak) == 3


def test_gather_takes_sync_and_async_steps_children_and_groups(store):
    child = workflow(name="child")(lambda n: double(n) + 1)

    def calls():
        return lambda: double(1), halve(5), lambda: halve(2), partial(child, 3), nested

    def nested():
        return perdure.map(double, [4, 5])

    @workflow
    async def flow():
        return [*await perdure.agather(*calls()), await perdure.amap(halve, [1])]

    expected = [2, 2.0, 5.0, 7, [8, 10]]
    assert store.run(workflow(lambda: perdure.gather(*calls()))) == expected
    assert store.run(flow) == asyncio.run(store.arun(flow)) == [*expected, [10.0]]


def test_siblings_of_a_failure_finish(store):
    @workflow
    def returned():
        return [str(each) for each in perdure.map(halve, [0, 5], return_exceptions=True)]

    @workflow
    async def plain():
        async def slow():
            await perdure.asleep(0)
            return await halve(await halve(1) // 5 and 2)

        await asyncio.gather(halve(0), slow())

    assert store.run(returned) == ["division by zero", "2.0"]
    for id, flow in (
        ("map", workflow(lambda: perdure.map(halve, [0, 1, 2], limit=1))),
        ("a", plain),
    ):
        with pytest.raises(ZeroDivisionError):
            store.run(flow, id=id)
        states = [each.state for each in store.get_run(id).steps() if each.kind == "step"]
        assert sorted(states) == ["completed", "completed", "failed"]


def test_siblings_of_a_blocked_item_finish(store, world):
    @step
    def act(n):
        world.do(n)
        world.die()
        return n

    world.crash(flow := workflow(lambda: perdure.map(act, range(4), limit=1)))
    with pytest.raises(UnknownOutcomeError):
        store.run(flow, id="r")
    assert world.done == list("0123")
    store.get_run("r").resolve("0.0.0", result="given")
    assert store.run(flow, id="r") == ["given", 1, 2, 3]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: perdure.gather(double(1)),
        lambda: perdure.map(double, {1, 2}),
        lambda: perdure.map(double, [1], limit=0),
        lambda: perdure.sleep(float("nan")),
        lambda: double(object()),
    ],
)
def test_misuse_is_named(store, misuse):
    with pytest.raises(perdure.InvalidValueError):
        store.run(workflow(misuse))


def test_blocking_calls_are_refused_on_the_event_loop(store):
    @workflow
    async def flow():
        perdure.sleep(1)

    with pytest.raises(perdure.PerdureError, match="asleep"):
        store.run(flow)


def test_a_child_resumes_inside_its_own_run(store, world):
    @step
    def act(what):
        world.do(what)
        if what == "b":
            world.die()

    child = workflow(name="child")(lambda: [act("a"), act("b"), act("c")])
    world.crash(parent := workflow(name="parent")(lambda: len(child())))
    with pytest.raises(UnknownOutcomeError):
        store.run(parent, id="r")
    assert [run.status for run in store.runs()] == ["blocked", "blocked"]
    store.get_run("r").resolve(result=None)
    drive(store, parent)
    assert store.get_run("r").result(0) == 3
    assert world.done == list("abc")
    assert [run.id for run in store.runs(parent="r")] == [store.get_run("r").steps()[0].run_id]


def test_progress_in_a_child_is_progress_of_its_parent(store, world):
    @workflow
    def child():
        for n in range(6):
            double(n)
            if str(n) not in world.done:
                world.do(n)
                world.die()
        return "done"

    parent = workflow(lambda: child())
    for _ in range(6):
        world.crash(parent)
    assert store.run(parent, id="r") == "done"


def test_a_childs_failure_is_raised_in_its_parent(store):
    @workflow
    async def child(n: int):
        return await halve(n)

    @workflow
    async def parent():
        try:
            return await child(0)
        except ZeroDivisionError:
            return await child(2)

    assert store.run(parent) == 5


def test_a_sleep_counts_from_its_first_start(store, world):
    flow = workflow(lambda: perdure.sleep(3600))
    process = world.spawn(lambda store: store.run(flow, id="r"))
    world.until(lambda: store.runs(status="waiting"))
    needs = store.get_run("r").info().needs
    process.kill()
    process.join()
    process = world.spawn(lambda store: store.run(flow, id="r"))
    world.until(lambda: [e.text for e in store.get_run("r").timeline()][-2:-1] == ["resumed"])
    assert store.get_run("r").info().needs == needs
    process.kill()


def test_sleeping_and_waiting_runs_hold_no_thread(store):
    @workflow
    def napper():
        before = perdure.now()
        perdure.sleep(0.3)
        return (perdure.now() - before).total_seconds()

    @workflow
    async def waiter():
        return await asyncio.gather(perdure.await_signal("a"), perdure.await_signal("b"))

    waiting = [store.submit(waiter) for _ in range(3)]
    with store.worker(napper, waiter, concurrency=1):
        assert store.submit(napper).result(30) >= 0.3
        assert {run.status for run in waiting} == {"waiting"}
        for run in waiting:
            run.signal("b", 2)
            run.signal("a", 1)
        assert [run.result(30) for run in waiting] == [[1, 2]] * 3


@dataclass
class Verdict:
    ok: bool


def test_early_signals_are_kept_in_order_and_taken_once(store):
    @workflow
    def flow():
        return [perdure.wait("v", Verdict).ok, perdure.wait("v", Verdict).ok, perdure.wait("end")]

    run = store.submit(flow, id="r")
    for _ in range(2):
        run.signal("v", Verdict(True), id="first")
    run.signal("v", {"ok": False})
    drive(store, flow)
    assert [need["name"] for need in run.info().needs] == ["end"]
    run.signal("end")
    assert store.run(flow, id="r") == [True, False, None]
    with pytest.raises(perdure.ConflictError):
        run.signal("end")


def test_a_signal_from_another_process_ends_a_wait(store, world):
    def send(store):
        world.until(lambda: store.runs(status="waiting"))
        store.get_run("r").signal("go", 7)

    world.spawn(send)
    assert store.run(workflow(lambda: perdure.wait("go", timeout=30)), id="r") == 7


def test_a_signal_after_the_timeout_is_left_for_the_next_wait(store):
    @workflow
    def flow():
        try:
            return perdure.wait("go", timeout=0.2)
        except TimeoutError:
            return ["late", perdure.wait("go")]

    run = store.submit(flow)
    drive(store, flow)
    time.sleep(0.25)
    run.signal("go", 1)
    drive(store, flow)
    assert run.result(0) == ["late", 1]


@pytest.mark.parametrize("parks", [True, False])
def test_items_that_wait_make_room_for_the_rest(store, world, parks):
    act = step(name="act")(lambda what: world.do(what))

    def item(n):
        act(f"ask {n}")
        perdure.sleep(0.01)
        return [n, perdure.wait(f"go {n}"), act(f"end {n}")][:2]

    flow = workflow(lambda: perdure.map(item, range(3), limit=1))
    run = store.submit(flow, id="r")
    runner = world.spawn(lambda s: s.worker(flow).run() if parks else s.run(flow, id="r"))
    world.until(lambda: len(run.info().needs) == 3)
    run.signal("go 2", "c")
    world.until(lambda: "end 2" in world.done)
    run.signal("go 0", "a")
    run.signal("go 1", "b")
    assert run.result(30) == [[0, "a"], [1, "b"], [2, "c"]]
    assert len(world.done) == len(set(world.done)) == 6
    runner.kill()


def test_a_waiting_task_does_not_hold_up_the_others(store, world):
    @workflow
    async def flow():
        answer = asyncio.create_task(perdure.await_signal("go"))
        await asyncio.sleep(0.2)
        await halve(1)
        return await answer

    run = store.submit(flow)
    drive(store, flow)
    assert [(each.name, each.state) for each in run.steps()] == [
        ("go", "started"),
        ("halve", "completed"),
    ]
    run.signal("go", 1)
    drive(store, flow)
    assert run.result(0) == 1


def test_a_waiting_child_parks_its_parent(store):
    child = workflow(name="child")(lambda: [perdure.sleep(0.1), perdure.wait("go")][1])
    run = store.submit(parent := workflow(name="parent")(lambda: child()))
    with store.worker(parent):
        while not (children := store.runs(parent=run.id)):
            time.sleep(0.01)
        store.get_run(children[0].id).signal("go", 4)
        assert run.result(30) == 4


@pytest.mark.parametrize("then", ["completed", "waiting", "failed"])
def test_a_child_whose_failure_was_caught_cannot_be_retried(store, then):
    child = workflow(name="child")(lambda: 1 / 0)

    @workflow
    def parent():
        perdure.gather(child, return_exceptions=True)
        if then == "waiting":
            perdure.wait("never")
        assert then == "completed"

    run = store.submit(parent)
    store.worker(parent).run(until_idle=True)
    failed = store.get_run(store.runs(parent=run.id)[0].id)
    with pytest.raises(perdure.ConflictError, match="will not come back"):
        failed.retry()
    assert (run.status, failed.status) == (then, "failed")
