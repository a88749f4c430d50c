"""A conversation to read. Stored text stands only inside code, where no markup has any effect."""

import re
from collections.abc import Iterator

from perdure.display import iso, visible
from perdure.formats.exporting.source import Source
from perdure.log import Record
from perdure.plain import well_formed
from perdure.session.branch import read_at
from perdure.session.readable import Part, readable

_BACKTICKS = re.compile("`+")
_INTRODUCTIONS = {"thinking": "Thinking", "call": "Calls", "image": "Image", "data": "Data"}


def write_markdown(source: Source) -> Iterator[bytes]:
    source.lose_pending_work()
    source.lost["Markdown is for reading, and cannot be imported."] = 1
    for text in _document(source):
        yield text.encode()


def _document(source: Source) -> Iterator[str]:
    view, branch = source.view, source.branch
    yield f"# Session {_span(view.fold.name or source.session.id)}\n\n"
    yield f"Id {_span(source.session.id)}, created {iso(view.header['createdAt'])}.\n"
    for entry in source.counted(read_at(view, branch)):
        yield _section(source, entry, "##")
    if source.branch_only:
        return
    shown, previous = set(branch), None
    others = source.counted(e for e in source.entries(view.records()) if e["seq"] not in shown)
    for entry in others:
        if previous is None or entry["parentId"] != previous:
            parent = entry["parentId"]
            yield f"\n## Another branch, from {'the start' if parent is None else _span(parent)}\n"
        yield _section(source, entry, "###")
        previous = entry["id"]


def _section(source: Source, entry: Record, level: str) -> str:
    shown, label = readable(entry), source.view.fold.labels.get(entry["id"])
    title = _span(shown.role) if shown.title == shown.role else shown.title
    heading = [level, title, shown.detail and _span(shown.detail), "(error)" * shown.is_error]
    about = f"{iso(entry['timestamp'])}, entry {_span(entry['id'])}"
    about += f", label {_span(label)}" if label else ""
    source.lost["Images are only named: {}."] += sum(part.kind == "image" for part in shown.parts)
    paragraphs = [" ".join(filter(None, heading)), about, *map(_part, shown.parts)]
    return "\n" + "\n\n".join(paragraphs) + "\n"


def _part(part: Part) -> str:
    if part.kind == "text":
        return _block(part.text)
    introduction = _INTRODUCTIONS[part.kind] + (f" {_span(part.name)}" if part.name else "")
    return f"{introduction}:\n\n{_block(part.text)}" if part.text else introduction


def _block(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{_visible(text).removesuffix(chr(10))}\n{fence}"


def _span(text: str) -> str:
    fence, line = _fence(text, 1), _visible(text).replace("\n", "\\n") or " "
    return f"{fence} {line} {fence}" if "`" in text else f"`{line}`"


def _fence(text: str, least: int) -> str:
    longest = max(map(len, _BACKTICKS.findall(text))) if "`" in text else 0
    return "`" * max(least, longest + 1)


def _visible(text: str) -> str:
    return visible(well_formed(text))
