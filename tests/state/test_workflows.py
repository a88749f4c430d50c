import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import perdure
from perdure import BusyError, DivergedError, PerdureError

EXAMPLE = Path(__file__).parents[2] / "examples" / "exactly_once.py"


def test_the_example_runs_its_step_twice_and_pays_once(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, text=True)
    assert printed.count("pay(20) ran: the balance is 30") == 2
    assert printed.splitlines()[-1] == "Ledger: {'balance': 60, 'payments': [10, 20, 30]}"


def enter(draft, text):
    draft["n"] += 1
    draft["log"].append(text)
    return draft["log"]


def interrupted(store, state):
    """A run that read the state and executed a command, and what each pass over its body saw."""
    seen = []

    @perdure.workflow
    def job():
        before = state.read()
        log = state.execute("mine", "mine", enter)
        after = state.export()
        seen.append((before["n"], list(before["log"]), list(log), after["n"]))
        if len(seen) == 1:
            raise KeyboardInterrupt
        return after["n"]

    with pytest.raises(KeyboardInterrupt):
        store.run(job, id="r")
    state.execute("later", "later", enter)
    return job, seen


@pytest.mark.parametrize(
    ("padding", "is_stored", "is_pruned"),
    [(0, False, True), (0, True, True), (50_000, True, False)],
)
def test_a_replay_sees_what_the_first_pass_saw(store, padding, is_stored, is_pruned):
    state = store.state("s", {"n": 0, "log": [], "pad": "x" * padding}, histories=["log"])
    if is_stored:
        state.execute("first", "first", enter)
    job, seen = interrupted(store, state)
    if is_pruned:
        state.prune()
    assert store.run(job, id="r") == 1 + is_stored
    first = ["first"] * is_stored
    assert seen == [(len(first), first, [*first, "mine"], len(first) + 1)] * 2
    assert state.read()["log"] == [*first, "mine", "later"]


def test_a_large_read_is_kept_as_a_number_and_says_so_once_pruned(folder):
    state = folder.import_state("s", {"n": 0, "log": [], "pad": "x" * 50_000}, histories=["log"])

    @perdure.workflow
    def job():
        with suppress(Exception):
            state.read()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        folder.run(job, id="r")
    state.execute("later", "later", enter)
    assert Path(folder.log.location, "runs", "r.jsonl").stat().st_size < 5000
    state.prune()
    with pytest.raises(DivergedError, match="has since been pruned"):
        folder.run(job, id="r")


def test_a_transaction_is_refused_in_a_body_and_allowed_in_a_step(store):
    state = store.state("s", {"n": 0})

    def bump():
        with state.transaction() as draft:
            draft["n"] += 1

    step = perdure.step(bump)

    @perdure.workflow
    def job():
        step()
        with pytest.raises(PerdureError, match="every replay would repeat"):
            bump()

    store.run(job, id="r")
    assert state.read()["n"] == 1


def test_an_async_workflow_records_its_reads_and_commands(store):
    state, seen = store.state("s", {"n": 0, "log": []}), []

    @perdure.workflow
    async def job():
        await asyncio.gather(*(state.aexecute(id, id, enter) for id in "ab"))
        seen.append((await state.aread())["n"])
        if len(seen) == 1:
            await asyncio.Event().wait()

    async def main():
        first = asyncio.create_task(store.arun(job, id="r"))
        while not seen and not first.done():
            await asyncio.sleep(0.01)
        first.cancel()
        await asyncio.wait([first])
        await state.aexecute("later", "later", enter)
        await store.arun(job, id="r")

    asyncio.run(main())
    assert seen == [2, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_busy_state_leaves_the_run_resumable(store, is_async):
    state = store.state("s", {"n": 0, "log": []}, timeout=0)

    def plain():
        with suppress(Exception):
            return state.execute("c", "mine", enter)

    async def awaited():
        with suppress(Exception):
            return await state.aexecute("c", "mine", enter)

    job = perdure.workflow(awaited if is_async else plain)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # the thread begins outside the transaction
        with state.transaction(), pytest.raises(BusyError):
            pool.submit(store.run, job, id="r").result()
    assert [run.status for run in store.runs()] == ["interrupted"]
    assert store.run(job, id="r") == ["mine"]


def test_a_busy_error_from_the_handler_is_its_outcome(store):
    def refuse(draft, command):
        raise BusyError("No seats.")

    @perdure.workflow
    def job():
        try:
            store.state("s").execute("c", None, refuse)
        except BusyError as error:
            return str(error)

    assert store.run(job, id="r") == "No seats."


USES = {
    "cold": lambda state: state.read()["sources"]["a"]["page"],
    "history": lambda state: list(state.read()["jobs"]["a"]),
    "salvage": lambda state: state.export(salvage=True),
    "result": lambda state: list(state.execute("mine", "mine", enter)),
    "receipts": lambda state: state.export(receipts=True),
}


@pytest.mark.parametrize(
    ("use", "loss"),
    [
        *((use, "pruned") for use in ("cold", "history", "salvage")),
        *((use, loss) for use in ("cold", "result", "receipts") for loss in ("deleted", "new")),
    ],
)
def test_a_replay_that_needs_dropped_data_diverges(store, use, loss):
    document = {"n": 0, "log": [], "jobs": {"a": [1]}, "sources": {"a": {"page": 1}}}
    layout = {"histories": ["log", "jobs/*"], "cold": ["sources/*"]} if use != "receipts" else {}
    state = store.import_state("s", document, **layout)
    state.execute("first", "first", enter)

    @perdure.workflow
    def job():
        with suppress(Exception):
            USES[use](state)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.run(job, id="r")
    if loss == "pruned":
        with state.transaction() as draft:
            del draft["jobs"]["a"], draft["sources"]["a"]
        state.prune()
    else:
        whole = state.export(receipts=True)
        state.delete()
        if loss == "new":
            store.import_state("s", whole, **layout)
    with pytest.raises((DivergedError, KeyboardInterrupt)) as raised:
        store.run(job, id="r")
    assert raised.type is DivergedError


def test_an_async_replay_that_needs_dropped_data_diverges(store):
    state = store.import_state("s", {"n": 0, "log": []}, histories=["log"])
    passes = []

    @perdure.workflow
    async def job():
        with suppress(Exception):
            await (await state.aexecute("mine", "mine", enter)).atail(1)
        passes.append(1)
        if len(passes) == 1:
            raise DivergedError("Leaves the run resumable.")

    with pytest.raises(DivergedError, match="resumable"):
        asyncio.run(store.arun(job, id="r"))
    state.delete()
    with pytest.raises(DivergedError, match="deleted"):
        asyncio.run(store.arun(job, id="r"))
