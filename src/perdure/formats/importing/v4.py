"""Version 4, as pi-agent-core 0.84 and prux write it. Only its numbering is left to check here."""

from collections.abc import Iterable, Iterator

from perdure.errors import InvalidValueError
from perdure.session.shapes import check_seq
from perdure.store.repair.damage import Gap, Item, Problem


def numbered(items: Iterable[Item], problems: list[Problem]) -> Iterator[Item]:
    """A jump in `seq` tells of lost lines. A line with a wrong `seq` is kept all the same."""
    due = 1
    for item in items:
        if isinstance(item, Gap):
            due += 1
            yield item
            continue
        line, record = item
        record.pop("_log", None)
        try:
            check_seq(record, due)
        except InvalidValueError as error:
            missing = record["seq"] - due if error.code == "non_consecutive_seq" else 0
            remedy = "What came between is lost" if missing > 0 else "It is numbered again"
            problems.append(Problem.of(line, error, remedy))
            if missing > 0:
                yield Gap(line, missing)
            due += missing
        due += 1
        yield item
