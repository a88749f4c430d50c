"""A thread's lines with only some of its checkpoints, and only the values that these need."""

from collections.abc import Callable, Iterable

from perdure.adapters.langgraph.thread import CHECKPOINT, GUARD, PROGRESS, WRITES, Thread, key_of
from perdure.adapters.langgraph.values import keys_in
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView


def pruned(
    view: SessionView,
    thread: Thread,
    kept: set[tuple[str, str]],
    deltas_of: Callable[[JsonObject], Iterable[str]],
) -> list[Record] | None:
    """None if nothing is left. `deltas_of` names a checkpoint's DeltaChannels."""
    if not kept:
        return None
    needed = _with_delta_history(thread, kept, deltas_of)
    keys: set[str] = set()
    for place in needed:
        checkpoint = thread.checkpoint(*place) or {}
        nodes = [*checkpoint["values"].values(), *checkpoint.get("shown", ())]
        nodes += [node for writes in thread.writes(*place) for _, _, node in writes["writes"]]
        for node in nodes:
            for key in keys_in(node, thread, keys):
                keys.add(key)

    records = []
    nearest: dict[str | None, str | None] = {None: None}  # each entry's last kept ancestor
    for line in view.records():
        if line["kind"] == "entry":
            parent = nearest[line["id"]] = nearest[line["parentId"]]
            if key_of(line) in keys:
                nearest[line["id"]] = line["id"]
                records.append(line | {"lane": None, "parentId": parent})
        elif line["kind"] == "record" and line.get("name") in (CHECKPOINT, WRITES):
            data = line["data"]
            if (place := (data["ns"], data["id"])) in needed:
                if line["name"] == CHECKPOINT:
                    data |= {"leaf": nearest.get(data["leaf"]), "hidden": place not in kept}
                records.append(line)
        elif line.get("name") == PROGRESS:
            claim = thread.claims[line["data"]["run"]]
            place = thread.namespaces.get(claim["checkpoint"], ""), claim["checkpoint"]
            if place in needed or not thread.has_finished(claim):
                records.append(line)
        elif key_of(line) in keys or line.get("name") == GUARD or line.get("fact") == "name":
            records.append(line)
    leaf = nearest[view.fold.lanes["main"].leaf]
    return [*records, {"kind": "lane", "lane": "main", "leafId": leaf}]


def _with_delta_history(
    thread: Thread, kept: set[tuple[str, str]], deltas_of: Callable[[JsonObject], Iterable[str]]
) -> set[tuple[str, str]]:
    """A DeltaChannel is rebuilt from its ancestors' writes, back to its last snapshot."""
    needed = set(kept)
    for namespace, ids in thread.checkpoints.items():
        newest_first = [thread.checkpoint(namespace, id) or {} for id in sorted(ids, reverse=True)]
        deltas = {channel for each in newest_first for channel in deltas_of(each)}
        wanted = {id: set(deltas) for id in ids if (namespace, id) in kept}
        for each in newest_first:
            if channels := wanted.get(each["id"], set()) - each["values"].keys():
                if each["parent"] in ids:
                    wanted.setdefault(each["parent"], set()).update(channels)
                    needed.add((namespace, each["parent"]))
    return needed
