"""Brings a session file into a store: whole or not at all, and only once."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, TypeAlias

import msgspec

from perdure.errors import (
    ConflictError,
    DamagedError,
    InvalidValueError,
    NotFoundError,
    PerdureError,
    StorageError,
)
from perdure.formats.importing import runs, source, v3, v4
from perdure.formats.importing.snapshots import Snapshots
from perdure.log import Journal, Moved, Record
from perdure.plain import JsonObject
from perdure.session.fold import SESSIONS
from perdure.store import Store
from perdure.store.repair.damage import WINDOW, Gap, Item, Lookahead, Problem, Progress, in_order
from perdure.store.repair.framed import FramedLog
from perdure.store.repair.headers import session_header
from perdure.store.repair.mender import Mender
from perdure.waiting import twin
from perdure.workflows.fold import RUNS

PathLike: TypeAlias = str | os.PathLike[str]

_IF_CHANGED = (
    "If the file has grown or changed since it was imported, import it under another id "
    "(`perdure import FILE --id NEW`), or delete the session and import it again."
)


class ImportedRun(msgspec.Struct, frozen=True):
    id: str
    status: str
    is_new: bool


class ImportReport(msgspec.Struct, frozen=True):
    """`is_new` is false if the store had the session already, and nothing was written."""

    path: str
    id: str
    format: str  # v1, v2, v3, v4 or perdure
    is_new: bool
    entries: int
    messages: int
    runs: list[ImportedRun]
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
        rest = source.raw_lines(file, size, progress)
        start = list(islice(rest, WINDOW))
        format, has_header = source.format_of(start, where)
        raws = chain(start, rest)
        if format == "perdure":
            found, items = _ours(raws, where, problems, accept_edits)
        else:
            found, items = _theirs(raws, format, has_header, problems)
        snapshots = Snapshots(where, problems)
        ahead = Lookahead(snapshots.watch(items))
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
        is_new = _publish(store.log.journal(SESSIONS, id), header, mender.records(), _IF_CHANGED)
    found_runs = list(_import_runs(store, snapshots, id, problems))
    counts = mender.ledger.fold.entry_count, mender.ledger.fold.message_count
    return ImportReport(where, id, format, is_new, *counts, found_runs, in_order(problems))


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
        if {"sessions", "locks"} <= set(folders):  # a store, whose other logs are not current
            is_target = os.path.realpath(folder) == os.path.realpath(store.log.location)
            folders[:] = [] if is_target else ["sessions"]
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
        with open(where, "rb", buffering=source.PAGE_BYTES) as file:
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
    if has_header:
        found = next(item[1] for item in items if not isinstance(item, Gap) and item[1])
        header = found if format == "v4" else v3.header_of(found)
    else:
        first = next(items)
        remedy = "A new one is made, and the session is named after the file"
        problems[:] = [Problem(1, "invalid_header", "The header is lost", remedy)]
        if not isinstance(first, Gap) and "cwd" not in first[1]:
            items = chain([first], items)
    if format == "v4":
        return header, v4.numbered(items, problems)
    return header, v3.converted(items, int(format[1]), problems)


def _import_runs(
    store: Store, snapshots: Snapshots, session_id: str, problems: list[Problem]
) -> Iterator[ImportedRun]:
    """They follow the session, so importing again completes an import that was killed."""
    for line, snapshot in snapshots.found():
        journal, header = (
            store.log.journal(RUNS, snapshot["runId"]),
            runs.header_of(snapshot, session_id),
        )
        try:
            is_new = _publish(journal, header, runs.records_of(snapshot, line, problems))
        except (ConflictError, DamagedError, InvalidValueError) as error:
            problems.append(Problem(line, "skipped_run", str(error), "It is skipped", False))
        else:
            yield ImportedRun(snapshot["runId"], journal.read().fold.status, is_new)


def _publish(
    journal: Journal[Any], header: JsonObject, records: Iterator[Record], advice: str = ""
) -> bool:
    """Create the stream. If it is there, it must begin with these records, and may have gone on."""
    has_begun = False

    def begun() -> Iterator[Record]:
        nonlocal has_begun
        has_begun = True
        yield from records

    if journal.read().position is None:
        try:
            journal.create(header, begun())
            return True
        except Moved:
            if has_begun:  # the records are spent, and cannot be compared
                raise
    view = journal.read()
    stored = view.records()
    if any(view.header.get(name) != header.get(name) for name in ("createdAt", "session")) or any(
        record | {"seq": seq} != next(stored, None) for seq, record in enumerate(records, 1)
    ):
        message = f"{journal.stream.where} already exists, and holds something else. {advice}"
        raise ConflictError(message.strip())
    return False
