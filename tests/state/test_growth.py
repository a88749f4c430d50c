"""Work that must not grow with the size of a state. It is counted in calls."""

from typing import TypedDict

import pytest

from perdure import InvalidValueError
from perdure.state.large import LargeDict
from perdure.state.source import Source


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(self, *args, **options):
        calls.append(args)
        return original(self, *args, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_popping_every_item_looks_at_each_key_once(folder, monkeypatch):
    queue = {str(number): number for number in range(600)}
    state = folder.import_state("s", {"queue": queue})
    with state.transaction() as draft:
        draft["queue"]["0"] = queue["0"] = "changed"
    looks = calls_of(monkeypatch, LargeDict, "_is_in_place")
    with state.transaction() as draft:
        ours = draft["queue"]
        while queue:
            if len(queue) == 300 and queue["0"] == "changed":
                for each in (ours, queue):
                    each.update({"0": 0, "298": each.pop("298"), "599": "again"})
            assert ours.popitem() == queue.popitem()
        with pytest.raises(KeyError):
            ours.popitem()
    assert 0 < len(looks) < 2000
    assert state.read() == {"queue": {}}


def test_a_schema_that_requires_cold_values_reads_no_history(folder, monkeypatch):
    class Blobs(TypedDict):
        a: list[int]

    class Document(TypedDict):
        log: list[int]
        blobs: Blobs

    document = {"log": list(range(50)), "blobs": {"a": [1]}}
    folder.import_state("s", document, histories=["log"], cold=["blobs/*"])
    state, reads = folder.state("s", schema=Document), calls_of(monkeypatch, Source, "entries")
    with state.transaction() as draft:
        draft["log"].append(50)
    assert sum(stop - start for _, start, stop in reads) <= 1
    with pytest.raises(InvalidValueError, match=r"log\[51\]"), state.transaction() as draft:
        draft["log"].append("text")
