"""A session as one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from typing import BinaryIO

from markupsafe import Markup

from perdure.formats.exporting import write_all
from perdure.formats.exporting.source import Source
from perdure.log import Record
from perdure.session.branch import read_at
from perdure.session.handle import Session
from perdure.viewer.rendering import chunks
from perdure.viewer.transcript import turn_of
from perdure.viewer.tree import Outline
from perdure.waiting import twin


def export_html(session: Session, out: BinaryIO, *, branch_only: bool = False) -> None:
    """Write the branch of the session's lane and then, unless `branch_only`, all the others."""
    write_all(_document(session, branch_only), out)


def _document(session: Session, branch_only: bool) -> Iterator[bytes]:
    source = Source(session, branch_only)
    view, outline = source.view, Outline()
    for record in view.records():
        outline.add(record)
    stretches = [] if branch_only else list(outline.stretches())
    entries = chain(read_at(view, source.branch), _off_branch(source))
    style = files("perdure.viewer").joinpath("static", "style.css").read_text("utf-8")
    yield from chunks(
        "export.html",
        id=session.id,
        title=None if branch_only else view.fold.title,  # it may quote another branch
        header=view.header,
        fold=view.fold,
        turns=((entry["parentId"], turn_of(entry)) for entry in entries),
        rows=outline.rows(view, source.lane.leaf, stretches),
        bars=outline.bars(),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )


def _off_branch(source: Source) -> Iterator[Record]:
    view, shown = source.view, set(source.branch)
    if not source.branch_only and len(shown) < view.fold.entry_count:
        yield from (r for r in view.records() if r["kind"] == "entry" and r["seq"] not in shown)


aexport_html = twin(export_html)
