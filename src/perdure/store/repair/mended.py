"""A session half way through its mending: what is sound so far, and the lines still to come."""

from collections.abc import Iterator

from perdure.errors import InvalidValueError
from perdure.log import Record
from perdure.session import keys
from perdure.session.ledger import Ledger
from perdure.session.shapes import check_shape
from perdure.store.repair.damage import Gap, Item, Lookahead, Problem


class Mended:
    def __init__(self, items: Lookahead[Item], problems: list[Problem]) -> None:
        self.ledger, self.problems = Ledger(), problems
        self.line = 0  # of the source, being mended
        self.shaken: set[str] = set()  # operations that may have lost a record
        self._items = items
        self._added: list[Record] = []

    def add(self, line: Record) -> None:
        self.ledger.add(line)
        self._added.append(line)
        if line["kind"] == "record" and line["type"] == "operation_finished":
            self.shaken.discard(line["runId"])

    def record(self, record_type: str, lane: str, /, **fields: object) -> None:
        fold = self.ledger.fold
        id = f"repair-{fold.updated}-{fold.seq}"
        while not self.is_missing(id):  # an earlier repair made it
            id += "+"
        line = {"kind": "record", "type": record_type, "id": id, "lane": lane}
        self.add(line | fields | {"timestamp": fold.updated})

    def take(self) -> list[Record]:
        """The lines added since the last call."""
        added, self._added = self._added, []
        return added

    def report(self, code: str, detail: str, remedy: str, *, is_damage: bool = True) -> None:
        self.problems.append(Problem(self.line, code, detail, remedy, is_damage))

    def is_missing(self, id: str) -> bool:
        return not self.ledger.has_landed(id) and not self.ledger.find(keys.ID + id)

    def previous(self) -> str | None:
        return self.ledger.last_entry["id"] if self.ledger.last_entry else None

    def later(self, *, past_gaps: bool) -> Iterator[Record]:
        for item in self._items.upcoming():
            if not isinstance(item, Gap) and is_well_formed(item[1]):
                yield item[1]
            elif not past_gaps:
                return


def named_entry(line: Record) -> str | None:
    """The entry that must have landed before this line."""
    field = {"entry": "parentId", "lane": "leafId"}.get(line["kind"])
    if line["kind"] == "fact" and line["fact"] == "label":
        field = "targetId"
    elif line["kind"] == "record":
        fields = {"operation_started": "sourceLeafId", "tool_started": "assistantEntryId"}
        field = fields.get(line["type"])
    return line.get(field) if field else None


def is_well_formed(line: Record) -> bool:
    try:
        check_shape(line)
    except InvalidValueError:
        return False
    return True
