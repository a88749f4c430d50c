"""For testing the file back end: a small kind of stream, and ways to write and read it."""

import multiprocessing
import os
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from xxhash import xxh32_intdigest

from perdure.errors import VersionError
from perdure.log import Fold, Kind, Summary
from perdure.log.files import FileLog


class Notes(Fold):
    count: int = 0
    digest: int = 0  # of every text in order, so equal folds mean equal histories
    tears: int = 0
    updated: int = 0
    status: str = "open"
    due_at: int | None = None

    def apply(self, record):
        if record["kind"] == "tear":
            self.tears += 1
        elif record["kind"] == "note":
            self.count += 1
            self.digest = xxh32_intdigest(ascii(record["text"]).encode(), self.digest)
            self.updated = record.get("at", self.updated)
            self.status = record.get("status", self.status)
            self.due_at = record.get("due", self.due_at)
        else:
            raise VersionError(f"A {record['kind']!r} record is unknown.")

    def copy(self):
        return self.__copy__()

    def summary(self, header):
        metadata, details = header.get("metadata", {}), {"count": self.count}
        return Summary(
            header["id"], self.status, header["createdAt"], self.updated, None, metadata, details
        )

    def due(self):
        return self.due_at

    def after_tear(self, now):
        return [{"kind": "tear"}]


NOTES = Kind("notes", Notes, lambda record: [record["text"][:40]] if "text" in record else [])


@pytest.fixture
def log(tmp_path):
    with closing(FileLog(tmp_path / "store")) as opened:
        yield opened


def add(log, *texts, id="a", lease=None, header=None, **fields):
    """Commit these notes together."""

    def decide(draft):
        for text in texts:
            draft.add({"kind": "note", "text": text, **fields})

    log.journal(NOTES, id).commit(decide, lease=lease, header=header)


def read(log, id="a"):
    return log.journal(NOTES, id).read()


def texts(log, id="a"):
    return [record["text"] for record in read(log, id).records() if "text" in record]


def reopened(log):
    """The same store as a new process sees it."""
    return FileLog(log.root)


def texts_afresh(log, id="a"):
    with closing(reopened(log)) as other:
        return texts(other, id)


def file_of(log, id="a"):
    return Path(log.stream(NOTES, id).where)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def in_child(function, *arguments, method="fork"):
    process = multiprocessing.get_context(method).Process(target=function, args=arguments)
    process.start()
    return process


def as_plain_user(check):
    """Run `check(log)` on a new store, in a child for whom permissions count even under root."""

    def child():
        if os.geteuid() == 0:
            os.setuid(65534)
        with TemporaryDirectory() as folder:
            check(FileLog(Path(folder, "store")))

    process = in_child(child)
    process.join()
    assert process.exitcode == 0


def make_read_only(folder):
    for path in [Path(folder), *Path(folder).rglob("*")]:
        path.chmod(0o500 if path.is_dir() else 0o400)
