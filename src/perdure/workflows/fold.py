"""What a run's records add up to. docs/format-runs.md describes the records.

The fold holds no history: a replay streams that. It also asks for no order among records, since
any one of them may have been lost. Its collections are replaced and never changed, so that a copy
can share them.
"""

from collections.abc import Iterable
from typing import Any, Self

import msgspec

from perdure.errors import VersionError
from perdure.log import Fold, Kind, Record, Summary
from perdure.plain import JsonObject
from perdure.workflows.budget import Budget, Spent

FINISHED = ("completed", "failed", "aborted")
PARKED = ("waiting", "blocked")
STATUSES = ("queued", "running", "interrupted", *PARKED, *FINISHED)
STATES = ("started", "retrying", "unknown", "pending", "completed", "failed")

# These are met in another stream, so only looking there tells when.
REMOTE_NEEDS = ("child", "approval")
NEEDS_IN_SUMMARY = 20


def _without(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {other: value for other, value in mapping.items() if other != key}


class RunFold(Fold):
    status: str = "queued"
    reason: str | None = None
    status_seq: int = 0  # of the record that has the result or the error
    since: int = 0
    updated: int = 0
    started: int | None = None
    passive: bool = False  # a child or an import, which no worker should pick up
    crashes: int = 0  # since the last outcome
    retries: int = 0  # of the whole run
    steps: int = 0
    has_history: bool = False  # whether a replay has anything to read
    needs: list[JsonObject] = []
    unknown: dict[str, str] = {}  # the names of the steps that wait for a person, by place
    signals: dict[str, list[int]] = {}  # the records of those not yet taken, by name
    gaps: list[int] = []  # where records may be missing
    rewinds: list[tuple[int, int]] = []
    budget: Budget = Budget()
    spent: Spent = Spent()
    spending: dict[str, Spent] = {}  # the share of each unfinished call, by place

    def copy(self) -> Self:
        return self.__copy__()  # type: ignore[attr-defined, no-any-return]

    def apply(self, record: Record) -> None:
        kind = record["type"]
        self.updated = int(record.get("at", self.updated))
        if kind == "step":
            self.has_history = True
            self._step(record)
        elif kind == "status":
            self._status(record)
        elif kind == "signal":
            name = record["name"]
            self.signals = self.signals | {name: [*self.signals.get(name, ()), record["seq"]]}
        elif kind == "usage":
            self._usage(record["place"], Spent(record["tokens"], record["cost"]))
        elif kind == "budget":
            self.budget = msgspec.convert(record["budget"], Budget)
        elif kind == "rewind":
            self.rewinds = [*self.rewinds, (record["from"], record["seq"])]
        elif kind in ("torn", "lost"):
            self.gaps = [*self.gaps, record["seq"]]
        elif kind == "log":
            self.has_history = True
        else:
            raise VersionError(f"a run has no records of type {kind!r} in this version.")

    def _status(self, record: Record) -> None:
        if record["status"] not in STATUSES:
            raise VersionError(f"a run has no status {record['status']!r} in this version.")
        self.status, self.reason = record["status"], record.get("reason")
        self.retries += self.reason == "retry"
        self.status_seq, self.since = record["seq"], self.updated
        self.needs, self.crashes = record.get("needs", []), record.get("crashes", 0)
        self.passive = self.passive or record.get("passive", False)
        if self.status == "running" and self.started is None:
            self.started = self.updated
        if record.get("claim") or self.status in FINISHED:
            self.unknown = {}  # a replay finds them again

    def _step(self, record: Record) -> None:
        place, state = record["place"], record["state"]
        if state == "completed" or state == "failed":
            self.crashes = 0
            self.steps += record["kind"] in ("step", "child", "agent")
            if state == "completed" and place in self.spending:
                self.spending = _without(self.spending, place)
            if "signal" in record:
                name = record["name"]
                left = [seq for seq in self.signals.get(name, ()) if seq != record["signal"]]
                self.signals = self.signals | {name: left} if left else _without(self.signals, name)
        elif state not in STATES:
            raise VersionError(f"a step has no state {state!r} in this version.")
        if state == "unknown":
            self.unknown = self.unknown | {place: record["name"]}
        elif place in self.unknown:
            self.unknown = _without(self.unknown, place)

    def _usage(self, place: str, now: Spent) -> None:
        before, total = self.spending.get(place, Spent()), self.spent
        self.spent = Spent(
            total.tokens + now.tokens - before.tokens, total.cost + now.cost - before.cost
        )
        self.spending = self.spending | {place: now}

    def has(self, need: JsonObject) -> bool:
        """Whether this run's own records meet `need`."""
        if need["kind"] == "unknown":
            return need["place"] not in self.unknown
        return need["kind"] == "signal" and need["name"] in self.signals

    def due(self) -> int | None:
        if self.passive or self.status in FINISHED:
            return None
        if self.status not in PARKED:
            return self.since
        if any(need["kind"] in REMOTE_NEEDS or self.has(need) for need in self.needs):
            return self.updated
        return min((need["until"] for need in self.needs if "until" in need), default=None)

    def after_tear(self, now: int) -> list[Record]:
        # A driver commits its claim before any intent, so only a claimed run can have lost one.
        is_claimed = self.status in ("running", "waiting")
        return [{"type": "torn", "at": now}] if is_claimed else []

    def summary(self, header: JsonObject) -> Summary:
        names = ("workflow", "session", "parent", "caller")
        return Summary(
            header["id"],
            self.status,
            header["createdAt"],
            self.updated or header["createdAt"],
            metadata={name: header[name] for name in names if name in header},
            details={
                "reason": self.reason,
                "since": self.since,
                "steps": self.steps,
                "tokens": self.spent.tokens,
                "cost": self.spent.cost,
                "needs": self.needs[:NEEDS_IN_SUMMARY],
            },
        )


def _keys(record: Record) -> Iterable[str]:
    return (f"signal:{record['id']}",) if record["type"] == "signal" and "id" in record else ()


RUNS = Kind("runs", RunFold, _keys)
DRIVER = "driver"  # the name of the lease
