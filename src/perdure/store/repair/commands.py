"""Check, plan and repair. They are one reading of a stream, and only the last one writes."""

from collections import deque
from typing import TYPE_CHECKING, Any

import msgspec

from perdure.errors import (
    BusyError,
    DamagedError,
    InvalidValueError,
    NotFoundError,
    StorageError,
    VersionError,
)
from perdure.log import Journal, Moved, Query, Summary, TakeLease, with_leases
from perdure.store.kinds import KINDS
from perdure.store.repair.damage import Problem, Progress, in_order
from perdure.store.repair.streams import Salvage
from perdure.waiting import twin

if TYPE_CHECKING:
    from perdure.store import Store


class StreamReport(msgspec.Struct, frozen=True):
    kind: str  # sessions, runs or state
    id: str
    where: str
    lines: int
    problems: list[Problem]
    is_repaired: bool = False

    @property
    def is_damaged(self) -> bool:
        """As it was found. A torn tail is among the problems, but is not damage."""
        return any(problem.is_damage for problem in self.problems)


class CheckReport(msgspec.Struct, frozen=True):
    streams: int
    lines: int
    findings: list[StreamReport]  # the streams that have problems

    @property
    def is_damaged(self) -> bool:
        return any(stream.is_damaged for stream in self.findings)


def check(
    store: "Store",
    id: str | None = None,
    *,
    kind: str | None = None,
    progress: Progress | None = None,
) -> CheckReport:
    """Read every byte of the store, or of the streams with this id. It changes no log.

    `progress` is given streams, or lines if there is an `id`.
    """
    if not store.log.exists():
        raise NotFoundError(f"There is no store at {store.log.location}.")
    if id is not None:
        reports = [_checked(journal, progress) for journal in _journals(store, id, kind)]
        findings = [report for report in reports if report.problems]
        return CheckReport(len(reports), sum(report.lines for report in reports), findings)
    listed = [
        (each, summary)
        for each in _kinds(kind)
        for summary in sorted(store.log.summaries(each, Query()), key=lambda found: found.id)
    ]
    findings, lines = [], 0
    for done, (each, summary) in enumerate(listed, 1):
        report = _checked_if_there(store.log.journal(each, summary.id), summary)
        lines += report.lines
        if report.problems:
            findings.append(report)
        if progress:
            progress(done, len(listed))
    return CheckReport(len(listed), lines, findings)


def plan_repair(
    store: "Store",
    id: str,
    *,
    kind: str | None = None,
    accept_edits: bool = False,
    guess_links: bool = False,
    progress: Progress | None = None,
) -> StreamReport:
    """What `repair` would do with the same arguments: each problem has its `remedy`."""
    journal = _journal(store, id, kind)
    salvage = Salvage(
        journal, accept_edits=accept_edits, guess_links=guess_links, progress=progress
    )
    return _read(journal, salvage)


def repair(
    store: "Store",
    id: str,
    *,
    kind: str | None = None,
    accept_edits: bool = False,
    guess_links: bool = False,
    progress: Progress | None = None,
) -> StreamReport:
    """Replace a damaged stream with all that can be saved of it, and keep the original.

    `accept_edits` keeps lines that were edited by hand. `guess_links` joins a lost entry to the
    one before it where nothing proves its parent. `progress` is given lines, in two passes.
    Raises BusyError while a live process drives the stream.
    """
    journal = _journal(store, id, kind)
    stream, stamp = journal.stream, journal.stream.stamp()
    options: Any = {"accept_edits": accept_edits, "guess_links": guess_links, "progress": progress}
    plan = _read(journal, planned := Salvage(journal, **options))
    if not (plan.is_damaged and stamp):
        return plan

    def replace(take: TakeLease) -> None:
        if not all(map(take, planned.leases)):
            raise BusyError(
                f"A live process is driving {stream.where}, which was left as it is. "
                "Stop it or wait for it to finish, then repair again."
            )
        salvage = Salvage(journal, **options)
        journal.replace(stamp, salvage.header, salvage.records, keep=True)

    with_leases(journal, replace)
    return msgspec.structs.replace(plan, is_repaired=True)


acheck = twin(check)
aplan_repair = twin(plan_repair)
arepair = twin(repair)


def _read(journal: Journal[Any], salvage: Salvage) -> StreamReport:
    deque(salvage.records, 0)
    return _report(journal, salvage.lines, in_order(salvage.problems))


def _report(journal: Journal[Any], lines: int, problems: list[Problem]) -> StreamReport:
    return StreamReport(journal.kind.name, journal.stream.id, journal.stream.where, lines, problems)


def _checked(journal: Journal[Any], progress: Progress | None = None) -> StreamReport:
    """A stream that cannot be read at all is one problem, and does not stop the check."""
    try:
        return _read(journal, Salvage(journal, progress=progress))
    except DamagedError as error:
        problem = Problem(error.line, error.code, str(error), "Repair leaves it as it is")
    except VersionError as error:
        problem = Problem(1, "unknown_format", str(error), "Repair leaves it as it is")
    except StorageError as error:
        problem = Problem(1, "unreadable", str(error), "Repair needs to read it")
    return _report(journal, 0, [problem])


def _checked_if_there(journal: Journal[Any], summary: Summary) -> StreamReport:
    """Others may delete or rewrite a stream while the store is being checked."""
    try:
        report = _checked(journal)
    except Moved:
        report = _checked(journal)
    if not report.problems or report.problems[0].code == "unreadable" or journal.stream.stamp():
        return report
    if summary.status != "damaged":
        return _report(journal, 0, [])
    remedy = "Its name does not give its id. Repair it by that id, or import the file"
    problem = Problem(1, "invalid_header", summary.details["error"], remedy)
    return StreamReport(journal.kind.name, summary.id, journal.log.location, 0, [problem])


def _kinds(name: str | None) -> list[Any]:
    if kinds := [kind for kind in KINDS if name in (None, kind.name)]:
        return kinds
    names = ", ".join(kind.name for kind in KINDS)
    raise InvalidValueError(f"kind must be one of {names}, not {name!r}.")


def _journals(store: "Store", id: str, kind: str | None) -> list[Journal[Any]]:
    journals = [store.log.journal(each, id) for each in _kinds(kind)]
    if found := [journal for journal in journals if journal.stream.stamp()]:
        return found
    raise NotFoundError(f"There is no session, run or state {id!r} in {store.log.location}.")


def _journal(store: "Store", id: str, kind: str | None) -> Journal[Any]:
    journal, *others = _journals(store, id, kind)
    if others:
        names = " and ".join(each.kind.name for each in (journal, *others))
        raise InvalidValueError(f"The id {id!r} is in use among {names}. Say which kind to repair.")
    return journal
