"""Makes a valid session of what is left of one. Check, repair and import all go through here.

Nothing is guessed. A lost entry is known by the lines that name it, and its parent by its lane,
or by what can still be read of its line.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

import msgspec

from perdure.errors import InvalidValueError, VersionError
from perdure.log import Record
from perdure.session import keys
from perdure.session.ledger import Ledger
from perdure.session.shapes import ENTRIES, FACTS, RECORDS, check_shape
from perdure.store.repair.damage import WINDOW, Gap, Item, Lookahead, Problem
from perdure.store.repair.placeholders import copy_of, lost_intent, placeholder

_TYPES: dict[str, Any] = {"entry": ENTRIES, "record": RECORDS, "fact": FACTS, "lane": ("",)}


class Loss(msgspec.Struct):
    """A gap that may have held an entry, and where each lane stood at it."""

    gap: Gap
    leaves: dict[str, str | None]
    unsure: set[str]  # lanes that another lost line may have moved
    previous: str | None  # the entry on the line before


class Mender:
    """`has_lanes` is false for formats whose entries name any parent, with no line for a move."""

    def __init__(
        self,
        items: Iterable[Item],
        problems: list[Problem],
        *,
        is_ours: bool,
        has_lanes: bool = True,
        guess_links: bool = False,
        original: Callable[[str], Record | None] = lambda id: None,
    ) -> None:
        self.ledger = Ledger()
        self._items, self._problems = Lookahead(items), problems
        self._is_ours, self._has_lanes, self._guess_links = is_ours, has_lanes, guess_links
        self._original = original
        self._out: list[Record] = []
        self._line = 0
        self._gap_seq: int | None = None  # of the line before the last gap
        self._losses: list[Loss] = []  # those that nothing has explained yet
        self._shaken: set[str] = set()  # operations that may have lost a record

    def records(self) -> Iterator[Record]:
        add = self.ledger.add
        with closing(self.ledger):
            for item in self._items:
                if isinstance(item, Gap):
                    self._line = item.line
                    self._lose(item)
                elif self._shaken:
                    self._line = item[0]
                    self._mend(item[1])
                else:
                    try:
                        add(item[1])
                    except (InvalidValueError, VersionError):
                        self._line = item[0]
                        self._mend(item[1])
                    else:
                        yield item[1]
                        continue
                yield from self._out
                self._out.clear()
            self._finish()
            yield from self._out

    # Lines that do not fit

    def _mend(self, line: Record) -> None:
        try:
            check_shape(line)
            if line["kind"] == "record" and line["type"] == "operation_started":
                self._close_shaken(line["lane"])
            for _ in range(4):  # at worst it lacks its lane, its operation and an entry
                try:
                    return self._add(line)
                except InvalidValueError as error:
                    if not self._make_way(line, error):
                        raise
            self._add(line)
        except VersionError as error:
            if self._is_ours:
                raise VersionError(f"Line {self._line}: {error} Upgrade perdure.") from None
            self._give_up(line, ValueError(error))
        except InvalidValueError as error:
            if self._is_ours and _is_unknown(line):
                detail = f"Line {self._line} is of a kind that this perdure does not know."
                raise VersionError(f"{detail} Upgrade perdure.") from None
            self._give_up(line, error)

    def _make_way(self, line: Record, error: InvalidValueError) -> bool:
        """Write what must have come before this line. False if nothing can make it fit."""
        code, lane, named = error.code, line.get("lane"), _named_entry(line)
        if code == "duplicate_id":
            return False
        if named is not None and self._is_missing(named):
            loss = self._loss_of(named)
            if loss is None and not self._has_lanes and line["kind"] == "entry":
                line["parentId"], remedy = self._unproven(self._previous())
                self._report("references_missing_parent", f"There is no entry {named!r}", remedy)
            elif loss is None and line["kind"] == "fact":
                return False
            else:
                self._stand_in(named, loss, line, is_in_place=line["kind"] in ("entry", "record"))
        elif code in ("references_missing_lane", "does_not_chain_to_lane_leaf"):
            self._add({"kind": "lane", "lane": lane, "leafId": named})
            if self._has_lanes:
                self._follow_on(error, f"The lane is put at {named!r}, where this line found it")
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
        is_follow_on = is_follow_on and _is_well_formed(line)
        is_usage = line.get("type") == "usage"
        remedy = "Its usage is left out of the totals" if is_usage else "The line is given up"
        self._problems.append(Problem.of(self._line, error, remedy, not is_follow_on))
        self._lose(Gap.of_record(self._line, line))

    def _restart(self, line: Record) -> None:
        lane, id = line["lane"], line["runId"]
        intent = lost_intent(line, self.ledger, self._gap_seq or 0)
        self._close_shaken(lane)
        leaf = self.ledger.fold.lanes[lane].leaf
        self._record("operation_started", lane, id=id, sourceLeafId=leaf, intent=intent, lost=True)
        self._shaken.add(id)

    def _close_shaken(self, name: str) -> None:
        """An operation that lost its last record would otherwise be resumed some day."""
        lane = self.ledger.fold.lanes.get(name)
        for each in lane.operations if lane else ():
            if each.id in self._shaken:
                self._record("operation_finished", name, runId=each.id, outcome="interrupted")
                detail = f"Operation {each.id!r} has no end, and another begins"
                self._report("unfinished", detail, "It is closed as interrupted", is_damage=False)

    # Lines that are lost

    def _lose(self, gap: Gap) -> None:
        fold = self.ledger.fold
        if gap.is_torn:
            for record in fold.after_tear(fold.updated):
                self._add(record)
            return
        self._gap_seq = fold.seq
        self._shaken.update(each.id for each in fold.open_operations().values())
        if gap.kind in ("record", "fact"):
            return
        leaves = {name: lane.leaf for name, lane in fold.lanes.items()}
        before = self._losses[-1].leaves if self._losses else {}
        unsure = {
            name for name in leaves if gap.count > 1 or (name, leaves[name]) in before.items()
        }
        loss = Loss(gap, leaves, unsure, self._previous())
        self._losses = [*self._losses[-WINDOW:], loss]
        to_come = set()
        for line in self._later(past_gaps=False):
            named = _named_entry(line)
            if named is not None and named not in to_come and self._is_missing(named):
                self._stand_in(named, loss, line, is_in_place=True)
                return
            if line["kind"] == "entry":
                to_come.add(line["id"])

    def _stand_in(self, id: str, loss: Loss | None, naming: Record, *, is_in_place: bool) -> None:
        lane, later = self._lane_of(id, loss, naming), [naming, *self._later(past_gaps=True)]
        if loss:
            self._losses = [each for each in self._losses if each is not loss]
        parent, doubt = self._parent_of(id, loss, lane, later)
        entry = copy_of(id, self.ledger)
        remedy = "It is restored from its copy" if entry else "A placeholder stands in for it"
        entry = {"kind": "entry", **(entry or placeholder(id, parent, self.ledger, later))}
        entry |= {"parentId": parent, "timestamp": self.ledger.fold.updated}
        lanes = self.ledger.fold.lanes
        if lane is not None and is_in_place:
            if lane not in lanes or lanes[lane].leaf != parent:
                self._add({"kind": "lane", "lane": lane, "leafId": parent})
            entry["lane"] = lane
        with suppress(InvalidValueError):  # then the line that names it is given up in turn
            self._add(entry)
            line, is_damage = (loss.gap.line if loss else self._line), loss is None or bool(doubt)
            code = "unproven_parent" if doubt else "lost_entry"
            remedy = f"{remedy}. {doubt}" if doubt else remedy
            self._problems.append(Problem(line, code, f"Entry {id!r} is lost", remedy, is_damage))

    def _lane_of(self, id: str, loss: Loss | None, naming: Record) -> str | None:
        fold, last = self.ledger.fold, self.ledger.last_entry
        if naming["kind"] in ("entry", "record"):
            return naming.get("lane")
        if id in fold.promised:
            return str(fold.promised[id][0]["lane"])
        if loss and loss.gap.lane in fold.lanes:
            return loss.gap.lane
        return "main" if len(fold.lanes) == 1 and last and last.get("lane") else None

    def _parent_of(
        self, id: str, loss: Loss | None, lane: str | None, later: list[Record]
    ) -> tuple[str | None, str]:
        """A lost entry's parent and, unless the log proves it, what to tell the user."""
        if loss is None:
            return self._unproven(self._previous())
        if loss.previous is None and not self._losses:
            return None, ""
        if self._has_lanes and lane is not None and lane in loss.leaves:
            operation = self.ledger.fold.lanes[lane].operation
            runs_on = operation and operation.kind == "run" and operation.id in _run_ids(later)
            if lane not in loss.unsure or runs_on:  # a lane does not move during a run
                return loss.leaves[lane], ""
        if (copy := self._original(id)) and self.ledger.has_landed(copy.get("parentId", id)):
            return copy["parentId"], ""
        if id in loss.gap.ids and len(loss.gap.parents) == 1:
            parent = loss.gap.parents[0]
            if parent is None or self.ledger.has_landed(parent):
                return parent, ""
            earlier = self._loss_of(parent)
            if earlier and parent in earlier.gap.ids and parent != id and self._is_missing(parent):
                self._stand_in(parent, earlier, {"kind": "entry", "lane": lane}, is_in_place=False)
                if self.ledger.has_landed(parent):
                    return parent, ""
        return self._unproven(loss.leaves.get(lane or "") or loss.previous)

    def _unproven(self, likely: str | None) -> tuple[str | None, str]:
        if likely is None:
            return None, "It becomes a root"
        if self._guess_links:
            return likely, f"Nothing proves its parent, which is guessed to be {likely!r}"
        return None, (
            f"Nothing proves its parent, so the branch now begins there. The history up to "
            f"{likely!r} stays in the tree, and guessing links would join the two"
        )

    def _finish(self) -> None:
        main, last = self.ledger.fold.lanes["main"], self.ledger.last_entry
        loss = self._losses[-1] if self._losses else None
        if loss and last and loss.previous == last["id"] and not (main.leaf_by or last.get("lane")):
            self._add({"kind": "lane", "lane": "main", "leafId": last["id"]})
            detail, remedy = "Nothing says where the lane 'main' is", "It is put at the last entry"
            self._problems.append(Problem(loss.gap.line, "lost_lane", detail, remedy))
        elif loss and loss.gap.kind != "lane":
            name = loss.gap.lane if loss.gap.lane in loss.leaves else "main"
            lane = self.ledger.fold.lanes[name]
            if lane.leaf == loss.leaves[name] and not lane.operations:  # it may have been the leaf
                ids = [*loss.gap.ids[:1], f"lost-{self.ledger.fold.seq}"]
                if id := next(filter(self._is_missing, ids), None):
                    self._stand_in(id, loss, {"kind": "entry", "lane": name}, is_in_place=True)
        for name, operation in self.ledger.fold.open_operations().items():
            if operation.id in self._shaken:
                self._record(
                    "extension", name, runId=operation.id, name="torn", data={"lost": True}
                )
                detail = f"Operation {operation.id!r} is open, and may have lost a record"
                remedy = "A call that it may have started counts as unknown"
                self._report("unknown_outcome", detail, remedy, is_damage=False)

    # Small parts

    def _add(self, line: Record) -> None:
        self.ledger.add(line)
        self._out.append(line)
        if line["kind"] == "record" and line["type"] == "operation_finished":
            self._shaken.discard(line["runId"])

    def _record(self, record_type: str, lane: str, /, **fields: object) -> None:
        fold = self.ledger.fold
        id = f"repair-{fold.updated}-{fold.seq}"
        while not self._is_missing(id):  # an earlier repair made it
            id += "+"
        line = {"kind": "record", "type": record_type, "id": id, "lane": lane}
        self._add(line | fields | {"timestamp": fold.updated})

    def _later(self, *, past_gaps: bool) -> Iterator[Record]:
        for item in self._items.upcoming():
            if not isinstance(item, Gap) and _is_well_formed(item[1]):
                yield item[1]
            elif not past_gaps:
                return

    def _loss_of(self, id: str) -> Loss | None:
        named = [loss for loss in self._losses if id in loss.gap.ids]
        return (named or self._losses)[-1] if self._losses else None

    def _is_missing(self, id: str) -> bool:
        return not self.ledger.has_landed(id) and not self.ledger.find(keys.ID + id)

    def _previous(self) -> str | None:
        return self.ledger.last_entry["id"] if self.ledger.last_entry else None

    def _follow_on(self, error: InvalidValueError, remedy: str) -> None:
        self._problems.append(Problem.of(self._line, error, remedy, self._gap_seq is None))

    def _report(self, code: str, detail: str, remedy: str, *, is_damage: bool = True) -> None:
        self._problems.append(Problem(self._line, code, detail, remedy, is_damage))


def _named_entry(line: Record) -> str | None:
    """The entry that must have landed before this line."""
    field = {"entry": "parentId", "lane": "leafId"}.get(line["kind"])
    if line["kind"] == "fact" and line["fact"] == "label":
        field = "targetId"
    elif line["kind"] == "record":
        fields = {"operation_started": "sourceLeafId", "tool_started": "assistantEntryId"}
        field = fields.get(line["type"])
    return line.get(field) if field else None


def _run_ids(later: list[Record]) -> list[str | None]:
    return [line.get("runId") for line in later if line["kind"] == "record"]


def _is_well_formed(line: Record) -> bool:
    try:
        check_shape(line)
    except InvalidValueError:
        return False
    return True


def _is_unknown(line: Record) -> bool:
    kind, name = line.get("kind"), line.get("type") or line.get("fact") or ""
    return type(kind) is str and type(name) is str and name not in _TYPES.get(kind, ())
