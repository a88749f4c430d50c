"""Disks that fill up or fail, permissions, Ctrl-C, and folders that vanish."""

import errno
import gc
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from perdure.errors import BusyError, StorageError
from perdure.log import Moved, Query
from perdure.log.files import FileLog, cache, turn
from perdure.log.files.disk import Disk
from tests.support import folder as kit
from tests.support.folder import (
    NOTES,
    add,
    as_plain_user,
    file_of,
    files_in,
    in_child,
    make_read_only,
    read,
    reopened,
    texts,
    texts_afresh,
)
from tests.support.interruption import interrupted

log = kit.log


class Watched(Disk):
    """The real disk. It lists its calls, and fails the next ones that are named in `fail`."""

    def __init__(self):
        self.calls, self.fail = [], []
        for name in ("pwrite", "sync", "sync_folder", "truncate", "rename", "remove"):
            setattr(self, name, self._watched(name, getattr(self, name)))

    def _watched(self, name, real):
        def call(*arguments):
            self.calls.append(name)
            if self.fail[:1] == [name]:
                del self.fail[0]
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(*arguments)

        return call


@pytest.fixture
def watched(log):
    add(log, "a")
    other = FileLog(log.root, Watched())
    add(other, "b")
    other.disk.calls.clear()
    return other


def test_a_commit_is_one_write_and_one_sync(watched):
    add(watched, "c", "d")
    read(watched)
    assert watched.disk.calls == ["pwrite", "sync"]


def test_keeping_caches_costs_no_sync(watched):
    for number in range(1500):
        add(watched, str(number))
    assert len(files_in(watched.path("cache", "notes"))) == 2
    assert [call for call in watched.disk.calls if "sync" in call] == ["sync"] * 1500


def test_short_writes_are_finished(log):
    log.disk.pwrite = lambda fd, data, offset: os.pwrite(fd, data[:7], offset)
    add(log, "a", "b")
    add(log, "c", "d")
    assert texts_afresh(log) == ["a", "b", "c", "d"]


def test_a_full_disk_refuses_the_commit_and_takes_the_next_once_there_is_room(log):
    add(log, "a")
    before = file_of(log).read_bytes()

    def child():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 50, limits[1]))
        for id in ("a", "new"):
            with pytest.raises(StorageError, match=rf"{id}\.jsonl: File too large"):
                add(log, "x" * 1000, id=id)
        assert files_in(log.path("notes")) == [file_of(log)]
        assert file_of(log).read_bytes() == before
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        add(log, "b")

    (process := in_child(child)).join()
    assert process.exitcode == 0
    assert texts(log) == ["a", "b"]


def test_a_commit_whose_sync_fails_is_cut_off(watched):
    watched.disk.fail = ["sync"]
    with pytest.raises(StorageError, match="Input/output error"):
        add(watched, "lost")
    assert watched.disk.calls == ["pwrite", "sync", "truncate", "sync"]
    add(watched, "c")
    assert texts(watched) == texts_afresh(watched) == ["a", "b", "c"]


@pytest.mark.parametrize("then", ["truncate", "sync"])
def test_a_commit_that_cannot_be_cut_off_closes_the_stream_to_this_process(watched, then):
    watched.disk.fail = ["sync", then]
    with pytest.raises(StorageError):
        add(watched, "unknown")
    for number in range(300):  # so that its journal is forgotten
        read(watched, str(number))
    watched.close()
    gc.collect()
    with pytest.raises(StorageError, match="start again"):
        add(watched, "c")


def test_another_writers_commit_is_written_anew_if_its_sync_fails(log, watched):
    add(log, "c")
    before = file_of(log).read_bytes()
    watched.disk.fail = ["sync"]
    with pytest.raises(StorageError):
        read(watched)
    assert texts(watched) == ["a", "b", "c"]
    assert watched.disk.calls == ["sync", "pwrite", "sync"]
    assert file_of(log).read_bytes() == before


def test_a_stream_whose_folder_sync_fails_is_not_created(watched):
    add(watched, "a", id="first")
    watched.disk.fail = ["sync_folder"]
    with pytest.raises(StorageError):
        add(watched, "lost", id="new")
    assert not file_of(watched, "new").exists()
    add(watched, "kept", id="new")
    assert texts_afresh(watched, "new") == ["kept"]


def test_nothing_is_built_on_a_name_whose_sync_failed(log, watched):
    add(log, "a", id="new")
    watched.disk.fail = ["sync_folder"]
    journal = watched.journal(NOTES, "a")
    with pytest.raises(StorageError):
        read(watched, "new")
    watched.disk.fail = ["sync_folder"]
    with pytest.raises(StorageError):
        journal.replace(journal.stream.stamp(), {}, [], keep=False)
    with pytest.raises(StorageError, match="start again"):
        add(watched, "b", id="new")


def test_everything_is_private_and_hidden_from_git(log):
    old = os.umask(0)
    try:
        add(log, *map(str, range(2000)), due=1)
        with file_of(log).open("ab") as file:
            file.write(b"torn")
        add(log, "more")
        log.due(NOTES, 0)
        log.cache_path("search")
    finally:
        os.umask(old)
    for path in [Path(log.root), *Path(log.root).rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600), path
    assert Path(log.root, ".gitignore").read_text() == "*\n"


def test_a_folder_of_the_users_is_not_hidden_from_git(tmp_path):
    (tmp_path / "main.py").touch()
    add(FileLog(tmp_path), "a")
    assert not (tmp_path / ".gitignore").exists()


def test_a_read_only_store_reads_and_refuses_writes():
    def check(log):
        add(log, "a")
        add(log, "b", due=5)
        make_read_only(log.root)
        other = reopened(log)
        assert texts(other) == ["a", "b"]
        assert [each.id for each in other.due(NOTES, 5)] == ["a"]
        assert not other.stream(NOTES, "a").is_leased("main")
        assert other.cache_path("search") is None
        for id in ("a", "new"):
            with pytest.raises(StorageError, match="Permission denied"):
                add(other, "c", id=id)
        assert texts(other) == ["a", "b"]

    as_plain_user(check)


def test_a_file_that_may_not_be_read_is_an_error_and_not_an_empty_stream():
    def check(log):
        add(log, "a")
        file_of(log).chmod(0)
        with pytest.raises(StorageError, match="Permission denied"):
            add(reopened(log), "b")
        assert [each.status for each in reopened(log).summaries(NOTES, Query())] == ["damaged"]

    as_plain_user(check)


def test_a_store_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "store").write_text("mine")
    log = FileLog(tmp_path / "store")
    for use in (lambda: add(log, "a"), lambda: log.summaries(NOTES, Query())):
        with pytest.raises(StorageError, match="Not a directory"):
            use()
    assert (tmp_path / "store").read_text() == "mine"


def test_reading_creates_no_store(log):
    assert read(log).position is None
    assert log.summaries(NOTES, Query()) == log.due(NOTES, 0) == []
    assert log.cache_path("search") is None
    assert not log.stream(NOTES, "a").is_leased("main")
    assert not os.path.exists(log.root)


@pytest.mark.parametrize("part", ["", "notes"])
def test_a_store_that_is_removed_while_open_starts_again(log, part):
    add(log, "old")
    shutil.rmtree(log.path(part))
    assert log.summaries(NOTES, Query()) == []
    add(log, "new")
    assert texts(log) == texts_afresh(log) == ["new"]
    assert read(log).find("old") is None


def test_closing_does_not_bring_back_a_removed_store(log):
    add(log, "a")
    shutil.rmtree(log.root)
    log.close()
    assert not os.path.exists(log.root)


@pytest.mark.parametrize(
    "lose",
    [
        lambda log: shutil.rmtree(log.path("locks")),
        lambda log: shutil.rmtree(log.root),
        lambda log: os.rename(log.root, log.root + ".old"),
    ],
)
def test_writers_still_exclude_each_other_after_the_locks_were_removed(log, lose, monkeypatch):
    monkeypatch.setattr(turn, "WRITER_PATIENCE_SECONDS", 0.01)
    add(log, "a")
    lease = log.stream(NOTES, "a").lease("main")
    lose(log)
    add(other := reopened(log), "b")
    read(log)

    def be_refused():
        with pytest.raises(BusyError, match="has been writing"):
            add(log, "c")

    other.stream(NOTES, "a").in_turn(be_refused)
    with pytest.raises(BusyError, match="no longer holds"):
        add(log, "c", lease=lease)


def test_a_replacement_of_the_same_length_and_last_line_is_noticed(log):
    add(log, "secret")
    add(log, "b")
    old, journal = read(log), reopened(log).journal(NOTES, "a")
    add_again = [{"kind": "note", "text": "erased"}]
    last = file_of(log).read_bytes().splitlines(keepends=True)[-1]
    journal.replace(journal.stream.stamp(), {}, add_again)
    with file_of(log).open("ab") as file:
        file.write(last)
    assert file_of(log).stat().st_size == old.position.offset
    assert log.moved([(old.stream, old.position)]) == [True]
    add(log, "c")
    assert read(log).fold == read(reopened(log)).fold
    with pytest.raises(Moved):
        old.record(1)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("moment", ["create", "append", "catch up", "torn tail", "checkpoint"])
def test_ctrl_c_at_any_moment_leaves_the_stream_whole_and_unlocked(log, moment, monkeypatch):
    monkeypatch.setattr(turn, "WRITER_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(cache, "SEGMENT_KEYS", 2)
    monkeypatch.setattr("perdure.log.journal.TAIL_RECORDS", 2 if moment == "checkpoint" else 99)
    other = reopened(log)
    for step in itertools.count():
        id, before = f"s{step}", ["a", "b"] * (moment != "create")
        for text in before:
            add(other if (moment, text) == ("catch up", "b") else log, text, id=id)
        if moment == "torn tail":
            with file_of(log, id).open("ab") as file:
                file.write(b'{"kind"')
        ctrl_c = interrupted(lambda id=id: add(log, "x", "y", id=id), step)
        if not ctrl_c:
            break
        add(other, "theirs", id=id)
        add(log, "ours", id=id)
        found = texts(log, id)
        assert found in ([*before, *middle, "theirs", "ours"] for middle in ([], ["x", "y"]))
        assert all(read(log, id).find(text) for text in found)
        assert read(log, id).fold == read(other, id).fold
    assert step > 50
