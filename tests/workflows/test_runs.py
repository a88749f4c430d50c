import asyncio
import time
from datetime import timedelta
from pathlib import Path

import pytest

import perdure
from perdure import Budget, ConflictError, InvalidValueError, RunFailedError, Spent, step, workflow


@workflow
def echo(text: str, times: int = 1) -> str:
    return text * times


def test_an_id_stands_for_one_call(store):
    assert store.run(echo, "a", id="r") == store.run(echo, text="a", id="r") == "a"
    for start in (store.run, store.submit):
        with pytest.raises(ConflictError, match=r'"a".*"b"'):
            start(echo, "b", id="r")
        with pytest.raises(ConflictError):
            start(workflow(lambda text: 0), "a", id="r")
    info = store.get_run("r").info()
    assert (info.workflow, info.input, info.result) == ("echo", {"text": "a"}, "a")


def test_bad_arguments_create_no_run(store):
    for start in (store.run, store.submit):
        for args, kwargs in [((), {}), ((1,), {}), (("a",), {"x": 1}), (("a",), {"budget": 5})]:
            with pytest.raises(InvalidValueError):
                start(echo, *args, **kwargs)
        with pytest.raises(InvalidValueError, match="Decorate"):
            start(len, "a")
    assert store.runs() == []
    with pytest.raises(perdure.NotFoundError):
        store.get_run("r")


def test_a_live_run_has_one_driver(store, world):
    flow = workflow(lambda: time.sleep(60))
    process = world.spawn(lambda store: store.run(flow, id="r"))
    world.until(lambda: store.runs(status="running"))
    with pytest.raises(perdure.BusyError):
        store.run(flow, id="r")
    with pytest.raises(TimeoutError, match="still running"):
        store.get_run("r").result(0.01)
    process.kill()
    process.join()
    assert [run.id for run in store.runs(status="interrupted")] == ["r"]


def test_a_failed_run_is_retried_from_the_failing_step(store, world):
    broken = {"b", "c"}

    @step
    def act(what):
        world.do(f"{what} {perdure.current().key}")
        if what in broken:
            raise OSError(what)

    @workflow
    def flow():
        try:
            perdure.map(act, "abc", limit=1)
        except OSError as error:
            act("clean up")
            raise RuntimeError("gave up") from error
        act("z")
        world.die()
        return "done"

    for _ in range(2):
        with pytest.raises(RuntimeError, match="gave up"):
            store.run(flow, id="r")
    assert store.get_run("r").info().reason == "error"
    broken.clear()
    assert store.get_run("r").retry()
    world.crash(flow)
    assert store.resume("r") == "done"
    assert [line[0] for line in world.done] == list("abccbcz")
    assert len({line.split()[-1] for line in world.done}) == 5


def test_a_retry_goes_down_into_the_child_that_failed(store, world):
    @step
    def act(what):
        world.do(what)
        assert world.done != ["a", "b"]

    child = workflow(name="retried child")(lambda: [act("a"), act("b")])
    with pytest.raises(AssertionError):
        store.run(workflow(name="retried parent")(lambda: len(child())), id="r")
    assert store.resume("r") == 2
    assert world.done == list("abb")


def test_a_run_that_keeps_killing_its_process_is_blocked(store, world):
    deadly = step(name="deadly", replay="safe")(lambda: world.die())
    flow = workflow(name="keeps dying")(lambda: [deadly()])
    for _ in range(3):
        world.crash(flow)
    with pytest.raises(RunFailedError, match="died 3 times"):
        store.run(flow, id="r")
    assert (store.runs()[0].status, store.runs()[0].reason) == ("blocked", "crashes")
    assert store.resume("r") == [None]


def test_cancelling_stops_a_live_run_and_its_children(store, world):
    @step
    async def slow():
        world.do("slow")
        await asyncio.sleep(60)

    @workflow
    async def child():
        await slow()

    @workflow
    async def parent():
        try:
            await child()
        finally:
            await slow()

    def cancel(store):
        world.until(lambda: world.done)
        store.get_run("r").cancel()

    process = world.spawn(cancel)
    for _ in range(2):
        with pytest.raises(RunFailedError, match="cancelled"):
            store.run(parent, id="r")
    process.join()
    assert [run.status for run in store.runs()] == ["aborted", "aborted"]
    assert world.done == ["slow"]
    assert not store.get_run("r").cancel()


def spending(world):
    ask = step(name="ask", usage=lambda _: Spent(100, 0.5))(lambda n: world.do(n))
    return workflow(name="child")(lambda first: len([ask(first + n) for n in range(3)]))


@pytest.mark.parametrize("budget", [Budget(tokens=400), Budget(cost=2)])
def test_a_budget_covers_children_and_restarts_and_can_be_raised(store, world, budget):
    child = spending(world)
    parent = workflow(lambda: [child(0), world.die(), child(3)])
    world.crash(parent, budget=budget)
    for _ in range(2):
        with pytest.raises(RunFailedError) as stopped:
            store.run(parent, id="r", budget=budget)
        assert stopped.value.reason == store.get_run("r").info().reason == "budget"
    assert world.done == list("0123")
    assert store.run(parent, id="r", budget=Budget(tokens=1000)) == [3, None, 3]
    assert world.done == list("012345")
    assert (store.get_run("r").info().tokens, store.get_run("r").info().cost) == (600, 3)


def test_a_childs_smaller_budget_is_a_failure_that_its_parent_can_catch(store, world):
    @workflow
    def parent():
        try:
            return perdure.with_budget(spending(world), Budget(tokens=100))(0)
        except RunFailedError as error:
            return error.reason

    assert store.run(parent, budget=Budget(tokens=1000)) == "budget"
    assert world.done == ["0"]


@pytest.mark.parametrize("parks", [True, False])
def test_a_time_budget_ends_a_wait(store, parks):
    flow = workflow(lambda: perdure.wait("go"))
    run = store.submit(flow, id="r", budget=Budget(seconds=0.2))
    with pytest.raises(RunFailedError, match="outlasted"), store.worker(flow if parks else echo):
        run.result(30) if parks else store.run(flow, id="r")
    run.signal("go", 1)
    assert store.run(flow, id="r", budget=Budget(seconds=600)) == 1


def test_a_session_records_and_lists_its_runs(store, world):
    session = store.session("chat")
    world.crash(flow := workflow(lambda: world.die()), session="chat")
    store.run(flow, id="r", session=session)
    store.submit(echo, "a", id="s", session=session).cancel()
    store.run(echo, "a")
    assert [(e["data"]["runId"], e["data"]["status"]) for e in session.entries()] == [
        *(("r", "started"), ("r", "completed"), ("s", "started"), ("s", "aborted")),
    ]
    assert {run.id for run in store.runs(session=session)} == {"r", "s"}
    assert session.context() == []


def test_prune_goes_by_recorded_times_and_spares_what_is_unfinished(store):
    parent = workflow(name="parent")(lambda waits: [echo("a"), waits and perdure.wait("go")])
    store.submit(parent, True, id="open")
    store.worker(parent).run(until_idle=True)
    store.submit(echo, "a", id="late")
    for id in ("b", "c"):
        store.run(parent, False, id=id)
        time.sleep(0.002)
    store.run(echo, "a", id="late")
    assert store.prune(older_than=timedelta(hours=1)) == []
    doomed = store.prune(keep=2, dry_run=True)
    assert doomed == ["b", store.runs(parent="b")[0].id]
    assert store.prune(keep=2) == doomed
    assert len(store.prune(older_than=0)) == 3
    assert sorted(run.parent_id or run.id for run in store.runs()) == ["open", "open"]
    for options in ({}, {"keep": -1}, {"older_than": -1}):
        with pytest.raises(InvalidValueError):
            store.prune(**options)


def test_a_store_can_keep_a_cap_by_itself(store):
    store.keep_runs = 2
    for n in range(4):
        store.run(echo, "a", id=f"r{n}")
    assert [run.id for run in store.runs()] == ["r3", "r2"]


@pytest.mark.parametrize("location", ["files"], indirect=True)
def test_one_damaged_run_stops_no_other(location):
    with perdure.open(location) as store:
        store.submit(echo, "a", id="bad")
        store.submit(echo, "b", id="good")
    path = Path(location, "runs", "bad.jsonl")
    path.write_bytes(path.read_bytes().replace(b"queued", b"QUEUED"))
    store = perdure.open(location)
    store.worker(echo).run(until_idle=True)
    assert {run.id: run.status for run in store.runs()} == {"bad": "damaged", "good": "completed"}
    assert store.prune(keep=0) == ["good"]


@pytest.mark.parametrize("failures", [1, 2])
def test_trouble_with_storage_is_not_a_death(store, world, monkeypatch, failures):
    def fail(*_):
        left.pop()
        if not left:
            monkeypatch.undo()
        raise perdure.StorageError("The disk is full.")

    @step(replay="safe")
    def work():
        world.die()
        if left:
            monkeypatch.setattr(store.get_run("r").journal.stream, "append", fail)
        return "done"

    flow, left = workflow(name="flow")(lambda: work()), [None] * failures
    world.crash(flow)
    world.crash(flow)
    with pytest.raises(perdure.StorageError):
        store.run(flow, id="r")
    assert store.run(flow, id="r") == "done"


def test_the_cap_can_be_given_to_open(location):
    with perdure.open(location, keep_runs=1) as store:
        for id in "ab":
            store.run(workflow(name="flow")(lambda: 1), id=id)
        assert len(store.runs()) == 1
    with pytest.raises(perdure.InvalidValueError, match="keep_runs"):
        perdure.open(location, keep_runs=-1)


def test_prune_says_so_when_the_disk_cannot_read_a_run(tmp_path):
    @perdure.workflow
    def errand():
        return 1

    with perdure.open(tmp_path) as store:
        store.run(errand, id="done")
        (tmp_path / "runs" / "damaged.jsonl").write_text("not a log")
        (unreadable := tmp_path / "runs" / "unreadable.jsonl").mkdir()
        with pytest.raises(perdure.StorageError, match=r"unreadable\.jsonl"):
            store.prune(keep=0)
        unreadable.rmdir()
        assert store.prune(keep=0) == []
        assert [run.id for run in store.runs()] == ["damaged"]
