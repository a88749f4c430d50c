"""Sessions and state go in and come out again, on both back ends."""

import json
import subprocess
from pathlib import Path

import pytest

import perdure
from perdure.state.fold import StateFold

OURS = Path(__file__).parent.parent / "samples"
PUBLIC = Path(__file__).parents[3] / "shared" / "samples" / "public"
SAMPLES = sorted([*(OURS / "sessions").glob("*.jsonl"), *PUBLIC.glob("*.jsonl")])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_an_imported_session_has_the_expected_context(cli, sample):
    expected = json.loads(sample.with_suffix(".expected.json").read_text())["messages"]
    assert cli.json("import", sample, "--id", "s")["is_new"]
    assert cli.json("session", "context", "s") == expected
    for command in ("show", "context", "tree", "stats"):
        assert cli("session", command, "s").out
        assert cli.json("session", command, "s")


def test_a_folder_is_imported_once(cli):
    assert cli("import", OURS / "sessions").out == "Imported 8 sessions.\n"
    assert cli("import", OURS / "sessions").out == "Imported 0 sessions, and had 8 already.\n"
    assert len(cli.json("session", "list")) == 8
    assert len(cli("session", "list", "--limit", 3).out.splitlines()) == 3


def test_a_file_that_has_grown_does_not_stop_its_folder(files):
    Path("pi").mkdir()
    whole = (OURS / "sessions" / "v3-linear.jsonl").read_bytes().splitlines(keepends=True)
    Path("pi/a.jsonl").write_bytes(b"".join(whole[:-1]))
    id = files.json("import", "pi")["imported"][0]["id"]
    Path("pi/a.jsonl").write_bytes(b"".join(whole))
    Path("pi/b.jsonl").write_bytes((OURS / "sessions" / "v4-linear-run.jsonl").read_bytes())

    again = files("import", "pi", status=1)
    assert again.out == "Imported 1 session.\n"
    assert all(each in again.err for each in ("a.jsonl", "--id NEW", "delete the session"))
    files("session", "delete", id, "--yes")
    assert files("import", "pi").out == "Imported 1 session, and had 1 already.\n"


@pytest.mark.parametrize("format", ["pi", "v4"])
def test_an_export_can_be_imported(files, format):
    files("import", OURS / "sessions" / "v3-linear.jsonl", "--id", "a")
    files("session", "export", "a", "--format", format, "-o", "out.jsonl")
    assert files("session", "export", "a", "--format", format).out == Path("out.jsonl").read_text()
    files("import", "out.jsonl", "--id", "b")
    assert files.json("session", "context", "b") == files.json("session", "context", "a")


def test_an_export_never_overwrites_a_log(files):
    perdure.open(files.location).session("a").append("Hi")
    files("session", "export", "a", "-o", Path(files.location, "sessions", "a.jsonl"), status=1)
    assert "Hi" in files("session", "export", "a").out


def test_an_exact_id_wins_and_a_prefix_must_be_unique(cli, store):
    for id in ("job-1", "job-10", "job-2"):
        store.session(id, metadata={"n": id}).append(id)
    assert cli.json("session", "show", "job-1")["id"] == "job-1"
    assert "'job-10'" in cli("session", "show", "job", status=1).err
    assert [s["id"] for s in cli.json("session", "list", "--metadata", "n=job-2")] == ["job-2"]
    cli("session", "delete", "job-1", status=1)
    cli("session", "delete", "job-1", "--yes")
    cli("session", "delete", "job-1", "--yes", status=1)
    assert cli.json("session", "show", "job-1")["id"] == "job-10"


def test_fork_search_erase_and_copy(cli, store):
    first, _ = store.session("a").extend(["my swordfish", "and more"])
    assert cli("session", "fork", "a", "b", "--at", first.id).out == "b\n"
    assert [m["content"] for m in cli.json("session", "context", "b")] == ["my swordfish"]
    cli("session", "erase", "a", first.id, answer="yes\n")
    assert cli("search", "swordfish").out == f"session\tb\t{first.id}\tuser\tmy swordfish\n"
    assert [each["outcome"] for each in cli.json("copy", "backup")] == ["copied"] * 2
    assert len(perdure.open("backup").sessions()) == 2


def test_a_tree_folds_long_stretches(files):
    session = perdure.open(files.location).session("t")
    for n in range(6):
        session.append(f"step {n}", id=f"e{n}")
    session.move("e4")
    session.append("other way", id="x")
    session.label("e5", "old")
    assert files("session", "tree", "t").out.splitlines() == [
        "e0 User: step 0",
        "⋮ 3 entries",
        "e4 User: step 4",
        "├─ e5 (old) User: step 5",
        "└─ x (main) User: other way",
    ]


def test_tail_follows_another_process(cli, store):
    store.session("t").extend(["too old", "last"])
    command = ["perdure", "session", "tail", "t", "-n", "1", "--json", "--store", cli.location]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tail:
        try:
            assert json.loads(tail.stdout.readline())["text"] == "last"
            store.session("t").append("new")
            assert json.loads(tail.stdout.readline())["text"] == "new"
        finally:
            tail.terminate()


def test_state(cli, store):
    document = {"n": 1, "jobs": {"j": {"history": ["a"]}}, "sources": {"s": "\ud800"}}
    Path("board.json").write_text(json.dumps(document))
    cli(
        "state",
        "import",
        "board",
        "board.json",
        "--history",
        "jobs/*/history",
        "--cold",
        "sources/*",
    )
    assert json.loads(cli("state", "export", "board").out) == document
    assert cli.json("state", "show", "bo") == document
    with store.state("board").transaction() as draft:
        draft["n"] = 2
        draft["jobs"]["j"]["history"].append("b")
    assert cli.json("state", "show", "board", "jobs/j/history/1") == "b"
    cli("state", "show", "board", "jobs/none", status=1)
    assert "  - n: 1\n  + n: 2\n" in cli("state", "history", "board", "--diff", "-n", 1).out
    assert (
        cli.json("state", "history", "board")[0]["version"]
        == cli.json("state", "list")[0]["version"]
    )
    assert cli.json("state", "prune", "board", "--keep", 1, "--yes")["versions"] == 1
    cli("state", "delete", "board", "--yes")
    assert cli.json("state", "list") == []


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_the_differences_of_all_versions_take_one_pass(cli, store, monkeypatch, options):
    state = store.state("board", {"n": 0})
    for _ in range(40):
        with state.transaction() as draft:
            draft["n"] += 1
    applied, apply = [], StateFold.apply
    monkeypatch.setattr(StateFold, "apply", lambda *args: applied.append(apply(*args)))
    out = cli("state", "history", "board", "--diff", "-n", 40, *options).out
    assert 0 < len(applied) < 150
    if options:
        assert [each["diff"][0]["after"] for each in json.loads(out)] == list(range(40, 0, -1))
    else:
        assert out.index("+ n: 40\n") < out.index("+ n: 1\n")
