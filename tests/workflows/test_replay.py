import asyncio
import contextlib
import random
from pathlib import Path

import pytest

import perdure
from perdure import DivergedError, UnknownOutcomeError, step, workflow


@pytest.fixture
def act(world):
    @step
    def act(what):
        world.do(what)
        return what

    return act


def named(fn):
    return workflow(name="flow")(fn)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda act: act("c"), '"what":"c"'),
        (lambda act: step(name="other")(lambda what: 0)("b"), "'other'"),
        (lambda act: perdure.map(act, ["b"]), "'map'"),
        (lambda act: perdure.sleep(0), "'sleep'"),
        (lambda act: None, "nothing more"),
    ],
)
def test_changed_code_diverges_and_the_right_code_goes_on(store, world, act, change, shown):
    @named
    def original():
        return [act("a"), act("b"), world.die(), act("z")]

    @named
    def changed():
        act("a")
        with contextlib.suppress(BaseException):
            if change(act) is None and "nothing" in shown:
                return
        act("z")

    world.crash(original)
    before = store.get_run("r").steps()
    for _ in range(5):
        with pytest.raises(DivergedError, match=f'(?s)"what":"b".*{shown}'):
            store.run(changed, id="r")
    assert (store.get_run("r").status, store.get_run("r").steps()) == ("interrupted", before)
    assert store.run(original, id="r") == ["a", "b", None, "z"]
    assert world.done == ["a", "b", "z"]


def test_a_large_input_is_checked_but_not_stored_again(store, world):
    size = step(name="size")(lambda text: len(text))
    world.crash(named(lambda: [size("x" * 100_000 + "a"), world.die()]))
    assert sum(map(len, store.get_run("r").journal.stream.raw_lines())) < 3000
    with pytest.raises(DivergedError):
        store.run(named(lambda: size("x" * 100_000 + "b")), id="r")


def test_time_numbers_and_ids_are_durable_before_a_step_sees_them(store, world):
    @step(replay="safe")
    def use(*values):
        world.do(values)
        world.die()

    world.crash(flow := named(lambda: use(perdure.now(), perdure.random(), perdure.uuid())))
    store.run(flow, id="r")
    store.run(flow, id="other")
    first, again, other = world.done
    assert first == again != other


def test_patched_code_serves_old_and_new_runs(store, world, act):
    @named
    def new():
        steps = [act("a"), act("new") if perdure.patched("p") else act("old")]
        world.die()
        return [*steps, act("z"), perdure.patched("p")]

    world.crash(named(lambda: [act("a"), act("old"), world.die()]), id="past")
    world.crash(named(lambda: [act("a"), world.die()]), id="before")
    world.crash(new, id="fresh")
    assert store.run(new, id="past") == ["a", "old", "z", False]
    assert store.run(new, id="before") == store.run(new, id="fresh") == ["a", "new", "z", True]


def test_notes_are_logged_once(store, world):
    noisy = step(name="noisy")(lambda: perdure.note("inside", "warning"))
    world.crash(flow := named(lambda: [perdure.note("a"), noisy(), world.die(), perdure.note("b")]))
    store.run(flow, id="r")
    assert [(line.level, line.message, line.step) for line in store.get_run("r").logs()] == [
        ("info", "a", None),
        ("warning", "inside", "0"),
        ("info", "b", None),
    ]


@pytest.mark.parametrize("through", ["run", "arun"])
def test_plain_asyncio_replays_whatever_order_tasks_finish_in(store, world, through):
    @step
    async def act(what: str) -> str:
        await asyncio.sleep(random.random() / 200)
        world.do(what)
        return what

    async def chain(name):
        await asyncio.sleep(random.random() / 200)
        return await act(await act(name) + "+")

    async def pair(name):
        both = await asyncio.gather(chain(name + "l"), chain(name + "r"))
        return await act("".join(both))

    @workflow
    async def flow():
        async with asyncio.TaskGroup() as group:
            side = group.create_task(chain("side"))
            pairs = await asyncio.gather(*map(pair, "abc"), act("direct"))
        world.die()
        return [side.result(), *pairs, await act("end")]

    world.crash(flow)
    result = getattr(store, through)(flow, id="r")
    result = asyncio.run(result) if through == "arun" else result
    assert result == ["side+", "al+ar+", "bl+br+", "cl+cr+", "direct", "end"]
    assert len(world.done) == len(set(world.done)) == 19


def test_a_task_more_or_less_diverges_and_repeats_nothing(store, world):
    @step
    async def act():
        world.do("act")

    def flow(with_other):
        @named
        async def flow():
            await asyncio.gather(*(asyncio.sleep(0) for _ in range(with_other)), act())
            world.die()

        return flow

    for id, with_other in (("more", False), ("less", True)):
        world.crash(flow(with_other), id=id)
        with pytest.raises(DivergedError):
            store.run(flow(not with_other), id=id)
    assert world.done == ["act", "act"]


def test_a_default_step_that_asyncio_cancels_is_unknown(store, world):
    @step
    async def act(what):
        world.do(what)
        await asyncio.sleep(60)

    @workflow
    async def flow():
        for what in ("first", "second"):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(act(what), 0.3)

    with pytest.raises(UnknownOutcomeError):
        store.run(flow, id="r")
    assert world.done == ["first"]


files_only = pytest.mark.parametrize("location", ["files"], indirect=True)


def tear(location):
    path = Path(location, "runs", "r.jsonl")
    path.write_bytes(path.read_bytes()[:-25])


@files_only
def test_a_torn_intent_makes_the_next_step_unknown_and_no_other(location, world, act):
    dying = step(name="dying")(lambda: [world.do("dying"), world.die()])
    world.crash(flow := named(lambda: [act("a"), perdure.now().year > 0, dying(), act("z")]))
    tear(location)
    store = perdure.open(location)
    with pytest.raises(UnknownOutcomeError, match="dying"):
        store.run(flow, id="r")
    store.get_run("r").resolve(result=0)
    assert store.run(flow, id="r") == ["a", True, 0, "z"]
    assert world.done == ["a", "dying", "z"]


@files_only
def test_a_tear_in_a_map_casts_doubt_only_on_the_items_near_it(location, world):
    @step
    def act(n):
        world.do(n)
        if n == 3:
            world.die()

    world.crash(flow := named(lambda: perdure.map(act, range(20), limit=1)))
    tear(location)
    store = perdure.open(location)
    with pytest.raises(UnknownOutcomeError):
        store.run(flow, id="r")
    assert [need["place"] for need in store.get_run("r").info().needs] == ["0.3.0"]
    assert world.done == [str(n) for n in range(20)]


@files_only
def test_damage_that_a_replay_meets_stops_the_run(location, world, act):
    @named
    def flow():
        for n in range(300):
            with contextlib.suppress(Exception):
                act(f"item {n}")
        world.die()

    world.crash(flow)
    path = Path(location, "runs", "r.jsonl")
    path.write_bytes(path.read_bytes().replace(b"item 150", b"ITEM 150"))
    with pytest.raises(perdure.DamagedError):
        perdure.open(location).run(flow, id="r")
    assert len(world.done) == 300


def test_any_one_lost_record_repeats_no_default_step(store, world, act):
    @step
    def last():
        world.do("last")
        world.die()

    look = step(name="look", replay="safe")(lambda: 1)
    flow = named(lambda: [act("a"), look(), perdure.map(act, "bc", limit=1), look(), last()])
    world.crash(flow)
    journal = store.get_run("r").journal
    header, records = journal.read().header, list(journal.read().records())
    for lost in range(len(records)):
        damaged = [{"type": "lost"} if n == lost else dict(r) for n, r in enumerate(records)]
        journal.replace(journal.stream.stamp(), header, damaged)
        with pytest.raises(UnknownOutcomeError):
            store.run(flow, id="r")
        assert world.done == ["a", "b", "c", "last"]


def test_the_fold_does_not_grow_with_the_steps(store):
    add = step(name="add", replay="safe")(lambda n: n + 1)
    flow = named(lambda count: len(perdure.map(add, range(count))))

    def size(count):
        store.run(flow, count, id=f"r{count}")
        return len(store.get_run(f"r{count}").journal.read().fold.dump())

    assert size(500) < size(5) + 10


def test_divergence_writes_nothing(store, world, act):
    world.crash(named(lambda: [act("a"), act("b"), world.die()]))
    stream = store.get_run("r").journal.stream
    before = list(stream.raw_lines())
    for changed in (lambda: act("b"), lambda: act("a"), lambda: [act("a"), act("c")]):
        with pytest.raises(DivergedError):
            store.run(named(changed), id="r")
    with pytest.raises(DivergedError, match="raised ZeroDivisionError"):
        store.run(named(lambda: 1 / 0), id="r")
    assert list(stream.raw_lines()) == before


@pytest.mark.parametrize("recorded", ["a", "ab"])
def test_the_codes_own_divergence_is_passed_on_and_ends_nothing(store, world, act, recorded):
    def lost():
        act("a")
        raise DivergedError("that version has been pruned")

    world.crash(flow := named(lambda: [[act(what) for what in recorded], world.die()]))
    with pytest.raises(DivergedError, match="pruned"):
        store.run(named(lost), id="r")
    assert store.run(flow, id="r") == [list(recorded), None]


def test_a_death_after_the_last_recorded_step_is_counted(store, world, act):
    flow = named(lambda: [act("a"), perdure.note("next"), act("b"), world.die()])
    for _ in range(3):
        world.crash(flow)
    with pytest.raises(perdure.RunFailedError, match="died 3 times"):
        store.run(flow, id="r")


def test_an_exception_class_inside_the_workflow_is_caught_in_each_replay(store):
    kept = []

    @named
    def flow():
        class Declined(Exception):
            pass

        def pay():
            raise Declined

        kept.append(Declined)
        try:
            perdure.call_step("pay", None, pay)
        except Declined:
            if len(kept) == 1:
                raise KeyboardInterrupt from None
            return "declined"

    with pytest.raises(KeyboardInterrupt):
        store.run(flow, id="r")
    assert store.run(flow, id="r") == "declined"
