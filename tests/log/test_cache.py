"""Checkpoints and the key index bound the work of opening, and never change an answer."""

import random
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.log.files import FileLog, cache, reader
from perdure.log.layout import mark_of
from tests.support import folder as kit
from tests.support.folder import (
    NOTES,
    Notes,
    add,
    as_plain_user,
    file_of,
    files_in,
    make_read_only,
    read,
    reopened,
)

log = kit.log


@pytest.fixture
def small(monkeypatch):
    """Checkpoints and segments after a few records."""
    monkeypatch.setattr("perdure.log.journal.TAIL_RECORDS", 4)
    monkeypatch.setattr(cache, "SEGMENT_KEYS", 6)


def fill(log, prefix="key", numbers=range(10, 70)):
    for number in numbers:
        add(log, f"{prefix} {number}")
    return [f"{prefix} {number}" for number in numbers]


def check(log, expected):
    view, fold = read(log), Notes()
    for text in expected:
        fold.apply({"kind": "note", "text": text})
    assert view.fold == fold
    for text in set(expected):
        wanted = [seq for seq, other in enumerate(expected, 1) if other == text]
        assert [record["seq"] for record in view.find_all(text)] == wanted
    assert view.find("absent") is None


def check_and_go_on(logs, expected):
    for number, log in enumerate(logs):
        check(log, expected)
        expected = expected + fill(log, f"more {number}", range(12))
        check(log, expected)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, real = [], reader.pread
    monkeypatch.setattr(reader, "pread", lambda *a: sizes.append(len(data := real(*a))) or data)
    return sizes


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_opening_finding_and_appending_do_not_read_the_history(log, bytes_read, is_rebuilt):
    log.journal(NOTES, "a").create({}, ({"kind": "note", "text": str(n)} for n in range(30_000)))
    fill(log, numbers=range(300))  # and the writer never closes
    if is_rebuilt:
        shutil.rmtree(log.path("cache"))
        read(reopened(log))
    bytes_read.clear()
    view = read(other := reopened(log))
    assert (view.find("12345")["seq"], view.find("key 299")["seq"]) == (12_346, 30_300)
    assert view.find("absent") is None
    add(other, "next")
    assert sum(bytes_read) < 100_000 < file_of(log).stat().st_size / 20


def test_an_old_view_uses_the_index_that_another_process_has_merged(log, small, bytes_read):
    fill(log, numbers=range(1000))
    old = read(reopened(log))
    fill(log, "later", range(2000))
    bytes_read.clear()
    assert (old.find("key 0")["seq"], old.find("later 0")) == (1, None)
    assert sum(bytes_read) < 10_000


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


FAULTS = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped": flip,
    "made a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("which", range(3))
def test_a_spoilt_cache_file_changes_no_answer(log, small, fault, which):
    expected = fill(log, numbers=range(80))
    opened = reopened(log)
    read(opened)
    FAULTS[fault](files_in(log.path("cache", "notes"))[which])
    check_and_go_on([opened, reopened(log), log, reopened(log)], expected)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_the_whole_cache_can_go_at_any_time(log, small, is_blocked):
    expected = fill(log)
    shutil.rmtree(log.path("cache"))
    if is_blocked:
        Path(log.path("cache")).touch()
    check_and_go_on([log, reopened(log), log], expected)


def test_a_stale_cache_changes_no_answer(log, small, tmp_path):
    expected = fill(log)
    shutil.copytree(log.path("cache"), tmp_path / "old")
    expected += fill(log, "later")
    shutil.rmtree(log.path("cache"))
    shutil.copytree(tmp_path / "old", log.path("cache"))
    check_and_go_on([reopened(log), log, reopened(log)], expected)


@pytest.mark.parametrize("is_same_generation", [False, True])
def test_a_cache_of_another_log_of_the_same_name_and_length_is_ignored(
    log, small, tmp_path, is_same_generation
):
    start, twin = fill(log, "start", range(2)), FileLog(tmp_path / "twin")
    if is_same_generation:
        shutil.copytree(log.root, twin.root)
    else:
        fill(twin, "start", range(2))
    fill(log, "one")
    expected = start + fill(twin, "two")
    assert file_of(log).stat().st_size == file_of(twin).stat().st_size
    shutil.copy(file_of(twin), file_of(log))
    check_and_go_on([reopened(log), log], expected)


def test_a_log_restored_from_a_backup_does_not_keep_the_newer_index(log, small):
    expected = fill(log)
    backup, behind = file_of(log).read_bytes(), reopened(log)
    view = read(behind)
    fill(log, "one", range(200))
    assert view.find("key 10")  # by the newest index, since the segments that it knew are gone
    file_of(log).write_bytes(backup)
    expected += fill(reopened(log), "two", range(200))
    check_and_go_on([behind, log], expected)


def test_a_checkpoint_of_another_shape_is_ignored(log, small):
    expected = fill(log)
    view = read(log)
    view.stream.save_checkpoint(view.position, mark_of(NOTES.fold) + b'{"count":"many"}')
    check_and_go_on([reopened(log)], expected)


@pytest.mark.parametrize("part", ["", "cache"])
def test_an_unwritable_cache_changes_no_answer(small, part):
    def use(log):
        expected = fill(log)
        flip(files_in(log.path("cache", "notes"))[0])
        make_read_only(log.path(part))
        check(reopened(log), expected)
        if part:
            check_and_go_on([reopened(log), log], expected)

    as_plain_user(use)


def test_keys_with_the_same_hash_are_told_apart(log, small, monkeypatch):
    monkeypatch.setattr(cache, "_hashed", lambda key: (0xFFFFFFFF - len(key) % 2) << 32)
    check_and_go_on([log, reopened(log)], fill(log, numbers=range(20)))


STEP = st.tuples(
    st.sampled_from(["add", "add", "add", "many", "check", "reopen", "spoil", "replace"]),
    st.integers(0, 2),
    st.integers(0, 999),
)


def test_a_fold_from_a_checkpoint_equals_a_fold_from_the_start(small):
    @given(st.lists(STEP, min_size=10, max_size=50))
    def run(steps):
        with TemporaryDirectory() as folder:
            logs, expected = [FileLog(folder) for _ in range(3)], []
            for action, who, seed in steps:
                chance, log = random.Random(seed), logs[who]
                new = [str(chance.randrange(60)) for _ in range(9 if action == "many" else 2)]
                if action in ("add", "many"):
                    add(log, *new)
                    expected += new
                elif action == "reopen":
                    log.close()
                    logs[who] = reopened(log)
                elif action == "spoil" and (found := files_in(log.path("cache"))):
                    FAULTS[chance.choice(["deleted", "cut", "zeroed"])](chance.choice(found))
                elif action == "replace" and expected:
                    expected, journal = expected[1:], log.journal(NOTES, "a")
                    records = [{"kind": "note", "text": text} for text in expected]
                    journal.replace(journal.stream.stamp(), {}, records, keep=seed % 2)
                else:
                    check(log, expected)
            for log in [*logs, FileLog(folder)]:
                check(log, expected)
                log.close()

    run()
