"""What the file back end makes of files that were cut, holed, edited or saved by other programs."""

import json
import random
import shutil
from codecs import BOM_UTF8
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.errors import DamagedError, PerdureError, VersionError
from perdure.log import Query, lines
from perdure.log.files import FileLog
from tests.support import folder as kit
from tests.support.folder import NOTES, add, file_of, files_in, read, reopened, texts, texts_afresh

log = kit.log

COMMITS = [["a", "b"], ["c"], ["d", "é\u2028", "f"], ["g"], ["h", "i", "j"]]
ALL = [text for commit in COMMITS for text in commit]


def write(log, commits=COMMITS):
    """The file, and its size after each commit."""
    ends = []
    for commit in commits:
        add(log, *commit)
        ends.append(file_of(log).stat().st_size)
    return file_of(log), ends


def edit(path, change):
    found = path.read_bytes().splitlines(keepends=True)
    change(found)
    path.write_bytes(b"".join(found))


def damage_of(log):
    """The line and code that reading and writing both report, leaving the bytes alone."""
    before, reports = file_of(log).read_bytes(), set()
    for use in (texts, lambda other: add(other, "more")):
        with pytest.raises(DamagedError) as raised:
            use(reopened(log))
        assert str(file_of(log)) in str(raised.value)
        reports.add((raised.value.line, raised.value.code))
    assert file_of(log).read_bytes() == before
    (report,) = reports
    return report


def test_a_log_cut_at_any_byte_keeps_its_whole_commits_and_goes_on(log):
    path, ends = write(log)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        kept = sum(end - 1 <= size for end in ends)  # a commit needs no last newline
        if not kept:
            assert damage_of(log)[1] in ("invalid_header", "invalid_json", "incomplete_commit")
            continue
        expected = [text for commit in COMMITS[:kept] for text in commit]
        tail = whole[ends[kept - 1] : size]
        with closing(reopened(log)) as other:
            assert texts(other) == expected
            assert path.read_bytes() == whole[:size]
            add(other, "next")
            assert read(other).fold.tears == bool(tail)
        assert texts_afresh(log) == [*expected, "next"]
        assert [file.read_bytes() for file in files_in(log.path("aside"))] == [tail] * bool(tail)
        shutil.rmtree(log.path("aside"), ignore_errors=True)


@pytest.mark.parametrize("width", [1, 64, 1000])
def test_a_hole_anywhere_in_the_last_commit_is_a_tear(log, width):
    path, ends = write(log)
    whole = path.read_bytes()
    for start in range(ends[-2], len(whole) - 1):
        path.write_bytes(whole[:start] + bytes(width) + whole[start + width :])
        assert texts_afresh(log) == ALL[:-3]


def test_a_block_of_garbage_in_the_last_commit_is_a_tear(log):
    path, ends = write(log, [["a"], ["x" * 900, "y" * 900]])
    whole, chance = path.read_bytes(), random.Random(1)
    for start in range(ends[0], len(whole) - 1, 3):
        path.write_bytes(whole[:start] + chance.randbytes(512) + whole[start + 512 :])
        assert texts_afresh(log) == ["a"]


@pytest.mark.parametrize("commits", [COMMITS, COMMITS[:1], []])
@pytest.mark.parametrize("has_newline", [True, False])
@pytest.mark.parametrize("tail", [bytes(5000), b"}", b"\xff\xfe\n\x01{", b'{"kind":"no'], ids=len)
def test_junk_after_the_last_commit_is_set_aside(log, commits, has_newline, tail):
    write(log, commits) if commits else log.journal(NOTES, "a").create({}, [])
    path, expected = file_of(log), texts(log)
    path.write_bytes(path.read_bytes()[: None if has_newline else -1] + tail)
    add(reopened(log), "next")
    assert texts_afresh(log) == [*expected, "next"]
    assert [file.read_bytes() for file in files_in(log.path("aside"))] == [tail]
    assert all(json.loads(line) for line in path.read_bytes().split(b"\n")[:-1])


def test_a_changed_byte_before_the_last_commit_is_reported_with_its_line(log):
    path, ends = write(log)
    whole = path.read_bytes()
    for offset in range(whole.index(b"\n") + 1, ends[-2] - 1):
        for byte in (b"\0", b"~"):
            path.write_bytes(whole[:offset] + byte + whole[offset + 1 :])
            with pytest.raises(DamagedError) as raised:
                texts_afresh(log)
            assert raised.value.line == whole.count(b"\n", 0, offset) + 1


def replace_in(number, old, new):
    return lambda found: found.__setitem__(number - 1, found[number - 1].replace(old, new, 1))


def swap(number):
    return lambda found: found.insert(number - 1, found.pop(number))


EDITS = {
    "header edited": (replace_in(1, b'"a"', b'"b"'), 1, "checksum_mismatch"),
    "text edited": (replace_in(4, b'"c"', b'"C"'), 4, "checksum_mismatch"),
    "last line edited": (replace_in(11, b'"j"', b'"J"'), 11, "checksum_mismatch"),
    "last commit edited": (replace_in(9, b'"h"', b'"H"'), 9, "checksum_mismatch"),
    "last line broken": (replace_in(11, b'"j"', b'"j'), 11, "invalid_json"),
    "last line in Latin-1": (replace_in(11, b'"j"', b'"\xe9"'), 11, "invalid_json"),
    "lines joined": (replace_in(8, b"\n", b""), 8, "invalid_json"),
    "header deleted": (lambda found: found.pop(0), 1, "invalid_header"),
    "commit deleted": (lambda found: found.pop(3), 4, "non_consecutive_seq"),
    "end of a commit deleted": (lambda found: found.pop(6), 7, "non_consecutive_seq"),
    "line of the last commit deleted": (lambda found: found.pop(9), 10, "non_consecutive_seq"),
    "lines swapped": (swap(5), 5, "non_consecutive_seq"),
    "last lines swapped": (swap(10), 10, "non_consecutive_seq"),
    "line doubled": (lambda found: found.insert(4, found[3]), 5, "non_consecutive_seq"),
    "last line doubled": (lambda found: found.append(found[-1]), 12, "non_consecutive_seq"),
    "old line added": (lambda found: found.append(found[4]), 12, "non_consecutive_seq"),
    "record added": (lambda found: found.append(b'{"seq":11}\n'), 12, "checksum_mismatch"),
    "words added": (lambda found: found.insert(4, b"<<<<<<< HEAD\n"), 5, "invalid_json"),
}


@pytest.mark.parametrize("blank_lines", [0, 2])
@pytest.mark.parametrize("case", EDITS)
def test_an_edit_is_reported_with_the_line_that_an_editor_shows(log, case, blank_lines):
    change, line, code = EDITS[case]
    path, _ = write(log)
    edit(path, change)
    if line > 1:
        edit(path, lambda found: found.insert(1, b"\n" * blank_lines))
        line += blank_lines
    assert damage_of(log) == (line, code)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (replace_in(151, b"note 150", b"nota 150"), "checksum_mismatch"),
        (swap(151), "non_consecutive_seq"),
    ],
)
def test_an_edit_behind_a_checkpoint_is_reported_when_the_line_is_read(log, change, code):
    path, _ = write(log, [[f"note {n}" for n in range(1, 300)]])
    edit(path, change)
    view = read(reopened(log))
    for use in (view.records, lambda: view.pages(view.seq, backwards=True)):
        with pytest.raises(DamagedError) as raised:
            list(use())
        assert (raised.value.line, raised.value.code) == (151, code)
    with pytest.raises(DamagedError):
        view.find("note 150")


SAVED = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: BOM_UTF8 + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n \n"),
    "no last newline": lambda data: data[:-1],
    "trailing spaces": lambda data: data.replace(b"\n", b" " * 40 + b"\n"),
    "all at once": lambda data: BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n").rstrip(),
}


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("way", SAVED)
def test_a_log_as_editors_save_it_reads_the_same_and_goes_on(log, way, is_open):
    many = [f"note {n} " + "x" * (n * 37 % 300) for n in range(300)]
    path, _ = write(log, [many, *COMMITS])
    path.write_bytes(SAVED[way](path.read_bytes()))
    other = log if is_open else reopened(log)
    for expected in ([*many, *ALL], [*many, *ALL, "next"]):
        view = read(other)
        assert texts(other) == texts_afresh(log) == expected
        assert [view.find(text[:40])["text"] for text in expected] == expected
        pages = list(view.pages(view.seq, backwards=True))[::-1]
        assert [lines.unpack(line)["text"] for page in pages for line in page] == expected
        assert view.fold.tears == 0
        add(other, "next")


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.encode("utf-16-le"), "UTF-16"),
        (lambda text: text.encode("utf-16-be"), "UTF-16"),
        (lambda text: text.replace("\n", "\r").encode(), "CR line ends"),
        (lambda text: b"", "empty"),
        (lambda text: b"\n\n", "empty"),
        (lambda text: b"name,age\n", "not the header"),
        (lambda text: b"[" * 100_000, "not the header"),
    ],
)
def test_a_file_that_cannot_be_a_log_is_refused_with_the_cause(log, save, cause):
    path, _ = write(log)
    path.write_bytes(save(path.read_text()))
    assert damage_of(log) == (1, "invalid_header")
    with pytest.raises(DamagedError, match=cause):
        texts(log)


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda data: b'{"type":"session","version":3}\n{"type":"mess', "perdure import"),
        (lambda data: data.replace(b'"format":1', b'"format":200'), "Upgrade"),
        (lambda data: data + lines.pack({"kind": "new", "seq": 11}, 11, 11, True), "line 12"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_untouched(log, change, advice):
    path, _ = write(log)
    path.write_bytes(data := change(path.read_bytes()))
    for other in (log, reopened(log)):
        with pytest.raises(VersionError, match=advice):
            add(other, "more")
    assert path.read_bytes() == data


def test_a_record_may_hold_what_looks_like_a_frame(log):
    inner = json.loads(lines.pack({"a": 1}, 7, 7, True))
    add(log, "a")
    add(log, "b", inner=inner)
    add(log, "c", inner=inner)
    assert [read(reopened(log)).record(seq)["text"] for seq in (3, 2, 1)] == ["c", "b", "a"]


def test_a_copy_under_another_name_is_a_stream_of_its_own(log):
    path, _ = write(log)
    shutil.copy(path, path.with_name("b.jsonl"))
    add(log, "only in b", id="b")
    assert (texts_afresh(log), texts_afresh(log, "b")) == (ALL, [*ALL, "only in b"])
    assert read(reopened(log), "b").header["id"] == "b"
    assert {each.id for each in reopened(log).summaries(NOTES, Query())} == {"a", "b"}


def test_random_edits_never_give_wrong_records_or_a_traceback(log):
    path, _ = write(log)
    whole = path.read_bytes()
    pieces = st.sampled_from([b"", b"\n", b"\0", b"\r", b'"}', whole[-40:], whole[:150], BOM_UTF8])
    splice = st.tuples(st.integers(0, len(whole)), st.integers(0, 200), pieces | st.binary())

    @given(st.lists(splice, min_size=1, max_size=3))
    def check(splices):
        data = whole
        for start, length, piece in splices:
            data = data[:start] + piece + data[start + length :]
        path.write_bytes(data)
        with closing(FileLog(log.root)) as other:
            try:
                found = texts(other)
            except PerdureError:
                assert path.read_bytes() == data
                return
            assert found in [ALL[:count] for count in (2, 3, 6, 7, 10)]
            add(other, "next")
        assert texts_afresh(log) == [*found, "next"]

    check()


@pytest.mark.parametrize("seed", range(5))
def test_any_line_is_found_among_lines_of_very_different_sizes(log, seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 0, 0, 50, 900, 5000, 70_000]) for _ in range(300)]
    add(log, *("x" * size for size in sizes))
    for seq in chance.sample(range(1, 301), 300):
        assert len(read(reopened(log) if seq % 2 else log).record(seq)["text"]) == sizes[seq - 1]
