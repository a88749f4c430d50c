"""Plain version 4: the log without its frames, our notes on its lines, or extension records."""

from collections.abc import Iterator

from perdure.formats.exporting.runs import run_entries
from perdure.formats.exporting.source import Source, json_line
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.branch import lines_of_type
from perdure.session.context import items_of, select
from perdure.session.copying import copied, shared_header
from perdure.session.shapes import COUNTS


def write_v4(source: Source) -> Iterator[bytes]:
    view, lines = source.view, source.lines()
    edits = {edit["seq"] for edit in lines_of_type(view, "context_edit")}
    if source.branch_only:
        lines = copied(view, lines, {source.session.lane_name: source.lane}, None)
        edits &= set(source.branch)
        source.lose_pending_work()
    source.lost["pi-agent-core 0.84 cannot open it, because it has context edits: {}."] = len(edits)
    yield json_line(shared_header(view))
    seq = 0
    for line in lines:
        if line["kind"] == "record" and line["type"] == "extension":
            source.lost["Approvals and other extension records are left out: {}."] += 1
            continue
        if line["kind"] == "record" and line.pop("childSessionId", None):
            source.lost["Sub-agents' sessions are left out: {}."] += 1
        # An edit cannot reach into a copied tail, so with edits the reference has to stay.
        if not edits:
            _copy_tails(source, line)
        seq += 1
        yield json_line(_plain(line) | {"seq": seq})
    # They stand apart from every branch, so that no lane moves.
    for number, entry in enumerate(run_entries(source), seq + 1):
        id = f"run-{view.header['perdure']['generation'][:6]}-{number}"
        place = {"id": id, "parentId": None, "timestamp": view.fold.updated, "seq": number}
        yield json_line({"kind": "entry", **entry, **place})


def _plain(line: Record) -> Record:
    kind = line["kind"]
    if kind == "entry" and line.get("lane", "") is None:
        del line["lane"]
    elif kind == "record":
        line.pop("_landed", None)
        if line["type"] in ("usage", "usage_record"):
            line |= {"type": "usage", "usage": _complete(line["usage"])}
    elif kind == "lane":
        line.pop("_settings", None)
        line.setdefault("leafId", None)
    elif kind == "fact" and line.get(line["fact"], "") is None:
        del line[line["fact"]]
    return line


def _complete(usage: JsonObject) -> JsonObject:
    """pi-agent-core adds up every field. To us, `partlyPriced` still says that cost is unknown."""
    complete = usage | {name: usage.get(name) or 0 for name in COUNTS}
    if usage.get("cost") is None:
        return complete | {"cost": {"total": 0}, "partlyPriced": True}
    return complete | {"cost": usage["cost"] | {"total": usage["cost"].get("total") or 0}}


def _copy_tails(source: Source, line: Record) -> None:
    """pi-agent-core knows only compactions that carry a copy of what they keep."""
    targets = keys.targets_of(line) if line["kind"] == "record" else []
    for entry in [line] if line["kind"] == "entry" else targets:
        if entry["type"] != "compaction":
            continue
        if entry is line and entry.get("systemMessage"):
            source.lost["pi-agent-core 0.84 ignores the system message of a compaction: {}."] += 1
        if entry is line or source.view.find(keys.ID + entry["id"]):  # a held one has no branch
            _, *kept = select(source.view, entry["id"], line["seq"] if entry is line else 0)
            tail = [item.message for item in items_of(kept, source.session.projectors)]
            entry["retainedTail"] = [*(entry.get("retainedTail") or ()), *tail]
            entry.pop("firstKeptEntryId", None)
