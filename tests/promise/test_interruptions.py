"""Ctrl-C at each point where Python can deliver it. The same process must be able to go on."""

import itertools
import threading
from functools import partial
from queue import SimpleQueue

import pytest

import perdure
from perdure.state import turn
from perdure.testing import call, say, script
from tests.support.interruption import interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def add(draft, command=None):
    draft["n"] += 1


def on_another_thread(action):
    """A lock that Ctrl-C left held would still let its own thread in."""
    results = SimpleQueue()
    threading.Thread(target=lambda: results.put(action()), daemon=True).start()
    return results.get(timeout=30)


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
            ctrl_c = interrupted(lambda step=step: work(board, str(step)), step)
            if str(ctrl_c) == "at the call of Transaction.__exit__":
                ctrl_c.__traceback__ = None  # Python ran no line of ours, so only a finalizer can
            transact(board, None)
            assert board.read()["n"] - before in (1, 2)
            if not ctrl_c:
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
            ctrl_c = interrupted(run, step)
            assert on_another_thread(run).text == "Done."
            if not ctrl_c:
                break
    assert step > 50 and len(paid) == len(set(paid))


@pytest.mark.parametrize("change", ["erase", "delete"])
def test_a_rewrite_leaves_the_session_free_for_others(tmp_path, monkeypatch, change):
    monkeypatch.setattr("perdure.log.files.turn.WRITER_PATIENCE_SECONDS", 0)
    agent = perdure.Agent(lambda request: "Done.")
    with perdure.open(tmp_path) as store, perdure.open(tmp_path) as other:
        for step in itertools.count():
            session = store.session(f"s{step}")
            entry = session.append({"role": "user", "content": "A secret."})
            rewrite = session.delete if change == "delete" else partial(session.erase, entry.id)
            ctrl_c = interrupted(rewrite, step)
            assert agent.run(other.session(session.id), "Go on.").text == "Done."
            if not ctrl_c:
                break
    assert step > 50


def test_a_state_is_free_after_an_interrupted_prune(tmp_path):
    with perdure.open(tmp_path) as store:
        for step in itertools.count():
            board = store.state(f"s{step}", {"n": 0}, timeout=1)
            transact(board, None)
            transact(board, None)
            ctrl_c = interrupted(board.prune, step)
            transact(board, None)
            assert board.read()["n"] == 3
            if not ctrl_c:
                break
    assert step > 50


def test_a_file_that_was_closed_to_make_room_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.log.files.log.OPEN_FILES", 1)
    message = {"role": "user", "content": "Hello."}
    for step in itertools.count():
        with perdure.open(tmp_path / str(step)) as store:
            oldest, older, new = map(store.session, "abc")
            oldest.append(message)
            older.append(message)
            ctrl_c = interrupted(partial(new.append, message), step)
            for session in (oldest, older):
                on_another_thread(partial(session.append, message))
                assert len(session.context()) == 2
        if not ctrl_c:
            break
    assert step > 50
