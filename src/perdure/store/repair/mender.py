"""Makes a valid session of what is left of one. Check, repair and import all go through here."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from perdure.errors import InvalidValueError, VersionError
from perdure.log import Record
from perdure.session import keys
from perdure.session.shapes import ENTRIES, FACTS, RECORDS, check_shape
from perdure.store.repair.damage import Gap, Item, Lookahead, Problem
from perdure.store.repair.losses import Losses
from perdure.store.repair.mended import Mended, is_well_formed, named_entry
from perdure.store.repair.placeholders import lost_intent

_TYPES: dict[str, Any] = {"entry": ENTRIES, "record": RECORDS, "fact": FACTS, "lane": ("",)}


class Mender:
    """`has_lanes` is false for formats whose entries name any parent, with no line for a move."""

    def __init__(
        self,
        items: Lookahead[Item],
        problems: list[Problem],
        *,
        is_ours: bool,
        has_lanes: bool = True,
        guess_links: bool = False,
        original: Callable[[str], Record | None] = lambda id: None,
    ) -> None:
        self._items, self._out = items, Mended(items, problems)
        self.ledger = self._out.ledger
        self._losses = Losses(self._out, has_lanes, guess_links, original)
        self._is_ours, self._has_lanes = is_ours, has_lanes
        self._gap_seq: int | None = None  # of the line before the last gap

    def records(self) -> Iterator[Record]:
        add, out = self.ledger.add, self._out
        with closing(self.ledger):
            for item in self._items:
                if isinstance(item, Gap):
                    out.line = item.line
                    self._lose(item)
                elif out.shaken:
                    out.line = item[0]
                    self._mend(item[1])
                else:
                    try:
                        add(item[1])
                    except (InvalidValueError, VersionError):
                        out.line = item[0]
                        self._mend(item[1])
                    else:
                        yield item[1]
                        continue
                yield from out.take()
            self._finish()
            yield from out.take()

    def _mend(self, line: Record) -> None:
        try:
            check_shape(line)
            if line["kind"] == "record" and line["type"] == "operation_started":
                self._close_shaken(line["lane"])
            for _ in range(4):  # at worst it lacks its lane, its operation and an entry
                try:
                    return self._out.add(line)
                except InvalidValueError as error:
                    if not self._make_way(line, error):
                        raise
            self._out.add(line)
        except VersionError as error:
            if self._is_ours:
                raise VersionError(f"Line {self._out.line}: {error} Upgrade perdure.") from None
            self._give_up(line, ValueError(error))
        except InvalidValueError as error:
            if self._is_ours and _is_unknown(line):
                detail = f"Line {self._out.line} is of a kind that this perdure does not know."
                raise VersionError(f"{detail} Upgrade perdure.") from None
            self._give_up(line, error)

    def _make_way(self, line: Record, error: InvalidValueError) -> bool:
        """Write what must have come before this line. False if nothing can make it fit."""
        code, lane, named = error.code, line.get("lane"), named_entry(line)
        if code == "duplicate_id":
            return False
        if named is not None and self._out.is_missing(named):
            loss = self._losses.holding(named)
            if loss is None and not self._has_lanes and line["kind"] == "entry":
                line["parentId"], remedy = self._losses.unproven(self._out.previous())
                self._out.report(
                    "references_missing_parent", f"There is no entry {named!r}", remedy
                )
            elif loss is None and line["kind"] == "fact":
                return False
            else:
                self._losses.stand_in(
                    named, loss, line, is_in_place=line["kind"] in ("entry", "record")
                )
        elif code in ("references_missing_lane", "does_not_chain_to_lane_leaf"):
            self._out.add({"kind": "lane", "lane": lane, "leafId": named})
            if self._has_lanes:
                place = "the start" if named is None else repr(named)
                self._follow_on(error, f"The lane is put at {place}, where this line found it")
        elif code == "unknown_operation" and not self.ledger.find(keys.ID + line["runId"]):
            self._restart(line)
            self._follow_on(error, "Its start is written again")
        elif code == "non_consecutive_attempt" and line["attempt"] != 1:
            operations = self.ledger.fold.lanes[line["lane"]].operations
            step = next(each.step for each in operations if each.id == line["runId"])
            line["attempt"] = step.attempt + 1 if step and step.kind == line["step"] else 1
            self._follow_on(error, f"It becomes attempt {line['attempt']}")
        else:
            return False
        return True

    def _give_up(self, line: Record, error: ValueError) -> None:
        is_follow_on = self._gap_seq is not None and line.get("kind") in ("record", "fact")
        is_follow_on = is_follow_on and is_well_formed(line)
        is_usage = line.get("type") == "usage"
        remedy = "Its usage is left out of the totals" if is_usage else "The line is given up"
        self._out.problems.append(Problem.of(self._out.line, error, remedy, not is_follow_on))
        self._lose(Gap.of_record(self._out.line, line))

    def _restart(self, line: Record) -> None:
        lane, id = line["lane"], line["runId"]
        intent = lost_intent(line, self.ledger, self._gap_seq or 0)
        self._close_shaken(lane)
        leaf = self.ledger.fold.lanes[lane].leaf
        self._out.record(
            "operation_started", lane, id=id, sourceLeafId=leaf, intent=intent, lost=True
        )
        self._out.shaken.add(id)

    def _close_shaken(self, name: str) -> None:
        """An operation that lost its last record would otherwise be resumed some day."""
        lane = self.ledger.fold.lanes.get(name)
        for each in lane.operations if lane else ():
            if each.id in self._out.shaken:
                self._out.record("operation_finished", name, runId=each.id, outcome="interrupted")
                detail = f"Operation {each.id!r} has no end, and another begins"
                self._out.report(
                    "unfinished", detail, "It is closed as interrupted", is_damage=False
                )

    def _lose(self, gap: Gap) -> None:
        fold = self.ledger.fold
        if gap.is_torn:
            for record in fold.after_tear(fold.updated):
                self._out.add(record)
            return
        self._gap_seq = fold.seq
        self._out.shaken.update(each.id for each in fold.open_operations().values())
        self._losses.note(gap)

    def _finish(self) -> None:
        self._losses.finish()
        for name, operation in self.ledger.fold.open_operations().items():
            if operation.id in self._out.shaken:
                self._out.record(
                    "extension", name, runId=operation.id, name="torn", data={"lost": True}
                )
                detail = f"Operation {operation.id!r} is open, and may have lost a record"
                remedy = "A call that it may have started counts as unknown"
                self._out.report("unknown_outcome", detail, remedy, is_damage=False)

    def _follow_on(self, error: InvalidValueError, remedy: str) -> None:
        self._out.problems.append(Problem.of(self._out.line, error, remedy, self._gap_seq is None))


def _is_unknown(line: Record) -> bool:
    kind, name = line.get("kind"), line.get("type") or line.get("fact") or ""
    return type(kind) is str and type(name) is str and name not in _TYPES.get(kind, ())
