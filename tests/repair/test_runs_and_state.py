"""A destroyed line of a run or a state becomes a `lost` record, with its number."""

from contextlib import nullcontext

import pytest

import perdure
from perdure.store.repair import check, repair
from tests.repair.logs import chat, damage_in, destroy

paid = []


class Stop(BaseException):
    """Leaves a run as a crash would."""


@perdure.step
def pay(who: str) -> str:
    paid.append(who)
    if who == "bo":
        raise Stop
    return who


@perdure.workflow
def payroll(names: list[str]) -> list[str]:
    return [pay(name) for name in names]


def test_a_step_whose_start_was_lost_does_not_run_again(store, location):
    paid.clear()
    with pytest.raises(Stop):
        store.run(payroll, ["al", "bo"], id="r")
    run = store.get_run("r")
    start = [e.seq for e in run.timeline() if e.record.get("state") == "started"][-1]
    run.signal("so that the start is not the last line")
    destroy(location, "r", start + 1, "runs")

    assert damage_in(check(store)) == [(start + 1, "invalid_encoding")]
    repair(store, "r")

    assert [event.seq for event in run.timeline() if event.type == "lost"] == [start]
    with pytest.raises(perdure.UnknownOutcomeError):
        store.run(payroll, ["al", "bo"], id="r")
    assert paid == ["al", "bo"]


def test_a_run_that_lost_its_header_can_still_be_inspected(store, location):
    store.run(payroll, ["al"], id="r")
    destroy(location, "r", 1, "runs")

    repair(store, "r")

    assert store.get_run("r").result() == ["al"]


@pytest.mark.parametrize("line", [1, 4])
def test_a_state_keeps_its_other_changes(store, location, line):
    board = store.state("b", initial={})
    for name in "abcde":
        with board.transaction() as draft:
            draft[name] = 1
    destroy(location, "b", line, "state")

    assert damage_in(check(store)) == [(line, "invalid_encoding")]
    repair(store, "b")

    assert check(store).findings == []
    with pytest.warns(Warning, match="lost 1 of") if line > 1 else nullcontext():
        assert len(board.export()) == (5 if line == 1 else 4)


def test_an_id_that_two_kinds_share_needs_a_kind(store):
    chat(store, "x")
    store.run(payroll, [], id="x")

    assert check(store, "x").streams == 2
    with pytest.raises(perdure.InvalidValueError, match="sessions and runs"):
        repair(store, "x")
    assert repair(store, "x", kind="runs").kind == "runs"
