"""Threads, tasks and processes on one store, while they are killed, paused and interrupted.

Every reading of their clocks is up to 400 days out. PERDURE_SEED chooses other blows.
"""

import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest

import perdure
from perdure.store.repair import check
from tests.promise import writers
from tests.support.agents import Ledger, assert_paired
from tests.support.postgres import Postgres

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SEED = int(os.environ.get("PERDURE_SEED", 0))


class Process:
    def __init__(self, how, store, folder, style, names, loses_its_server):
        self.context, self.names = multiprocessing.get_context(how), names
        self.arguments = store, folder, style, names, loses_its_server
        self.acknowledged = Ledger(folder / f"{names[0]}.acknowledged")

    def start(self):
        self.seen = len(self.acknowledged.lines)
        self.process = self.context.Process(target=writers.main, args=self.arguments)
        self.process.start()

    def await_progress(self):
        deadline = time.monotonic() + 120
        while len(self.acknowledged.lines) == self.seen:
            assert self.process.is_alive() and time.monotonic() < deadline, self.names
            time.sleep(0.005)
        self.seen = len(self.acknowledged.lines)

    def end(self):
        self.process.kill()
        self.process.join()

    def kill(self):
        assert self.process.is_alive()
        self.end()
        self.start()

    def pause(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        time.sleep(0.1)
        os.kill(self.process.pid, signal.SIGCONT)

    def interrupt(self):
        os.kill(self.process.pid, signal.SIGINT)


def storm(location, folder, *other_blows):
    chance = random.Random(SEED)
    with perdure.open(location) as store, ExitStack() as stack:
        store.session("all").append("start")  # so that forked children inherit what is open
        processes = lone, *_ = [
            Process(how, store if how == "fork" else location, folder, *rest, bool(other_blows))
            for how, *rest in [
                ("fork", writers.alone, ["forked"]),
                ("spawn", writers.alone, ["spawned"]),
                ("fork", writers.threads, ["thread a", "thread b"]),
                ("fork", writers.tasks, ["task a", "task b"]),
            ]
        ]
        for process in processes:
            process.start()
            stack.callback(process.end)
        blows = [(each, blow) for each in processes for blow in (each.kill, each.pause)] * 2
        blows += [(each, each.interrupt) for each in processes[:2]] * 8
        blows += [(lone, blow) for blow in other_blows]
        chance.shuffle(blows)
        for process, blow in blows:
            process.await_progress()
            time.sleep(chance.uniform(0, 0.02))
            blow()
        for process in processes:
            process.await_progress()
        (folder / "stop").touch()
        for process in processes:
            process.process.join(120)
            assert process.process.exitcode == 0, process.names
    with perdure.open(location) as store:
        judge(store, folder, [name for process in processes for name in process.names])


def judge(store, folder, names):
    assert set(Ledger(folder / "interruptions").lines) == {"Ctrl-C", "cancelled"}
    board = writers.board(store).export()
    assert board["n"] == len(board["ids"])
    rounds = 0
    for name in names:
        acknowledged = Ledger(folder / f"{name}.acknowledged").lines
        rounds = max(rounds, len(acknowledged))
        for stored in ([each.text for each in store.session("all").messages()], board["ids"]):
            own = [id for id in stored if id.startswith(name)]
            assert own in (acknowledged, [*acknowledged, f"{name} {len(acknowledged)}"])
    effects = Ledger(folder / "effects")
    for number in range(rounds):
        finish(store, folder, number, effects)
    done = Counter(effects.lines)
    assert set(done.values()) == {1}
    assert all(done[f"sent {number}"] for number in range(rounds))
    assert not check(store).is_damaged


def finish(store, folder, number, effects):
    """As a person would, who can look at the world."""
    id, sent = f"job-{number}", f"sent {number}"
    try:
        store.run(writers.job, str(folder), number, id=id)
    except perdure.UnknownOutcomeError:
        store.get_run(id).resolve(**{"result": sent} if sent in effects.lines else {"retry": True})
    except perdure.RunFailedError as error:
        assert error.reason == "crashes"
        store.get_run(id).retry()
    assert store.run(writers.job, str(folder), number, id=id) == sent
    session = store.session(f"ticket-{number}")
    assert writers.agent_for(folder, number).run(session, "Pay", id="m").text == "done"
    assert_paired(session.messages())


def test_nothing_is_lost_reordered_or_repeated(location, tmp_path):
    storm(location, tmp_path)


def test_nor_when_the_server_restarts_and_connections_are_cut(postgres, tmp_path):
    def cut():
        server.sql(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where backend_type = 'client backend' and pid <> pg_backend_pid()"
        )

    def crash():
        server.stop()
        server.start()

    with Postgres(wal_writer_delay="10s") as server:
        storm(server.new_store(), tmp_path, *[cut] * 6, crash, crash)
