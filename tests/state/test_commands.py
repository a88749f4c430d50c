import asyncio
import dataclasses
import datetime
import multiprocessing
import os
import random
import signal
import time

import pytest

import perdure
from perdure import BusyError, ConflictError, InvalidValueError


def add(draft, command):
    draft["n"] += command["by"]
    return {"n": draft["n"]}


@pytest.mark.parametrize("id", ["c", "__proto__", "a/b\0\ud800"])
def test_a_repeat_returns_the_first_result_and_writes_nothing(store, board, reopen, id):
    first = board.execute(id, {"by": 2, "note": "x"}, add)
    first["n"] = "changed by the caller"
    board.execute("next", {"by": 1}, add)
    before = board.read()
    for state in (board, reopen("board")):
        assert state.execute(id, {"note": "x", "by": 2}, add) == {"n": 2}
        with pytest.raises(ConflictError, match="another command"):
            state.execute(id, {"by": 3, "note": "x"}, add)
    assert board.read() is before and before["n"] == 3
    assert [(s.id, s.details["commands"]) for s in store.states()] == [("board", 2)]


def test_a_command_that_changes_nothing_still_has_a_receipt(board):
    assert board.execute("look", None, lambda draft, _: draft["n"]) == 0
    board.execute("add", {"by": 1}, add)
    assert board.execute("look", None, lambda draft, _: draft["n"]) == 0
    assert board.read().version == 1


@pytest.mark.parametrize("failure", [lambda: 1 / 0, object])
def test_a_command_that_failed_runs_afresh(board, failure):
    with pytest.raises((ZeroDivisionError, InvalidValueError)):
        board.execute("c", {"by": 1}, lambda draft, command: [add(draft, command), failure()])
    assert board.execute("c", {"by": 1}, add) == {"n": 1}


def test_a_receipt_keeps_its_history_as_it_stood(board, reopen):
    def note(draft, text):
        draft["jobs"]["a"]["history"].append(text)
        return draft["jobs"]["a"]

    board.execute("1", "one", note)
    board.execute("2", "two", note)
    with board.transaction() as draft:
        del draft["jobs"]["a"]
    board.prune()
    assert reopen("board").execute("1", "one", note) == {"status": "new", "history": ["one"]}


@dataclasses.dataclass
class Booking:
    day: datetime.date


def test_annotated_results_and_typed_commands_come_back(board):
    async def book(draft, command) -> Booking:
        draft["n"] += 1
        return command

    booking = Booking(datetime.date(2030, 1, 2))

    async def twice():
        return await asyncio.gather(*(board.aexecute("b", booking, book) for _ in range(2)))

    assert [*asyncio.run(twice()), board.execute("b", booking, book)] == [booking] * 3
    assert board.read()["n"] == 1


COMMANDS = 150


def ledger(store):
    return store.state("ledger", {"n": 0, "log": []}, histories=["log"])


def enter(draft, command):
    draft["n"] += 1
    draft["log"].append(command)
    return draft["n"]


def retry_all(location, worker, progress):
    state = ledger(perdure.open(location))
    # Workers overlap, so that they also race each other for the same command.
    for number in range(max(0, progress.value - 5), COMMANDS):
        for command in (f"{worker}-{number}", f"shared-{number}"):
            place = state.execute(command, command, enter)
            assert state.read()["log"][place - 1] == command
        progress.value = number + 1


def test_killed_processes_that_retry_apply_each_command_once(location, store):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(7)
    context.set_forkserver_preload(["perdure", "pytest", "asyncio", "psycopg"])
    progress = [context.RawValue("i", 0) for _ in range(4)]

    def start(worker):
        code = "from tests.state.test_commands import retry_all; retry_all(*arguments)"
        scope = {"arguments": (location, worker, progress[worker])}
        (process := context.Process(target=exec, args=(code, scope))).start()
        return process

    workers, kills = [start(worker) for worker in range(4)], 0
    marks = [rng.randint(1, 25) for _ in workers]
    try:
        while any(process.is_alive() for process in workers):
            time.sleep(rng.random() / 1000)
            for worker, process in enumerate(workers):
                if process.is_alive() and marks[worker] <= progress[worker].value < COMMANDS:
                    os.kill(process.pid, signal.SIGKILL)
                    process.join()
                    assert process.exitcode in (0, -signal.SIGKILL)
                    marks[worker] = progress[worker].value + rng.randint(1, 40)
                    workers[worker], kills = start(worker), kills + 1
    finally:
        for process in workers:
            process.kill()
    assert [process.exitcode for process in workers] == [0] * 4 and kills >= 4
    expected = [f"{who}-{n}" for who in (0, 1, 2, 3, "shared") for n in range(COMMANDS)]
    final = ledger(store).export()
    assert sorted(final["log"]) == sorted(expected) and final["n"] == len(expected)


def test_another_process_holds_the_state_until_it_dies(location, store):
    context = multiprocessing.get_context("spawn")
    entered = context.Event()
    code = (
        "import perdure, time\n"
        "with perdure.open(location).state('ledger').transaction() as draft:\n"
        "    draft['n'] = 99; entered.set(); time.sleep(600)"
    )
    holder = context.Process(target=exec, args=(code, {"location": location, "entered": entered}))
    holder.start()
    try:
        assert entered.wait(60)
        with pytest.raises(BusyError):
            ledger(store).execute("c", "c", enter, timeout=0.05)
    finally:
        holder.kill()
    assert ledger(store).execute("c", "c", enter) == 1
