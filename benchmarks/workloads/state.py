"""Shared state: processes that contend for one document, and what a commit's cost depends on."""

from contextlib import closing, contextmanager
from uuid import uuid4

import msgspec

import perdure
from benchmarks import inputs, peers
from benchmarks.trial import crew, process_figure

PROCESSES = 4


def _bump(document, _=None):
    document["counter"] += 1
    return document["counter"]


@contextmanager
def on_perdure(trial, initial=None):
    with perdure.open(trial.location) as store:
        board = store.import_state("board", initial) if initial else store.state("board")
        board.read()

        def commit():
            with board.transaction() as draft:
                return _bump(draft)

        yield commit


@contextmanager
def on_sqlite(trial, initial=None):
    with closing(peers.sqlite(trial.file)) as sql:
        if initial:
            sql.execute("create table board as select ? as body", [msgspec.json.encode(initial)])

        def commit():
            sql.execute("begin immediate")
            [(body,)] = sql.execute("select body from board")
            document = msgspec.json.decode(body)
            counter = _bump(document)
            sql.execute("update board set body = ?", [msgspec.json.encode(document)])
            sql.execute("commit")
            return counter

        yield commit


def _contender(gate, _, trial, n, engine):
    with engine(trial) as commit:
        gate.wait()  # ready
        gate.wait()  # go
        for _ in range(n):
            commit()
        gate.wait()  # done


def contend(trial, n, kb, engine):
    """Each process adds one to a counter `n` times, in a document of tasks of 200 bytes."""
    notes = enumerate(inputs.texts(kb * 5, 145))
    tasks = {f"t{i}": {"id": i, "status": "open", "note": note} for i, note in notes}
    with engine(trial, {"counter": 0, "tasks": tasks}) as commit:
        with crew(PROCESSES, _contender, trial, n, engine) as gate:
            gate.wait()
            with trial.timed(PROCESSES * n):
                gate.wait()
                gate.wait()
        assert commit() == PROCESSES * n + 1


def commands(trial, n):
    """Time 500 commands that follow `n` others, or those of the fixture."""
    with perdure.open((trial.given or trial).location) as store:
        board = store.state("board", {"counter": 0})
        for _ in range(n):
            before = board.execute(uuid4().hex, None, _bump)
        ids = [uuid4().hex for _ in range(500)]
        assert trial.each(lambda id: board.execute(id, None, _bump), ids)[-1] == before + 500


def one_key(trial, n):
    with perdure.open(trial.location) as store:
        board = store.import_state("board", {"keys": {f"k{i}": 0 for i in range(n)}})
        board.read()

        def change(number):
            with board.transaction() as draft:
                draft["keys"][f"k{number * 7919 % n}"] += 1

        trial.each(change, range(500))
        assert sum(board.export()["keys"].values()) == 500


def seed_histories(trial, n):
    events = [{"note": text} for text in inputs.texts(n, 1000)]
    jobs = {f"j{i}": {"status": "open", "history": events[i::20]} for i in range(20)}
    with perdure.open(trial.location) as store:
        store.import_state("board", {"counter": 0, "jobs": jobs}, histories=["jobs/*/history"])


def first_commit(trial):
    """Count the bytes that a new process reads and writes to make one small change."""

    def traffic():
        return process_figure("io", "rchar") + process_figure("io", "wchar")

    with on_perdure(trial, {"counter": 0}) as commit:
        commit()  # on another store, so that reading our own code is not counted
    before = traffic()
    with trial.timed(), on_perdure(trial.given) as commit:
        counter = commit()
        trial.figures["traffic"] = traffic() - before
    assert perdure.open(trial.given.location).state("board").read()["counter"] == counter > 0
