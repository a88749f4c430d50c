"""A session's entries as the lines of a new log: what a fork and a branch export hold."""

from collections.abc import Iterable, Iterator, Mapping

from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.fold import Lane

# The log's own stamp, and a sub-agent's link to the call that waits for it.
_PRIVATE_HEADER_FIELDS = ("perdure", "caller")


def shared_header(view: SessionView) -> JsonObject:
    """The header's fields that still hold in a copy."""
    return {k: v for k, v in view.header.items() if k not in _PRIVATE_HEADER_FIELDS}


def copied(
    view: SessionView, entries: Iterable[Record], lanes: Mapping[str, Lane], name: str | None
) -> Iterator[Record]:
    """The entries, then the lanes, the name and those entries' labels. They are not numbered."""
    labels, facts = view.fold.labels.whole(), []
    for entry in entries:
        entry.pop("lane", None)
        if (id := entry["id"]) in labels:
            facts.append({"kind": "fact", "fact": "label", "targetId": id, "label": labels[id]})
        yield entry
    for lane_name, lane in lanes.items():
        line = {"kind": "lane", "lane": lane_name, "leafId": lane.leaf}
        yield line | {"_settings": lane.settings} if lane.settings else line
    if name is not None:
        yield {"kind": "fact", "fact": "name", "name": name}
    yield from facts
