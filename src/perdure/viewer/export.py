"""A session as one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Iterator
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from typing import BinaryIO

from markupsafe import Markup

from perdure.errors import InvalidValueError, NotFoundError, StorageError
from perdure.log import Record
from perdure.session.branch import find_lane, places, read_at
from perdure.session.handle import Session
from perdure.viewer.rendering import chunks
from perdure.viewer.transcript import turn_of
from perdure.viewer.tree import Outline
from perdure.waiting import twin


def export_html(session: Session, out: BinaryIO, *, branch_only: bool = False) -> None:
    """Write the branch of the session's lane and then, unless `branch_only`, all the others."""
    if not isinstance(session, Session):
        raise InvalidValueError(f"Export takes a `store.session(id)`, not {session!r:.80}.")
    try:
        out.write(b"")
    except (AttributeError, TypeError, ValueError):
        raise InvalidValueError('`out` must be a file that was opened with "wb".') from None
    try:
        out.writelines(_document(session, branch_only))
        out.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"The export is not complete: {error.strerror or error}.") from error


def _document(session: Session, branch_only: bool) -> Iterator[bytes]:
    view = session.journal.read()
    if view.position is None:
        raise NotFoundError(f"There is no session {session.id!r} to export.")
    lane, outline = find_lane(view, session.lane_name), Outline()
    for record in view.records():
        outline.add(record)
    branch = places(view, lane.leaf, lane.leaf_by)
    stretches = [] if branch_only else list(outline.stretches())
    on_branch = set(branch)
    others = (r for r in view.records() if r["kind"] == "entry" and r["seq"] not in on_branch)
    entries: Iterator[Record] = read_at(view, branch)
    if not branch_only and len(branch) < view.fold.entry_count:
        entries = chain(entries, others)
    style = files("perdure.viewer").joinpath("static", "style.css").read_text("utf-8")
    return chunks(
        "export.html",
        id=session.id,
        title=None if branch_only else view.fold.title,  # it may quote another branch
        header=view.header,
        fold=view.fold,
        turns=((entry["parentId"], turn_of(entry)) for entry in entries),
        rows=outline.rows(view, lane.leaf, stretches),
        bars=outline.bars(),
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
    )


aexport_html = twin(export_html)
