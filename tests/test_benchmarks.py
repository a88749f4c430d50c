"""The benchmarks still run, at tiny sizes, and judge rightly. Nothing here looks at a time."""

import operator
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest

from benchmarks import report
from benchmarks.rows import Row, case, judge
from benchmarks.runner import Runner
from benchmarks.targets import GROUPS
from benchmarks.trial import Skipped
from benchmarks.workloads import agents, sessions, workflows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

OURS, SLOW, FAST, FLOOR = (case(print, who=who) for who in ("ours", "slow", "fast", "floor"))
MEDIANS = {OURS: {"time": 2.0}, SLOW: {"time": 20.0}, FAST: {"time": 5.0}, FLOOR: {"time": 1.0}}


def one_case_of_each_workload():
    """Ours, on files: the peers are not among the tests' dependencies."""
    found = {}
    for row in (row for group in GROUPS.values() for row in group.rows):
        if not (row.ours.postgres or row.ours.sync_ms):
            found.setdefault(row.ours.workload, row.ours)
    return [*found.values(), case(workflows.queue, n=4)]


@pytest.fixture
def runner():
    in_this_process = patch("benchmarks.runner.in_fresh_process", operator.call)
    with in_this_process, Runner(quick=True) as runner:
        yield runner


@pytest.mark.parametrize("each", one_case_of_each_workload(), ids=lambda c: c.workload.__name__)
def test_a_workload_does_its_work(runner, each):
    assert "time" in runner.measure(each)


def test_syncs_are_counted():
    with Runner(quick=True) as runner:
        runner.count_syncs()
        try:
            bare = runner.measure(case(sessions.append_bare, n=4, sync_ms=1))
        except Skipped as reason:
            pytest.skip(str(reason))
        few, many = (runner.measure(case(agents.turns, n=200 * n))["syncs"] * n for n in (4, 8))
    assert (bare["syncs"], many - few) == (1, 2 * 4)


def test_the_command_prints_markdown_and_draws_a_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    command = [sys.executable, "-m", "benchmarks", "large-state", "--quick", "--markdown"]
    printed = subprocess.check_output(
        [*command, "--chart", chart], cwd=Path(__file__).parents[1], text=True
    )
    assert "| state commit, 4 processes, 1 MB |" in printed and "nothing is judged" in printed
    assert "against SQLite + msgspec" in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        (
            Row("job", OURS, {"slow": SLOW, "fast": FAST}, 2.5, 3),
            ["2 s", "fast", "5 s", "2.50x faster", "≥ 2.5 met", "≥ 3 MISSED"],
        ),
        (
            Row("job", SLOW, {"fast": FAST}, 1),
            ["20 s", "fast", "5 s", "4.00x SLOWER", "≥ 1 MISSED", ""],
        ),
        (
            Row("job", FAST, {"limit": 4}, 1.3, 1.2, at_most=True),
            ["5 s", "limit", "4 s", "1.25x theirs", "≤ 1.3 met", "≤ 1.2 MISSED"],
        ),
        (
            Row("job", OURS, {"fast": FAST}, aim=4, floor=FLOOR),
            ["1 s", "fast", "4 s", "4.00x faster", "", "≥ 4 met"],
        ),
    ],
)
def test_a_row_is_judged_against_the_best_peer(row, cells):
    line = report.table([judge(row, MEDIANS)], markdown=True).splitlines()[-1]
    assert [cell.strip() for cell in line.split("|")][2:8] == cells


def test_a_workload_that_fails_meets_no_target(runner):
    broken = case(sessions.read, n=4)  # it has no fixture to read
    outcome = judge(Row("job", broken, must=1), runner.medians([broken], runs=1))
    assert outcome.has_failed and "FAILED" in report.table([outcome])
    assert report.summary([outcome]) == "Met 0 of 0 musts and 0 of 0 aims. Rows not measured: 1."
