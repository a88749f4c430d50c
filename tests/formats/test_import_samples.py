"""Each sample reads as the program that wrote it reads it."""

import json
from pathlib import Path

import pytest

from perdure import to_plain
from perdure.formats import import_file

SAMPLES = Path(__file__).parents[1] / "samples" / "sessions"
PUBLIC = Path(__file__).parents[3] / "shared" / "samples" / "public"
FILES = sorted(SAMPLES.glob("*.jsonl")) + sorted(PUBLIC.glob("*.jsonl"))


def assert_lane(session, expected):
    assert to_plain(session.context()) == expected["messages"]
    assert len(session.branch()) == expected["branchLength"]
    settings = session.info().settings
    for name in ("model", "thinkingLevel", "activeToolNames"):
        assert settings[name] == expected.get(name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_sample_gives_the_expected_values(store, path):
    expected, before = (
        json.loads(path.with_suffix(".expected.json").read_bytes()),
        path.read_bytes(),
    )

    report = import_file(store, path)

    assert path.read_bytes() == before
    assert (report.id, report.format) == (expected["sessionId"], expected["format"])
    assert (report.is_new, report.problems, report.entries) == (True, [], expected["entryCount"])
    session = store.session(report.id)
    info = session.info()
    assert (info.name, info.labels) == (expected["name"], expected["labels"])
    assert info.lanes["main"] == (expected["leafId"] or session.entries()[expected["leafIndex"]].id)
    assert_lane(session, expected)
    for name, lane in expected.get("lanes", {}).items():
        assert_lane(session.lane(name), lane)
        assert session.lane(name).reduction(expected["reducerDefaults"]) == lane["reduction"]
    if "stats" in expected:
        stats = session.stats()
        assert (
            sum(len(session.lane(name).records()) for name in info.lanes) == expected["recordCount"]
        )
        assert expected["stats"] == {
            "messageCount": stats.messages,
            "cachedTokens": stats.usage.cache_read,
            "uncachedTokens": stats.usage.input + stats.usage.cache_write,
            "totalTokens": stats.usage.tokens,
            "costTotal": pytest.approx(stats.usage.cost),
        }
    assert not import_file(store, path).is_new
