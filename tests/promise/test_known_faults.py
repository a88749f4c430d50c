"""The faults that other stores are known for, where no other test shows the right behaviour.

docs/guarantees.md lists them all, each with its test.
"""

import itertools
import re
import sys
from pathlib import Path

import pytest

import perdure
from perdure import ids
from perdure.log import lines
from perdure.testing import say

ROOT = Path(__file__).parents[2]


def test_each_test_that_the_guarantees_name_exists():
    page = (ROOT / "docs" / "guarantees.md").read_text()
    named = re.findall(r"`(\w+/test_\w+\.py)` `(\w+)`", page)
    assert len(named) >= 15
    assert [
        (file, name)
        for file, name in named
        if f"def test_{name}(" not in (ROOT / "tests" / file).read_text()
    ] == []


def test_a_late_turn_stores_no_more_than_an_early_one(store):
    agent, session = perdure.Agent(lambda request: say("Fine. " * 50)), store.session("s")
    sizes = []
    for turn in range(60):
        agent.run(session, "How are you? " * 20, id=f"m{turn}")
        sizes.append(sum(map(len, session.journal.stream.raw_lines())))
    assert sizes[-1] - sizes[-2] < 1.1 * (sizes[2] - sizes[1])


def test_a_clock_that_runs_backwards_changes_no_order(store, location, monkeypatch):
    clock = itertools.count(ids.time_ns(), -3600 * 10**9)
    monkeypatch.setattr(ids, "time_ns", lambda: next(clock))

    @perdure.workflow
    def listen() -> list[str]:
        return [perdure.wait("word") for _ in range(3)]

    agent = perdure.Agent(lambda request: say(request.messages[-1].text.upper()))
    run, board = store.submit(listen, id="r"), store.state("s", {"log": []}, histories=["log"])
    for word in "abc":
        agent.run(store.session("s"), word)
        run.signal("word", word)
        board.execute(word, word, lambda draft, word: draft["log"].append(word))
    with perdure.open(location) as other:
        assert [message.text for message in other.session("s").context()] == list("aAbBcC")
        assert other.run(listen, id="r") == other.state("s").export()["log"] == list("abc")
        assert [change.command for change in other.state("s").changes(after=0)] == list("abc")


class Refusal(Exception):
    pass


@pytest.mark.parametrize("named", [("planted", "Refusal"), ("os", "mkdir")], ids=".".join)
def test_nothing_that_a_record_names_is_imported_or_called(tmp_path, monkeypatch, named):
    @perdure.workflow
    def fails() -> None:
        raise Refusal("called")

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("class Refusal(Exception): pass")
    with perdure.open("store") as store, pytest.raises(Refusal):
        store.run(fails, id="r")
    path, forged = Path("store/runs/r.jsonl"), b""
    for line in path.read_bytes().splitlines(keepends=True):
        record = lines.unpack(line)
        if "error" in record:
            record["error"] = renamed(record["error"], *named)
        forged += lines.pack(record, *lines.frame_of(line)[:3])
    assert forged != path.read_bytes()
    path.write_bytes(forged)
    with perdure.open("store") as store, pytest.raises(Exception, match="called") as raised:
        store.run(fails, id="r")
    assert not isinstance(raised.value, Refusal)
    assert "planted" not in sys.modules and not Path("called").exists()


def renamed(value, module, name):
    if isinstance(value, dict):
        return {key: renamed(each, module, name) for key, each in value.items()}
    if isinstance(value, list):
        return [renamed(each, module, name) for each in value]
    return value.replace(__name__, module).replace("Refusal", name) if type(value) is str else value
