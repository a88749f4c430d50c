"""Puts stand-ins where entries were lost.

Nothing is guessed. A lost entry is known by the lines that name it, and its parent by its lane,
or by what can still be read of its line.
"""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from perdure.errors import InvalidValueError
from perdure.log import Record
from perdure.store.repair.damage import WINDOW, Gap, Problem
from perdure.store.repair.mended import Mended, named_entry
from perdure.store.repair.placeholders import copy_of, placeholder


class Loss(msgspec.Struct):
    """A gap that may have held an entry, and where each lane stood at it."""

    gap: Gap
    leaves: dict[str, str | None]
    unsure: set[str]  # lanes that another lost line may have moved
    previous: str | None  # the entry on the line before


class Losses:
    def __init__(
        self,
        out: Mended,
        has_lanes: bool,
        guess_links: bool,
        original: Callable[[str], Record | None],
    ) -> None:
        self._out, self._ledger = out, out.ledger
        self._has_lanes, self._guess_links, self._original = has_lanes, guess_links, original
        self._unexplained: list[Loss] = []

    def holding(self, id: str) -> Loss | None:
        """The loss that most likely held this entry."""
        named = [loss for loss in self._unexplained if id in loss.gap.ids]
        return (named or self._unexplained)[-1] if self._unexplained else None

    def note(self, gap: Gap) -> None:
        """Fill the gap now if the next lines name its entry, and otherwise remember it."""
        if gap.kind in ("record", "fact"):
            return
        fold = self._ledger.fold
        leaves = {name: lane.leaf for name, lane in fold.lanes.items()}
        before = self._unexplained[-1].leaves if self._unexplained else {}
        unsure = {
            name for name in leaves if gap.count > 1 or (name, leaves[name]) in before.items()
        }
        loss = Loss(gap, leaves, unsure, self._out.previous())
        self._unexplained = [*self._unexplained[-WINDOW:], loss]
        to_come = set()
        for line in self._out.later(past_gaps=False):
            named = named_entry(line)
            if named is not None and named not in to_come and self._out.is_missing(named):
                self.stand_in(named, loss, line, is_in_place=True)
                return
            if line["kind"] == "entry":
                to_come.add(line["id"])

    def stand_in(self, id: str, loss: Loss | None, naming: Record, *, is_in_place: bool) -> None:
        lane, later = self._lane_of(id, loss, naming), [naming, *self._out.later(past_gaps=True)]
        if loss:
            self._unexplained = [each for each in self._unexplained if each is not loss]
        parent, doubt = self._parent_of(id, loss, lane, later)
        entry = copy_of(id, self._ledger)
        remedy = "It is restored from its copy" if entry else "A placeholder stands in for it"
        entry = {"kind": "entry", **(entry or placeholder(id, parent, self._ledger, later))}
        entry |= {"parentId": parent, "timestamp": self._ledger.fold.updated}
        lanes = self._ledger.fold.lanes
        if lane is not None and is_in_place:
            if lane not in lanes or lanes[lane].leaf != parent:
                self._out.add({"kind": "lane", "lane": lane, "leafId": parent})
            entry["lane"] = lane
        with suppress(InvalidValueError):  # then the line that names it is given up in turn
            self._out.add(entry)
            line, is_damage = (
                (loss.gap.line if loss else self._out.line),
                loss is None or bool(doubt),
            )
            code = "unproven_parent" if doubt else "lost_entry"
            remedy = f"{remedy}. {doubt}" if doubt else remedy
            self._out.problems.append(
                Problem(line, code, f"Entry {id!r} is lost", remedy, is_damage)
            )

    def _lane_of(self, id: str, loss: Loss | None, naming: Record) -> str | None:
        fold, last = self._ledger.fold, self._ledger.last_entry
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
            return self.unproven(self._out.previous())
        if loss.previous is None and not self._unexplained:
            return None, ""
        if self._has_lanes and lane is not None and lane in loss.leaves:
            operation = self._ledger.fold.lanes[lane].operation
            runs_on = operation and operation.kind == "run" and operation.id in _run_ids(later)
            if lane not in loss.unsure or runs_on:  # a lane does not move during a run
                return loss.leaves[lane], ""
        if (copy := self._original(id)) and self._ledger.has_landed(copy.get("parentId", id)):
            return copy["parentId"], ""
        if id in loss.gap.ids and len(loss.gap.parents) == 1:
            parent = loss.gap.parents[0]
            if parent is None or self._ledger.has_landed(parent):
                return parent, ""
            earlier = self.holding(parent)
            if (
                earlier
                and parent in earlier.gap.ids
                and parent != id
                and self._out.is_missing(parent)
            ):
                self.stand_in(parent, earlier, {"kind": "entry", "lane": lane}, is_in_place=False)
                if self._ledger.has_landed(parent):
                    return parent, ""
        return self.unproven(loss.leaves.get(lane or "") or loss.previous)

    def unproven(self, likely: str | None) -> tuple[str | None, str]:
        if likely is None:
            return None, "It becomes a root"
        if self._guess_links:
            return likely, f"Nothing proves its parent, which is guessed to be {likely!r}"
        return None, (
            f"Nothing proves its parent, so the branch now begins there. The history up to "
            f"{likely!r} stays in the tree, and guessing links would join the two"
        )

    def finish(self) -> None:
        """No later line tells what the last gap held, so it may have ended a branch."""
        main, last = self._ledger.fold.lanes["main"], self._ledger.last_entry
        loss = self._unexplained[-1] if self._unexplained else None
        if loss and last and loss.previous == last["id"] and not (main.leaf_by or last.get("lane")):
            self._out.add({"kind": "lane", "lane": "main", "leafId": last["id"]})
            detail, remedy = "Nothing says where the lane 'main' is", "It is put at the last entry"
            self._out.problems.append(Problem(loss.gap.line, "lost_lane", detail, remedy))
        elif loss and loss.gap.kind != "lane":
            name = loss.gap.lane if loss.gap.lane in loss.leaves else "main"
            lane = self._ledger.fold.lanes[name]
            if lane.leaf == loss.leaves[name] and not lane.operations:  # it may have been the leaf
                ids = [*loss.gap.ids[:1], f"lost-{self._ledger.fold.seq}"]
                if id := next(filter(self._out.is_missing, ids), None):
                    self.stand_in(id, loss, {"kind": "entry", "lane": name}, is_in_place=True)


def _run_ids(later: list[Record]) -> list[str | None]:
    return [line.get("runId") for line in later if line["kind"] == "record"]
