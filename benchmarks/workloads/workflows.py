"""Steps, their replay after a kill, short runs and queues."""

import os
import shutil
import signal
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from time import monotonic, sleep

import perdure
from benchmarks import peers
from benchmarks.trial import crew, in_fresh_process

WORKERS = 2


class Counting:
    """The workflow that all engines run: count to `n`, a step at a time, then call `at_end`."""

    def __init__(self, n, at_end):
        self.n, self.at_end, self.executed, self.total = n, at_end, 0, 0

    def step(self, total):
        self.executed += 1
        return total + 1

    def body(self, step):
        total = 0
        for _ in range(self.n):
            total = step(total)
        self.total = total
        self.at_end()
        return total


def on_perdure(trial, counting, resuming, **options):
    @perdure.step(**options)
    def step(total: int) -> int:
        return counting.step(total)

    @perdure.workflow
    def flow() -> int:
        return counting.body(step)

    store = None if resuming else trial.new_store()
    trial.start()
    with store or perdure.open(trial.location) as store:
        store.run(flow, id="run")
        if not resuming:
            trial.stop(counting.n)


def on_perdure_safe(trial, counting, resuming):
    on_perdure(trial, counting, resuming, replay="safe")


def on_dbos(trial, counting, resuming):
    from dbos import SetWorkflowID

    with peers.dbos(trial) as dbos:
        step = dbos.step(name="step")(lambda total: counting.step(total))
        flow = dbos.workflow(name="flow")(lambda: counting.body(step))
        if resuming:
            trial.start()
            dbos.launch()  # which resumes what was cut off
            dbos.retrieve_workflow("run").get_result(polling_interval_sec=0.05)
        else:
            dbos.launch()
            with SetWorkflowID("run"), trial.timed(counting.n):
                flow()


def on_langgraph(trial, counting, resuming):
    """Only for replay: a task's result is handed on before it is durable."""
    from langgraph.func import entrypoint, task

    step = task(name="step")(lambda total: counting.step(total))

    def flow(_):
        return counting.body(lambda total: step(total).result())

    with peers.checkpointer(trial) as saver:
        graph = entrypoint(checkpointer=saver)(flow)
        trial.start()
        graph.invoke(None if resuming else 0, peers.THREAD, durability="sync")


def steps(trial, n, engine):
    counting = Counting(n, at_end=lambda: None)
    engine(trial, counting, resuming=False)
    assert counting.total == counting.executed == n
    trial.weigh(n)


def _count_and_die(trial, n, engine):
    engine(trial, Counting(n, lambda: os.kill(os.getpid(), signal.SIGKILL)), resuming=False)


def seed_killed(trial, n, engine):
    with suppress(BrokenProcessPool):
        in_fresh_process(_count_and_die, trial, n, engine)
        raise AssertionError("the run was not killed")


def replay(trial, n, engine):
    """From start-up until the last finished step has given its result again."""
    shutil.copytree(trial.given.folder, trial.folder, dirs_exist_ok=True)
    counting = Counting(n, at_end=trial.stop)
    engine(trial, counting, resuming=True)
    may_repeat = 50 if engine is on_langgraph else 0
    assert counting.total == n and counting.executed <= may_repeat


@perdure.step(replay="safe")  # which is what a step of DBOS promises
def increment(number: int) -> int:
    return number + 1


@perdure.workflow
def add_three(number: int) -> int:
    return increment(increment(increment(number)))


@perdure.step(replay="safe")
async def aincrement(number: int) -> int:
    return number + 1


@perdure.workflow
async def aadd_three(number: int) -> int:
    return await aincrement(await aincrement(await aincrement(number)))


def _add_three_on(dbos):
    step = dbos.step(name="increment")(lambda number: number + 1)
    return dbos.workflow(name="add_three")(lambda number: step(step(step(number))))


def _check_sums(sums, n):
    assert sums == list(range(3, n + 3))


def short_runs(trial, n, is_async=False):
    with trial.new_store() as store:

        async def awaited(number):
            return await store.arun(aadd_three, number)

        run = awaited if is_async else lambda number: store.run(add_three, number)
        _check_sums(trial.each(run, range(n)), n)


def short_runs_dbos(trial, n):
    with peers.dbos(trial) as dbos:
        flow = _add_three_on(dbos)
        dbos.launch()
        _check_sums(trial.each(flow, range(n)), n)


@perdure.workflow
def nothing() -> None:
    pass


def seed_finished(trial, n):
    with perdure.open(trial.location) as store:
        for _ in range(n):
            store.run(nothing)


def drain(trial, n):
    """A worker that has just started does `n` runs, among the finished ones that are given."""
    with perdure.open(trial.given.location) as store:
        runs = [store.submit(add_three, number) for number in range(n)]
    with perdure.open(trial.given.location) as store:
        with trial.timed(n):
            store.worker(add_three).run(until_idle=True)
        _check_sums([store.get_run(run.id).result(timeout=0) for run in runs], n)


def _serve(gate, _, trial):
    with perdure.open(trial.location) as store, store.worker(add_three):
        gate.wait()
        gate.wait()


def queue(trial, n):
    """From the first submission until the workers have finished every run."""
    with trial.new_store() as store, crew(WORKERS, _serve, trial) as gate:
        gate.wait()
        with trial.timed(n):
            runs = [store.submit(add_three, number) for number in range(n)]
            sums = [run.result(timeout=120) for run in runs]
        gate.wait()
    _check_sums(sums, n)


def _serve_dbos(gate, number, trial):
    with peers.dbos(trial, f"worker-{number}") as dbos:
        _add_three_on(dbos)
        dbos.launch()
        sleep(1.5)  # it looks for new queues once a second
        gate.wait()
        gate.wait()


def queue_dbos(trial, n):
    import psycopg
    from dbos import DBOSClient

    with peers.dbos(trial) as dbos:
        dbos.launch()
        dbos.register_queue("jobs", polling_interval_sec=0.02, worker_concurrency=32)
    client = DBOSClient(system_database_url=trial.url)
    job = {"workflow_name": "add_three", "queue_name": "jobs", "app_version": "1"}
    left = "select 1 from dbos.workflow_status where status != 'SUCCESS' limit 1"
    with (
        psycopg.connect(trial.url, autocommit=True) as sql,
        crew(WORKERS, _serve_dbos, trial) as gate,
    ):
        gate.wait()
        deadline = monotonic() + 120
        with trial.timed(n):
            runs = [client.enqueue(job, number) for number in range(n)]
            while sql.execute(left).fetchone():
                assert monotonic() < deadline, "the queue is stuck"
                sleep(0.02)
        gate.wait()
    _check_sums([run.get_result() for run in runs], n)
    client.destroy()
