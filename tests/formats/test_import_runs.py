"""The workflow runs that a session file records."""

import json
import shutil
from pathlib import Path

import pytest

from perdure import ConflictError
from perdure.formats import import_file

SAMPLES = Path(__file__).parents[1] / "samples" / "runs"
STATUSES = {
    None: ("interrupted", None),
    "completed": ("completed", None),
    "aborted": ("aborted", None),
    "failed": ("failed", "error"),
    "budget_limited": ("failed", "budget"),
}


@pytest.mark.parametrize(
    ("name", "skipped"), [("records", ""), ("damaged", "efghij"), ("legacy-link", "no")]
)
def test_samples_give_the_expected_runs(store, name, skipped):
    expected = json.loads((SAMPLES / f"{name}.expected.json").read_bytes())

    report = import_file(store, SAMPLES / f"{name}.jsonl")

    assert [run.id for run in report.runs] == list(expected)
    assert {run.id for run in store.runs(session=report.id)} == set(expected)
    for id, answer in expected.items():
        run = store.get_run(id)
        assert (run.status, run.info().reason) == STATUSES[answer["reason"]]
        assert len(run.steps()) == answer["calls"]
    details = [problem.detail for problem in report.problems if problem.code.startswith("skipped")]
    assert {letter for letter in "abcdefghijklmnop" if letter * 6 in str(details)} == set(skipped)
    again = import_file(store, SAMPLES / f"{name}.jsonl")
    assert [run.is_new for run in again.runs] == [False] * len(expected)


def test_an_imported_run_can_be_inspected_but_is_never_driven(store):
    import_file(store, SAMPLES / "records.jsonl")
    run = store.get_run("wf-1788253235000-dddddd")

    info = run.info()
    assert (info.workflow, info.input["rows"], info.tokens) == ("harvest", [1, 2, 3], 141)
    assert [(step.state, step.input["prompt"], step.result) for step in run.steps()] == [
        ("completed", "Inspect row 1", "Row 1: healthy 🍎"),
        ("started", "Inspect row 2", None),
    ]
    assert store.log.due(run.journal.kind, 2**53) == []
    with pytest.raises(ConflictError, match="imported"):
        store.resume(run.id)


@pytest.mark.parametrize("link", ["../outside/", "{}/outside/", "linked/"])
def test_a_link_is_not_followed_out_of_the_folder(store, tmp_path, link):
    shutil.copytree(SAMPLES / "workflow-state", tmp_path / "outside")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "linked").symlink_to(tmp_path / "outside")
    text = (SAMPLES / "legacy-link.jsonl").read_text("utf-8")
    path = tmp_path / "in" / "s.jsonl"
    path.write_text(text.replace("workflow-state/", link.format(tmp_path)), "utf-8")

    report = import_file(store, path)

    assert [run.id[-1] for run in report.runs] == ["p"]
    assert sum("outside the session's folder" in each.detail for each in report.problems) == 4


def test_an_absolute_link_survives_a_move_of_the_folder(store, tmp_path):
    shutil.copytree(SAMPLES / "workflow-state", tmp_path / "workflow-state")
    text = (SAMPLES / "legacy-link.jsonl").read_text("utf-8")
    path = tmp_path / "s.jsonl"
    path.write_text(text.replace("workflow-state/", "/old/home/workflow-state/"), "utf-8")

    assert [run.id[-1] for run in import_file(store, path).runs] == ["p", "l", "m"]
