"""One folder shared by threads and processes, and by very many streams."""

import gc
import os
import random
import resource
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from perdure.errors import BusyError
from perdure.log import Query
from perdure.log.files import FileLog, turn
from perdure.log.files.log import OPEN_FILES
from tests.support import folder as kit
from tests.support.folder import NOTES, add, file_of, in_child, read, reopened, texts, texts_afresh
from tests.support.patience import until

log = kit.log


@pytest.mark.parametrize("is_shared", [True, False])
def test_threads_lose_and_double_nothing(log, is_shared):
    def write(name):
        own = log if is_shared else reopened(log)
        for number in range(100):
            add(own, f"{name} {number}", f"{name} {number} end")
            assert read(own).find(f"{name} {number // 2}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, "abcdef"))
    found = texts_afresh(log)
    assert [text + " end" for text in found[::2]] == found[1::2]
    for name in "abcdef":
        assert [t for t in found[::2] if t[0] == name] == [f"{name} {n}" for n in range(100)]


def write_for_ever(log, name, receipts):
    log = FileLog(log) if isinstance(log, str) else log
    with open(receipts, "ab", buffering=0) as file:
        for number in range(10**9):
            add(log, f"{name} {number}", f"{name} {number} end", padding="x" * (number % 5 * 3000))
            file.write(f"{name} {number}\n".encode())


@pytest.mark.parametrize(("method", "kills"), [("fork", 30), ("spawn", 4)])
def test_processes_that_are_killed_lose_nothing_acknowledged(log, tmp_path, method, kills):
    add(log, "first", "first end")
    receipts, chance, living = tmp_path / "receipts", random.Random(1), []
    receipts.touch()
    try:
        for number in range(kills + 2):
            store = log if method == "fork" else log.root
            living.append(in_child(write_for_ever, store, f"p{number}", receipts, method=method))
            until(lambda name=f"p{number} ": name in receipts.read_text(), seconds=60)
            if len(living) == 3:
                (victim := living.pop(chance.randrange(3))).kill()
                victim.join()
                assert victim.exitcode == -signal.SIGKILL
    finally:
        for process in living:
            process.kill()
            process.join()
    found, view = texts_afresh(log), read(log)
    assert [text + " end" for text in found[::2]] == found[1::2]
    assert len(set(found)) == len(found) == view.fold.count
    assert all(view.find(text) for text in receipts.read_text().splitlines())


def test_a_lease_ends_with_its_process_even_if_a_forked_child_lives_on(log, tmp_path):
    ready, finish = tmp_path / "ready", tmp_path / "finish"

    def hold():
        assert reopened(log).stream(NOTES, "a").lease("other")
        assert log.stream(NOTES, "a").lease("main")
        if os.fork() == 0:
            ready.touch()
            until(finish.exists, seconds=60)
            os._exit(0)
        time.sleep(60)

    stream, holder = log.stream(NOTES, "a"), in_child(hold)
    try:
        until(ready.exists, seconds=60)
        assert stream.is_leased("main")
        assert stream.lease("main") is None
    finally:
        holder.kill()
        until(lambda: holder.exitcode is not None, seconds=60)
        is_free = not stream.is_leased("main") and stream.lease("main")
        finish.touch()
    assert is_free


def test_a_forked_child_neither_has_nor_ends_its_parents_lease(log):
    add(log, "a")
    lease = log.stream(NOTES, "a").lease("main")

    def child():
        with pytest.raises(BusyError):
            add(log, "b", lease=lease)
        lease.release()
        assert log.stream(NOTES, "a").lease("main") is None
        log.close()

    (process := in_child(child)).join()
    assert process.exitcode == 0
    assert reopened(log).stream(NOTES, "a").is_leased("main")
    add(log, "b", lease=lease)
    log.close()
    assert not reopened(log).stream(NOTES, "a").is_leased("main")


def test_a_child_forked_while_a_thread_commits_can_write(log):
    stop = threading.Event()

    def write():
        while not stop.is_set():
            add(log, "thread")

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        for number in range(10):
            (process := in_child(add, log, f"child {number}")).join(30)
            process.kill()
        stop.set()
        writing.result()
    assert [text for text in texts(log) if text != "thread"] == [f"child {n}" for n in range(10)]


def test_a_frozen_writer_stops_writers_but_not_readers(log, monkeypatch):
    monkeypatch.setattr(turn, "WRITER_PATIENCE_SECONDS", 0.01)
    add(log, "a")

    def while_frozen():
        other = reopened(log)
        assert texts(other) == ["a"]
        with pytest.raises(BusyError, match="frozen"):
            add(other, "b")
        return other

    other = log.stream(NOTES, "a").in_turn(while_frozen)
    add(other, "b")


def test_a_listener_that_raises_does_not_stop_the_watching(log, capsys):
    seen = []

    def listener(view):
        seen.append(view.seq)
        raise RuntimeError("a faulty listener")

    add(log, "a")
    stop = log.journal(NOTES, "a").watch(listener)
    for seq in (2, 3):
        add(reopened(log), "more")
        until(lambda seq=seq: seq in seen, seconds=60)
    stop()
    assert "a faulty listener" in capsys.readouterr().err


IDS = [
    *(
        "../x",
        "..",
        ".",
        "/etc/passwd",
        "a/b",
        "a\\b",
        "a:b",
        "a\0b",
        "a\nb",
        " ",
        "-rf",
        ".hidden",
    ),
    *("CON", "con", "nul.txt", "a.", "a", "A", "é", "e\u0301", "\ud800", "日本語", "a.jsonl"),
    *("a.jsonl.tmp", "x" * 120, "x" * 121, "x" * 1000, "🙂" * 1000, "a\n"),
]


def test_any_text_is_an_id_with_a_file_of_its_own_inside_the_store(log):
    for id in IDS:
        add(log, id, id=id, due=1)
    assert [texts_afresh(log, id) for id in IDS] == [[id] for id in IDS]
    assert sorted(each.id for each in reopened(log).summaries(NOTES, Query())) == sorted(IDS)
    assert [each.id for each in reopened(log).due(NOTES, 1)] == sorted(IDS)
    names = os.listdir(log.path("notes"))
    assert len({name.casefold() for name in names}) == len(IDS)
    assert all(name.isascii() and name.split(".")[0] not in ("con", "nul", "") for name in names)
    assert os.listdir(Path(log.root).parent) == ["store"]
    assert file_of(log, "ticket-7").name == "ticket-7.jsonl"


def open_files():
    return len(os.listdir("/dev/fd"))


def test_memory_and_open_files_stay_bounded_over_many_streams(log):
    def touch(numbers):
        for number in numbers:
            add(log, "a", id=f"s{number}")
            add(log, "b", id=f"s{number}")
            read(log, f"absent{number}")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    gc.collect()
    before = open_files()
    tracemalloc.start()
    try:
        sizes = [touch(range(first, first + 400)) for first in range(0, 2000, 400)]
    finally:
        tracemalloc.stop()
    # A leak shows in every stretch; a bounded table that is resized shows in only one.
    assert min(late - early for early, late in pairwise(sizes)) < 400 * 20
    assert open_files() <= before + OPEN_FILES + 1
    assert texts(log, "s0") == ["a", "b"]
    log.close()
    assert open_files() <= before


@pytest.mark.parametrize(("limit", "most"), [(4000, 300), (1024, 256), (400, OPEN_FILES)])
def test_work_in_progress_keeps_its_files_open_as_far_as_the_limit_allows(log, limit, most):
    gc.collect()
    before, limits = open_files(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        journals = [log.journal(NOTES, f"s{number}") for number in range(300)]
        leases = [journal.stream.lease("driver") for journal in journals]
        for journal, lease in zip(journals, leases, strict=True):
            add(log, "a", id=journal.stream.id, lease=lease)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert open_files() == before + most + 1
    for lease in leases:
        lease.release()
    add(log, "a", id="next")
    assert open_files() == before + OPEN_FILES + 1


def test_a_store_that_is_dropped_without_closing_leaks_no_files(log):
    add(log, "a")
    gc.collect()
    before = open_files()
    for _ in range(20):
        add(reopened(log), "b")
    gc.collect()
    assert open_files() <= before
