"""What check finds in a session's log, and what repair makes of it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from perdure import BusyError, NotFoundError, VersionError, to_plain
from perdure.formats import import_file
from perdure.log import lines
from perdure.store.repair import check, plan_repair, repair
from tests.repair.logs import SAMPLES, change_line, chat, damage_in, destroy, texts

ALL = [f"m{number}" for number in range(6)]


def with_lost(*indexes):
    return [None if index in indexes else text for index, text in enumerate(ALL)]


@pytest.fixture
def folder(tmp_path):
    """A store in files, and the file of its session."""
    with perdure.open(tmp_path / "store") as store:
        chat(store)
        yield store, tmp_path / "store" / "sessions" / "s.jsonl"


def test_a_sound_store_has_no_findings_and_repair_leaves_it_alone(store):
    stamp = chat(store).journal.stream.stamp()

    report = check(store)

    assert (report.streams, report.lines, report.findings) == (1, 7, [])
    assert not repair(store, "s").is_repaired
    assert store.session("s").journal.stream.stamp() == stamp


def test_an_unknown_id_is_named(store):
    chat(store)
    for command in (check, plan_repair, repair):
        with pytest.raises(NotFoundError, match="'nope'"):
            command(store, "nope")


def test_check_creates_no_store(tmp_path):
    with pytest.raises(NotFoundError):
        check(perdure.open(tmp_path / "none"))
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("line", range(1, 7))
def test_one_destroyed_line_costs_that_line(store, location, line):
    session = chat(store)
    destroy(location, "s", line)

    assert damage_in(check(store)) == [(line, "invalid_encoding")]
    plan = plan_repair(store, "s")
    assert check(store, "s").is_damaged
    report = repair(store, "s")

    assert (report.is_repaired, report.problems) == (True, plan.problems)
    assert texts(session) == with_lost(line - 2)
    assert check(store).findings == []
    session.append("more")


def test_every_problem_is_named(store, location):
    session = chat(store)
    destroy(location, "s", 3)
    change_line(location, "sessions", "s", 5, lambda line: b"")

    assert damage_in(check(store)) == [(3, "invalid_encoding"), (5, "non_consecutive_seq")]
    repair(store, "s")
    assert texts(session) == with_lost(1, 3)


@pytest.mark.parametrize(("accept", "expected"), [(True, "edited"), (False, None)])
@pytest.mark.parametrize("line", [4, 7])
def test_an_edited_line_is_named_and_can_be_accepted(store, location, line, accept, expected):
    session = chat(store)
    old = b'"m%d"' % (line - 2)
    change_line(location, "sessions", "s", line, lambda raw: raw.replace(old, b'"edited"'))

    assert damage_in(check(store)) == [(line, "edited")]
    repair(store, "s", accept_edits=accept)
    assert texts(session) == [*ALL[: line - 2], expected, *ALL[line - 1 :]]


def test_a_file_that_jq_rewrote_can_be_accepted(folder):
    store, path = folder
    records = map(json.loads, path.read_bytes().splitlines())
    path.write_text("".join(json.dumps(record, sort_keys=True) + "\n" for record in records))

    assert damage_in(check(store)) == [(line, "edited") for line in range(1, 8)]
    repair(store, "s", accept_edits=True)
    assert texts(store.session("s")) == ALL


def test_a_lost_entry_on_a_new_branch_does_not_bring_back_the_old_branch(store, location):
    import_file(store, SAMPLES / "v3-branched-labels.jsonl", id="s")
    session = store.session("s")
    before = texts(session)
    destroy(location, "s", session.entry("f4222828").seq + 1)

    repair(store, "s")

    assert texts(session) == [None if text == "Make it eight." else text for text in before]


@pytest.mark.parametrize(("guess", "expected"), [(False, []), (True, ["m0", "m1"])])
def test_a_link_that_nothing_proves_is_not_made_unasked(store, location, guess, expected):
    session = chat(store)
    destroy(location, "s", 4)
    destroy(location, "s", 5)

    report = repair(store, "s", guess_links=guess)

    assert (5, "unproven_parent") in damage_in(report)
    assert texts(session) == [*expected, None, "m4", "m5"]
    assert len(session.entries()) == 5


def test_a_fork_finds_a_lost_link_in_its_source(store, location):
    fork = chat(store).fork("f")
    destroy(location, "f", 4)

    repair(store, "f")

    assert texts(fork) == with_lost(2)


def test_a_fork_that_lost_its_lane_is_not_left_empty(store, location):
    fork = chat(store).fork("f")
    destroy(location, "f", 8)

    repair(store, "f")

    assert texts(fork) == ALL


def test_a_lost_start_of_a_call_counts_as_unknown(store, location):
    import_file(store, SAMPLES / "v4-interrupted-tool.jsonl", id="s")
    destroy(location, "s", 9)

    report = repair(store, "s")

    assert "unknown_outcome" in [problem.code for problem in report.problems]
    lane = store.session("s").journal.read().fold.lanes["main"]
    [call] = lane.operation.open_calls()
    assert (call.block["name"], call.in_doubt, lane.in_doubt) == ("email", True, True)


def test_a_lost_reply_keeps_the_calls_that_were_started(store, location):
    import_file(store, SAMPLES / "v4-interrupted-tool.jsonl", id="s")
    destroy(location, "s", 6)

    repair(store, "s")

    calls = store.session("s").reduction()["laneState"]["operation"]["toolBatch"]["calls"]
    assert [(call["started"]["toolName"], call["resultExists"]) for call in calls] == [
        ("read", True),
        ("email", False),
    ]


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.jsonl")), ids=lambda path: path.stem)
def test_any_line_of_any_sample_can_be_destroyed(tmp_path, path):
    with perdure.open(tmp_path) as store:
        import_file(store, path, id="s")
        session, log = store.session("s"), tmp_path / "sessions" / "s.jsonl"
        original, branch = log.read_bytes(), to_plain(session.branch())
        entries = {entry.id: entry.parent_id for entry in session.entries()}
        for number, line in enumerate(original.splitlines(), 1):
            log.write_bytes(original)
            destroy(str(tmp_path), "s", number)

            assert damage_in(repair(store, "s"))[0] == (number, "invalid_encoding")

            assert check(store).findings == []
            others = {id for id in entries if id != json.loads(line).get("id")}
            parents = {entry.id: entry.parent_id for entry in session.entries()}
            assert {id: parents[id] for id in others} == {id: entries[id] for id in others}
            assert all(parents[id] in (entries[id], None) for id in parents if id in entries)
            if json.loads(line)["kind"] != "lane":
                kept = [entry["id"] for entry in branch if entry["id"] in others]
                assert [entry.id for entry in session.branch() if entry.id in others] == kept


def test_a_torn_tail_is_mentioned_but_is_not_damage(folder):
    store, path = folder
    path.write_bytes(torn := path.read_bytes()[:-30])

    report = check(store)

    assert [(p.line, p.code) for p in report.findings[0].problems] == [(7, "torn_tail")]
    assert not report.is_damaged
    assert not repair(store, "s").is_repaired
    assert path.read_bytes() == torn


def test_a_torn_commit_is_dropped_whole_and_leaves_its_doubt(tmp_path):
    with perdure.open(tmp_path) as store:
        import_file(store, SAMPLES / "v4-interrupted-tool.jsonl", id="s")
        session, path = store.session("s"), tmp_path / "sessions" / "s.jsonl"
        session.extend(["one", "two"])
        path.write_bytes(path.read_bytes()[:-30])
        destroy(str(tmp_path), "s", 1)

        repair(store, "s")

        assert session.reduction()["laneState"]["operation"]["pendingWrites"] == []
        assert session.records()[-1].get("name") == "torn"


@pytest.mark.parametrize(
    "mangle",
    [
        lambda rows: [*rows[:2], rows[2].rstrip() + rows[3], *rows[4:]],
        lambda rows: [*rows[:2], rows[3], rows[2], *rows[4:]],
        lambda rows: [*rows[:3], rows[2], *rows[3:]],
        lambda rows: [*rows[:3], b"<<<<<<< HEAD\n", *rows[3:]],
        lambda rows: rows[1:],
        lambda rows: [b"{}\n", *rows[1:]],
    ],
    ids=["joined", "swapped", "repeated", "inserted", "no header", "empty header"],
)
def test_damage_that_loses_no_line_loses_no_message(folder, mangle):
    store, path = folder
    path.write_bytes(b"".join(mangle(path.read_bytes().splitlines(keepends=True))))

    assert repair(store, "s").is_repaired
    assert texts(store.session("s")) == ALL


def test_a_log_as_windows_saves_it_is_sound(folder):
    store, path = folder
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())

    assert check(store).findings == []


@pytest.mark.parametrize(
    "newer",
    [
        lambda log: log.replace(b'"format":1', b'"format":2'),
        lambda log: log + lines.pack({"kind": "hologram", "seq": 7}, 7, 7, True),
    ],
)
def test_a_newer_format_is_left_untouched(folder, newer):
    store, path = folder
    path.write_bytes(before := newer(path.read_bytes()))

    assert damage_in(check(store)) == [(1, "unknown_format")]
    with pytest.raises(VersionError):
        repair(store, "s")
    assert path.read_bytes() == before


def test_a_file_of_which_nothing_can_be_read_is_left_untouched(folder):
    store, path = folder
    path.write_bytes(before := path.read_text().encode("utf-16"))

    assert damage_in(check(store)) == [(1, "invalid_header")]
    with pytest.raises(perdure.DamagedError, match=r"UTF-16.*none can be saved"):
        repair(store, "s")
    assert path.read_bytes() == before


def test_a_line_with_a_good_checksum_still_has_to_pass_the_checks(folder):
    store, path = folder
    label = {"kind": "fact", "fact": "label", "targetId": "nobody", "label": "x", "seq": 7}
    path.write_bytes(path.read_bytes() + lines.pack(label, 7, 7, True))

    assert damage_in(check(store)) == [(8, "references_missing_label_target")]


def test_repair_is_refused_while_the_session_is_driven(store, location):
    session = chat(store)
    destroy(location, "s", 3)

    with session.journal.stream.lease("lane:main"), pytest.raises(BusyError):
        repair(store, "s")

    assert repair(store, "s").is_repaired


KILLED_REPAIR = """
import os, signal, sys, perdure
from perdure.store.repair import repair

left = int(sys.argv[2])

def die_at_a_system_call(frame, event, function):
    global left
    if event == "c_return" and function.__name__ in (
        "write", "pwrite", "fsync", "fdatasync", "rename", "replace", "unlink", "remove", "mkdir"
    ) and function.__module__ == "posix":
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

store = perdure.open(sys.argv[1])
sys.setprofile(die_at_a_system_call)
repair(store, "s")
"""


def test_repair_can_be_killed_at_any_point_and_keeps_the_original(tmp_path):
    for calls in range(100):
        root = str(tmp_path / str(calls))
        with perdure.open(root) as store:
            chat(store)
        destroy(root, "s", 3)
        path = Path(root, "sessions", "s.jsonl")
        original = path.read_bytes()

        status = subprocess.run([sys.executable, "-c", KILLED_REPAIR, root, str(calls)]).returncode

        with perdure.open(root) as store:
            assert path.read_bytes() == original or not check(store).findings
            repair(store, "s")
            assert texts(store.session("s")) == with_lost(1)
        assert original in [kept.read_bytes() for kept in Path(root, "aside").rglob("*.jsonl")]
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert 5 < calls < 99
