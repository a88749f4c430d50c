"""A part of a run's records as rows on one axis of time: a row for each attempt at a step."""

from dataclasses import dataclass
from itertools import islice

from perdure.log import Record, View
from perdure.workflows.control.trace import RunEvent, events_in
from perdure.workflows.fold import RunFold

_OPEN = ("started", "unknown")


@dataclass(slots=True)
class Row:
    first: int  # the number of its first record
    seq: int  # and of its last
    type: str
    text: str
    began: int
    ended: int
    step: Record  # all that its records say of this attempt; empty if it is no step
    state: str = ""


def rows_of(view: View[RunFold], first: int, last: int, *, is_dead: bool) -> list[Row]:
    """`is_dead` says that the run's process died after record `last`."""
    events, rows = _events(view, first, last), []
    unfinished: dict[str, Row] = {}
    if is_dead:
        at = view.fold.updated
        events.append(
            RunEvent(last, at, "crash", "the process died, and nothing has resumed it", {})
        )
    for event in events:
        record = event.record
        if event.type == "crash":
            for place in [p for p, row in unfinished.items() if row.step["kind"] == "step"]:
                unfinished.pop(place).state = "cut off"
        if event.type != "step":
            rows.append(Row(event.seq, event.seq, event.type, event.text, event.at, event.at, {}))
            continue
        row = unfinished.pop(record["place"], None)
        if row is None or record["state"] == "started" or row.state == "unknown":
            began = record.get("began", event.at)
            rows.append(row := Row(event.seq, event.seq, "step", event.text, began, event.at, {}))
        row.seq, row.text, row.ended, row.state = event.seq, event.text, event.at, record["state"]
        row.step |= record
        if row.state in _OPEN:
            unfinished[record["place"]] = row
    for row in unfinished.values():
        row.ended = events[-1].at
    return rows


def _events(view: View[RunFold], first: int, last: int) -> list[RunEvent]:
    records = list(islice(view.records(first), last - first + 1))
    change = next((record for record in records if record["type"] == "status"), None)
    if first > 1 and change:
        # Whether a process died depends on the status before, which may be pages away.
        at, status = view.record(first - 1).get("at", 0), change.get("after", "running")
        records.insert(0, {"type": "status", "seq": first - 1, "at": at, "status": status})
    return [event for event in events_in(records) if event.seq >= first]
