import asyncio
import random
from pathlib import Path

import pytest

import perdure
from perdure.store.search import search
from perdure.store.search.index import Index
from perdure.store.search.words import Question, folded, keys_of
from perdure.testing import call

TEXTS = {
    "refund": "We REFUNDED order 70 at the Café",
    "code": 'foo-bar a.b C++ AND "quoted" NEAR(x) snake_case 100% 🙂',
    "japanese": "昨日東京で会議がありました",
    "chinese": "我们需要退款给客户API密钥",
    "odd": "nul\0byte \ud800 Straße",
}


def ids(store, text, **options):
    return [hit.id for hit in store.search(text, **options)]


def test_any_text_is_a_query(store):
    for id, text in TEXTS.items():
        store.session(id).append(text)
    found = {
        "refund": ["refund", "cafe ORDER", "order 70", '"order 70"', "refund?"],
        "code": ["foo-bar", "a.b", "c++", "AND", '"', "NEAR(", "case", "%", "🙂", "quoted"],
        "japanese": ["東京", "会議", "京", "東京で会議"],
        "chinese": ["退款", "客户 api", "API密钥"],
        "odd": ["\ud800", "nul\0byte", "strasse"],
        None: ["", " ", "7", "fund", '"70 order"', "京東", "refund 東京", "*", "x " * 5000 + "y"],
    }
    for id, queries in found.items():
        for query in queries:
            assert ids(store, query) == ([id] if id else []), query


def test_a_hit_shows_its_match(store):
    entry = store.session("s").append("ß" * 100 + " the Café " + "x " * 200)
    (hit,) = asyncio.run(store.asearch("cafe"))
    assert (hit.kind, hit.entry_id, hit.role) == ("session", entry.id, "user")
    assert hit.snippet[hit.start : hit.end] == "Café"


def test_tool_calls_names_and_runs_are_searched(store):
    @perdure.step
    def fetch(url: str) -> str:
        return "a walrus"

    @perdure.workflow
    def crawl(topic: str) -> None:
        fetch("example")

    store.run(crawl, "penguins", id="r")
    store.session("s").append(call("write", text="first\nsecond"))
    store.session("s").rename("Quarterly report")
    assert [ids(store, word) for word in ("penguins", "walrus")] == [["r"], ["r"]]
    assert [ids(store, word) for word in ("second", "quarterly")] == [["s"], ["s"]]


def test_only_what_is_new_is_indexed(store, monkeypatch):
    session = store.session("s")
    session.extend(f"apple {n}" for n in range(30))
    assert len(store.search("apple", limit=None)) == 30
    added, add = [], Index.add
    monkeypatch.setattr(Index, "add", lambda *args: (added.extend(args[2]), add(*args)))
    session.append("apple pie")
    assert [hit.snippet for hit in store.search("apple", limit=2)] == ["apple pie", "apple 29"]
    assert added == [(31, "apple pie")]


@pytest.mark.parametrize("how", ["erase", "delete"])
def test_erased_text_leaves_no_trace(store, how):
    session = store.session("s")
    entry = session.append("swordfish")
    store.session("other").append("harmless")
    assert ids(store, "swordfish") == ["s"]
    cache = Path(store.log.cache_path("search"))
    before = cache.read_bytes()
    was = store.log.cache_secret()
    session.erase(entry.id) if how == "erase" else session.delete()
    assert before and b"swordf" not in before
    assert store.log.cache_secret() != was if was else not cache.exists()
    assert (ids(store, "swordfish"), ids(store, "harmless")) == ([], ["other"])


def test_a_damaged_or_old_cache_changes_no_answer(store):
    store.session("a").extend(f"word{n} shared" for n in range(50))
    store.search("shared")
    cache = Path(store.log.cache_path("search"))
    old = cache.read_bytes()
    store.session("b").append("shared")
    right, dice = store.search("shared", limit=None), random.Random(1)
    flipped = [
        old[:n] + bytes([old[n] ^ 1]) + old[n + 1 :] for n in dice.sample(range(len(old)), 20)
    ]
    for data in (old, old[:100], b"", *flipped):
        cache.write_bytes(data)
        assert store.search("shared", limit=None) == right


def test_a_damaged_stream_is_reported_and_stops_nothing(tmp_path):
    with perdure.open(tmp_path) as store:
        for id in "ab":
            store.session(id).append("apple")
            store.session(id).append("pear")
        assert ids(store, "pear") == ["b", "a"]
    file = tmp_path / "sessions" / "b.jsonl"
    file.write_bytes(file.read_bytes().replace(b'"apple"', b'"apxle"'))
    errors = []
    with perdure.open(tmp_path) as store:
        assert [hit.id for hit in search(store, "pear", on_damage=errors.append)] == ["a"]
    assert [error.line for error in errors] == [2]


def test_searching_creates_no_store(store):
    assert store.search("x") == []
    assert not store.log.exists()


def test_the_index_never_hides_a_match():
    dice, matches = random.Random(2), 0
    for _ in range(20_000):
        text = "".join(dice.choices('aaabbé7 -_"東京ßｶﾞ', k=14))
        start = dice.randrange(12)
        question = Question(text[start : start + dice.randint(1, 9)])
        if question.keys and question.find(text):
            matches += 1
            assert question.keys <= {k for chunk in folded(text).split() for k in keys_of(chunk)}
    assert matches > 1000
