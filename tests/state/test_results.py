import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import pytest

import perdure

ENTRIES = ["x" * 100] * 200
DAY = datetime.date(2030, 1, 2)


class Job(TypedDict):
    status: Literal["new", "done"]
    history: Sequence[str]
    parent: NotRequired["Job"]


class Dated(TypedDict):
    day: datetime.date
    history: list[str]


@dataclasses.dataclass
class Report:
    job: Job


def executed(folder, annotation, result):
    """The first result, a repeat's after the history grew, and the bytes that the first wrote."""
    document = {"job": {"status": "new", "history": ENTRIES}}
    state = folder.import_state("s", document, histories=["job/history"])

    def note(draft, entry) -> annotation:
        draft["job"]["history"].append(entry)
        return result(draft["job"])

    file = Path(folder.log.location, "state", "s.jsonl")
    before = len(file.read_bytes().rstrip())
    first = state.execute("c", "first", note)
    written = len(file.read_bytes().rstrip()) - before
    state.execute("later", "later", note)
    state.prune()
    return first, state.execute("c", "first", note), written


@pytest.mark.parametrize("annotation", [Job, Job | None, Mapping, Mapping[str, Any]])
def test_a_type_of_plain_data_leaves_a_history_unread_and_uncopied(folder, annotation):
    first, again, written = executed(folder, annotation, lambda job: job)
    assert first == again == {"status": "new", "history": [*ENTRIES, "first"]}
    assert isinstance(first["history"], perdure.History) and written < 1000


@pytest.mark.parametrize(
    ("annotation", "result"),
    [
        (Report, Report),
        (Dated, lambda job: {"day": DAY, "history": job["history"]}),
        (tuple[int, Job], lambda job: (1, job)),
    ],
)
def test_a_converted_result_does_not_copy_its_history(folder, annotation, result):
    first, again, written = executed(folder, annotation, result)
    assert first == again == result({"status": "new", "history": [*ENTRIES, "first"]})
    assert written < 1000
