"""Version 3, which the pi coding agent reads: a tree of entries whose leaf is the last line."""

from collections.abc import Iterator
from itertools import takewhile

from perdure.display import iso
from perdure.formats.exporting.runs import run_entries
from perdure.formats.exporting.source import Source, json_line
from perdure.formats.importing.v3 import CUSTOM
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.branch import walk
from perdure.session.copying import shared_header
from perdure.session.shapes import ENTRIES


def write_pi(source: Source) -> Iterator[bytes]:
    source.lose_pending_work()
    if not source.branch_only:
        others = len(source.view.fold.lanes) - 1
        source.lost["The names of other lanes are left out, but not their entries: {}."] = others
    yield json_line(_header(shared_header(source.view)))
    tree = _Tree(source)
    for entry in source.entries(source.lines()):
        yield from map(json_line, tree.add(entry))
    yield from map(json_line, tree.finish())


def _header(header: JsonObject) -> JsonObject:
    del header["kind"], header["version"]
    _restore_aside(header)
    if "legacyParentSessionPath" in header:
        header["parentSession"] = header.pop("legacyParentSessionPath")
    ours = {"type": "session", "version": 3, "timestamp": iso(header.pop("createdAt"))}
    return ours | header | ours


class _Tree:
    """Turns entries into nodes. Some need more nodes under them, which their children follow."""

    def __init__(self, source: Source) -> None:
        self._source, self._fold = source, source.view.fold
        self._ends: dict[str | None, str] = {}  # of each entry that has such nodes, the last
        self._tails: dict[str, list[str]] = {}  # of each compaction, the ids of its copied tail
        self._last: str | None = None
        self._labels = self._fold.labels.whole()
        self._wanted_labels: dict[str, str] = {}
        self._written_labels: dict[str, str | None] = {}
        self._written_name: str | None = None

    def add(self, entry: Record) -> list[JsonObject]:
        id, parent = entry["id"], entry["parentId"]
        extras = self._extras(entry)
        node = self._node(entry)
        node["parentId"], node["timestamp"] = self._ends.get(parent, parent), iso(node["timestamp"])
        self._last = id
        if id in self._labels:
            self._wanted_labels[id] = self._labels[id]
        if not extras:
            return [node]
        nodes = [node, *self._chain(id, extras, node["timestamp"])]
        self._ends[id] = nodes[-1]["id"]
        return nodes

    def finish(self) -> list[JsonObject]:
        """Facts that the nodes do not yet state, and in any case a last line on the lane's leaf."""
        name, written = self._fold.name, self._written_labels
        facts = list(run_entries(self._source))
        if name != self._written_name:
            facts.append({"type": "session_info", "name": name or ""})
        for target in self._wanted_labels | written:
            if (label := self._wanted_labels.get(target)) != written.get(target):
                facts.append(
                    {"type": "label", "targetId": target} | ({"label": label} if label else {})
                )
        leaf = self._ends.get(self._source.lane.leaf, self._source.lane.leaf)
        if not facts and leaf != self._last:
            facts.append({"type": "custom", "customType": "perdure.leaf"})
        self._last, view = leaf, self._source.view
        stem = f"end-{view.position and view.position.checksum}"
        return self._chain(stem, facts, iso(max(view.header["createdAt"], self._fold.updated)))

    def _chain(self, stem: str, nodes: list[JsonObject], time: str) -> list[JsonObject]:
        for number, node in enumerate(nodes):
            node |= {"id": self._id(stem, number), "parentId": self._last, "timestamp": time}
            self._last = node["id"]
        return nodes

    def _id(self, stem: str, number: int) -> str:
        """The log's generation keeps it apart from those that an earlier export made up."""
        return f"{stem}-{self._source.view.header['perdure']['generation'][:6]}-{number}"

    def _node(self, entry: Record) -> JsonObject:
        del entry["kind"], entry["seq"]
        entry.pop("lane", None)
        _restore_aside(entry)
        if entry["type"] == "active_tools_change":
            self._source.lost["Changes of active tools become custom entries: {}."] += 1
            data = {"activeToolNames": entry.pop("activeToolNames")}
            return entry | {"type": "custom", "customType": "perdure.active_tools", "data": data}
        if entry["type"] == "custom" and (node := _unwrapped(entry)):
            if node["type"] == "label" and isinstance(node.get("targetId"), str):
                self._written_labels[node["targetId"]] = node.get("label") or None
            elif node["type"] == "session_info":
                self._written_name = str(node.get("name") or "").strip() or None
            return node
        return entry

    def _extras(self, entry: Record) -> list[JsonObject]:
        if entry["type"] == "compaction":
            return self._after_compaction(entry)
        if entry["type"] == "message" and (reply := entry["message"])["role"] == "assistant":
            if not _is_complete(reply):
                self._source.lost[
                    "Replies lack fields that pi's screen expects, such as a model or a cost: {}."
                ] += 1
            # pi shows a deferred reply to the model, which we do only if it came from pi.
            if reply.get("stopReason") == "deferred" and not entry.pop("inContext", False):
                return [_hiding(entry["id"])]
        return []

    def _after_compaction(self, entry: Record) -> list[JsonObject]:
        id, first = entry["id"], entry.get("firstKeptEntryId")
        tail = [
            {"type": "message", "message": each} for each in entry.pop("retainedTail", None) or ()
        ]
        hidden: list[JsonObject] = []
        if first in (None, id):
            entry["firstKeptEntryId"] = id
        elif self._tails:  # an older compaction in the kept range gives nothing, nor may its tail
            nodes = (node.id for node, _ in walk(self._source.view, id, entry["seq"]))
            kept = [*takewhile(first.__ne__, nodes), first]
            hidden = [_hiding(copy) for each in kept for copy in self._tails.get(each, ())]
        if tail:
            self._tails[id] = [self._id(id, number) for number in range(len(tail))]
            self._source.lost["Messages that a compaction copied become new entries: {}."] += len(
                tail
            )
        return tail + hidden


def _is_complete(reply: JsonObject) -> bool:
    match reply:
        case {"content": list(), "provider": _, "model": _, "usage": {"cost": dict()}}:
            return True
    return False


def _restore_aside(fields: JsonObject) -> None:
    """Import sets aside the unknown fields whose names mean something in version 4."""
    if isinstance(fields.get("pi.v3"), dict):
        fields |= fields.pop("pi.v3")


def _hiding(id: str) -> JsonObject:
    return {"type": "context_edit", "targetId": id, "replacement": None}


def _unwrapped(entry: Record) -> JsonObject | None:
    """The node that import wrapped in this custom entry, if it is one."""
    prefix, _, node_type = entry["customType"].partition(CUSTOM)
    if prefix or node_type in ("", "session", *ENTRIES) or type(entry.get("data")) is not dict:
        return None
    place = {name: value for name, value in entry.items() if name not in ("customType", "data")}
    return {**entry["data"], **place, "type": node_type}
