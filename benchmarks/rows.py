"""The terms in which targets are written, and how a row is judged."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from benchmarks.trial import Skipped


@dataclass(frozen=True)
class Case:
    workload: Callable
    options: tuple
    given: "Case | None"
    postgres: bool
    sync_ms: int


def case(workload, *, given=None, postgres=False, sync_ms=0, **options):
    """A workload with its options. The case `given` runs once, and leaves data for this one."""
    return Case(workload, tuple(sorted(options.items())), given, postgres, sync_ms)


@dataclass(frozen=True)
class Row:
    """Our `figure` beside the least of those `against`, which are cases or plain numbers.

    The targets bound how many times faster we are, or with `at_most` ours over theirs. With
    nothing `against`, they bound the figure itself. `floor` is first taken off both sides.
    """

    job: str
    ours: Case
    against: dict[str, Case | float] = field(default_factory=dict)
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    figure: str = "time"
    floor: Case | None = None

    @property
    def cases(self):
        found = (self.ours, *self.against.values(), self.floor)
        return [each for each in found if isinstance(each, Case)]


@dataclass(frozen=True)
class Group:
    rows: list[Row]
    runs: int = 3

    @property
    def cases(self):
        return list(dict.fromkeys(case for row in self.rows for case in row.cases))


@dataclass(frozen=True)
class Outcome:
    """`ours` and `theirs` hold every figure. A row with a `problem` has none."""

    row: Row
    ours: dict = field(default_factory=dict)
    rival: str = ""
    theirs: dict = field(default_factory=dict)
    problem: Exception | None = None

    @property
    def score(self):
        """What the targets bound, rounded as it is printed."""
        ours, theirs = self.ours[self.row.figure], self.theirs.get(self.row.figure)
        if theirs is None:
            return round(ours, 2)
        above, below = (ours, theirs) if self.row.at_most else (theirs, ours)
        return round(above / below, 2) if below > 0 else inf

    def meets(self, target):
        return self.score <= target if self.row.at_most else self.score >= target

    @property
    def has_failed(self):
        return self.problem is not None and not isinstance(self.problem, Skipped)


def judge(row, medians):
    for each in row.cases:
        if isinstance(medians[each], Exception):
            return Outcome(row, problem=medians[each])
    if row.figure == "syncs" and "syncs" not in medians[row.ours]:
        return Outcome(row, problem=Skipped("needs a C compiler"))
    floor = medians[row.floor][row.figure] if row.floor else 0

    def figures(side):
        found = medians[side] if isinstance(side, Case) else {row.figure: side}
        return found | {row.figure: max(found[row.figure] - floor, 0)}

    rivals = {name: figures(side) for name, side in row.against.items()}
    best = min(rivals, key=lambda name: rivals[name][row.figure], default="")
    return Outcome(row, figures(row.ours), best, rivals.get(best, {}))
