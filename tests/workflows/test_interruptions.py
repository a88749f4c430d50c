"""Ctrl-C at each point where Python can deliver it. No run may stay leased."""

import itertools
from contextlib import suppress

import pytest

import perdure
from perdure.workflows.fold import DRIVER, RUNS
from tests.support.interruption import interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@perdure.step
def one():
    return 1


@perdure.workflow(name="leaf of an interrupted run")
def leaf():
    return one()


@perdure.workflow(name="root of an interrupted run")
def root():
    return leaf()


def running(store):
    return lambda: store.run(root, id="r")


def resuming(store):
    store.submit(leaf, id="r")
    return lambda: store.resume("r")


def resolving(store):
    def resolve():
        with suppress(perdure.PerdureError):  # it has no step to settle
            run.resolve(retry=True)

    run = store.submit(leaf, id="r")
    return resolve


def pruning(store):
    store.run(leaf, id="r")
    return lambda: store.prune(keep=0)


def leased(store):
    ids = {"r", *store.log.stamps(RUNS)}
    return [id for id in ids if store.log.stream(RUNS, id).is_leased(DRIVER)]


@pytest.mark.parametrize("prepare", [running, resuming, resolving, pruning])
def test_no_lease_outlives_ctrl_c(tmp_path, prepare):
    for step in itertools.count():
        with perdure.open(tmp_path / str(step)) as store:
            # Python's own Thread.start is not proof against Ctrl-C, so start the watcher here.
            store.log.journal(RUNS, "other").watch(lambda view: None)
            ctrl_c = interrupted(prepare(store), step)
            assert leased(store) == [], step
        if not ctrl_c:
            break
    assert step > 50
