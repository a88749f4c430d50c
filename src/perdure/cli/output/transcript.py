"""Entries and messages as a transcript. Stored text is indented, so it cannot pass for ours."""

import sys

from perdure.cli.output import units
from perdure.cli.output.tables import cut, width, wrapped
from perdure.cli.output.terminal import paint, say
from perdure.display import counted
from perdure.session.messages import Entry, Message
from perdure.session.readable import Part, readable

FOLDED_LINES = 8

_ROLE_STYLES = {"user": "bold green", "assistant": "bold cyan", "toolResult": "bold magenta"}


def show(item: Entry | Message, *, full: bool) -> None:
    shown, time = readable(item), item.timestamp
    style = "bold red" if shown.is_error else _ROLE_STYLES.get(shown.role, "bold yellow")
    facts = [shown.detail, "error" * shown.is_error, units.clock(time) if type(time) is int else ""]
    facts.append(item.id if isinstance(item, Entry) else "")
    say(f"{paint(shown.title, style)}  {paint('  '.join(filter(None, facts)), 'dim')}".rstrip())
    may_fold = not full and sys.stdout.isatty()
    for part in shown.parts:
        is_speech = part.kind == "text" and shown.role in ("user", "assistant")
        say(*(f"  {line}".rstrip() for line in _lines(part, may_fold and not is_speech)))
    say("")


def _lines(part: Part, folds: bool) -> list[str]:
    text, style = {
        "text": (part.text, ""),
        "call": (f"→ {part.name} {part.text}", "magenta"),
        "thinking": (f"thinking: {part.text}", "dim"),
        "image": (f"[{part.name}]", "dim"),
        "data": (f"{part.name} {part.text}".lstrip(), "dim"),
    }[part.kind]
    lines = wrapped(text.rstrip(), 2)
    if not folds:
        return [paint(line, style) for line in lines]
    kept = [paint(cut(line, width() - 2), style) for line in lines[:FOLDED_LINES]]
    if hidden := len(lines) - len(kept):
        kept.append(paint(f"… {counted(hidden, 'more line')} with --full", "dim"))
    return kept


def preview(entry: Entry) -> str:
    shown = readable(entry)
    texts = (part.name if part.kind == "call" else part.text[:200] for part in shown.parts)
    return f"{shown.title}: {' '.join(' '.join(texts).split()) or shown.detail}"
