import asyncio
import random
import threading
import time
from collections import Counter
from datetime import datetime

import pytest

import perdure
from perdure import step, workflow


def test_a_worker_runs_only_what_it_was_given(store):
    ours, theirs = workflow(name="ours")(lambda: 1), workflow(name="theirs")(lambda: 2)
    runs = store.submit(ours), store.submit(theirs)
    store.worker(ours).run(until_idle=True)
    assert [run.status for run in runs] == ["completed", "queued"]
    with pytest.raises(perdure.InvalidValueError, match="named 'ours'"):
        store.worker(ours, workflow(name="ours")(lambda: 3))


def test_concurrency_is_limited(store):
    together, inside, peak = threading.Barrier(2, timeout=20), set(), []

    @workflow
    def flow(n):
        inside.add(n)
        together.wait()
        peak.append(len(inside))
        inside.remove(n)

    for n in range(6):
        store.submit(flow, n)
    store.worker(flow, concurrency=2).run(until_idle=True)
    assert (max(peak), len(store.runs(status="completed"))) == (2, 6)


@pytest.mark.parametrize("nested", [False, True])
def test_sigterm_lets_the_step_finish_and_starts_no_other(store, world, nested):
    @step
    def act(what):
        world.do(what)
        world.until(lambda: "go" in world.done)

    inner = workflow(name="inner")(lambda: perdure.map(act, "ab", limit=1))
    run = store.submit(flow := workflow(lambda: inner()) if nested else inner)
    process = world.spawn(lambda store: store.worker(flow).run())
    world.until(lambda: world.done)
    process.terminate()
    time.sleep(0.3)
    world.do("go")
    process.join(30)
    assert (process.exitcode, run.status, world.done) == (0, "queued", ["a", "go"])
    store.worker(flow).run(until_idle=True)
    assert (run.status, world.done) == ("completed", ["a", "go", "b"])


def test_an_embedded_worker_uses_the_applications_loop(store):
    @step
    async def loop_id():
        return id(asyncio.get_running_loop())

    @workflow
    async def flow():
        return await loop_id()

    async def main():
        async with store.worker(flow, plain := workflow(lambda: "plain")):
            runs = [await store.asubmit(flow), await store.asubmit(plain)]
            assert [await run.aresult(30) for run in runs] == [await loop_id(), "plain"]

    asyncio.run(main())


def test_a_diverged_run_is_reported_and_left_for_the_right_code(store, world, caplog):
    act = step(name="act")(lambda what: what)
    world.crash(right := workflow(name="flow")(lambda: [act(1), world.die()]))
    store.worker(workflow(name="flow")(lambda: act(2))).run(until_idle=True)
    assert "diverged" in caplog.text
    store.worker(right).run(until_idle=True)
    assert store.get_run("r").result(0) == [1, None]


def test_only_the_run_that_kills_its_workers_is_blocked(store, world):
    @step(replay="safe")
    def work(kills):
        time.sleep(0.1 if kills else 0.4)
        if kills:
            world.die()

    flow = workflow(lambda kills: work(kills))
    runs = [store.submit(flow, kills) for kills in (False, True, False)]
    for _ in range(5):
        world.spawn(lambda store: store.worker(flow).run(until_idle=True)).join(30)
    assert [run.status for run in runs] == ["completed", "blocked", "completed"]


def test_a_schedule_fires_once_however_many_workers_there_are(store, world):
    act = step(name="act")(lambda at: world.do(at))

    @workflow(cron="* * * * * *")
    def tick(at: datetime):
        act(at.isoformat())

    workers = [world.spawn(lambda store: store.worker(tick).run()) for _ in range(3)]
    world.until(lambda: len(world.done) >= 2)
    for worker in workers:
        worker.terminate()
        worker.join()
    store.worker(tick).run(until_idle=True)  # a run that SIGTERM met has gone back to the queue
    assert store.prune(keep=0) == []
    assert [run.status for run in store.runs()] == ["completed"] * len(world.done)
    assert len(world.done) == len(set(world.done))
    with pytest.raises(perdure.InvalidValueError, match="not a schedule"):
        workflow(cron="every day")


def test_1000_runs_on_three_workers_that_are_killed_at_random(store, world):
    @step(replay="safe")
    def price(n: int) -> int:
        return 3 * n

    @step
    def charge(n: int, amount: int) -> int:
        world.do(f"charge {n}")
        time.sleep(0.003)
        return amount + 1

    @step(recover=lambda key: -1 if any(line.endswith(key) for line in world.done) else None)
    def ship(n: int) -> int:
        world.do(f"ship {n} {perdure.current().key}")
        return -1

    @workflow
    def order(n: int) -> int:
        paid = charge(n, price(n))
        return paid + sum(perdure.gather(lambda: ship(n), lambda: price(paid)))

    def start():
        return world.spawn(lambda store: store.worker(order, concurrency=4).run())

    for n in range(1000):
        store.submit(order, n, id=str(n))
    chance, workers, kills = random.Random(6), [start() for _ in range(3)], 0
    # Kills follow the work and not the clock, so that a slow machine sees as many.
    while (effects := len(world.done)) < 1700:
        world.until(lambda: len(world.done) >= effects + chance.randint(30, 90))
        victim = workers.pop(chance.randrange(3))
        victim.kill()
        victim.join()
        workers.append(start())
        kills += 1
    world.until(
        lambda: time.sleep(0.3) or {r.status for r in store.runs()} <= {"completed", "blocked"}
    )
    for worker in workers:
        worker.kill()

    counts = Counter(" ".join(line.split()[:2]) for line in world.done)
    blocked = store.runs(status="blocked")
    assert kills >= 10
    assert max(counts.values()) == 1
    assert 0 < len(blocked) <= 4 * kills
    for run in store.runs(status="completed"):
        n = int(run.id)
        assert store.run(order, n, id=run.id) == 12 * n + 3
        assert counts[f"charge {n}"] == counts[f"ship {n}"] == 1
    for run in blocked:
        texts = [event.text for event in store.get_run(run.id).timeline()]
        assert [need["name"] for need in run.needs] == ["charge"]
        assert texts[texts.index("step charge started") + 1] == "the process died"
    assert len(store.runs()) == 1000


def test_a_worker_that_was_stopped_can_work_again(store):
    flow = workflow(name="flow")(lambda: 1)
    with store.worker(flow) as worker:
        worker.stop()
        time.sleep(0.2)
    run = store.submit(flow)
    worker.run(until_idle=True)
    assert run.status == "completed"
