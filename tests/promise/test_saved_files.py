"""Real logs of sessions, runs and state, after editors, Windows, git and chance have had them."""

import json
import shutil
import subprocess
from codecs import BOM_UTF8
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perdure
from perdure import DamagedError, PerdureError, to_plain
from perdure.log import journal, lines
from perdure.store import kinds
from perdure.store.copy import copy
from perdure.store.repair import check
from perdure.testing import call, say, script

TEXT = "caf\xe9 \u2028 \x85 \r\n 🙂"
KINDS = ["sessions", "runs", "state"]
effects = []


def pay(text: str) -> str:
    effects.append(text)
    return text


agent = perdure.Agent(script(call("pay", text=TEXT), say("done")), tools=[perdure.tool(pay)])
paying = perdure.step(pay)


@perdure.workflow
def twice() -> list[str]:
    return [paying(TEXT), paying("again")]


def note(draft, text):
    draft["log"].append(text)
    draft["cold"] = {"text": text}
    return len(draft["log"])


def use(store, kind, id="a"):
    """Does the work the first time. From then on it only reads what came of it."""
    if kind == "sessions":
        assert agent.run(store.session(id), TEXT, id="m").text == "done"
        return to_plain(store.session(id).messages())
    if kind == "runs":
        return store.run(twice, id=id), [step.name for step in store.get_run(id).steps()]
    board = store.state(id, {"log": []}, histories=["log"], cold=["cold"])
    return [board.execute(f"c{n}", f"{TEXT}{n}", note) for n in range(3)], board.export()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "TAIL_RECORDS", 3)  # so that there are caches to go stale
    return tmp_path / "store"


def used(root, kind, id="a"):
    with perdure.open(root) as store:
        return use(store, kind, id)


def write_more(store):
    store.session("a").append("more")
    store.state("a").execute("more", "more", note)
    assert store.session("a").messages()[-1].text == store.state("a").read()["log"][-1] == "more"


HARMLESS = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CRLF twice over": lambda data: data.replace(b"\n", b"\r\r\n"),
    "BOM": lambda data: BOM_UTF8 + data,
    "no last newline": lambda data: data[:-1],
    "all at once": lambda data: BOM_UTF8 + data.replace(b"\n", b" \t\r\n\r\n").rstrip(),
}


@pytest.mark.parametrize("way", HARMLESS)
def test_a_store_as_editors_save_it_reads_the_same_goes_on_and_copies(root, postgres, way):
    ids = ["a", "Not plain"]
    expected = {(kind, id): used(root, kind, id) for kind in KINDS for id in ids}
    for path in root.glob("*/*.jsonl"):
        path.write_bytes(HARMLESS[way](path.read_bytes()))
    effects.clear()
    with perdure.open(root) as store, perdure.open(postgres.new_store()) as target:
        assert [each.outcome for each in copy(store, target)] == ["copied"] * 6
        for each in (store, target):
            assert {key: use(each, *key) for key in expected} == expected
            write_more(each)
            assert not check(each).is_damaged
    assert not effects


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_store_comes_through_git_with_windows_line_ends(root, tmp_path):
    def git(*arguments):
        subprocess.run(["git", "-c", "core.autocrlf=true", *arguments], cwd=root, check=True)

    expected = [used(root, kind) for kind in KINDS]
    git("init", "--quiet")
    git("add", "--force", ".")
    git("checkout-index", "--all", f"--prefix={tmp_path / 'clone'}/")
    assert b"\r\n" in (tmp_path / "clone" / "runs" / "a.jsonl").read_bytes()
    effects.clear()
    with perdure.open(tmp_path / "clone") as store:
        assert [use(store, kind) for kind in KINDS] == expected
        write_more(store)
    assert not effects


def reformatted(text, **options):
    return "".join(json.dumps(json.loads(line), **options) + "\n" for line in text.split("\n")[:-1])


HARMFUL = {
    "UTF-16": (lambda text: text.encode("utf-16"), "UTF-16"),
    "CR": (lambda text: text.replace("\n", "\r").encode(), "CR line ends"),
    "ANSI": (lambda text: text.encode("cp1252", "replace"), "not valid JSON"),
    "read as ANSI": (lambda text: text.encode().decode("latin-1").encode(), "changed"),
    "reformatted": (lambda text: reformatted(text).encode(), "checksum"),
    "indented": (lambda text: reformatted(text, indent=2).encode(), "not the header"),
    "merge conflict": (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1).encode(), "line 2"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", HARMFUL)
def test_a_log_that_was_saved_in_another_form_is_refused_untouched(root, kind, way):
    used(root, kind)
    (save, cause), path = HARMFUL[way], root / kind / "a.jsonl"
    path.write_bytes(data := save(path.read_bytes().decode()))
    effects.clear()
    with pytest.raises(DamagedError, match=cause):
        used(root, kind)
    assert (path.read_bytes(), effects) == (data, [])


def test_what_editors_leave_beside_a_log_is_not_a_stream(root):
    expected = used(root, "sessions")
    folder = root / "sessions"
    for name in ("a.jsonl~", ".a.jsonl.swp", "._a.jsonl", "a.jsonl.bak", ".DS_Store", "Thumbs.db"):
        shutil.copy(folder / "a.jsonl", folder / name)
    with perdure.open(root) as store:
        assert [each.id for each in store.sessions()] == ["a"]
        assert use(store, "sessions") == expected


@pytest.fixture
def fuzzed(root, tmp_path, kind):
    """A sound log's bytes, what it reads as, and a way to open a store that has other bytes."""
    expected, numbers = used(root, kind), count()

    def opened(data):
        folder = tmp_path / str(next(numbers))
        (folder / kind).mkdir(parents=True)
        (folder / kind / "a.jsonl").write_bytes(data)
        return perdure.open(folder)

    return (root / kind / "a.jsonl").read_bytes(), expected, opened


PIECES = st.sampled_from([b"", b"\n", b"\0" * 40, b"\r", b'"}', b"\xff", b"[" * 5000, BOM_UTF8])


@pytest.mark.parametrize("kind", KINDS)
def test_random_bytes_before_the_last_commit_are_never_misread(fuzzed, kind):
    whole, expected, opened = fuzzed
    found = whole.splitlines(keepends=True)
    safe = sum(map(len, found[: lines.frame_of(found[-1]).commit])) - 1

    @settings(max_examples=60)
    @given(st.randoms(use_true_random=False), PIECES | st.binary(max_size=20))
    def run(chance, piece):
        start = chance.randrange(safe)
        data = whole[:start] + piece + whole[min(safe, start + chance.choice([0, 1, 300])) :]
        effects.clear()
        with opened(data) as store:
            try:
                assert use(store, kind) == expected
            except PerdureError:
                assert check(store).is_damaged
        assert not effects

    run()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


VALUES = st.sampled_from([..., None, True, -1, 2**70, 1.5, "", "x", [], [[]], {}, {"a": 1}])


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_field_under_a_good_checksum_breaks_no_listing_check_or_replay(fuzzed, kind):
    """As another program might write it, or a repair that accepts an edit."""
    whole, _, opened = fuzzed

    @settings(max_examples=100)
    @given(st.randoms(use_true_random=False), VALUES)
    def run(chance, value):
        found = whole.splitlines(keepends=True)
        number = chance.randrange(len(found))
        record, frame = lines.unpack(found[number]), lines.frame_of(found[number])
        parent, key = chance.choice(list(places(record)))
        parent[key] = value
        if value is ...:
            del parent[key]
        found[number] = lines.pack(record, *frame[:3])
        with opened(b"".join(found)) as store:
            assert len(store.sessions() + store.runs() + store.states()) == 1
            check(store)
            with suppress(PerdureError):
                store.log.journal(
                    next(each for each in kinds.KINDS if each.name == kind), "a"
                ).read()

    run()
