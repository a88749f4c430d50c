"""Listing streams, and finding those that are due, without reading what has not changed."""

import os
import shutil
from pathlib import Path

import pytest

from perdure.log import Query, lines
from perdure.log.files import FileLog, agenda
from perdure.log.files.disk import Disk
from tests.support import folder as kit
from tests.support.folder import (
    NOTES,
    add,
    as_plain_user,
    file_of,
    files_in,
    make_read_only,
    reopened,
)

log = kit.log


class Nosy(Disk):
    def __init__(self):
        self.logs_opened = []

    def open(self, path, flags):
        if path.endswith(".jsonl"):
            self.logs_opened.append(Path(path).stem)
        return super().open(path, flags)


def counts(log):
    return {each.id: each.details.get("count") for each in log.summaries(NOTES, Query())}


def due(log, now=100):
    return [each.id for each in log.due(NOTES, now)]


def fill(log, count=50):
    for number in range(count):
        add(log, "a", id=f"s{number}")
        add(log, "b", id=f"s{number}")
    return {f"s{number}": 2 for number in range(count)}


def test_queries(log):
    add(log, "x", id="a1", at=30, status="done", header={"metadata": {"user": "ann", "n": 1}})
    add(log, "x", id="a2", at=10, header={"metadata": {"user": "\ud800", "n": True}})
    add(log, "x", id="b1", at=30, header={"metadata": {"user": None}})
    add(log, "x", id="B 2", at=20, status="failed")
    for query, expected in [
        (Query(), ["b1", "a1", "B 2", "a2"]),
        (Query(prefix="a"), ["a1", "a2"]),
        (Query(statuses=["done", "failed"]), ["a1", "B 2"]),
        (Query(metadata={"n": 1}), ["a1"]),
        (Query(metadata={"user": "\ud800"}), ["a2"]),
        (Query(metadata={"user": None}), ["b1"]),
        (Query(since=20), ["b1", "a1", "B 2"]),
        (Query(after=(30, "b1"), limit=2), ["a1", "B 2"]),
        (Query(limit=0), []),
    ]:
        assert [each.id for each in log.summaries(NOTES, query)] == expected


def test_listing_reads_only_what_has_changed(log):
    expected = fill(log)
    assert counts(reopened(log)) == expected
    add(log, "c", id="s7")
    add(log, "a", id="new")
    file_of(log, "s8").unlink()
    del expected["s8"]
    for read_again in (["new", "s7"], []):
        other = FileLog(log.root, Nosy())
        assert counts(other) == expected | {"s7": 3, "new": 1}
        assert sorted(other.disk.logs_opened) == read_again


def test_writers_spare_the_first_listing_its_reads(log):
    expected = fill(log, 300)
    log.close()
    assert counts(other := FileLog(log.root, Nosy())) == expected
    assert other.disk.logs_opened == []


def test_a_writer_that_closes_late_hides_no_later_change(log):
    add(log, "a")
    add(log, "a", id="edited")
    add(reopened(log), "b")
    path, changed = file_of(log, "edited"), file_of(log).stat().st_ctime_ns
    while path.stat().st_ctime_ns <= changed + 20_000_000:  # the clock of a file ticks slowly
        path.write_bytes(path.read_bytes().replace(b'"a"', b'"A"'))
    log.close()
    assert counts(log) == {"a": 2, "edited": None}


def test_the_catalogue_stays_small_if_nobody_lists(log):
    for _ in range(400):
        add(log, "a", header={"metadata": {"about": "x" * 2000}})
        log.close()
    assert sum(file.stat().st_size for file in files_in(log.path("cache", "catalogue"))) < 200_000


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-30],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b'"count":2', b'"count":3'),
        lambda data: lines.pack({"name": 5}, 0, 0, True) + data,
    ],
)
def test_a_spoilt_catalogue_changes_no_answer_and_is_rebuilt(log, spoil):
    expected = fill(log)
    log.close()
    for file in files_in(log.path("cache")):
        file.write_bytes(spoil(file.read_bytes()))
    assert counts(log) == counts(other := FileLog(log.root, Nosy())) == expected
    assert other.disk.logs_opened == []


def test_the_catalogue_of_another_store_changes_no_answer(log, tmp_path):
    add(log, "a", status="mine")
    add(twin := FileLog(tmp_path / "twin"), "a", status="twin")
    twin.close()
    shutil.copytree(twin.path("cache"), log.path("cache"), dirs_exist_ok=True)
    assert [each.status for each in log.summaries(NOTES, Query())] == ["mine"]


def test_an_unwritable_cache_changes_no_answer():
    def check(log):
        expected = fill(log)
        assert due(worker := reopened(log)) == []
        make_read_only(log.path("cache"))
        add(log, "c", id="s1", due=5)
        assert counts(reopened(log)) == expected | {"s1": 3}
        assert due(worker) == due(reopened(log)) == ["s1"]

    as_plain_user(check)


def test_bad_files_are_listed_as_damaged_beside_the_rest(log):
    for id in ("good", "Edited one", "newer"):
        add(log, "a", id=id, due=1)
    counts(log)
    folder, good = file_of(log).parent, file_of(log, "good").read_bytes()
    edited = file_of(log, "Edited one")
    edited.write_bytes(edited.read_bytes().replace(b'"a"', b'"ab"'))
    (folder / "newer.jsonl").write_bytes(good.replace(b'"format":1', b'"format":99'))
    (folder / "foreign.jsonl").write_text('{"type":"session"}\n')
    (folder / "good copy.jsonl").write_bytes(good)
    (folder / "empty.jsonl").touch()
    (folder / "folder.jsonl").mkdir()
    for ignored in ("._good.jsonl", "good.jsonl.tmp", "good.jsonl~", "notes.txt"):
        (folder / ignored).write_bytes(good)
    found = {each.id: each for each in log.summaries(NOTES, Query())}
    assert found.pop("good").status == "open"
    causes = {"Edited one": "line 2", "newer": "Upgrade", "foreign": "not written by perdure"}
    causes |= {"good copy": "Rename it", "empty": "is empty", "folder": "directory"}
    assert found.keys() == causes.keys()
    for id, cause in causes.items():
        assert (found[id].status, cause in found[id].details["error"]) == ("damaged", True)
    assert due(log) == due(log) == ["good"]


@pytest.mark.parametrize("is_deleted", [True, False])
def test_erasing_leaves_no_copy_of_the_text_and_keeps_the_rest_listed(log, is_deleted):
    expected = fill(log)
    add(log, *["SECRET"] * 200, status="SECRET", header={"metadata": {"title": "SECRET"}})
    with file_of(log).open("ab") as file:
        file.write(b"SECRET")
    add(late := reopened(log), "SECRET")
    counts(log)
    Path(log.cache_path("search")).write_text("SECRET")
    Path(log.cache_path("search") + "-journal").write_text("SECRET")
    journal = log.journal(NOTES, "a")
    if is_deleted:
        journal.delete(journal.stream.stamp())
    else:
        journal.replace(journal.stream.stamp(), {}, [])
        expected["a"] = 0
    late.close()
    log.close()
    assert [file for file in files_in(log.root) if b"SECRET" in file.read_bytes()] == []
    assert counts(other := FileLog(log.root, Nosy())) == expected
    assert set(other.disk.logs_opened) <= {"a"}


def test_due_streams_come_earliest_first_and_follow_every_change(log):
    worker = reopened(log)
    assert due(worker) == []
    for id, time in (("late", 90), ("soon", 10), ("future", 500), ("never", None)):
        add(log, "a", id=id, due=time)
        due(worker)
    assert due(worker) == ["soon", "late"]
    add(log, "b", id="soon", due=None)
    add(worker, "b", id="late", due=None)
    add(log, "b", id="never", due=100)
    assert due(worker) == ["never"]
    add(log, "c", id="late", due=1)
    assert due(worker, 500) == ["late", "never", "future"]


def test_due_touches_no_finished_stream(log, monkeypatch):
    worker = reopened(log)
    for number in range(50):
        add(log, "a", id=f"s{number}", due=1)
        add(log if number % 2 else worker, "b", id=f"s{number}", due=None)
    add(log, "a", id="waiting", due=1)
    assert due(worker) == due(worker) == ["waiting"]
    touched = []
    for name in ("stat", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: touched.append(path) or real(path))
    assert due(worker) == ["waiting"]
    assert touched == [log.path("cache", "due", "notes", ""), str(file_of(log, "waiting"))]


def test_no_stream_is_hidden_when_the_cache_is_deleted(log):
    add(log, "a", id="one", due=1)
    workers = [reopened(log), reopened(log)]
    assert [due(worker) for worker in workers] == [["one"]] * 2
    shutil.rmtree(log.path("cache"))
    add(log, "a", id="two", due=2)
    assert [due(worker) for worker in workers * 2] == [["one", "two"]] * 4


def test_a_mark_is_kept_for_a_commit_in_progress(log):
    add(log, "a")
    due(worker := reopened(log))
    real = log.disk.pwrite
    log.disk.pwrite = lambda *arguments: (due(worker), real(*arguments))[1]
    add(log, "b", due=1)
    assert due(worker) == ["a"]


def test_a_file_put_there_by_hand_is_found_in_time(log, monkeypatch):
    add(log, "a", due=1)
    assert due(log) == ["a"]
    shutil.copy(file_of(log), file_of(log, "b"))
    assert due(reopened(log)) == ["a", "b"]
    shutil.copy(file_of(log), file_of(log, "c"))
    monkeypatch.setattr(agenda, "monotonic", lambda: 1e12)
    assert due(log) == ["a", "b", "c"]


@pytest.mark.parametrize("since", ["nothing", "restart", "lost token", "a long time"])
def test_a_large_stores_listing_serves_processes_that_start_later(log, monkeypatch, since):
    monkeypatch.setattr(agenda, "LARGE_STREAMS", 1)
    add(log, "a", due=1)
    assert due(log) == ["a"]
    shutil.copy(file_of(log), file_of(log, "b"))  # which only a full listing finds
    if since == "restart":
        monkeypatch.setattr(agenda, "_booted", lambda: 0)
    elif since == "lost token":
        os.remove(log.path("cache", "due", "notes", agenda.TOKEN))
    elif since == "a long time":
        booted = agenda._booted()
        monkeypatch.setattr(agenda, "_booted", lambda: booted)
        monkeypatch.setattr(agenda, "monotonic", lambda: 1e12)
    assert due(reopened(log)) == (["a"] if since == "nothing" else ["a", "b"])
