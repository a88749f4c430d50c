"""Deletes finished runs, when asked to. A run goes together with its children and their agents."""

from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from functools import partial

from perdure.errors import DamagedError, InvalidValueError, StorageError, VersionError
from perdure.ids import now_ms
from perdure.log import Lease, Log, Moved, Query, Summary
from perdure.workflows.calls.timers import seconds_in
from perdure.workflows.fold import FINISHED, RUNS
from perdure.workflows.leases import with_lease
from perdure.workflows.schedules import is_recent_firing
from perdure.workflows.sessions import delete_linked


def checked_count(keep: int | None, name: str) -> int | None:
    if keep is not None and (type(keep) is not int or keep < 0):
        raise InvalidValueError(f"{name} must be a whole number from 0 up, not {keep!r}.")
    return keep


def prune(
    log: Log, keep: int | None, older_than: float | timedelta | None, dry_run: bool
) -> list[str]:
    if checked_count(keep, "keep") is None and older_than is None:
        raise InvalidValueError("Say what to prune: give keep, older_than or both.")
    if older_than is not None and not seconds_in(older_than, "older_than") and older_than:
        raise InvalidValueError(f"older_than must not be negative, but is {older_than!r}.")
    now = now_ms()
    latest = None if older_than is None else now - 1000 * seconds_in(older_than, "older_than")
    runs = log.summaries(RUNS, Query())
    children: dict[str | None, list[Summary]] = defaultdict(list)
    for run in runs:
        children[run.metadata.get("parent")].append(run)
    ids = {run.id for run in runs}
    # A prune that was cut off leaves children without their parent.
    strays = [run for id in children if id and id not in ids for run in children[id]]
    finished = [run for run in children[None] if run.status in FINISHED]
    finished.sort(key=lambda run: (run.details["since"], run.created, run.id), reverse=True)
    old = [run for run in finished[keep:] if latest is None or run.details["since"] <= latest]
    pruned: list[str] = []

    def remove(run: Summary) -> None:
        if dry_run or with_lease(log.journal(RUNS, run.id), partial(_delete, log, run)):
            pruned.append(run.id)
            for child in children[run.id]:
                remove(child)

    unfinished = {run.id for run in runs if run.status not in FINISHED}
    for run in reversed(old):
        # Its id is all that keeps its schedule, or a replay of its caller, from starting it again.
        if not is_recent_firing(run.id) and run.metadata.get("caller") not in unfinished:
            remove(run)
    for run in strays:
        if log.stream(RUNS, run.metadata["parent"]).stamp() is None:
            remove(run)
    for run in runs:
        if run.details.get("unreadable"):  # it may be one that had to go
            raise StorageError(f"{run.details['error']} The other runs were dealt with. Try again.")
    return pruned


def _delete(log: Log, run: Summary, lease: Lease | None) -> bool:
    """A parent goes before its children: a retry must never find them missing."""
    if lease is None:
        return False
    journal = log.journal(RUNS, run.id)
    with suppress(Moved, DamagedError, VersionError):
        stamp, view = journal.stream.stamp(), journal.read()
        if stamp and (view.fold.status, view.fold.since) == (run.status, run.details.get("since")):
            linked = [record for record in view.records() if record.get("linked")]
            journal.delete(stamp)
            prompt_ids = {record["id"] for record in linked}
            for id in {record["session"] for record in linked}:
                delete_linked(log, id, prompt_ids)
            return True
    return False
