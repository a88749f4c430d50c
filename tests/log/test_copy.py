"""Copying a store, from each back end to each."""

import asyncio
from pathlib import Path

import pytest

import perdure
from perdure.errors import InvalidValueError, NotFoundError, StorageError
from perdure.log import Commit, Query, lines
from perdure.store.copy import acopy, copy
from perdure.store.kinds import KINDS
from tests.support.notes import NOTES, stored, texts, write

from_files = pytest.mark.parametrize("location", ["files"], indirect=True)


@pytest.fixture(params=["to-files", "to-postgres"])
def target(request, tmp_path):
    in_files = request.param == "to-files"
    place = tmp_path / "target" if in_files else request.getfixturevalue("postgres").new_store()
    with perdure.open(place) as opened:
        yield opened


def outcomes(source, target, progress=None):
    return {each.id: each.outcome for each in copy(source, target, progress, kinds=[NOTES])}


def test_sessions_runs_and_state_work_in_the_copy(store, target):
    calls = []

    @perdure.step
    def count() -> int:
        calls.append(1)
        return len(calls)

    @perdure.workflow
    def job() -> int:
        return count()

    def add(draft, command):
        draft["n"] += command
        return draft["n"]

    store.session("chat").append({"role": "user", "content": "Hi"})
    store.state("board", initial={"n": 0}).execute("first", 5, add)
    store.run(job, id="monday")
    results = asyncio.run(acopy(store, target))
    assert [each.id for each in results if each.outcome == "copied"] == ["chat", "monday", "board"]
    for kind, each in zip(KINDS, results, strict=True):
        ours, theirs = (side.log.stream(kind, each.id).raw_lines() for side in (store, target))
        assert list(ours) == list(theirs)
    assert [message.text for message in target.session("chat").messages()] == ["Hi"]
    assert target.state("board").execute("first", 5, add) == 5
    assert target.run(job, id="monday") == len(calls) == 1


def test_bytes_keys_and_summaries_arrive(store, target):
    write(store.log, "a\0\ud800", {"text": "one", "due": 7}, header={"metadata": {"team": "x"}})
    for start in range(0, 3000, 1000):
        records = ({"text": "x" * 1000, "keys": [f"k{n}"]} for n in range(start, start + 1000))
        write(store.log, "large", *records)
    steps = []
    done = outcomes(store, target, lambda _, *counts: steps.append(counts))
    assert done == {"a\0\ud800": "copied", "large": "copied"}
    assert steps == [(1, 2), (2, 2)]
    for id in done:
        assert stored(target.log, id) == stored(store.log, id)
    assert target.log.journal(NOTES, "large").read().find("k1234")["seq"] == 1235
    assert target.log.summaries(NOTES, Query()) == store.log.summaries(NOTES, Query())
    assert [each.id for each in target.log.due(NOTES, 7)] == ["a\0\ud800"]


def test_an_interrupted_copy_goes_on_and_takes_in_new_commits(store, target):
    def interrupt(_, done, total):
        if done == 2:
            raise KeyboardInterrupt

    for id in "abc":
        write(store.log, id, {"text": "one"})
    with pytest.raises(KeyboardInterrupt):
        outcomes(store, target, interrupt)
    write(store.log, "b", {"text": "two", "keys": ["new"]}, {"text": "three"})
    write(store.log, "b", {"text": "four", "status": "done"})
    assert outcomes(store, target) == {"a": "copied", "b": "extended", "c": "same"}
    assert stored(target.log, "b") == stored(store.log, "b")
    assert target.log.journal(NOTES, "b").read().find("new")["text"] == "two"
    assert target.log.summaries(NOTES, Query()) == store.log.summaries(NOTES, Query())


def test_a_stream_that_differs_is_never_touched(store, target):
    for id in ("forked", "ahead"):
        write(store.log, id, {"text": "shared"})
    outcomes(store, target)
    write(store.log, "forked", {"text": "here"}, {"text": "and more"})
    write(store.log, "namesake", {"text": "there"})
    for id in (ids := ("forked", "ahead", "namesake")):
        write(target.log, id, {"text": "there"})
    before = [stored(target.log, id) for id in ids]
    results = {each.id: each for each in copy(store, target, kinds=[NOTES])}
    assert [results[id].outcome for id in ids] == ["differs", "ahead", "differs"]
    assert [results[id].ok for id in ids] == [False, True, False]
    assert [stored(target.log, id) for id in ids] == before


@from_files
@pytest.mark.parametrize("copied_before", [False, True])
def test_the_copy_knows_of_a_torn_tail(store, target, copied_before):
    path = write(store.log, "a", {"text": "one"}).stream.where
    if copied_before:
        outcomes(store, target)
    with open(path, "ab") as file:
        file.write(b'{"text":"an intent, cut sh')
    before = Path(path).read_bytes()
    assert outcomes(store, target) == {"a": "extended" if copied_before else "copied"}
    assert outcomes(store, target) == {"a": "same"}
    assert target.log.journal(NOTES, "a").read().fold.tears == 1
    assert Path(path).read_bytes() == before


@from_files
def test_a_damaged_stream_is_reported_and_the_rest_is_copied(store, target):
    path = Path(write(store.log, "bad", {"text": "one"}).stream.where)
    write(store.log, "bad", {"text": "two"})
    write(store.log, "good", {"text": "one"})
    path.write_bytes(path.read_bytes().replace(b'"one"', b'"owe"'))
    bad, good = sorted(copy(store, target, kinds=[NOTES]), key=lambda each: each.id)
    assert (bad.outcome, good.outcome) == ("failed", "copied")
    assert "line 2" in bad.detail
    assert (texts(target.log, "bad"), texts(target.log, "good")) == ([], ["one"])


def test_what_was_written_is_read_back(store, target, monkeypatch):
    write(store.log, "a", {"text": "one"})
    stream = target.log.journal(NOTES, "a").stream
    create = stream.create

    def create_wrongly(commit, lease):
        wrong = [next(iter(commit.lines)), lines.pack({"text": "owe", "seq": 1}, 1, 0, True)]
        return create(Commit(commit.header, wrong, [], commit.fold), lease)

    monkeypatch.setattr(stream, "create", create_wrongly)
    with pytest.raises(StorageError, match="does not read back"):
        outcomes(store, target)


def test_a_missing_source_or_the_same_store_is_refused(store):
    with pytest.raises(NotFoundError):
        copy(store, store)
    write(store.log, "a", {})
    with pytest.raises(InvalidValueError, match="itself"):
        copy(store, store)


@from_files
@pytest.mark.parametrize("harm", ["header", "name", "folder"])
def test_a_file_that_cannot_be_opened_is_reported_and_the_rest_is_copied(store, target, harm):
    write(store.log, "good", {"text": "one"})
    path = Path(write(store.log, "Not plain", {"text": "one"}).stream.where)
    if harm == "header":
        path.write_bytes(path.read_bytes().replace(b"createdAt", b"createdAu"))
    elif harm == "name":
        path.rename(path.with_name("Not plain (1).jsonl"))
    else:
        path.unlink()
        path.with_name("plain.jsonl").mkdir()
    bad, good = sorted(copy(store, target, kinds=[NOTES]), key=lambda each: each.ok)
    assert (bad.outcome, good.outcome) == ("failed", "copied")
    assert "plain" in bad.detail
    assert texts(target.log, "good") == ["one"]


def test_a_stream_that_fails_midway_is_reported_and_the_rest_is_copied(store, target, monkeypatch):
    write(store.log, "good", {"text": "one"})
    stream = write(store.log, "bad", {"text": "one"}).stream
    page = type(stream).page

    def failing(self, position, seq, size, **options):
        if self.where == stream.where and seq:
            raise StorageError("Input/output error")
        return page(self, position, seq, size, **options)

    monkeypatch.setattr(type(stream), "page", failing)
    assert outcomes(store, target) == {"bad": "failed", "good": "copied"}
    assert (texts(target.log, "bad"), texts(target.log, "good")) == ([], ["one"])
