"""Ctrl-C at each point where Python can deliver it. The same process must be able to go on."""

import itertools
from functools import partial

import pytest

import perdure
from perdure.state import turn
from perdure.testing import call, say, script
from tests.support.interruption import interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def add(draft, command=None):
    draft["n"] += 1


def transact(board, id):
    with board.transaction() as draft:
        add(draft)


def repeat(board, id):
    board.execute("first", None, add)


@pytest.mark.parametrize(
    "work",
    [transact, lambda board, id: board.execute(id, None, add), repeat],
    ids=["transaction", "command", "repeated command"],
)
def test_a_state_stays_whole_and_free(tmp_path, monkeypatch, work):
    monkeypatch.setattr(turn, "WATCH_SECONDS", 0.005)
    with perdure.open(tmp_path) as store:
        board = store.state("s", {"n": 0}, timeout=10)
        board.execute("first", None, add)
        for step in itertools.count():
            before = board.read()["n"]
            was_interrupted = interrupted(lambda step=step: work(board, str(step)), step)
            transact(board, None)
            assert board.read()["n"] - before in (1, 2)
            if not was_interrupted:
                break
    assert step > 50


def test_an_agent_goes_on_and_pays_at_most_once(tmp_path):
    paid = []

    @perdure.tool
    def pay() -> str:
        paid.append(perdure.current().session_id)
        return "Paid."

    agent = perdure.Agent(script(call("pay"), say("Done.")), tools=[pay])
    with perdure.open(tmp_path) as store:
        # Python's own Thread.start is not proof against Ctrl-C, so the threads are started first.
        store.session("other").journal.watch(lambda view: None)
        agent.run(store.session("first"), "Pay.")
        for step in itertools.count():
            run = partial(agent.run, store.session(f"s{step}"), "Pay.", id="only")
            was_interrupted = interrupted(run, step)
            assert run().text == "Done."
            if not was_interrupted:
                break
    assert step > 50 and len(paid) == len(set(paid))
