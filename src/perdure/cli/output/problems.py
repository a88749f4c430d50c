"""What check, repair and import found in a log."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from perdure.cli.output.tables import wrapped
from perdure.cli.output.terminal import paint, say

if TYPE_CHECKING:
    from perdure.store.repair import Problem


def show(problems: "Sequence[Problem]", *, remedies: bool) -> None:
    for problem in problems:
        place = paint(f"line {problem.line}", "red" if problem.is_damage else "yellow")
        say(f"  {place}  {paint(problem.code, 'dim')}")
        say(*(f"    {line}" for line in wrapped(problem.detail, 4)))
        if remedies:
            say(*(f"    {paint(line, 'cyan')}" for line in wrapped(f"→ {problem.remedy}", 4)))
