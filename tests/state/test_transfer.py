import asyncio
import io
import json
import os

import pytest

from perdure import ConflictError, InvalidValueError, NotFoundError

DOCUMENT = {
    "jobs": [{"history": [{"é": "\ud800"}, 2]}, {"history": None}, {"history": []}],
    "sources": {"a": {"ref": "x", "length": 1}, "b": "text", "c": 3},
}
LAYOUT = {"histories": ["jobs/*/history"], "cold": ["sources/*"]}


def test_import_then_export_gives_an_equal_document(store, reopen, tmp_path):
    source, target = tmp_path / "in.json", tmp_path / "out.json"
    saved = b"\xef\xbb\xbf" + json.dumps(DOCUMENT, indent=2).replace("\n", "\r\n").encode()
    source.write_bytes(saved)
    store.import_state("s", source, **LAYOUT)
    reopen("s").export_to(target)
    assert json.loads(target.read_text("utf-8")) == reopen("s").read() == DOCUMENT
    assert asyncio.run(reopen("s").aexport()) == DOCUMENT
    assert source.read_bytes() == saved and target.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ConflictError, match="already"):
        store.import_state("s", {"other": 1})
    assert store.state("s").export() == DOCUMENT


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b'{"a": ',
        b"[1]",
        b'{"a": NaN}',
        b'{"jobs": [{"history": 1}]}',
        b'{"$receipts": [{"result": 1}]}',
        b'{"$receipts": [{"id": "a"}, {"id": "a"}]}',
        "{}".encode("utf-16"),
    ],
)
def test_a_failed_import_creates_nothing(folder, tmp_path, text):
    (tmp_path / "in.json").write_bytes(text)
    with pytest.raises(InvalidValueError):
        folder.import_state("s", tmp_path / "in.json", **LAYOUT)
    with pytest.raises(NotFoundError):
        folder.import_state("s", tmp_path / "absent.json")
    assert folder.states() == []


def test_a_hot_document_of_many_records_comes_back_in_order(store, reopen):
    rows = [{"i": i, "pad": "x" * 9000} for i in range(300)]
    document = {"first": 1, "outer": {"rows": [0, rows, 1], "text": "y" * 2**21}, "last": {}}
    store.import_state("s", document)
    assert json.dumps(reopen("s").export()) == json.dumps(document)


def test_receipts_travel_with_the_document(store, board):
    def note(draft, text):
        draft["jobs"]["a"]["history"].append(text)
        return draft["jobs"]["a"]["history"]

    board.execute("1", "one", note)
    board.execute("2", "two", note)
    copy = store.import_state("copy", board.export(receipts=True))
    assert copy.execute("1", "one", note) == ["one"] and copy.export() == board.export()
    with pytest.raises(ConflictError):
        copy.execute("2", "other", note)
    assert [r["id"] for r in board.export(version=1, receipts=True)["$receipts"]] == ["1"]


def test_another_programs_receipts_can_be_imported(store):
    commands = [
        {"commandId": "a", "fingerprint": '{"by": 1}', "result": "first"},
        {"id": "b", "command": {"by": 1}, "result": "second"},
        {"id": "c", "result": "third"},
    ]
    state = store.import_state("s", {"n": 1, "commands": commands}, receipts="commands")
    assert [state.execute(id, {"by": 1}, print) for id in "abc"] == ["first", "second", "third"]
    for id in "ab":
        with pytest.raises(ConflictError):
            state.execute(id, {"by": 2}, print)
    assert state.read() == {"n": 1}


def test_an_export_is_of_one_version_while_writers_go_on(store, reopen):
    state, other = store.state("s", {"n": 0, "log": []}, histories=["log"]), reopen("s")

    def enter(draft, _):
        draft["log"].append(draft["n"])
        draft["n"] += 1

    class Busy(io.BytesIO):
        def writelines(self, parts):
            for number, part in enumerate(parts):
                self.write(part)
                other.execute(f"later{number}", None, enter)
                other.prune()

    for id in "abc":
        state.execute(id, None, enter)
    expected = state.export(receipts=True)
    state.export_to(file := Busy(), receipts=True)
    assert json.loads(file.getvalue()) == expected and state.read()["n"] > 9


def test_an_export_goes_through_a_pipe_and_leaves_it_a_pipe(folder, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        folder.import_state("s", {"n": 1}).export_to(pipe)
        assert end.read() == b'{"n":1}' and pipe.is_fifo()
