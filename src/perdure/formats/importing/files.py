"""Brings a session file into a store: whole or not at all, and only once."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO, TypeAlias

import msgspec

from perdure.errors import (
    ConflictError,
    InvalidValueError,
    NotFoundError,
    PerdureError,
    StorageError,
)
from perdure.formats.importing import source, v3, v4
from perdure.log import Moved, Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.fold import SESSIONS
from perdure.store import Store
from perdure.store.repair.damage import Gap, Item, Lookahead, Problem, Progress
from perdure.store.repair.framed import FramedLog
from perdure.store.repair.headers import session_header
from perdure.store.repair.mender import Mender
from perdure.waiting import twin

PathLike: TypeAlias = str | os.PathLike[str]


class ImportReport(msgspec.Struct, frozen=True):
    """`is_new` is false if the store had the session already, and nothing was written."""

    path: str
    id: str
    format: str  # v1, v2, v3, v4 or perdure
    is_new: bool
    entries: int
    messages: int
    problems: list[Problem]  # all that could not be used as it was, by line

    @property
    def is_damaged(self) -> bool:
        return any(problem.is_damage for problem in self.problems)


class Refusal(msgspec.Struct, frozen=True):
    path: str
    error: str


class FolderReport(msgspec.Struct, frozen=True):
    imported: list[ImportReport]
    refused: list[Refusal]
    skipped: list[Refusal]  # `.jsonl` files that are no sessions


def import_file(
    store: Store,
    path: PathLike,
    *,
    id: str | None = None,
    accept_edits: bool = False,
    guess_links: bool = False,
    progress: Progress | None = None,
) -> ImportReport:
    """Import a session of pi or of perdure, under `id` or its own. The file is only read.

    A damaged file is mended as `repair` mends a log, with the same two options. `progress` is
    given bytes. Raises ConflictError if the id holds something else.
    """
    where, problems = os.fspath(path), list[Problem]()
    with _opened(where) as (file, size):
        raws = Lookahead(source.raw_lines(file, size, progress))
        first = list(islice(filter(bytes.strip, raws.upcoming()), 3))
        format, has_header = source.format_of(first, where)
        if format == "perdure":
            found, items = _ours(raws, where, problems, accept_edits)
        else:
            found, items = _theirs(raws, format, has_header, problems)
        ahead = Lookahead(items)
        header = session_header(found, ahead, problems)
        if id is None:
            own_id = header.get("id")
            id = own_id if own_id and isinstance(own_id, str) else Path(where).stem
        mender = Mender(
            ahead,
            problems,
            is_ours=format == "perdure",
            has_lanes=format in ("perdure", "v4"),
            guess_links=guess_links,
        )
        is_new = _publish(store, id, header, mender.records(), where)
    problems.sort(key=lambda problem: problem.line)
    fold = mender.ledger.fold
    return ImportReport(where, id, format, is_new, fold.entry_count, fold.message_count, problems)


def import_folder(
    store: Store, path: PathLike, *, progress: Progress | None = None
) -> FolderReport:
    """Import each `.jsonl` file at any depth. One that is refused does not stop the others.

    `progress` is given a count of files.
    """
    if not os.path.isdir(path):
        raise NotFoundError(f"There is no folder {os.fspath(path)}.")
    report, files = FolderReport([], [], []), []

    def unlisted(error: OSError) -> None:
        report.refused.append(Refusal(error.filename, str(_failure(error.filename, error))))

    for folder, folders, names in os.walk(path, onerror=unlisted):
        folders[:] = [
            name
            for name in folders
            if os.path.realpath(os.path.join(folder, name)) != os.path.realpath(store.log.location)
        ]
        # Editors and macOS leave dot files.
        names = [name for name in names if name.lower().endswith(".jsonl") and name[0] != "."]
        files += [os.path.join(folder, name) for name in names]
    for done, file in enumerate(sorted(files), 1):
        try:
            report.imported.append(import_file(store, file))
        except StorageError:
            raise
        except PerdureError as error:
            is_other = getattr(error, "code", "") == "not_a_session"
            (report.skipped if is_other else report.refused).append(Refusal(file, str(error)))
        if progress:
            progress(done, len(files))
    return report


aimport_file = twin(import_file)
aimport_folder = twin(import_folder)


@contextmanager
def _opened(where: str) -> Iterator[tuple[BinaryIO, int | None]]:
    try:
        with open(where, "rb") as file:
            stat = os.fstat(file.fileno())
            yield file, stat.st_size if S_ISREG(stat.st_mode) else None
    except OSError as error:
        raise _failure(where, error) from error


def _failure(where: str, error: OSError) -> PerdureError:
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"There is no file {where}.")
    return InvalidValueError(f"Could not read {where}: {error.strerror}.", code="unreadable")


def _ours(
    raws: Iterable[bytes], where: str, problems: list[Problem], accept_edits: bool
) -> tuple[JsonObject | None, Iterator[Item]]:
    log = FramedLog(raws, where, problems, accept_edits=accept_edits, damaged_at=0)
    header = log.header()
    if header is not None and header.get("version") != 4:
        raise InvalidValueError(
            f"{where} is a log of perdure, but not of a session.", code="not_a_session"
        )
    return header, log.items()


def _theirs(
    raws: Iterable[bytes], format: str, has_header: bool, problems: list[Problem]
) -> tuple[JsonObject | None, Iterator[Item]]:
    items, header = source.items(raws, problems), None
    first = next(items)
    if has_header and not isinstance(first, Gap):
        header = first[1] if format == "v4" else v3.header_of(first[1])
    else:
        remedy = "A new one is made, and the session is named after the file"
        problems.append(Problem(1, "invalid_header", "The header is lost", remedy))
        if not isinstance(first, Gap) and "cwd" not in first[1]:
            items = chain([first], items)
    if format == "v4":
        return header, v4.numbered(items, problems)
    return header, v3.converted(items, int(format[1]), problems)


def _publish(
    store: Store, id: str, header: JsonObject, records: Iterator[Record], where: str
) -> bool:
    journal, has_begun = store.log.journal(SESSIONS, id), False

    def begun() -> Iterator[Record]:
        nonlocal has_begun
        has_begun = True
        yield from records

    if journal.read().position is None:
        with suppress(Moved):
            journal.create(header, begun())
            return True
    if has_begun:
        raise Moved(f"Session {id!r} was created by another process meanwhile. Try again.")
    if not _begins_with(journal.read(), header, records):
        raise ConflictError(
            f"Session {id!r} already exists, and does not hold what {where} holds. If the file "
            "has changed since it was imported, import it under another id."
        )
    return False


def _begins_with(view: SessionView, header: JsonObject, records: Iterable[Record]) -> bool:
    """The session may have gone on since it was imported."""
    stored = view.records()
    is_same = view.header.get("createdAt") == header["createdAt"]
    return is_same and all(record == next(stored, None) for record in records)
