"""What every back end promises. Each test runs on files, on PostgreSQL and through PgBouncer."""

import os
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import perdure
from perdure.errors import BusyError
from perdure.log import Commit, Kind, Moved, Query, lines
from tests.support.notes import NOTES, Notes, stored, texts, write

pytestmark = pytest.mark.parametrize("location", ["files", "postgres", "pgbouncer"], indirect=True)

ODD_TEXTS = ["a\0b", "\ud800", "a/../b", "'; drop table x; --", "%_\\", "A", "a", "🙂" * 1000]


@pytest.fixture
def opened(location):
    """Opens the store once more, sharing nothing but storage."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(perdure.open(location)).log


@pytest.fixture
def log(opened):
    return opened()


def notes(count, size=0):
    return ({"text": f"{n}".ljust(size), "keys": [f"k{n}"]} for n in range(1, count + 1))


def next_commit(view, record):
    seq = view.seq + 1
    return Commit(view.header, [lines.pack(record | {"seq": seq}, seq, seq, True)], [], view.fold)


def ids(summaries):
    return [summary.id for summary in summaries]


def test_reading_creates_nothing(log):
    stream = log.stream(NOTES, "a")
    assert log.journal(NOTES, "a").read().position is None
    assert (stream.stamp(), stream.load_checkpoint(), stored(log, "a")) == (None, None, [])
    assert log.summaries(NOTES, Query()) == log.due(NOTES, 10) == []
    assert list(log.moved([(stream, None)])) == [False]
    assert not stream.is_leased("drive")
    assert not log.exists()


def test_a_reader_finds_the_store_that_was_created_after_it_looked(log, opened):
    assert texts(log, "a") == []
    write(opened(), "a", {"text": "one"})
    assert log.exists()
    assert texts(log, "a") == ["one"]


def test_lines_come_back_byte_for_byte(log, opened):
    view = write(log, "a", {"text": "first"})
    line = lines.pack({"z": 1e2, "a": "\0\ud800\u2028\\", "big": 10**40, "seq": 2}, 2, 2, True)
    end = view.stream.append(view.position, Commit(view.header, [line], [], view.fold), None)
    other = opened().stream(NOTES, "a")
    taken = []
    assert other.catch_up(view.position, taken.extend) == end
    assert taken == other.page(end, 2, 0) == list(other.raw_lines())[2:] == [line]
    assert other.catch_up(end, pytest.fail) == end


def test_any_text_is_an_id_a_key_a_lease_name_and_metadata(log, opened):
    for text in ODD_TEXTS:
        with log.stream(NOTES, text).lease(text) as lease:
            header = {"metadata": {text: text}}
            write(log, text, {"text": text, "keys": [text]}, lease=lease, header=header)
    other = opened()
    assert ids(other.summaries(NOTES, Query())) == sorted(ODD_TEXTS, reverse=True)
    for text in ODD_TEXTS:
        assert other.journal(NOTES, text).read().find(text)["text"] == text
        assert ids(other.summaries(NOTES, Query(metadata={text: text}))) == [text]
        begun = sorted((each for each in ODD_TEXTS if each.startswith(text)), reverse=True)
        assert ids(other.summaries(NOTES, Query(prefix=text))) == begun


def test_kinds_are_apart(log):
    others = Kind("others", Notes, NOTES.keys)
    write(log, "a", {"text": "note", "due": 1})
    assert log.journal(others, "a").read().position is None
    assert log.summaries(others, Query()) == log.due(others, 5) == []


def test_an_append_from_an_old_position_changes_nothing(log, opened):
    view = write(log, "a", {"text": "one"})
    write(opened(), "a", {"text": "same"})
    before = stored(log, "a")
    with pytest.raises(Moved):  # even with the very bytes that the winner wrote
        view.stream.append(view.position, next_commit(view, {"text": "same"}), None)
    assert stored(log, "a") == before


def test_racing_writers_each_land_once(opened):
    def add_many(writer):
        journal = logs[writer % 3].journal(NOTES, "a")
        for _ in range(30):
            journal.commit(lambda draft: draft.add({"text": draft.fold.count}))

    logs = [opened() for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_many, range(6)))
    assert texts(opened(), "a") == list(range(180))


def test_a_large_stream_is_paged_both_ways_and_searched(log, opened):
    log.journal(NOTES, "a").create({}, notes(3000, size=1000))
    view = opened().journal(NOTES, "a").read()
    every = stored(log, "a")[1:]
    assert view.fold.count == len(every) == 3000
    assert [line for page in view.pages(1) for line in page] == every
    assert [line for page in view.pages(3000, backwards=True) for line in page[::-1]] == every[::-1]
    assert 1 < len(view.stream.page(view.position, 5, 10_000)) < 100
    assert [view.find(f"k{n}")["seq"] for n in (1, 1500, 3000)] == [1, 1500, 3000]
    assert view.find("k0") is None


def test_a_view_sees_nothing_after_its_position(log, opened):
    view = write(log, "a", {"text": "one", "keys": ["k", "k"]}, {"text": "two", "keys": ["k"]})
    later = write(opened(), "a", {"text": "three", "keys": ["k", "new"]})
    assert len(view.stream.page(view.position, 1, 1 << 20)) == 2
    assert [record["text"] for record in view.find_all("k")] == ["one", "two"]
    assert view.find("new") is None
    assert later.stream.find(later.position, "k") == [1, 2, 3]


@pytest.mark.parametrize("count", [3, 3000])
def test_a_stream_appears_whole_or_not_at_all(log, opened, count):
    def failing():
        yield from notes(count, size=1000)
        assert other.stream(NOTES, "a").stamp() is None
        raise KeyError("the source failed")

    other = opened()
    with pytest.raises(KeyError):
        log.journal(NOTES, "a").create({}, failing())
    assert (texts(other, "a"), other.summaries(NOTES, Query())) == ([], [])
    log.journal(NOTES, "a").create({}, notes(2))
    with pytest.raises(Moved):
        other.journal(NOTES, "a").create({}, notes(count, size=1000))
    assert texts(other, "a") == ["1", "2"]


@pytest.mark.parametrize("keep", [False, True])
def test_replacing_needs_the_stamp_and_ends_old_views(log, opened, keep):
    old = write(log, "a", {"text": "old", "keys": ["gone"]})
    journal = opened().journal(NOTES, "a")
    stale = journal.stream.stamp()
    old = write(log, "a", {"text": "older"})
    for refused in (lambda: journal.replace(stale, {}, notes(2)), lambda: journal.delete(stale)):
        with pytest.raises(Moved):
            refused()
    new = journal.replace(journal.stream.stamp(), {}, notes(2), keep=keep)
    assert (new.find("gone"), new.find("k2")["text"]) == (None, "2")
    with pytest.raises(Moved):
        old.record(1)
    with pytest.raises(Moved):
        old.stream.catch_up(old.position, pytest.fail)
    with pytest.raises(Moved):
        old.stream.append(old.position, next_commit(old, {"text": "stale"}), None)
    assert texts(log, "a") == ["1", "2"]


def test_a_deleted_stream_is_gone_and_its_id_is_free(log, opened):
    write(log, "a", {"text": "old", "keys": ["k"], "due": 1})
    journal = opened().journal(NOTES, "a")
    stamp = journal.stream.stamp()
    journal.delete(stamp)
    with pytest.raises(Moved):
        journal.delete(stamp)
    assert log.summaries(NOTES, Query()) == log.due(NOTES, 5) == []
    assert write(log, "a", {"text": "new"}).find("k") is None
    assert texts(journal.log, "a") == ["new"]


def test_a_checkpoint_is_shared_and_goes_with_its_stream(log, opened):
    view = write(log, "a", {"text": "one"})
    view.stream.save_checkpoint(view.position, b"\0state")
    other = opened().journal(NOTES, "a")
    assert other.stream.load_checkpoint() == (view.position, b"\0state")
    assert other.read().fold.count == 1  # a state that does not load is passed over
    other.replace(other.stream.stamp(), {}, notes(1))
    view.stream.save_checkpoint(view.position, b"too late")
    assert other.stream.load_checkpoint() is None


def test_opening_replays_only_the_tail(log, opened, monkeypatch):
    write(log, "a", *notes(500))
    write(log, "a", {"text": "tail"})
    applied = []
    monkeypatch.setattr(Notes, "apply", lambda _, record: applied.append(record["text"]))
    assert opened().journal(NOTES, "a").read().seq == 501
    assert applied == ["tail"]


def test_listing_filters_orders_and_pages(log, opened):
    for n in range(12):
        header = {"metadata": {"team": "ab"[n % 2], "size": n % 3, "inner": {"team": "a"}}}
        write(log, f"s{n:02}", {"at": 1}, header=header)
        write(log, f"s{n:02}", {"at": 100 + n // 2, "status": "done" if n < 3 else "open"})

    def listed(**query):
        return [int(id[1:]) for id in ids(other.summaries(NOTES, Query(**query)))]

    other = opened()
    assert listed() == list(range(11, -1, -1))
    assert listed(prefix="s1") == [11, 10]
    assert listed(statuses=["done", "other"]) == [2, 1, 0]
    assert listed(since=104) == [11, 10, 9, 8]
    assert listed(after=(104, "s09"), limit=3) == [8, 7, 6]
    assert listed(metadata={"team": "a"}, limit=2) == [10, 8]
    assert listed(metadata={"team": "a", "size": 0}, limit=1) == [6]
    assert listed(metadata={"inner": {"team": "a"}}, limit=1) == [11]
    assert listed(metadata={"absent": None}) == listed(metadata={"size": True}) == []
    assert listed(limit=0) == []
    view = log.journal(NOTES, "s11").read()
    assert other.summaries(NOTES, Query(limit=1)) == [view.fold.summary(view.header)]


def test_due_streams_come_earliest_first(log, opened):
    other = opened()
    for id, due in [("late", 30), ("never", None), ("early", 10), ("future", 99), ("done", 5)]:
        write(log, id, {"due": due})
    write(log, "done", {"due": None})
    with log.stream(NOTES, "early").lease("drive"):
        assert ids(other.due(NOTES, 30)) == ["early", "late"]
    write(log, "never", {"due": 20})
    assert ids(other.due(NOTES, 29)) == ["early", "never"]


def test_a_change_by_another_is_noticed(log, opened):
    still, changed = write(log, "still", {}), write(log, "changed", {})
    views = queue.SimpleQueue()
    stop = log.journal(NOTES, "changed").watch(views.put)
    write(opened(), "changed", {"text": "news"})
    assert views.get(timeout=30).seq == 2
    stop()
    seen = [
        (still.stream, still.position),
        (changed.stream, changed.position),
        (still.stream, None),
    ]
    assert list(log.moved(seen)) == [False, True, True]


def test_a_turn_keeps_other_writers_out(log, opened):
    view, other = write(log, "a", {"text": "first"}), opened()
    texts(other, "a")
    rival = threading.Thread(target=write, args=(other, "a", {"text": "rival"}))

    def write_slowly():
        rival.start()
        rival.join(0.1)
        write(log, "a", {"text": "mine"})

    view.stream.in_turn(write_slowly)
    rival.join()
    assert texts(log, "a") == ["first", "mine", "rival"]


def test_a_lease_has_one_holder(log, opened):
    mine, theirs = log.stream(NOTES, "a"), opened().stream(NOTES, "a")
    with mine.lease("drive") as lease:
        assert mine.lease("drive") is theirs.lease("drive") is None
        assert mine.is_leased("drive") and theirs.is_leased("drive")
        assert theirs.lease("other") and log.stream(NOTES, "b").lease("drive")
    assert not theirs.is_leased("drive")
    assert theirs.lease("drive")
    lease.release()
    assert mine.is_leased("drive")


def test_a_lease_that_ended_writes_nothing(log):
    with log.stream(NOTES, "a").lease("drive") as lease:
        write(log, "a", {"text": "held"}, lease=lease)
    for id in ("a", "new"):
        with pytest.raises(BusyError):
            write(log, id, {"text": "too late"}, lease=lease)
    assert (texts(log, "a"), texts(log, "new")) == (["held"], [])


def test_closing_ends_leases_and_the_log_opens_again(log, opened):
    assert log.stream(NOTES, "a").lease("drive")
    log.close()
    assert not opened().stream(NOTES, "a").is_leased("drive")
    assert write(log, "a", {}).seq == 1


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, PostgreSQL waits for expiry")
def test_a_lease_ends_with_its_process(log, location):
    script = (
        "import sys, perdure; from tests.support.notes import NOTES;"
        "log = perdure.open(sys.argv[1]).log;"
        "print(log.stream(NOTES, 'a').lease('drive'), flush=True); input()"
    )
    stream, pipe = log.stream(NOTES, "a"), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", script, location], stdin=pipe, stdout=pipe
    ) as child:
        assert b"Lease" in child.stdout.readline()
        assert stream.lease("drive") is None
        child.send_signal(signal.SIGKILL)
    assert not stream.is_leased("drive")
    assert stream.lease("drive")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_works_without_its_parents_leases(log, opened):
    lease = log.stream(NOTES, "a").lease("drive")
    write(log, "a", {"text": "before"}, lease=lease)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(BusyError):
                write(log, "a", {"text": "stolen"}, lease=lease)
            lease.release()
            write(log, "a", {"text": "child"})
            log.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert opened().stream(NOTES, "a").is_leased("drive")
    write(log, "a", {"text": "after"}, lease=lease)
    assert texts(log, "a") == ["before", "child", "after"]
