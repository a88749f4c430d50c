"""What a state costs on disk, and what it does when the bytes there are not as it left them."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import perdure
from perdure import ConflictError, DamagedError, DataLossWarning, UnknownOutcomeError, VersionError
from perdure.state.fold import STATES


def file_of(store, name="s"):
    return Path(store.log.location, "state", f"{name}.jsonl")


def growth(store, state, change):
    before = file_of(store).stat().st_size
    with state.transaction() as draft:
        change(draft)
    return file_of(store).stat().st_size - before


MEASURE = """
import sys, perdure
def io():
    with open("/proc/self/io") as file:
        return sum(int(line.split()[1]) for line in file if line[1:5] == "char")
def note(draft, command):
    draft["n"] += 1
    draft["jobs"]["j0"]["history"].append(command)
    return draft["jobs"]["j0"]
before = io()
state = perdure.open(sys.argv[1]).state("s")
for id in "abc":
    state.execute(id, {"id": id}, note)
print(io() - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")
def test_a_new_process_commits_to_30_megabytes_with_under_30_kilobytes_of_io(folder):
    history = [{"i": i, "text": "x" * 960} for i in range(32_000)]
    jobs = {"j0": {"history": history}} | {f"j{i}": {"history": [i]} for i in range(1, 30)}
    folder.import_state("s", {"n": 0, "jobs": jobs}, histories=["jobs/*/history"])
    assert file_of(folder).stat().st_size > 30_000_000
    assert int(subprocess.check_output([sys.executable, "-c", MEASURE, folder.log.location])) < 30e3
    assert folder.state("s").read()["jobs"]["j0"]["history"][-4:-2] == [history[-1], {"id": "a"}]


def test_one_change_among_100_000_copies_and_writes_little(folder):
    wide = {f"k{i}": i for i in range(100_000)}
    state = folder.import_state("s", {"wide": wide, "long": list(wide.values())})

    def change(draft):
        draft["wide"]["k5"] += 1
        draft["wide"][f"new{len(draft['long'])}"] = draft["long"].pop(0)
        draft["long"] += [1, 2]

    growth(folder, state, change)  # cuts the list into chunks
    tracemalloc.start()
    written = growth(folder, state, change)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert written < 400 and peak < 200_000  # a copy of the list alone takes 800,000


def test_changing_a_cold_value_or_moving_a_history_writes_little(folder):
    document = {"jobs": {"a": {"log": ["x" * 99] * 999}}, "big": {"page": 0, "bulk": "y" * 99_999}}
    state = folder.import_state("s", document, histories=["jobs/*/log"], cold=["big"])
    assert growth(folder, state, lambda draft: draft["big"].update(page=1)) < 500
    assert growth(folder, state, lambda draft: draft["jobs"].update(b=draft["jobs"].pop("a"))) < 500


def test_the_checkpoint_does_not_grow_with_commands(folder):
    receipts = [{"id": f"c{i}", "result": i} for i in range(20_000)]
    state = folder.import_state("s", {"n": 0, "$receipts": receipts})
    assert state.execute("c12345", None, print) == 12345
    assert len(folder.log.journal(STATES, "s").read().fold.dump()) < 100


def test_a_log_swapped_for_one_of_equal_length_and_times_is_noticed(folder, tmp_path):
    state = folder.import_state("s", {"n": 0, "big": {"v": 0, "pad": "x" * 999}}, cold=["big"])
    shutil.copytree(folder.log.location, tmp_path / "twin")
    with perdure.open(tmp_path / "twin") as twin:
        for store, value in ((folder, 1), (twin, 2)):
            with store.state("s").transaction() as draft:
                draft["n"] = draft["big"]["v"] = value
    stat, ours, theirs = file_of(folder).stat(), *(file_of(s).read_bytes() for s in (folder, twin))
    assert len(ours) == len(theirs) and state.read()["big"]["v"] == 1

    def swap(data):
        file_of(folder).write_bytes(data)
        os.utime(file_of(folder), ns=(stat.st_atime_ns, stat.st_mtime_ns))

    with pytest.raises(ConflictError, match="replaced"), state.transaction() as draft:
        draft["n"] += 10
        swap(theirs)
    assert state.read()["big"]["v"] == 2
    swap(ours)
    with state.transaction() as draft:
        draft["n"] += draft["big"]["v"]
    assert state.read()["n"] == 2


def test_damaged_entries_raise_and_stop_a_pruning(folder):
    document = {"log": ["early", *["x" * 999] * 400], "big": "cold text", "n": 0}
    state = folder.import_state("s", document, histories=["log"], cold=["big"])
    growth(folder, state, lambda draft: draft.update(n=1))
    damaged = file_of(folder).read_bytes().replace(b"early", b"EARLY").replace(b"cold t", b"COLD t")
    file_of(folder).write_bytes(damaged)
    now = state.read()
    for use in (lambda: now["log"][0], lambda: now.get("big"), state.export, state.prune):
        with pytest.raises(DamagedError):
            use()
    assert file_of(folder).read_bytes() == damaged


def rewrite(store, change):
    journal = store.log.journal(STATES, "s")
    view = journal.read()
    journal.replace(view.stream.stamp(), view.header, [change(r) for r in view.records()])


def enter(draft, name):
    draft.setdefault("made", {})[name] = True
    draft["log"].append(name)
    return name


def lose(store, is_lost):
    state = store.state("s", {"log": []}, histories=["log"])
    for name in "abc":
        state.execute(name, name, enter)
    rewrite(store, lambda record: {"type": "lost"} if is_lost(record) else record)
    return state


def test_after_a_lost_change_the_rest_is_saved_and_the_loss_is_told(store):
    state = lose(store, lambda record: record.get("command") == "a")
    with pytest.warns(DataLossWarning, match="lost 1 of"):
        assert state.read() == {"log": ["a", "b", "c"], "made": {"b": True, "c": True}}
        assert state.execute("a", "a", enter) == "a"
        state.prune(keep=2)
    assert [summary.status for summary in store.states()] == ["repaired"]
    assert (asyncio.run(state.aaccept_losses()), state.accept_losses()) == (1, 0)
    assert state.execute("d", "d", enter) == "d" and state.read().version == 4


@pytest.mark.filterwarnings("ignore::perdure.DataLossWarning")
def test_a_command_whose_receipt_may_be_lost_is_not_run_again(store):
    state = lose(store, lambda record: record.get("id") == "b")
    with pytest.raises(UnknownOutcomeError, match="accept_losses"):
        state.execute("b", "b", enter)
    assert state.read()["log"] == ["a", "b", "c"]


@pytest.mark.filterwarnings("ignore::perdure.DataLossWarning")
def test_any_one_line_can_be_lost_and_the_state_still_works(folder):
    for seq in range(1, 11):
        state = lose(folder, lambda record, seq=seq: record["seq"] == seq)
        state.export(receipts=True, salvage=True)
        assert state.accept_losses() == 1
        state.execute("d", "d", enter)
        state.prune()
        assert state.read()["log"][-1] == "d"
        state.delete()


def test_lost_entries_never_read_as_absent(store):
    state = lose(store, lambda record: record.get("items") == ["b"])
    state.accept_losses()
    log = state.read()["log"]
    assert (len(log), log[0], log[2]) == (3, "a", "c")
    with pytest.raises(DamagedError, match="entries 1 to 1"):
        list(log)
    assert state.export(salvage=True)["log"] == ["a", None, "c"]


def test_an_unknown_record_is_refused_and_left_alone(folder):
    folder.import_state("s", {"n": 0})
    with file_of(folder).open("ab") as file:
        file.write(perdure.log.lines.pack({"type": "future", "seq": 2}, 2, 2, True))
    before = file_of(folder).read_bytes()
    with pytest.raises(VersionError), folder.state("s").transaction():
        pass
    assert file_of(folder).read_bytes() == before and json.loads(before.splitlines()[1])["patch"]
