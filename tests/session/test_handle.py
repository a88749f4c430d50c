"""Reading and writing one session, as its users do."""

import asyncio
import inspect
import threading

import pytest

import perdure
from perdure import to_plain
from tests.session.lines import CALL, REPLY, RESULT, open_run, texts


@pytest.fixture
def session(store):
    return store.session("s")


def test_a_session_is_created_by_its_first_write(store, tmp_path):
    session = store.session("s", metadata={"user": 7}, cwd=tmp_path)
    assert (session.messages(), session.context(), session.extend([])) == ([], [], [])
    with pytest.raises(perdure.NotFoundError, match="'s'"):
        store.session("s", create=False)
    entry = session.append("hi")
    info = store.session("s", create=False, metadata={"user": 8}).info()
    assert (info.exists, info.metadata, info.cwd) == (True, {"user": 7}, str(tmp_path))
    assert session.entry(entry.id) == entry


def test_nothing_that_a_caller_holds_can_change_what_is_stored(session):
    message = {"role": "user", "content": [{"type": "text", "text": "hi"}], "mine": {"a": 1}}
    entry = session.append(message)
    message["mine"]["a"] = entry.message["mine"]["a"] = to_plain(entry)["message"]["role"] = 2
    assert (entry.message.role, entry.message["mine"]) == ("user", {"a": 1})
    assert session.messages() == [entry.message]


def test_extend_is_all_or_nothing(session):
    with pytest.raises(perdure.InvalidValueError, match="role"):
        session.extend(["good", {"content": "bad"}])
    assert not session.info().exists


def test_a_message_sent_twice_counts_once(session):
    assert session.append("hi", id="m") == session.append("hi", id="m")
    with pytest.raises(perdure.ConflictError, match="'m'"):
        session.append("other", id="m")
    assert texts(session.messages()) == ["hi"]


def test_the_id_of_a_withdrawn_message_is_not_taken_for_a_stored_one(session):
    session.next_run("hi", id="m")
    session.cancel_queued("m")
    with pytest.raises(perdure.ConflictError, match="withdrawn"):
        session.append("hi", id="m")


def test_writes_during_a_run_are_held(session):
    open_run(session)
    held = [session.append("later"), *session.extend(["last"]), session.set_thinking_level("low")]
    assert [entry.seq for entry in held] == [None] * 3
    assert [item.id for item in session.queued()] == [entry.id for entry in held]
    assert texts(session.messages()) == ["go"]
    with pytest.raises(perdure.BusyError):
        session.move(None)


def test_walking_a_branch(session):
    a, b = session.extend(["a", "b"])
    change = session.set_thinking_level("low")
    c = session.append("c")
    session.move(a.id)
    d = session.append("d")
    assert session.branch() == [a, d]
    assert session.branch(c.id, until=b.id) == [a, b]
    assert session.branch(c.id, limit=1) == [a]
    assert session.branch(c.id, newest_first=True, until_type=change.type) == [c, change]
    assert session.tree() == {
        None: [a],
        a.id: [b, d],
        b.id: [change],
        change.id: [c],
        c.id: [],
        d.id: [],
    }
    for off_branch in (
        session.hide,
        lambda id: session.branch(until=id),
        lambda id: session.compact("", keep_from=id),
    ):
        with pytest.raises(perdure.NotFoundError, match=c.id):
            off_branch(c.id)
    with pytest.raises(perdure.InvalidValueError, match="cannot be edited"):
        session.edit(session.set_model("p", "m").id, "text")


def test_lanes(session):
    first = session.append("a")
    side = session.create_lane("side")
    side.append("b")
    assert (texts(session.messages()), texts(side.messages())) == (["a"], ["a", "b"])
    with pytest.raises(perdure.ConflictError, match="side"):
        session.create_lane("side", at=first.id)
    for use in (session.lane("gone").messages, lambda: session.lane("gone").append("c")):
        with pytest.raises(perdure.NotFoundError, match="gone") as missing:
            use()
        assert missing.value.code == "lane_not_found"


@pytest.mark.parametrize(("cut", "kept"), [(0, 5), (1, 4), (2, 4), (3, 4), (4, 4), (5, 1)])
def test_a_cut_never_parts_a_call_from_its_result(session, cut, kept):
    entries = session.extend(["go", REPLY | {"content": [CALL, CALL | {"id": "d"}]}, RESULT])
    entries += [session.set_thinking_level("low")]
    entries += session.extend([RESULT | {"toolCallId": "d"}, "thanks"])
    session.compact("so far", keep_from=entries[cut].id)
    assert session.context()[1:] == session.messages(last=kept)


def test_an_edited_reply_keeps_its_calls(session):
    reply, _ = session.extend([REPLY, RESULT])
    session.edit(reply.id, "shorter")
    assert session.context()[0]["content"] == [{"type": "text", "text": "shorter"}, CALL]
    assert session.messages()[0] == reply.message


def test_a_compaction_carries_the_system_messages(session):
    old = {"content": "One.", "sections": {"a": "1", "b": "2"}, "toolsAdded": [{"name": "x"}]}
    new = {"content": "Two.", "sections": {"a": None}, "toolsRemoved": [{"name": "x"}]}
    first, *_ = session.extend([{"role": "system"} | old, {"role": "system"} | new, "hi"])
    session.compact("so far", keep_from=first.id)
    system, *rest = session.context()
    assert (system.text, system["sections"], system.get("toolsAdded")) == (
        "One.\n\nTwo.",
        {"b": "2"},
        None,
    )
    assert texts(rest) == ["so far", "hi"]


def test_a_custom_entry_is_seen_only_through_its_projector(store, session):
    entry = session.append_custom("weather", {"sky": "clear"})
    projectors = {"weather": lambda entry: {"role": "user", "content": entry["data"]["sky"]}}
    projected = store.session("s", projectors=projectors)
    assert (session.context(), texts(projected.context())) == ([], ["clear"])
    assert texts(projected.fork().context()) == ["clear"]
    session.erase(entry.id)
    assert projected.context() == []


def test_statistics_by_model(session):
    reply = session.append(REPLY | {"provider": "p", "model": "small"})
    usage = {"input": 3, "output": 2, "totalTokens": 5, "cost": {"total": 0.5}}
    for named in ({"entryId": reply.id}, {"provider": "p", "model": "large"}, {}):
        session.commit(lambda w, named=named: w.record("usage", cause="hook", usage=usage, **named))
    stats = session.stats()
    assert (stats.messages, stats.usage.tokens, stats.usage.cost) == (1, 15, 1.5)
    costs = {model: each.cost for model, each in stats.by_model.items()}
    assert costs == {"p:small": 0.5, "p:large": 0.5, "unknown": 0.5}


def test_following_goes_on_from_a_position(location, session):
    seen = session.extend(["a", "b"])[0].seq
    events = session.follow(seen, timeout=30)
    assert next(events).text == "b"
    with perdure.open(location) as other:
        writer = threading.Timer(0.05, other.session("s").append, ["c"])
        writer.start()
        assert next(events).message.text == "c"
        writer.join()
    assert list(session.follow(3, timeout=0)) == []


def test_a_removed_working_folder_is_no_obstacle(store, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert store.session("s").append("hi").seq == 1


WRONG = {
    "append": [
        (5,),
        (None,),
        (b"hi",),
        ({},),
        ([{"role": "user"}],),
        ([5],),
        ({"role": "user", "content": 5},),
    ],
    "extend": [("hi",), (5,), (None,), ({"role": "user"},), ([None],), (b"hi",)],
    "append_custom": [("",), (5,), (None,), ("t", {1, 2}), ("t", {1: 2})],
    "set_model": [("p", 5), (None, "m")],
    "set_thinking_level": [(5,), (None,)],
    "set_active_tools": [("ab",), ([5],), (None,)],
    "compact": [(5,), (None,)],
    "edit": [("m", 5), ("m", None), ("m", {"role": "user"}), (5, "hi"), (None, "hi")],
    "hide": [(5,), (None,), (["m"],)],
    "move": [(5,), (["m"],)],
    "lane": [("",), (5,), ("x" * 1001,)],
    "create_lane": [("",), (None,), (["x"],)],
    "rename": [(5,), (b"n",)],
    "label": [("m", 5), (5, "l"), (None, "l")],
    "messages": [(-1,), ("2",), (1.5,), (True,)],
    "entry": [(5,), (None,)],
    "branch": [(5,)],
    "records": [(5,)],
    "reduction": [(5,)],
    "fork": [("",), (5,)],
    "erase": [(5,), (None,)],
}
WRONG_KEYWORDS = [
    lambda s: s.append("hi", id=5),
    lambda s: s.append("hi", id=""),
    lambda s: s.compact("s", keep_from=s.entry("m")),
    lambda s: s.create_lane("x", at=5),
    lambda s: s.branch(until=5),
    lambda s: s.branch(until_type="mesage"),
    lambda s: s.branch(limit=-1),
    lambda s: s.fork(at="m", before="m"),
    lambda s: s.fork(at="m", tree=True),
    lambda s: s.fork(tree="yes"),
    lambda s: s.fork(at=5),
    lambda s: s.fork(metadata=[1]),
    lambda s: next(s.follow(-1)),
    lambda s: next(s.follow(timeout="soon")),
]


def test_a_wrong_argument_is_named_and_changes_nothing(store, session):
    session.append("hi", id="m")
    calls = [lambda s, n=name, a=args: getattr(s, n)(*a) for name in WRONG for args in WRONG[name]]
    for call in calls + WRONG_KEYWORDS:
        with pytest.raises(perdure.InvalidValueError):
            call(session)
    for name in ("entry", "branch", "hide", "move", "erase", "records"):
        with pytest.raises(perdure.NotFoundError, match="'gone'"):
            getattr(session, name)("gone")
    with pytest.raises(perdure.NotFoundError):
        session.compact("s", keep_from="")
    assert (session.info().position, len(store.sessions())) == (1, 1)


def test_every_call_that_touches_storage_has_a_twin():
    names = {name for name, _ in inspect.getmembers(perdure.Session, inspect.isfunction)}
    twins = {name for name in names if name[0] == "a" and name[1:] in names}
    alone = {name for name in names - twins if name[0] != "_" and "a" + name not in twins}
    assert alone == {"lane", "linked", "commit"}


def test_twins_run_off_the_event_loop(store):
    threads = []
    projectors = {"note": lambda _: threads.append(threading.current_thread())}

    async def main():
        session = await store.asession("s", projectors=projectors)
        entries = await asyncio.gather(*(session.aappend(str(n)) for n in range(20)))
        await session.aappend_custom("note")
        await session.aerase(entries[0].id)
        fork = await session.afork("t")
        await session.adelete()
        assert len([event async for event in fork.afollow(timeout=0)]) == 22
        return await fork.acontext(), await store.asessions()

    context, listed = asyncio.run(main())
    assert sorted(texts(context)) == sorted(["[erased]", *map(str, range(1, 20))])
    assert [each.id for each in listed] == ["t"]
    assert threads and threading.current_thread() not in threads
