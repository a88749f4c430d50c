import asyncio

import pytest

import perdure
from perdure import InvalidValueError, NotFoundError, PerdureError


def test_any_part_of_a_history_can_be_read(store, reopen):
    entries = [{"i": i, "pad": "x" * (i % 700)} for i in range(900)]
    state = store.import_state("s", {"log": entries[:400]}, histories=["log"])
    for start in range(400, 900, 4):
        with state.transaction() as draft:
            draft["log"] += entries[start : start + 4]
            assert draft["log"][-5:] == entries[start - 1 : start + 4]
    log = reopen("s").read()["log"]
    assert len(log) == 900 and log == entries and list(reversed(log)) == entries[::-1]
    assert (log[0], log[511], log[-1]) == (entries[0], entries[511], entries[-1])
    for part in (slice(255, 257), slice(390, 770, 3), slice(None, None, -400), slice(9, 2)):
        assert log[part] == entries[part]
    assert (log.tail(0), log.tail(3), log.tail(999)) == ([], entries[-3:], entries)
    assert asyncio.run(log.aslice(5, 7)) == entries[5:7]
    with pytest.raises(IndexError):
        log[900]


@pytest.mark.parametrize(
    "shrink",
    [
        lambda d: d["jobs"]["a"]["history"].pop(),
        lambda d: d["jobs"]["a"]["history"].clear(),
        lambda d: d["jobs"]["a"]["history"].insert(0, {}),
        lambda d: d["jobs"]["a"]["history"][0].update(n=5),
        lambda d: d["jobs"]["a"].update(history=[]),
        lambda d: d["jobs"]["a"].update(history=[{"n": True}, {"n": 2}]),
        lambda d: d["jobs"]["a"].update(history=None),
        lambda d: d["jobs"]["a"].pop("history"),
        lambda d: d["jobs"].update(a={"history": []}),
        lambda d: d.update(jobs={"a": {}}),
        lambda d: d["jobs"].update(b={"history": "text"}),
    ],
)
def test_a_history_only_grows(board, shrink):
    with board.transaction() as draft:
        draft["jobs"]["a"]["history"].append({"n": 1})
    with pytest.raises(PerdureError, match="history"), board.transaction() as draft:
        shrink(draft)
    with board.transaction() as draft:
        draft["jobs"]["a"]["history"] = [{"n": 1}, {"n": 2}]
    assert board.read()["jobs"]["a"]["history"] == [{"n": 1}, {"n": 2}]


def test_a_record_can_be_deleted_and_begun_again(board):
    for entry in ("old", "new"):
        with board.transaction() as draft:
            del draft["jobs"]["a"]
            draft["jobs"]["a"] = {"history": [entry]}
    assert board.read()["jobs"]["a"]["history"] == ["new"]


def test_patterns_are_remembered_and_more_can_be_added(store, reopen):
    document = {"log": [1], "notes": [2], "big": {"x": "text"}, "a/b": [3]}
    store.import_state("s", document, histories=["log"])
    with reopen("s", histories=["notes", "a~1b"], cold=["big/*"]).transaction() as draft:
        draft["notes"].append(4)
    state = reopen("s")
    for _ in range(2):
        now = state.read()
        assert now == document | {"notes": [2, 4]} and "<cold>" in repr(now)
        assert all(isinstance(now[key], perdure.History) for key in ("log", "notes", "a/b"))
        assert state.read(0) == document
        state.prune(keep=3)
    with pytest.raises(InvalidValueError, match="inside"), reopen("s", cold="big").transaction():
        pass


def test_a_cold_value_in_use_survives_other_commits(board):
    with board.transaction() as draft:
        draft["sources"]["x"] = {"pages": [1]}
    source = asyncio.run(board.read()["sources"].aget("x"))
    with board.transaction() as draft:
        draft["n"] += 1
    assert board.read()["sources"]["x"] is source


def test_pruning_keeps_histories_receipts_and_old_snapshots_of_them(board, reopen):
    def note(draft, number):
        draft["jobs"]["a"]["history"].append(number)
        draft["sources"][f"s{number % 2}"] = {"secret": number}
        return number

    for number in range(6):
        board.execute(f"c{number}", number, note)
    old, before = reopen("board").read(2), board.export(receipts=True)
    assert board.prune(keep=2, dry_run=True) == 5 and board.versions() == range(7)
    assert (board.prune(keep=2), board.prune(keep=2), board.versions()) == (5, 0, range(5, 7))
    assert reopen("board").export(receipts=True) == before
    assert old["jobs"]["a"]["history"] == [0, 1]
    for gone in (lambda: old["sources"]["s0"], lambda: board.read(4)):
        with pytest.raises(NotFoundError, match="pruned"):
            gone()
    assert board.execute("c0", 0, note) == 0 and board.read().version == 6


def test_a_deleted_state_starts_afresh(board):
    board.execute("c", None, lambda draft, _: draft["jobs"]["a"]["history"].append(1))
    old = board.read()
    board.delete()
    assert not board.exists() and board.read()["jobs"]["a"]["history"] == []
    assert board.execute("c", "other", lambda *_: "ran") == "ran"
    with pytest.raises(NotFoundError, match="deleted"):
        old["jobs"]["a"]["history"][0]
