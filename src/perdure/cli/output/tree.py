"""A session's branches. A stretch without a fork or a mark shows only its ends."""

from collections.abc import Iterator

from perdure.cli.output.tables import cells, cut, width
from perdure.cli.output.terminal import paint
from perdure.cli.output.transcript import preview
from perdure.display import counted
from perdure.session.messages import Entry

DEEPEST = 45  # characters of indent, so that the output grows no faster than the tree


def tree_lines(
    children: dict[str | None, list[Entry]], marks: dict[str, str], *, every: bool
) -> Iterator[str]:
    stack = _branches(children[None], "")
    while stack:
        entry, lead, indent = stack.pop()
        yield _line(entry, lead, marks)
        skipped: list[Entry] = []
        while len(below := children[entry.id]) == 1:
            entry = below[0]
            if len(children[entry.id]) == 1 and entry.id not in marks and not every:
                skipped.append(entry)
                continue
            if len(skipped) > 1:
                yield paint(f"{indent}⋮ {counted(len(skipped), 'entry', 'entries')}", "dim")
            elif skipped:
                yield _line(skipped[0], indent, marks)
            yield _line(entry, indent, marks)
            skipped = []
        stack += _branches(below, indent[-DEEPEST:])


def _branches(entries: list[Entry], indent: str) -> list[tuple[Entry, str, str]]:
    """Last first, for a stack."""
    if len(entries) == 1:
        return [(entries[0], indent, indent)]
    last = [(entry, indent + "└─ ", indent + "   ") for entry in entries[-1:]]
    return last + [(entry, indent + "├─ ", indent + "│  ") for entry in reversed(entries[:-1])]


def _line(entry: Entry, lead: str, marks: dict[str, str]) -> str:
    mark = f"({marks[entry.id]}) " if entry.id in marks else ""
    room = max(20, min(width() - cells(lead + entry.id + mark) - 1, 100))
    text = cut(preview(entry), room)
    return f"{paint(lead, 'dim')}{paint(entry.id, 'yellow')} {paint(mark, 'bold cyan')}{text}"
