"""Finds the workflow runs that pi's xyz-agent extension recorded in a session."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

from perdure.ids import MAX_ID_LENGTH
from perdure.plain import Json, JsonObject
from perdure.store.repair.damage import Gap, Item, Problem, Unreadable, parsed

VERSION = "wf-run-v2"
STATE_FOLDER = "workflow-state"


class Snapshots:
    """Watches a session's lines go by. Of each run, the last valid record counts."""

    def __init__(self, session_path: str, problems: list[Problem]) -> None:
        self._folder = os.path.realpath(os.path.dirname(session_path))
        self._problems = problems
        self._recorded: dict[str, tuple[int, JsonObject]] = {}
        self._links: dict[str, tuple[int, str]] = {}

    def watch(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if not isinstance(item, Gap) and "customType" in (entry := item[1]):
                if entry["customType"] == "workflow-record":
                    self._note_record(item[0], object_in(entry, "data"))
                elif entry["customType"] == "workflow-state-link":
                    self._note_link(item[0], object_in(entry, "data"))
            yield item

    def found(self) -> Iterator[tuple[int, JsonObject]]:
        """Each run's snapshot, with the line of the session that led to it."""
        yield from self._recorded.values()
        for id, (line, path) in self._links.items():
            if id not in self._recorded and (snapshot := self._follow(line, id, path)):
                yield line, snapshot

    def _note_record(self, line: int, data: JsonObject) -> None:
        snapshot = object_in(data, "snapshot")
        if data.get("v") != 1:
            self._skip(line, snapshot.get("runId"), f"its entry has version {data.get('v')!r:.40}")
        elif fault := _fault_in(snapshot):
            self._skip(line, snapshot.get("runId"), fault)
        else:
            self._recorded[snapshot["runId"]] = line, snapshot

    def _note_link(self, line: int, data: JsonObject) -> None:
        id, path = data.get("runId"), data.get("path")
        if id and path and isinstance(id, str) and isinstance(path, str):
            self._links[id] = line, path
        else:
            self._skip(line, id, "its link lacks `runId` or `path`")

    def _follow(self, line: int, id: str, path: str) -> JsonObject | None:
        """A state file holds one snapshot, or several of which the last valid one counts."""
        found, fault = None, "its state file is empty"
        try:
            with open(self._inside(path), "rb") as file:
                for raw in filter(bytes.strip, file):
                    snapshot, fault = _snapshot_in(raw, id)
                    found = snapshot or found
        except OSError as error:
            fault = f"its state file {path!r:.200} cannot be read: {error.strerror}"
        except ValueError:
            fault = f"its state file {path!r:.200} is missing, or outside the session's folder"
        if fault:
            self._skip(line, id, fault)
        return found

    def _inside(self, path: str) -> str:
        """Links are absolute, so after a move the file is looked for where it belongs."""
        name = path.replace("\\", "/").rpartition("/")[2]
        for candidate in (path, os.path.join(STATE_FOLDER, name)):
            real = os.path.realpath(os.path.join(self._folder, candidate))
            if real.startswith(os.path.join(self._folder, "")) and os.path.isfile(real):
                return real
        raise ValueError(path)

    def _skip(self, line: int, id: Json, why: str) -> None:
        detail = f"A record of run {id!r:.200} cannot be used: {why}"
        remedy = "It is skipped. An earlier record of that run counts, if there is one"
        self._problems.append(Problem(line, "skipped_run", detail, remedy, is_damage=False))


def object_in(parent: JsonObject, name: str) -> JsonObject:
    value = parent.get(name)
    return value if isinstance(value, dict) else {}


def _snapshot_in(raw: bytes, id: str) -> tuple[JsonObject | None, str]:
    try:
        snapshot = {"v": VERSION} | parsed(raw.removeprefix(BOM_UTF8))
    except Unreadable:
        return None, "its state file is cut short, or is not JSON"
    if fault := _fault_in(snapshot):
        return None, fault
    return (snapshot, "") if snapshot["runId"] == id else (None, "its state file is another run's")


def _fault_in(snapshot: JsonObject) -> str | None:
    if not snapshot:
        return "it has no snapshot"
    if snapshot.get("v") != VERSION:
        return f"it has version {snapshot.get('v')!r:.40}, and only {VERSION!r} is read"
    id, state = snapshot.get("runId"), object_in(snapshot, "state")
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH:
        return "it has no `runId`"
    for parent, name, expected in (
        *((snapshot, name, dict) for name in ("spec", "state", "meta")),
        (state, "budget", dict),
        (state, "calls", list),
        (state, "trace", list),
    ):
        if type(parent.get(name)) is not expected:
            return f"it has no `{name}`"
    if state.get("status") not in ("running", "done"):
        return f"it has the status {state.get('status')!r:.40}"
    if state["status"] == "done" and not (state.get("reason") and type(state["reason"]) is str):
        return "it is done, but has no reason"
    return None
