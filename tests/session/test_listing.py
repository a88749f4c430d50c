"""`store.sessions`: filters and pages."""

import pytest

import perdure
from perdure.session.handle.base import lease_name
from tests.session.lines import open_run


def ids(listed):
    return [each.id for each in listed]


def test_pages_cover_each_match_once_newest_first(store):
    for n in range(23):
        store.session(f"{'ab'[n % 2]}{n}", metadata={"team": n % 3}).append(f"hello {n}")
    everything = store.sessions()
    assert everything == sorted(everything, key=lambda s: (s.updated, s.id), reverse=True)
    assert len(everything) == 23
    middle = everything[11].updated
    for filters, matches in [
        ({}, lambda s: True),
        ({"prefix": "a"}, lambda s: s.id[0] == "a"),
        ({"metadata": {"team": 1}, "prefix": "b"}, lambda s: int(s.id[1:]) % 6 == 1),
        ({"since": middle, "status": "idle"}, lambda s: s.updated >= middle),
        ({"metadata": {"team": "1"}}, lambda s: False),
    ]:
        found = []
        while page := store.sessions(**filters, limit=3, after=found[-1] if found else None):
            assert len(page) <= 3
            found += page
        assert found == list(filter(matches, everything))
    assert store.sessions(limit=0) == []


def test_a_lease_tells_running_from_interrupted(store):
    for id in ("idle", "running", "interrupted", "failed"):
        session = store.session(id)
        session.append("hi") if id == "idle" else open_run(session)
    session.commit(lambda writer: writer.progress("operation_finished", outcome="failed"))
    with store.session("running").journal.stream.lease(lease_name("main")):
        assert all(each.status == each.id for each in store.sessions())
        for status in ("idle", "running", "interrupted", "failed"):
            assert ids(store.sessions(status=status, limit=1)) == [status]


def test_a_listing_cannot_be_changed_by_its_reader(store):
    store.session("s", metadata={"tags": ["a"]}).append("hi")
    store.sessions()[0].metadata["tags"].append("b")
    assert store.sessions()[0].metadata == store.session("s").info().metadata == {"tags": ["a"]}


def test_wrong_arguments(store):
    for name, value in [
        ("prefix", 5),
        ("status", "busy"),
        ("metadata", 5),
        ("since", "today"),
        ("after", "s"),
        ("limit", -1),
    ]:
        with pytest.raises(perdure.InvalidValueError, match=name):
            store.sessions(**{name: value})
    for name, value in [
        ("id", 5),
        ("id", ""),
        ("metadata", "x"),
        ("metadata", {"a": object()}),
        ("cwd", 5),
        ("projectors", {"t": 5}),
    ]:
        with pytest.raises(perdure.InvalidValueError, match=name):
            store.session(**{name: value})
