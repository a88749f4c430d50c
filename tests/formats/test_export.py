"""Exports hold what the session holds, or say what they do not."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import perdure
from perdure import to_plain
from perdure.formats import FORMATS, aexport_session, export_session, import_file
from tests.session.lines import REPLY, RESULT, open_run, provisioned, texts

TESTS = Path(__file__).parents[1]
SAMPLES = sorted((TESTS / "samples" / "sessions").glob("*.jsonl"))
SAMPLES += sorted((TESTS.parents[1] / "shared" / "samples" / "public").glob("*.jsonl"))


def exported(session, format, **options):
    report = export_session(session, format, out := io.BytesIO(), **options)
    assert report.bytes == out.tell()
    return out.getvalue(), report


def parsed(data):
    return [json.loads(line) for line in data.split(b"\n") if line]


@pytest.fixture
def again(store, tmp_path):
    """Export a session, and import that."""

    def again(session, format, **options):
        (path := tmp_path / "export.jsonl").write_bytes(exported(session, format, **options)[0])
        report = import_file(store, path, id=f"{session.id}-{len(store.sessions())}")
        assert report.problems == []
        return store.session(report.id)

    return again


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_import_export_import_gives_the_same_context(store, again, sample):
    expected = json.loads(sample.with_suffix(".expected.json").read_text())
    session = store.session(import_file(store, sample).id)
    for format in ("pi", "v4"):
        back = again(session, format)
        assert to_plain(back.context()) == expected["messages"]
        assert (back.info().name, back.info().labels) == (expected["name"], expected["labels"])
        assert to_plain(again(session, format, branch_only=True).context()) == expected["messages"]
    assert to_plain(again(again(session, "v4"), "pi").context()) == expected["messages"]


@pytest.mark.parametrize(
    "sample", [s for s in SAMPLES if s.name[0] == "v"], ids=lambda path: path.stem
)
def test_a_file_comes_back_line_for_line_with_its_unknown_fields(store, tmp_path, sample):
    is_v3 = sample.name.startswith("v3")
    unknown = {"mine": {"a": [1]}} | ({"seq": "mine"} if is_v3 else {})
    lines = parsed(data := sample.read_bytes())
    for line in lines:  # an entry that a record carried has to stay equal to that copy
        line |= unknown if data.count(f'"id":"{line.get("id")}"'.encode()) <= 1 else {}
    (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    data, _ = exported(store.session(import_file(store, path).id), "pi" if is_v3 else "v4")
    for before, after in zip(lines, parsed(data), strict=True):
        if before.get("type") == "custom_message":  # it may stay a message
            assert (after["message"]["content"], after["mine"]) == (
                before["content"],
                before["mine"],
            )
        else:
            assert after == before


def test_v4_has_nothing_of_ours(store, again):
    session = store.session("s")
    session.set_thinking_level("low")
    session.create_lane("side")
    open_run(session)
    session.commit(lambda writer: writer.entry(provisioned("reply", REPLY)))
    session.commit(lambda w: w.note("held", w.operation.open_calls()[0], reason="approval"))
    session.steer("later")
    data, report = exported(session, "v4")
    assert [
        word for word in (b"_log", b"_settings", b'"perdure"', b"extension") if word in data
    ] == []
    assert [line["seq"] for line in parsed(data)[1:]] == [1, 2, 3, 4, 5, 6]
    assert report.notes == ["Approvals and other extension records are left out: 1."]
    assert again(session, "v4").reduction() == session.reduction()


def test_v4_gives_every_usage_a_cost_that_we_still_read_as_unknown(store, again):
    session = store.session("s")
    session.commit(lambda writer: writer.record("usage_record", cause="hook", usage={"input": 1}))
    _, record = parsed(exported(session, "v4")[0])
    assert (record["type"], record["usage"]["cost"], record["usage"]["cacheRead"]) == (
        "usage",
        {"total": 0},
        0,
    )
    assert again(session, "v4").stats() == session.stats()


def test_v4_copies_a_compactions_tail_unless_there_are_edits(store, again):
    session = store.session("s")
    _, kept = session.extend(["a", "b"])
    open_run(session)
    held = session.compact("so far", keep_from=kept.id)
    session.commit(lambda writer: writer.entry(to_plain(held)))
    data, report = exported(session, "v4")
    assert (b"firstKeptEntryId" in data, report.notes) == (False, [])
    assert texts(again(session, "v4").context()) == ["so far", "b", "go"]
    session.commit(lambda writer: writer.progress("operation_finished", outcome="completed"))
    session.hide(kept.id)
    assert "context edits" in exported(session, "v4")[1].notes[0]
    assert texts(again(session, "v4").context()) == ["so far", "go"]


def test_pi_gets_the_context_that_we_would_build(store, again):
    session = store.session("s")
    first = session.append("a")
    tail = {"retainedTail": [{"role": "user", "content": "copied"}], "tokensBefore": 1}
    session.commit(lambda w: w.entry({"type": "compaction", "id": "c", "summary": "one", **tail}))
    session.append({"role": "assistant", "content": [], "stopReason": "deferred", "deferred": {}})
    session.set_active_tools(["pay"])
    session.append("b")
    assert again(session, "pi").context() == session.context()
    session.compact("two", keep_from=first.id)
    assert texts(again(again(session, "pi"), "pi").context()) == ["two", "a", "b"]
    session.move(None)
    assert again(session, "pi").context() == []


def test_pi_says_what_it_cannot_hold(store):
    session = store.session("s")
    session.append(REPLY)
    session.create_lane("side")
    open_run(session)
    session.steer("later")
    notes = " ".join(exported(session, "pi")[1].notes)
    for lost in ("Open operations", "Queued messages", "other lanes", "Records", "Replies lack"):
        assert lost in notes


HOSTILE = (
    "\n# h\n<script>x</script> ![i](http://localhost/i) `` *e*\n````\n~~~\n\x1b[2J\r\ud83d\u202e"
)


def test_markdown_keeps_stored_text_inert(store):
    session = store.session(HOSTILE)
    call = {"type": "toolCall", "id": "c", "name": HOSTILE, "arguments": {"a": HOSTILE}}
    blocks = [{"type": "thinking", "thinking": HOSTILE}, call, {"type": HOSTILE}]
    session.append(HOSTILE, id=HOSTILE)
    session.append({"role": "assistant", "model": HOSTILE, "content": blocks})
    session.append({"role": HOSTILE, "content": [{"type": "image", "mimeType": HOSTILE}]})
    session.move(HOSTILE)
    session.append_custom(HOSTILE, HOSTILE)
    session.set_active_tools([HOSTILE])
    session.label(HOSTILE, HOSTILE)
    text = exported(session, "markdown")[0].decode()
    tokens = MarkdownIt().parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert not any("script" in child.content for child in inline if child.type == "text")
    assert [token.tag for token in tokens if token.type == "heading_open"] == [
        "h1",
        "h2",
        "h2",
        "h2",
        "h2",
        "h3",
        "h3",
    ]
    assert all(character == "\n" or character.isprintable() for character in text)


def test_markdown_reads_as_a_conversation(store):
    session = store.session("s")
    first, *_ = session.extend(["pay 7", REPLY, RESULT])
    session.create_lane("side", at=first.id).append("never mind")
    text = exported(session, "markdown")[0].decode()
    order = [
        "## User",
        "pay 7",
        "## Assistant",
        "Calls `pay`",
        '{"sum": 7}',
        "## Tool result `pay`",
        "paid",
        "## Another branch",
        "never mind",
    ]
    places = [text.index(each) for each in order]
    assert places == sorted(places)
    assert b"never mind" not in exported(session, "markdown", branch_only=True)[0]


@pytest.mark.parametrize("format", FORMATS)
def test_progress_and_the_twin(store, format):
    session, seen, out = store.session("s"), [], io.BytesIO()
    session.extend(["half \ud83d"] * 1500)
    report = asyncio.run(
        aexport_session(session, format, out, progress=lambda *at: seen.append(at))
    )
    assert (report.entries, seen) == (1500, [(0, 1500), (1000, 1500), (1500, 1500)])


def test_bad_calls_write_nothing(store):
    session, out = store.session("s"), io.BytesIO()
    with pytest.raises(perdure.NotFoundError, match="'s'"):
        export_session(session, "pi", out)
    session.append("hi")
    for arguments in [
        (session, "pdf", out),
        ("s", "pi", out),
        (session, "pi", io.StringIO()),
        (session, "pi", "out.jsonl"),
    ]:
        with pytest.raises(perdure.InvalidValueError):
            export_session(*arguments)
    assert out.getvalue() == b""


def test_a_full_disk_is_reported(store):
    class Full(io.BytesIO):
        def flush(self):
            raise OSError(28, "No space left on device")

    store.session("s").append("hi")
    with pytest.raises(perdure.StorageError, match="not complete: No space"):
        export_session(store.session("s"), "pi", Full())
