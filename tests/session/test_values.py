"""Awkward values come back exactly, or are refused by name before anything is written."""

import enum

import pytest

import perdure
from tests.session.lines import texts

AWKWARD = [
    "\0",
    "half \ud83d",
    "\udc00\ud800",
    "\u2028\u2029\x85\r\n",
    "null",
    "../x",
    "é😀",
    '"_log":"',
]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
def test_text_round_trips_in_every_field(location, text):
    message = {"role": text, "content": text, "timestamp": 1, text: {text: [text]}}
    with perdure.open(location) as store:
        session = store.session(text, metadata={text: text}, cwd=text)
        first = session.append(text, id=text)
        session.append(message)
        session.set_model(text, text)
        session.rename(text)
        session.label(text, text)
        session.create_lane(text, at=text).append_custom(text, text)
        session.next_run(text, id=text + "2")
        session.compact(text, keep_from=text)
        session.extend(["enough for a checkpoint"] * 200)
        session.fork("fork", tree=True)
        session.erase(session.append("secret").id)
    with perdure.open(location) as store:
        for session in (store.session(text), store.session("fork")):
            info = session.info()
            assert (info.name, info.labels, info.metadata, info.cwd) == (
                text,
                {text: text},
                {text: text},
                text,
            )
            assert info.settings["model"] == {"provider": text, "modelId": text}
            assert session.entry(text).message == first.message
            assert perdure.to_plain(session.context()[2]) == message
            assert session.context()[0].text == session.lane(text).branch()[-1]["data"] == text
        listed = store.sessions(metadata={text: text}, prefix=text)
        assert [(each.id, each.name, each.title) for each in listed] == [(text, text, text)]


def test_large_and_deep_values_round_trip(location):
    values = [2**64, -(10**3000), 1e308, 5e-324, nested(199)]
    with perdure.open(location) as store:
        session = store.session("s")
        session.extend({"role": "user", "content": "", "value": value} for value in values)
        session.next_run({"role": "user", "content": "\ud800", "value": nested(199)})
        session.append("x" * 50_000_000)
    with perdure.open(location) as store:
        *small, large = store.session("s").messages()
        assert [message["value"] for message in small] == values
        assert large.text == "x" * 50_000_000
        assert store.session("s").queued()[0].message["value"] == nested(199)


def test_what_cannot_come_back_is_refused(store):
    session, cycle = store.session("s"), []
    session.append("kept")
    cycle.append(cycle)
    for value in [float("nan"), float("inf"), 10**5000, nested(200), cycle, {1: 2}, b"", object()]:
        with pytest.raises(perdure.InvalidValueError, match=r"message\.value"):
            session.append({"role": "user", "content": "", "value": value})
    with pytest.raises(perdure.InvalidValueError, match="64 MiB"):
        session.extend(["small", "x" * (64 << 20)])
    with pytest.raises(perdure.InvalidValueError, match="1,000"):
        session.append("hi", id="x" * 1001)
    with pytest.raises(perdure.InvalidValueError, match="surrogate"):
        session.append("\ud83d" + "\ude00")
    session.append("goes on")
    assert texts(session.messages()) == ["kept", "goes on"]


def test_ids_that_a_file_system_would_confuse_stay_apart(store):
    ids = ["a", "A", "CON", "a/b", "..", "\xe9", "e\u0301", "x" * 1000, "x" * 999]
    for id in ids:
        store.session(id).append(id)
    assert [texts(store.session(id).messages()) for id in ids] == [[id] for id in ids]
    assert sorted(each.id for each in store.sessions()) == sorted(ids)


def test_a_member_of_a_string_enum_is_text(store):
    word = enum.StrEnum("Word", ["high"]).high
    session = store.session("s")
    session.append(word, id=word)
    session.set_thinking_level(word)
    session.label(word, word)
    session.rename(word)
    session.create_lane(word, at=word).append({"role": word, "content": word})
    assert session.info().settings["thinkingLevel"] == session.info().labels["high"] == "high"
    assert texts(session.lane("high").messages()) == ["high", "high"]
