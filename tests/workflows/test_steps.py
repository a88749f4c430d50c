import asyncio
import errno
import inspect
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pydantic
import pytest

import perdure
from perdure import InvalidValueError, UnknownOutcomeError, step, workflow


@dataclass
class Invoice:
    day: date
    total: Decimal


def test_a_killed_run_goes_on_from_its_finished_steps(store, world):
    @step
    def bill(n: int) -> Invoice:
        world.do(n)
        return Invoice(date(2030, 1, n), Decimal("1.50"))

    @workflow
    def flow() -> list[Invoice]:
        first = bill(1)
        world.die()
        return [first, bill(first.day.day + 1)]

    world.crash(flow)
    assert store.get_run("r").status == "interrupted"
    expected = [Invoice(date(2030, 1, n), Decimal("1.50")) for n in (1, 2)]
    assert store.run(flow, id="r") == store.run(flow, id="r") == expected
    assert world.done == ["1", "2"]
    assert [event.text for event in store.get_run("r").timeline()] == [
        *("started", "step bill started", "step bill completed", "the process died"),
        *("resumed", "step bill started", "step bill completed", "completed"),
    ]


def paying(world, **options):
    @step(**options)
    def pay(amount: int) -> int:
        world.do(perdure.current().key)
        world.die()
        return amount

    @workflow
    def flow():
        try:
            return pay(5)
        except perdure.ToolError as error:
            return str(error)

    return flow


def test_a_safe_step_runs_again_with_the_same_key(store, world):
    world.crash(flow := paying(world, replay="safe"))
    assert store.run(flow, id="r") == 5
    store.run(flow, id="other")
    first, again, other = world.done
    assert first == again != other


def test_a_default_step_that_was_cut_off_never_runs_again(store, world):
    world.crash(flow := paying(world))
    for _ in range(2):
        with pytest.raises(UnknownOutcomeError, match=f"'pay'.*{world.done[0]}"):
            store.run(flow, id="r")
    assert len(world.done) == 1
    assert [run.id for run in store.runs(status="blocked")] == ["r"]


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize(
    ("decision", "result", "effects"),
    [({"retry": True}, 5, 2), ({"result": 7}, 7, 1), ({"error": "declined"}, "declined", 1)],
)
def test_a_person_resolves_it(store, world, is_noticed, decision, result, effects):
    world.crash(flow := paying(world))
    if is_noticed:
        with pytest.raises(UnknownOutcomeError):
            store.run(flow, id="r")
    store.get_run("r").resolve(**decision)
    with pytest.raises(perdure.ConflictError):
        store.get_run("r").resolve(**decision)
    assert store.run(flow, id="r") == result
    assert world.done == world.done[:1] * effects


def test_a_given_result_of_the_wrong_type_can_be_given_again(store, world):
    world.crash(flow := paying(world))
    store.get_run("r").resolve(result="seven")
    with pytest.raises(UnknownOutcomeError, match="Expected `int`"):
        store.run(flow, id="r")
    store.get_run("r").resolve("pay", result=7)
    assert store.run(flow, id="r") == 7


@pytest.mark.parametrize(("answer", "result", "effects"), [(9, 9, 1), (None, 5, 2)])
def test_recover_asks_the_world_by_the_key(store, world, answer, result, effects):
    asked = []
    world.crash(flow := paying(world, recover=lambda key: asked.append(key) or answer))
    assert store.run(flow, id="r") == result
    assert world.done == asked * effects


def test_a_recover_that_fails_leaves_the_outcome_unknown_until_it_works(store, world):
    answers = iter([lambda: 1 / 0, lambda: 9])
    world.crash(flow := paying(world, recover=lambda key: next(answers)()))
    with pytest.raises(UnknownOutcomeError, match="ZeroDivisionError"):
        store.run(flow, id="r")
    assert store.run(flow, id="r") == 9


def test_no_except_clause_gets_past_an_unknown_step(store, world):
    @step
    def act(what):
        world.do(what)
        world.die()

    @workflow
    def flow():
        for what in ("first", "second"):
            try:  # noqa: SIM105
                act(what)
            except BaseException:
                pass

    world.crash(flow)
    with pytest.raises(UnknownOutcomeError):
        store.run(flow, id="r")
    assert world.done == ["first"]


def invalid():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python("x")
    return raised.value


class Declined(ValueError):
    def __init__(self, code, *, card):
        super().__init__(f"declined: {code}")
        self.code, self.card = code, card


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (Declined(51, card="visa"), ("code", "card")),
        (KeyError("k"), ("args",)),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.txt"), ("errno", "filename")),
        (subprocess.CalledProcessError(2, ["ls"]), ("returncode", "cmd")),
        (json.JSONDecodeError("bad", "{", 1), ("pos",)),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ("reason",)),
        (invalid(), ()),
        (ExceptionGroup("both", [KeyError("a"), OSError("b")]), ("message",)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_failure_replays_as_the_same_failure(store, world, error, fields):
    def described(error):
        return repr([type(error).__name__, str(error), *(getattr(error, f) for f in fields)])

    @step
    def fail():
        world.do("ran")
        raise error

    @workflow
    def flow():
        try:
            fail()
        except type(error) as caught:
            world.do(described(caught))
        world.die()

    world.crash(flow)
    store.run(flow, id="r")
    assert world.done == ["ran", described(error), described(error)]


@pytest.mark.parametrize(
    ("options", "error", "attempts"),
    [
        ({"replay": "safe"}, OSError, [1, 2, 3]),
        ({"recover": lambda key: None}, OSError, [1, 2, 3]),
        ({}, perdure.ToolError, [1, 2, 3]),
        ({}, OSError, [1]),
    ],
)
def test_only_what_is_harmless_is_retried(store, options, error, attempts):
    calls = []

    @step(retries=2, backoff=0.001, **options)
    def flaky():
        calls.append(perdure.current())
        raise error("no")

    with pytest.raises(error):
        store.run(workflow(lambda: flaky()))
    assert [call.attempt for call in calls] == attempts
    assert len({call.key for call in calls}) == 1


def test_a_retry_first_asks_whether_the_failed_attempt_had_its_effect(store, world):
    @step(retries=3, backoff=0, recover=lambda key: "paid")
    def pay() -> str:
        world.do("pay")
        raise TimeoutError

    assert store.run(workflow(lambda: pay())) == "paid"
    assert world.done == ["pay"]


def test_timeouts(store):
    release, cancelled = threading.Event(), []

    @step(timeout=0.02, replay="safe", retries=1, backoff=0)
    async def slow():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(perdure.current().attempt)

    @workflow
    async def safe():
        await slow()

    stuck = step(timeout=0.02, name="stuck")(lambda: release.wait())
    with pytest.raises(TimeoutError, match="slow"):
        store.run(safe)
    with pytest.raises(UnknownOutcomeError, match="timeout"):
        store.run(workflow(lambda: stuck()))
    release.set()
    assert cancelled == [1, 2]


def test_a_result_that_cannot_be_stored_fails_the_step_once(store, world):
    @step(replay="safe", retries=3)
    def measure():
        world.do("ran")
        return {"mean": float("nan")}

    with pytest.raises(InvalidValueError, match=r"measure\.mean"):
        store.run(workflow(lambda: measure()), id="r")
    with pytest.raises(InvalidValueError, match="set"):
        store.run(workflow(lambda: {1}), id="s")
    assert world.done == ["ran"]
    assert [run.status for run in store.runs()] == ["failed", "failed"]


def test_a_result_over_the_limit_fails_only_its_own_step(tmp_path):
    text = step(name="text")(lambda size: "x" * size)
    flow = workflow(lambda: [*map(str, perdure.map(text, [65 << 20, 1], return_exceptions=True))])
    too_large, small = perdure.open(tmp_path).run(flow)
    assert "64 MiB" in too_large
    assert small == "x"


def test_outside_a_workflow_all_is_plain():
    @step
    def double(n: int) -> int:
        return 2 * n

    @step
    async def triple(n):
        return 3 * n

    assert workflow(lambda: perdure.map(double, [1, 2]))() == [2, 4]
    assert asyncio.run(triple(2)) == 6
    assert inspect.iscoroutinefunction(triple)
    assert str(inspect.signature(double)) == "(n: int) -> int"


def test_methods_nested_steps_and_steps_made_on_the_spot(store):
    class Shop:
        @step
        def price(self, invoice):
            return self.inner()

        @step
        def inner(self):
            return 3

    async def today():
        return date(2030, 1, 2)

    @workflow
    async def flow() -> tuple[int, date]:
        price = await asyncio.to_thread(Shop().price, Invoice(date.min, Decimal(1)))
        return price, await perdure.acall_step("day", {"q": 1}, today, returns=date, replay="safe")

    assert store.run(flow, id="r") == (3, date(2030, 1, 2))
    assert [each.name for each in store.get_run("r").steps()] == ["price", "day"]


@pytest.mark.parametrize(("replay", "commits"), [("safe", 1), ("never", 2)])
def test_commits_for_each_step(store, replay, commits):
    add = step(name="add")(lambda n, at: n + 1)
    flow = workflow(replay=replay)(lambda count: [add(n, None) for n in range(count)])

    def commits_of(count):
        store.run(flow, count, id=f"r{count}")
        lines = store.get_run(f"r{count}").journal.stream.raw_lines()
        return sum(line[-21:-20] == b"." for line in lines)

    assert commits_of(11) - commits_of(1) == 10 * commits


def test_ctrl_c_is_not_a_crash(store):
    presses = iter(range(5))

    @step(replay="safe")
    def work():
        if next(presses, None) is not None:
            raise KeyboardInterrupt
        return "done"

    flow = workflow(lambda: work())
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            store.run(flow, id="r")
        assert store.get_run("r").status == "interrupted"
    assert store.run(flow, id="r") == "done"


def test_ctrl_c_during_a_commit_loses_no_outcome(store, world, monkeypatch):
    act = step(name="act")(lambda n: world.do(n))
    flow = workflow(lambda: len([act(n) for n in range(3)]))
    stream = store.submit(flow, id="r").journal.stream
    append, counter = type(stream).append, iter(range(1000))

    def interrupted(*arguments):
        count = next(counter)
        if count == 2:
            os.kill(os.getpid(), signal.SIGINT)
        position = append(*arguments)
        if count in (6, 11):
            os.kill(os.getpid(), signal.SIGINT)
        return position

    monkeypatch.setattr(type(stream), "append", interrupted)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            store.run(flow, id="r")
    assert store.run(flow, id="r") == 3
    assert world.done == list("012")
    assert "crash" not in [event.type for event in store.get_run("r").timeline()]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_cancelled_task_leaves_the_run_resumable(store, world, is_async):
    begun, go = threading.Event(), threading.Event()

    def slow():
        begun.set()
        while not go.is_set():
            time.sleep(0.005)
        return 1

    async def aslow():
        return await asyncio.to_thread(slow)

    async def aflow():
        return await step(replay="safe")(aslow)()

    flow = workflow(aflow if is_async else lambda: step(replay="safe")(slow)())

    async def main():
        task = asyncio.create_task(store.arun(flow, id="r"))
        await asyncio.to_thread(begun.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await store.aruns())[0].status == "interrupted"
        go.set()
        return await store.arun(flow, id="r")

    assert asyncio.run(main()) == 1


def test_stop_iteration_reaches_the_workflow_as_itself(store):
    first = step(name="first")(lambda items: next(iter(items)))

    @workflow
    def flow():
        try:
            return first([])
        except StopIteration:
            return "none"

    assert store.run(flow) == "none"


def test_a_safe_async_step_can_be_cancelled_and_the_next_one_runs(store):
    @step(replay="safe")
    async def nap(seconds: float) -> float:
        return await asyncio.sleep(seconds, seconds)

    @workflow
    async def flow():
        try:
            async with asyncio.timeout(0.05):
                await nap(60)
        except TimeoutError:
            return await nap(0)

    assert store.run(flow) == 0
