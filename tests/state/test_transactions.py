import asyncio
import copy
import enum
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypedDict

import msgspec
import pydantic
import pytest

import perdure
from perdure import BusyError, ConflictError, InvalidValueError


def bump(state, **options):
    with state.transaction(**options) as draft:
        draft["n"] += 1


def test_a_state_reads_as_its_initial_value_and_reading_creates_nothing(store, board):
    assert board.read() == {"n": 0, "jobs": {"a": {"status": "new", "history": []}}, "sources": {}}
    assert board.read() is board.read()
    assert store.state("other").read() == {}
    assert not board.exists() and not store.log.exists()


def test_the_stored_document_wins_over_a_later_initial_value(board, reopen):
    bump(board)
    assert reopen("board", initial={"n": 50}).read()["n"] == 1


def test_one_snapshot_is_shared_until_something_changes(store, board, reopen):
    bump(board)
    first = board.read()
    assert first is board.read() is store.state("board").read() is reopen("board").read()
    bump(reopen("board"))
    assert (first["n"], board.read()["n"], board.read().version) == (1, 2, 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.__setitem__("n", 1),
        lambda s: s["jobs"].pop("a"),
        lambda s: s["jobs"]["a"].update(status="x"),
        lambda s: s["jobs"]["a"]["history"].append(1),
        lambda s: s["jobs"]["a"]["history"][0]["tags"].append(1),
        lambda s: s["sources"]["x"]["pages"].sort(),
        lambda s: s["sources"]["x"].__delitem__("pages"),
    ],
)
def test_a_snapshot_is_frozen_at_every_depth(board, change):
    with board.transaction() as draft:
        draft["jobs"]["a"]["history"].append({"tags": []})
        draft["sources"]["x"] = {"pages": [2, 1]}
    before = board.export()
    with pytest.raises(TypeError):
        change(board.read())
    for loose in (perdure.to_plain(board.read()), copy.deepcopy(board.read()), board.export()):
        change(loose)
    assert board.read() == before


def test_readers_neither_wait_for_a_writer_nor_see_its_work(board, reopen):
    bump(board)
    with board.transaction() as draft, ThreadPoolExecutor(12) as pool:
        draft["n"] = 99
        snapshots = list(pool.map(lambda _: board.read(), range(12)))
        assert reopen("board").read()["n"] == board.read()["n"] == 1
    assert len(set(map(id, snapshots))) == 1


def test_an_exception_commits_nothing(board):
    bump(board)
    with pytest.raises(ZeroDivisionError), board.transaction() as draft:
        draft["jobs"]["a"]["history"].append("never")
        draft["n"] = 1 / 0
    assert board.read().version == 1 and board.read()["jobs"]["a"]["history"] == []


@pytest.mark.parametrize(
    "nothing",
    [
        lambda d: None,
        lambda d: d.update(n=1, list=[1, {"a": 2}]),
        lambda d: d.update(jobs=perdure.to_plain(d["jobs"]), sources={"x": {"page": 1}}),
        lambda d: d.update(jobs={**d["jobs"]}),
        lambda d: (d["list"].append(3), d["list"].pop()),
        lambda d: d["jobs"]["a"]["history"].extend([]),
        lambda d: d["sources"]["x"].update(page=1),
        lambda d: d.update(list=d.pop("list")),
        lambda d: d["list"].sort(key=lambda _: 0),
    ],
)
def test_no_change_writes_nothing(board, nothing):
    with board.transaction() as draft:
        draft.update(n=1, list=[1, {"a": 2}], sources={"x": {"page": 1}})
        draft["jobs"]["a"]["history"].append("one")
    before = board.read()
    with board.transaction() as draft:
        nothing(draft)
    assert board.read() is before


def test_sorting_sorted_records_that_hold_histories_writes_nothing(store):
    state = store.import_state("s", {"r": [{"h": [1]}, {"h": [2]}]}, histories=["r/*/h"])
    with state.transaction() as draft:
        draft["r"].sort(key=lambda record: record["h"][0])
    assert state.read().version == 0


def test_values_are_held_by_reference_until_the_commit_and_no_longer(board):
    job = {"tags": []}
    with board.transaction() as draft:
        draft["job"] = job
        job["tags"].append("inside")
        draft["copy"] = board.read()["jobs"]
        draft["copy"]["a"]["status"] = "thawed"
    job["tags"].append("outside")
    assert board.read()["job"] == {"tags": ["inside"]}
    assert board.read()["copy"]["a"]["status"] == "thawed"
    assert board.read()["jobs"]["a"]["status"] == "new"


def test_an_enum_is_stored_as_its_text(board):
    color = enum.StrEnum("Color", ["red"])
    with board.transaction() as draft:
        draft[color.red] = color.red
    assert [type(part) for part in list(board.read().items())[-1]] == [str, str]


@pytest.mark.parametrize("value", [float("nan"), {1: 2}, {"x": {3}}, b"bytes"])
def test_a_value_that_is_not_json_is_refused_with_its_path(board, value):
    with pytest.raises(InvalidValueError) as refusal, board.transaction() as draft:
        draft["n"] = 1
        draft["jobs"]["a"]["bad"] = [value]
    assert refusal.value.path.startswith("state.jobs.a.bad[0]") and not board.exists()


def test_a_cycle_is_refused(board):
    with pytest.raises(InvalidValueError, match="contains itself"), board.transaction() as draft:
        draft["jobs"]["a"]["all"] = draft["jobs"]


def test_nesting_is_limited_from_the_root_across_commits(store, reopen):
    state = store.state("deep")

    def deepen(levels):
        with state.transaction() as draft:
            while "d" in draft:
                draft = draft["d"]
            for _ in range(levels):
                draft = draft.setdefault("d", {})

    deepen(150)
    deepen(49)
    with pytest.raises(InvalidValueError, match="200 deep"):
        deepen(1)
    assert str(reopen("deep").export()).count("{") == 200


def test_a_draft_is_of_no_use_after_its_block(board):
    with board.transaction() as draft:
        draft["list"] = []
    with board.transaction() as draft:
        job, history, items = draft["jobs"]["a"], draft["jobs"]["a"]["history"], draft["list"]
    for use in (lambda: draft["n"], job.clear, lambda: history.append(1), lambda: items.append(1)):
        with pytest.raises(ConflictError, match="has ended"):
            use()


def test_a_nested_transaction_fails_at_once(store, board, reopen):
    with board.transaction() as draft:
        draft["n"] = 5
        for nested in (lambda: bump(reopen("board")), board.prune):
            with pytest.raises(ConflictError, match="nested"):
                nested()
        bump(store.state("other", {"n": 0}))
    with pytest.raises(ConflictError, match="nested"):
        board.execute("c", None, lambda draft, _: bump(board))
    assert board.read()["n"] == 5


def test_async_nesting_fails_but_a_task_that_outlives_the_block_goes_next(board):
    async def abump():
        async with board.atransaction() as draft:
            draft["n"] += 1

    async def main():
        async with board.atransaction():
            for nested in (abump, lambda: asyncio.gather(abump())):
                with pytest.raises(ConflictError, match="nested"):
                    await nested()
            later = asyncio.create_task(abump())
            await asyncio.sleep(0)
        await later

    asyncio.run(main())
    assert board.read()["n"] == 1


def test_threads_and_tasks_lose_no_update(board):
    async def abump():
        async with board.atransaction() as draft:
            seen = draft["n"]
            await asyncio.sleep(0)
            draft["n"] = seen + 1

    async def tasks():
        await asyncio.gather(*(abump() for _ in range(100)))

    with ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(asyncio.run, tasks()), *(pool.submit(bump, board) for _ in range(100))]
    assert [job.result() for job in jobs] == [None] * 101
    assert board.read()["n"] == 200


def test_waiting_ends_in_busy_error_and_the_callback_never_runs(board):
    ran = []
    with board.transaction(), ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(board.execute, "c", 1, lambda *_: ran.append(1), timeout=0.05)
        assert isinstance(waiter.exception(), BusyError)
    bump(board, timeout=0)
    assert not ran


def test_a_cancelled_task_commits_nothing_and_frees_its_place(board):
    async def main():
        entered = asyncio.Event()

        async def stall():
            async with board.atransaction() as draft:
                draft["n"] = 99
                entered.set()
                await asyncio.Event().wait()

        tasks = [asyncio.create_task(stall()) for _ in range(5)]
        await entered.wait()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    bump(board, timeout=0)
    assert board.read()["n"] == 1


@pytest.mark.parametrize("is_overtaken", [True, False])
def test_a_slow_callback_stalls_others_only_for_its_hold(store, is_overtaken):
    state, outcomes = store.state("s", {"n": 0}, hold=0.01), []

    def other():
        with state.transaction() as draft:
            draft["n"] += is_overtaken

    try:
        with state.transaction() as draft:
            draft["n"] += 10
            (thread := threading.Thread(target=other)).start()
            thread.join()
    except ConflictError as error:
        outcomes.append(error)
    assert (state.read()["n"], len(outcomes)) == ((1, 1) if is_overtaken else (10, 0))


class Job(TypedDict):
    status: Literal["new", "done"]
    history: list[int]


class Struct(msgspec.Struct):
    jobs: dict[str, Job]
    sources: dict[str, list[str]]


class Model(pydantic.BaseModel):
    jobs: dict[str, dict[str, Literal["new", "done"] | list[int]]]
    sources: dict[str, list[str]]


@pytest.mark.parametrize("schema", [Struct, Model])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda d: d["jobs"]["a"].update(status="odd"),
        lambda d: d["jobs"]["a"]["history"].append("text"),
        lambda d: d["sources"]["x"].append(1),
        lambda d: d["sources"].update(y={}),
        lambda d: d.pop("sources"),
    ],
)
def test_the_schema_is_checked_before_each_commit(store, schema, wrong):
    initial = {"jobs": {"a": {"status": "new", "history": [1]}}, "sources": {"x": ["p" * 999]}}
    state = store.state("s", initial, histories="jobs/*/history", cold="sources/*", schema=schema)
    with state.transaction() as draft:
        draft["jobs"]["a"]["history"].append(2)
    with pytest.raises(InvalidValueError, match="is not valid"), state.transaction() as draft:
        wrong(draft)
    with state.transaction() as draft:
        draft["sources"]["x"].append("q")
    assert state.read().version == 2 and state.read()["sources"]["x"][1:] == ["q"]


def test_a_schema_may_require_cold_values_that_a_commit_leaves_alone(store):
    state = store.state("s", {"jobs": {}, "sources": {}}, cold=["*"], schema=Struct)
    for key in "ab":
        with state.transaction() as draft:
            draft["sources"][key] = []
    assert state.read().version == 2


@pytest.mark.parametrize(
    "options",
    [
        {"initial": [1]},
        {"timeout": -1},
        {"hold": float("nan")},
        {"histories": ["a//b"]},
        {"cold": ["a*"]},
        {"cold": ["a/*"], "histories": ["a/b/c"]},
    ],
)
def test_bad_options_are_refused(folder, options):
    with pytest.raises(InvalidValueError):
        folder.state("s", **options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_inside_a_transaction_waits_for_it(board):
    with board.transaction() as draft:
        draft["n"] += 1
        (child := multiprocessing.get_context("fork").Process(target=bump, args=(board,))).start()
    child.join()
    assert (child.exitcode, board.read()["n"]) == (0, 2)


@pytest.mark.parametrize("is_source_inner", [True, False])
def test_a_record_moves_between_two_states(store, is_source_inner):
    job = {"tags": ["a"], "history": [1]}
    initial = {"jobs": dict.fromkeys("abc", job), "sources": {"s": {"page": 1}}}
    todo = store.import_state("todo", initial, histories=["jobs/*/history"], cold=["sources/*"])
    done = store.state("done", {"jobs": {}, "log": []}, histories=["jobs/*/history", "log"])
    outer, inner = (done, todo) if is_source_inner else (todo, done)
    with outer.transaction() as first, inner.transaction() as second:
        new, old = (first, second) if is_source_inner else (second, first)
        moved = new["jobs"]["a"] = old["jobs"].pop("a")
        moved["history"].append(2)
        new["nested"] = {"in": [(old["jobs"].pop("b"), old.pop("sources"))]}
        new["log"].append(old["jobs"].pop("c"))
    assert todo.export() == {"jobs": {}}
    assert done.export() == {
        "jobs": {"a": {"tags": ["a"], "history": [1, 2]}},
        "log": [job],
        "nested": {"in": [[job, {"s": {"page": 1}}]]},
    }
    with pytest.raises(ConflictError, match="has ended"), done.transaction() as later:
        later["stale"] = moved


def test_a_result_may_hold_a_part_of_another_states_draft(store, board):
    def take(draft, _):
        with board.transaction() as other:
            return other["jobs"].pop("a")

    assert store.state("done").execute("c", None, take) == {"status": "new", "history": []}
