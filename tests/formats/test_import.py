"""Importing files that are repeated, odd, damaged or no sessions at all."""

import asyncio
import gzip
import json
import random
from pathlib import Path

import pytest

import perdure
from perdure import ConflictError, InvalidValueError, NotFoundError, VersionError, to_plain
from perdure.formats import aimport_file, import_file, import_folder
from perdure.store.repair import check, repair

SAMPLES = Path(__file__).parents[1] / "samples" / "sessions"
TIME = "2026-06-01T09:00:00.137Z"
HEADER = {"type": "session", "version": 3, "id": "s", "timestamp": TIME, "cwd": "/app"}
V4_HEADER = {"kind": "header", "version": 4, "id": "s", "createdAt": 5, "cwd": "/app"}


def entry(number, **fields):
    message = {"role": "user", "content": f"m{number}", "timestamp": 1}
    place = {"id": f"e{number}", "parentId": f"e{number - 1}" if number else None}
    return {"type": "message", **place, "timestamp": TIME, "message": message} | fields


def raw(line):
    return line if isinstance(line, bytes) else json.dumps(line, separators=(",", ":")).encode()


@pytest.fixture
def write(tmp_path):
    def write(*lines, name="in.jsonl"):
        (path := tmp_path / name).write_bytes(b"".join(raw(line) + b"\n" for line in lines))
        return path

    return write


def texts(store, id="s"):
    return [None if each.get("lost") else each.text for each in store.session(id).context()]


def found(report):
    return [(problem.line, problem.code) for problem in report.problems]


def test_importing_again_is_harmless_even_after_the_session_went_on(store, write):
    path = write(HEADER, entry(0))
    assert asyncio.run(aimport_file(store, path)).is_new
    store.session("s").append("later")

    assert not import_file(store, path).is_new
    assert texts(store) == ["m0", "later"]


def test_an_id_that_holds_something_else_is_refused(store, write):
    import_file(store, write(HEADER, entry(0)))
    grown = write(HEADER, entry(0), entry(1))

    with pytest.raises(ConflictError, match="another id"):
        import_file(store, grown)

    assert texts(store) == ["m0"]
    import_file(store, grown, id="other")
    assert texts(store, "other") == ["m0", "m1"]


def test_a_failure_half_way_publishes_nothing(store, write):
    def progress(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_file(store, write(HEADER, *map(entry, range(9000))), progress=progress)

    assert store.sessions() == []


def test_unknown_fields_and_types_are_kept(store, write):
    header = HEADER | {"parentSession": "/old.jsonl", "mood": "fine"}
    odd = entry(1, type="hologram", kind="3d")
    report = import_file(store, write(header, entry(0, extra=[1], lane="left"), odd))

    assert (found(report), report.is_damaged) == ([(3, "unknown_type")], False)
    session = store.session("s")
    stored = session.journal.read().header
    assert (stored["mood"], stored["legacyParentSessionPath"]) == ("fine", "/old.jsonl")
    first, second = to_plain(session.branch())
    assert (first["extra"], first["pi.v3"]) == ([1], {"lane": "left"})
    assert (second["customType"], second["data"]["kind"]) == ("pi.v3.hologram", "3d")


def test_version_2_has_hook_messages(store, write):
    hook = {"role": "hookMessage", "customType": "x", "content": "hi", "display": True}
    import_file(store, write(HEADER | {"version": 2}, entry(0, message=hook)))

    assert store.session("s").context()[0].role == "custom"


def test_version_3_shows_a_deferred_reply_to_the_model(store, write):
    handle = {"provider": "p", "modelId": "m", "api": "a", "id": "1"}
    reply = {"role": "assistant", "content": [], "stopReason": "deferred", "deferred": handle}
    import_file(store, write(HEADER, entry(0, message=reply)))

    assert to_plain(store.session("s").context()) == [reply]


def test_version_3_totals_count_replies_and_summaries(store):
    path = SAMPLES / "v3-branched-labels.jsonl"
    entries = map(json.loads, path.read_bytes().splitlines())
    usages = [each.get("message", each).get("usage") for each in entries]
    import_file(store, path, id="s")

    tokens = sum(usage["totalTokens"] for usage in usages if usage)
    assert store.session("s").stats().usage.tokens == tokens > 0


def test_the_dialect_of_prux(store, write):
    def line(seq, **fields):
        return {"seq": seq, "id": f"e{seq}", "lane": "main", "timestamp": 5} | fields

    said = {"kind": "entry", "type": "message", "message": entry(0)["message"]}
    prompt = {"kind": "run", "originalPrompt": [], "initialMessages": []}
    prompt["initialMessages"] = [{"type": "message", "id": "e1", "message": said["message"]}]
    edit = {"type": "context_edit", "targetId": "e1", "replacement": {"content": "new"}}
    path = write(
        V4_HEADER,
        line(1, **said),
        line(2, kind="record", type="operation_started", intent=prompt),
        line(3, kind="record", type="usage_record", cause="tool", usage={"totalTokens": 7}),
        line(4, kind="entry", parentId="e1", **edit),
    )

    assert import_file(store, path).problems == []
    assert (texts(store), store.session("s").stats().usage.tokens) == (["new"], 7)


def test_a_log_of_perdure_itself(store, tmp_path):
    with perdure.open(tmp_path / "other") as other:
        other.session("s", metadata={"a": 1}).extend(["one", "two"])

    report = import_file(store, tmp_path / "other" / "sessions" / "s.jsonl")

    assert (report.format, report.problems, texts(store)) == ("perdure", [], ["one", "two"])
    assert store.session("s").info().metadata == {"a": 1}


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (b'{"kind":"header","v":4,"storageVersion":1}', VersionError, "0.85 to 0.99"),
        (raw(HEADER | {"version": 9}), VersionError, "version 9"),
        (b"", InvalidValueError, "empty"),
        (b'{"name":"x"}\n{"name":"y"}', InvalidValueError, "header"),
        (json.dumps(HEADER).encode("utf-16"), InvalidValueError, "UTF-16"),
        (raw(HEADER) + b"\r" + raw(entry(0)), InvalidValueError, "CR line ends"),
        (json.dumps(HEADER, indent=2).encode(), InvalidValueError, "JSON Lines"),
        (gzip.compress(raw(HEADER), mtime=0), InvalidValueError, "compressed"),
    ],
)
def test_a_refusal_names_its_cause(store, tmp_path, content, error, cause):
    (path := tmp_path / "in.jsonl").write_bytes(content)

    with pytest.raises(error, match=cause):
        import_file(store, path)

    assert store.sessions() == []


def test_a_path_that_is_no_file(store, tmp_path):
    with pytest.raises(NotFoundError):
        import_file(store, tmp_path / "none")
    with pytest.raises(InvalidValueError, match="directory"):
        import_file(store, tmp_path)


@pytest.mark.parametrize("name", ["v3-media-custom", "v4-linear-run"])
def test_a_file_as_windows_saves_it_is_the_same_session(store, tmp_path, name):
    clean = SAMPLES / f"{name}.jsonl"
    saved = b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n \r\n").rstrip()
    (path := tmp_path / "ä b (1).JSONL").write_bytes(saved)

    assert import_file(store, path).problems == []
    assert not import_file(store, clean).is_new


CUT = raw(entry(1))[:60]


@pytest.mark.parametrize(
    ("middle", "problems", "expected"),
    [
        ([CUT, entry(2)], ["invalid_json", "lost_entry"], ["m0", None, "m2"]),
        ([entry(1, message=7), entry(2)], ["invalid_entry", "lost_entry"], ["m0", None, "m2"]),
        ([b"###", entry(2)], ["invalid_json", "unproven_parent"], [None, "m2"]),
        ([entry(2)], ["references_missing_parent"], ["m2"]),
        ([CUT + raw(entry(2, parentId="e0"))], ["invalid_json"], ["m0", "m2"]),
        ([entry(0), entry(1)], ["duplicate_id"], ["m0", "m1"]),
        ([entry(1, timestamp="noon")], ["invalid_timestamp"], ["m0", "m1"]),
        (
            [entry(1, deep=json.loads("[" * 300 + "]" * 300))],
            ["too_deep", "lost_entry"],
            ["m0", None],
        ),
        ([CUT], ["torn_tail"], ["m0"]),
    ],
)
def test_damage_is_mended_and_reported(store, write, middle, problems, expected):
    report = import_file(store, write(HEADER, entry(0), *middle))

    assert (found(report), texts(store)) == ([(3, code) for code in problems], expected)


def test_links_can_be_guessed_on_request(store, write):
    import_file(store, write(HEADER, entry(0), b"###", entry(2)), guess_links=True)

    assert texts(store) == ["m0", None, "m2"]


def test_version_1_has_no_branches_so_its_links_are_certain(store, write):
    def old(fields):
        return {k: v for k, v in fields.items() if k not in ("id", "parentId", "version")}

    path = write(old(HEADER) | {"id": "s"}, old(entry(0)), b"#", b"#", old(entry(3)))
    import_file(store, path)

    assert texts(store) == ["m0", None, None, "m3"]


def test_a_file_that_lost_its_header_is_named_after_itself(store, write):
    report = import_file(store, write(b"###", entry(0), entry(1), name="mine.jsonl"))

    assert (found(report), texts(store, "mine")) == ([(1, "invalid_header")], ["m0", "m1"])


def test_a_title_above_the_header_is_reported(store, write):
    report = import_file(store, write(b"# my session", HEADER, entry(0)))

    assert (found(report), texts(store)) == ([(1, "invalid_json")], ["m0"])


def test_a_folder_is_imported_file_by_file_and_can_be_repeated(store, tmp_path, write):
    (tmp_path / "pi" / "--app--").mkdir(parents=True)
    write(HEADER, entry(0), name="pi/--app--/a.jsonl")
    write(HEADER | {"version": 9}, name="pi/b.jsonl")
    write({"other": 1}, name="pi/c.jsonl")
    write(HEADER | {"id": "t"}, name="pi/d.jsonl")

    for is_new in (True, False):
        report = import_folder(store, tmp_path / "pi")

        assert [(each.id, each.is_new) for each in report.imported] == [
            ("s", is_new),
            ("t", is_new),
        ]
        left = [Path(each.path).name for each in (*report.refused, *report.skipped)]
        assert left == ["b.jsonl", "c.jsonl"]


def test_a_store_as_a_folder_gives_its_sessions_and_not_the_originals_it_kept(store, tmp_path):
    with perdure.open(tmp_path / "other") as other:
        other.session("s").append("old")
        log = tmp_path / "other" / "sessions" / "s.jsonl"
        log.write_bytes(log.read_bytes().replace(b'"old"', b'"new"'))
        repair(other, "s", accept_edits=True)

    assert import_folder(store, tmp_path / "other").refused == []
    assert texts(store) == ["new"]


ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "\ud83d", "main", [], [1], [{}], {}, {"call": 1}]


def mutated(lines, rng):
    """One value somewhere is replaced or removed, or a line is cut, moved or repeated."""
    at = rng.randrange(len(lines))
    line = lines.pop(at)
    if rng.random() < 0.3 or not line.endswith(b"}"):
        for each in rng.choice([[], [line], [line, line], [line[: rng.randrange(len(line) + 1)]]]):
            lines.insert(
                rng.choice([at, rng.randrange(len(lines) + 1)]),
                each.removesuffix(b"}") if each != line else each,
            )
        return lines
    try:
        parent = record = json.loads(line)
    except ValueError:
        return lines
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list) and rng.random() < 0.9):
            break
        parent = parent[key]
    parent[key] = rng.choice(ODD_VALUES)
    if rng.random() < 0.2:
        del parent[key]
    return [*lines[:at], raw(record), *lines[at:]]


def fuzz(store, path, seed):
    rng = random.Random(seed)
    lines = rng.choice(sorted(SAMPLES.parent.glob("*/*.jsonl"))).read_bytes().split(b"\n")[:-1]
    for _ in range(rng.randint(1, 4)):
        lines = mutated(lines, rng)
    path.write_bytes(b"\n".join(lines))
    try:
        report = import_file(store, path, id=str(seed))
    except (InvalidValueError, VersionError):
        return
    assert check(store, report.id).findings == []
    assert not import_file(store, path, id=report.id).is_new
    session = store.session(report.id)
    to_plain([session.context(), session.reduction(), session.stats()])
    for run in report.runs:
        to_plain([store.get_run(run.id).info(), store.get_run(run.id).timeline()])
    entries = [
        line for line in lines[1:] if b'"type":"message"' in line[:50] and b'"record"' not in line
    ]
    assert report.problems or report.entries >= len(entries)


def test_generated_files_give_a_sound_session_or_a_clear_refusal(tmp_path):
    with perdure.open(tmp_path / "store") as store:
        for seed in range(300):
            fuzz(store, tmp_path / "in.jsonl", seed)
        assert len(store.sessions()) > 250
