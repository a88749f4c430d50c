"""Forking, erasing and deleting."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import perdure
from perdure.formats import import_file
from tests.session.lines import CALL, REPLY, RESULT, open_run, provisioned, stored, texts

SAMPLES = Path(__file__).parents[1] / "samples" / "sessions"
SECRET = "sk-leaked"


@pytest.fixture
def session(store):
    return store.session("s", metadata={"user": 7}, cwd="/srv")


def test_a_fork_inherits_all_but_the_work(store, session):
    open_run(session)
    session.commit(lambda w: w.progress("usage", cause="hook", usage={"totalTokens": 5}))
    session.steer("queued")
    session.rename("named")
    session.label("prompt", "start")
    fork = session.fork("t", metadata={"try": 2})
    info = fork.info()
    assert (info.parent_id, info.metadata, info.cwd) == ("s", {"user": 7, "try": 2}, "/srv")
    assert (info.name, info.labels) == ("named", {"prompt": "start"})
    assert perdure.to_plain(fork.entry("prompt")) == perdure.to_plain(session.entry("prompt")) | {
        "seq": 1
    }
    assert (fork.in_flight(), fork.queued(), fork.records(), fork.stats().usage.tokens) == (
        None,
        [],
        [],
        0,
    )
    assert store.sessions(prefix="t")[0].parent_id == "s"
    assert session.fork(before="prompt").messages() == []


def test_a_bad_fork_leaves_nothing(store, session):
    with pytest.raises(perdure.NotFoundError, match="'s'"):
        session.fork("t")
    change = session.set_thinking_level("low")
    store.session("taken").append("mine")
    for id in ("taken", "s"):
        with pytest.raises(perdure.ConflictError, match=f"already a session '{id}'"):
            session.fork(id)
    for at, code in [(change.id, "fork_target_not_message"), ("gone", "entry_not_found")]:
        with pytest.raises(perdure.PerdureError, match=at) as refused:
            session.fork("t", at=at)
        assert refused.value.code == code
    assert {each.id for each in store.sessions()} == {"s", "taken"}
    assert texts(store.session("taken").messages()) == ["mine"]


KILLED_MIDWAY = """
import os, sys, perdure
from perdure.log import lines
pack = lines.pack
lines.pack = lambda *args: os.kill(os.getpid(), 9) if args[1] == 290 else pack(*args)
session = perdure.open(sys.argv[1]).session("s")
"""


@pytest.mark.parametrize("call", ["session.fork('t')", "session.erase('m')"])
def test_a_kill_midway_changes_nothing(location, store, session, call):
    session.append(SECRET, id="m")
    session.extend(["x" * 10_000] * 300)
    killed = subprocess.run([sys.executable, "-c", KILLED_MIDWAY + call, location])
    assert killed.returncode == -signal.SIGKILL
    assert [(each.id, each.messages) for each in store.sessions()] == [("s", 301)]
    assert session.fork("t").entry("m").message.text == SECRET


def files_with(folder, text):
    return [
        path
        for path in Path(folder).rglob("*")
        if path.is_file() and text.encode() in path.read_bytes()
    ]


def finish(session, **fields):
    session.commit(lambda w: w.progress("operation_finished", outcome="completed", **fields))


def test_erasing_a_prompt_reaches_its_copies(session):
    open_run(session, SECRET)
    original = perdure.to_plain(session.entry("prompt").message)
    edit = session.edit("prompt", SECRET + " again")  # held, so a record has it too
    session.commit(lambda writer: writer.entry(perdure.to_plain(edit)))
    tail = [original, original | {"content": SECRET + " again"}, {"role": "user", "content": "b"}]
    compaction = {"type": "compaction", "id": "c", "summary": "a", "tokensBefore": 1}
    session.commit(lambda writer: writer.entry(compaction | {"retainedTail": tail}))
    before = session.info()
    session.erase("prompt")
    assert SECRET not in stored(session)
    assert texts(session.context()) == ["a", "[erased]", "[erased]", "b"]
    assert session.info() == before
    assert session.entry("prompt")["erased"]


def test_erasing_a_call_or_its_result_keeps_them_paired(session):
    call = CALL | {"arguments": {"key": SECRET + "1"}, "thoughtSignature": SECRET + "1"}
    thinking = {"type": "thinking", "thinking": SECRET + "1", "thinkingSignature": "signed"}

    def decide(writer):
        writer.entry(provisioned("reply", REPLY | {"content": [thinking, call]}))
        (waiting,) = writer.operation.open_calls()
        writer.note(
            "decision",
            waiting,
            verdict="resolve",
            arguments=call["arguments"],
            result=SECRET + "2",
            by="me",
        )
        place = {"assistantEntryId": "reply", "toolIndex": 0, "toolCallId": "c", "toolName": "pay"}
        writer.progress(
            "tool_started", **place, effectiveArgs=call["arguments"], resultEntryId="result"
        )

    open_run(session)
    session.commit(decide)
    with pytest.raises(perdure.ConflictError, match="no arguments"):
        session.erase("reply")
    session.commit(lambda w: w.entry(provisioned("result", RESULT | {"details": SECRET + "2"})))
    session.erase("reply")
    assert SECRET + "1" not in stored(session)
    assert SECRET + "2" in stored(session)
    session.erase("result")
    assert SECRET not in stored(session)
    _, reply, result = session.context()
    assert [block.type for block in reply.content] == ["text", "toolCall"]
    assert (reply.tool_calls[0].id, reply.tool_calls[0].arguments) == (result.tool_call_id, {})


def test_erasing_what_never_landed(session):
    open_run(session)
    withdrawn, waiting = session.steer(SECRET), session.follow_up(SECRET)
    session.cancel_queued(withdrawn.id)
    session.erase(withdrawn.id)
    session.erase(waiting.id)
    assert SECRET not in stored(session)
    assert [item.message.text for item in session.queued()] == ["[erased]"]


def test_erasing_a_system_message_reaches_the_compaction_that_merged_it(session):
    system = {"role": "system", "content": SECRET, "sections": {"key": SECRET}}
    entry, _ = session.extend([system, {"role": "system", "content": "Be brief."}])
    session.compact("so far")
    session.erase(entry.id)
    assert SECRET not in stored(session)
    assert texts(session.context()) == ["[erased]\n\nBe brief.", "so far"]


def test_erasing_an_error_reaches_the_end_of_its_run(session):
    open_run(session)
    failed = {"role": "assistant", "content": [], "stopReason": "error", "errorMessage": SECRET}
    session.commit(lambda writer: writer.entry(provisioned("failed", failed)))
    finish(session, error={"code": "model", "message": SECRET})
    session.erase("failed")
    assert SECRET not in stored(session)


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.jsonl")), ids=lambda path: path.stem)
def test_every_entry_of_the_samples_can_be_erased(store, sample):
    session = store.session(import_file(store, sample).id)
    session.abort()
    roles, said = [m.role for m in session.context()], [m.text for m in session.messages()]
    for entry in session.entries():
        if not entry.type.endswith("_change"):
            session.erase(entry.id)
    log = stored(session)
    assert [text for text in said if len(text) > 12 and text in log] == []
    assert [m.role for m in session.context()] == roles
    assert set(texts(session.messages())) == {"[erased]"}


def test_a_frameworks_item_is_not_broken(store):
    session = store.session("s", metadata={"framework": "f"})
    item = provisioned("m", {"role": "user", "content": SECRET}) | {"item": {}, "holes": []}
    session.commit(lambda writer: writer.entry(item))
    for id in ("m", session.append_custom("f", {}).id):
        with pytest.raises(perdure.InvalidValueError, match="delete the session"):
            session.erase(id)
    assert texts(session.messages()) == [SECRET]


@pytest.mark.parametrize("remove", [lambda s: s.erase("prompt"), lambda s: s.delete()])
def test_no_file_keeps_a_copy(tmp_path, remove):
    with perdure.open(tmp_path / "store") as store:
        session = store.session("s")
        open_run(session, SECRET)
        session.extend(["enough for a checkpoint"] * 200)
        with open(session.journal.stream.where, "a") as log:
            log.write('{"torn":"' + SECRET)
        session.append("moves the torn bytes aside")
        assert store.sessions()[0].title == SECRET
    assert len(files_with(tmp_path, SECRET)) >= 3
    with perdure.open(tmp_path / "store") as store:
        remove(store.session("s"))
    assert files_with(tmp_path, SECRET) == []


def test_erasing_keeps_the_doubt_that_a_torn_commit_raises(tmp_path):
    session = perdure.open(tmp_path / "store").session("s")
    open_run(session)
    session.commit(lambda writer: writer.entry(provisioned("reply", REPLY)))
    with open(session.journal.stream.where, "a") as log:
        log.write('{"kind":"record","type":"tool_st')
    session.erase("prompt")
    assert session.journal.read().fold.lanes["main"].operation.open_calls()[0].in_doubt


DRIVER = """
import sys, perdure
from perdure.session.handle.base import lease_name
with perdure.open(sys.argv[1]).session("s").journal.stream.lease(lease_name("side")):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def driven(location):
    command = [sys.executable, "-c", DRIVER, location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline()
        yield


def test_both_are_refused_while_any_lane_is_driven(location, store, session):
    session.append(SECRET, id="m")
    session.create_lane("side")
    with driven(location):
        for remove in (session.delete, lambda: session.erase("m")):
            with pytest.raises(perdure.BusyError, match="'side'"):
                remove()
        assert texts(session.messages()) == [SECRET]
    session.delete()
    assert store.sessions() == []
    with pytest.raises(perdure.NotFoundError, match="'s'"):
        session.delete()


def test_other_handles_notice(location, session):
    session.append(SECRET, id="m")
    with perdure.open(location) as store:
        other = store.session("s")
        assert texts(other.messages()) == [SECRET]
        session.erase("m")
        other.append("next")
        assert texts(other.messages()) == ["[erased]", "next"]
        session.delete()
        other.append("anew")
    assert texts(session.messages()) == ["anew"]


def test_a_damaged_session_can_be_deleted_unless_it_is_driven(tmp_path):
    with perdure.open(location := str(tmp_path / "store")) as store:
        store.session("s").append("hello")
        store.session("s").create_lane("side")
    log = tmp_path / "store" / "sessions" / "s.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"hello"', b'"jello"'))
    with perdure.open(location) as store:
        with driven(location), pytest.raises(perdure.BusyError):
            store.session("s").delete()
        store.session("s").delete()
    assert os.listdir(log.parent) == []
