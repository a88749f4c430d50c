"""Whatever is done to a session, an agent can go on with it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import perdure
from perdure.testing import call, say
from tests.session.lines import stored, texts
from tests.support.provider import MODELS, Call, Provider, Reply, Think

SECRET = "sk-leaked"


@perdure.tool
def look_up(key: str) -> str:
    return f"found {key}"


@pytest.fixture(params=MODELS)
def talk(request, tmp_path):
    """A session with thinking and parallel calls, and its agent, on a server that checks."""
    with Provider() as server, perdure.open(tmp_path / "store") as store:
        agent = perdure.Agent(server.model(request.param), tools=[look_up])
        calls = [Call("look_up", {"key": SECRET + n}) for n in "12"]
        server.script(Reply(Think(SECRET), *calls), Reply(Think(SECRET), f"It is {SECRET}."))
        session = store.session("s")
        assert agent.run(session, f"Use {SECRET}.").status == "completed"

        def go_on(session):
            server.script(Reply("Fine."))
            result = agent.run(session, "And now?")
            assert (server.rejected, result.text) == ([], "Fine.")
            return json.dumps(server.requests[-1], default=str)

        yield session, go_on


def test_no_cut_edit_fork_or_erasure_makes_a_request_invalid(talk):
    session, go_on = talk
    for entry in session.entries():
        go_on(session.fork(at=entry.id))
        go_on(session.fork(before=entry.id))
        for change in (
            lambda fork, id: fork.compact("so far", keep_from=id),
            lambda fork, id: fork.edit(id, "other"),
            perdure.Session.hide,
            perdure.Session.erase,
            perdure.Session.move,
        ):
            change(fork := session.fork(), entry.id)
            go_on(fork)


def test_what_was_erased_is_neither_stored_nor_sent(talk):
    session, go_on = talk
    entries = session.entries()
    assert SECRET in go_on(session)
    for entry in entries:
        session.erase(entry.id)
    assert SECRET not in go_on(session)
    assert SECRET not in stored(session)


def test_agents_work_on_two_lanes_at_once_and_held_writes_land(store):
    both = threading.Barrier(2, timeout=30)
    main = store.session("s")
    main.append("start")
    side = main.create_lane("side")

    @perdure.tool
    def meet(lane: str) -> str:
        both.wait()
        assert main.lane(lane).append(f"held on {lane}").seq is None
        with pytest.raises(perdure.BusyError):
            main.delete()
        return "met"

    def model(request):
        said = texts(request.messages)
        return say("done") if "met" in said else call("meet", lane=said[1])

    agent = perdure.Agent(model, tools=[meet])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(agent.run, (main, side), ("main", "side")))
    for session in (main, side):
        lane = session.lane_name
        assert texts(session.messages()) == ["start", lane, "", "met", f"held on {lane}", "done"]
