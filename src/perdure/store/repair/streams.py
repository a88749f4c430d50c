"""One stored stream of any kind, read to its end and given back as it should be stored."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from perdure.errors import DamagedError, InvalidValueError, PerdureError, VersionError
from perdure.ids import now_ms
from perdure.log import Journal, Kind, Record
from perdure.log.journal import MISSHAPEN
from perdure.session import keys
from perdure.session.fold import SESSIONS
from perdure.session.handle.base import lease_name
from perdure.state import turn
from perdure.store.repair.damage import Gap, Item, Lookahead, Problem, Progress
from perdure.store.repair.framed import FramedLog
from perdure.store.repair.headers import any_header, session_header
from perdure.store.repair.mender import Mender
from perdure.workflows.fold import DRIVER, RUNS

PROGRESS_LINES = 4096


class Salvage:
    """`problems`, `lines` and `leases` are whole once `records` has been consumed."""

    def __init__(
        self,
        journal: Journal[Any],
        *,
        accept_edits: bool = False,
        guess_links: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self._journal, self._mender = journal, None
        self.problems: list[Problem] = []
        stream = journal.stream
        self._log = FramedLog(
            _counted(stream.raw_lines(), progress) if progress else stream.raw_lines(),
            stream.where,
            self.problems,
            accept_edits=accept_edits,
            damaged_at=self._damaged_at(),
        )
        found, items = self._log.header(), Lookahead(self._log.items())
        if journal.kind is SESSIONS:
            self.header = session_header(found, items, self.problems)
            self._mender = Mender(
                items, self.problems, is_ours=True, guess_links=guess_links, original=self._original
            )
            self.records = self._mender.records()
        else:
            self.header = any_header(found, items, self.problems)
            self.records = _folded(items, journal.kind, self.problems)

    @property
    def lines(self) -> int:
        return self._log.line_count

    @property
    def leases(self) -> list[str]:
        """Those that a process would hold while it drives this stream."""
        if self._mender:
            return list(map(lease_name, self._mender.ledger.fold.lanes))
        return [DRIVER if self._journal.kind is RUNS else turn.LEASE]

    def _damaged_at(self) -> int | None:
        try:
            self._journal.stream.catch_up(None, lambda page: None)
        except DamagedError as error:
            return error.line
        except VersionError:
            return 1
        return None

    def _original(self, entry_id: str) -> Record | None:
        """A fork's entry, as the session that it was forked from has it."""
        with suppress(PerdureError):
            if parent := self.header.get("parentSessionId"):
                return self._journal.log.journal(SESSIONS, parent).read().find(keys.ID + entry_id)
        return None


def _folded(items: Iterable[Item], kind: Kind[Any], problems: list[Problem]) -> Iterator[Record]:
    """Records name each other by number, so each lost one leaves a `lost` record in its place."""
    fold, seq = kind.fold(), 0
    for item in items:
        if isinstance(item, Gap):
            lost: list[Record] = [{"type": "lost"} for _ in range(item.count)]
            stand_ins: list[Record] = fold.after_tear(now_ms()) if item.is_torn else lost
        elif (record := item[1]).get("seq") != seq + 1:
            detail = f"The line is not record {seq + 1}, and none can be added by hand"
            problems.append(Problem(item[0], "non_consecutive_seq", detail, "It is left out"))
            continue
        else:
            try:
                trial = fold.copy()
                trial.apply(record)
                tuple(kind.keys(record))
            except VersionError as error:
                raise VersionError(f"Line {item[0]}: {error} Upgrade perdure.") from None
            except MISSHAPEN as error:
                detail = f"The record does not fit those before it: {error}"
                problems.append(Problem(item[0], "invalid_record", detail, "It is given up"))
                stand_ins = [{"type": "lost"}]
            else:
                fold, seq = trial, seq + 1
                yield record
                continue
        for stand_in in stand_ins:
            stand_in["seq"] = seq = seq + 1
            try:
                fold.apply(stand_in)
            except TypeError as error:
                detail = f"An edit before record {seq} gave a field the wrong type"
                raise InvalidValueError(f"{detail}. Correct it, or do not accept it.") from error
            yield stand_in


def _counted(raws: Iterable[bytes], progress: Progress) -> Iterator[bytes]:
    count = 0
    for count, raw in enumerate(raws, 1):
        if not count % PROGRESS_LINES:
            progress(count, None)
        yield raw
    progress(count, count)
