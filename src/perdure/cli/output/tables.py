"""Tables that fit the terminal. In a pipe they are whole values between tabs, with no heading."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from shutil import get_terminal_size
from textwrap import wrap
from typing import Any, NamedTuple

from perdure.cli.output import units
from perdure.cli.output.terminal import hint, inert, paint, say
from perdure.display import dollars

GAP = "  "
STATUS_STYLES = {
    **dict.fromkeys(("completed", "ok"), "green"),
    **dict.fromkeys(("running", "started", "queued", "pending"), "cyan"),
    **dict.fromkeys(("waiting", "interrupted", "retrying", "repaired"), "yellow"),
    **dict.fromkeys(("failed", "damaged", "blocked", "unknown"), "red"),
    **dict.fromkeys(("idle", "aborted"), "dim"),
}


class Column(NamedTuple):
    """`least` is the width that it may be cut to. One without a style is styled as a status."""

    title: str
    style: str | None = ""
    least: int | None = None
    is_number: bool = False
    for_person: Callable[[Any], str] = str
    for_pipe: Callable[[Any], str] = str


ID = Column("ID", "bold", least=18)
STATUS = Column("STATUS", None)
UPDATED = Column("UPDATED", "dim", for_person=units.ago, for_pipe=units.instant)
TOKENS = Column("TOKENS", is_number=True, for_person=units.short)
COST = Column("COST", is_number=True, for_person=partial(dollars, unknown="?"))


def number(title: str) -> Column:
    return Column(title, is_number=True, for_person="{:,}".format)


def width() -> int:
    return max(20, get_terminal_size().columns) if sys.stdout.isatty() else sys.maxsize


def cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def cut(text: str, room: int) -> str:
    text = inert(text[: 4 * room + 1])
    if cells(text) <= room:
        return text
    from rich.cells import set_cell_size

    return set_cell_size(text, max(0, room - 1)) + "…"


def wrapped(text: str, indent: int) -> list[str]:
    """Inert lines that fit beside an indent. Words are never broken."""
    room, found = width() - indent, []
    for line in inert(text, lines=True).expandtabs(4).split("\n"):
        fits = len(line) <= room or len(line) > 20_000
        found += (
            [line] if fits else wrap(line, room, break_long_words=False, break_on_hyphens=False)
        )
    return found


def table(columns: Sequence[Column], rows: Iterable[Sequence[Any]]) -> None:
    is_piped = not sys.stdout.isatty()
    texts = [
        ["" if v is None and is_piped else inert(show(v)) for v in values]
        for column, values in zip(columns, zip(*rows, strict=True), strict=False)
        for show in [column.for_pipe if is_piped else column.for_person]
    ]
    if is_piped or not texts:
        say(*map("\t".join, zip(*texts, strict=True)))
        return
    widths = [max(len(c.title), *map(cells, t)) for c, t in zip(columns, texts, strict=True)]
    excess = sum(widths) + len(GAP) * (len(columns) - 1) - width()
    for index, column in reversed(list(enumerate(columns))):
        if column.least and excess > 0:
            taken = min(excess, max(0, widths[index] - column.least))
            widths[index], excess = widths[index] - taken, excess - taken

    def line(row: Sequence[str], style: str | None = None) -> str:
        shown = []
        for column, text, room in zip(columns, row, widths, strict=True):
            own = STATUS_STYLES.get(text, "") if column.style is None else column.style
            padding = " " * (room - cells(text := cut(text, room)))
            text = paint(text, style or own)
            shown.append(padding + text if column.is_number else text + padding)
        return GAP.join(shown).rstrip()

    say(line([column.title for column in columns], "dim"), *map(line, zip(*texts, strict=True)))


def mention_more(found: Sequence[Any], limit: int | None) -> None:
    if len(found) == limit and sys.stdout.isatty():
        hint(f"These are the first {limit:,}. See all with --limit 0.")


def heading(title: str, status: str, *facts: str | None) -> str:
    styled = paint(status, STATUS_STYLES.get(status, ""))
    return with_facts(f"{paint(title, 'bold')}  {styled}", facts)


def with_facts(line: str, facts: Iterable[str | None]) -> str:
    """They go below the line if they do not fit beside it."""
    text = " · ".join(filter(None, facts))
    fits = cells(re.sub(r"\x1b\[[\d;]+m", "", f"{line}  {text}")) <= width()
    return line + ("" if fits else "\n") + "  " + paint(text, "dim") if text else line
