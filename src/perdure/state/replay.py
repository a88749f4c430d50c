"""What a workflow's run keeps of a state, so that a replay sees the same."""

from typing import TypeVar

from perdure.effects.body import Body
from perdure.errors import BusyError, DivergedError
from perdure.log import Journal, View
from perdure.plain import JsonObject
from perdure.state.fold import StateFold
from perdure.state.large import CONTAINERS, DICTS
from perdure.state.patch import Stored, flat
from perdure.state.source import Source, origin_of
from perdure.state.versions import source_at
from perdure.waiting import Work

INLINE_BYTES = 4096  # a hot document up to about this size goes into the run

T = TypeVar("T")


def stopping_if_busy(work: Work[T], workflow: Body) -> Work[T]:
    """Getting no turn is not a command's outcome, so the run must not keep it as one."""
    try:
        return (yield from work)
    except BusyError as error:
        workflow.stop(error)


def noted(source: Source) -> JsonObject:
    fold = source.fold
    note = {"origin": origin_of(source.view), "version": fold.version, "commands": fold.commands}
    if source.view.position and _room_after(fold.document, INLINE_BYTES) >= 0:
        note |= {"document": flat(fold.document), "layout": source.layout}
    return note


def recalled(journal: Journal[StateFold], view: View[StateFold], note: JsonObject) -> Source:
    version, commands = note["version"], note["commands"]
    is_same_state = note["origin"] == origin_of(view)
    if "document" in note and (is_same_state or not note["layout"]):
        fold = StateFold(note["document"], version, commands=commands, layout=note["layout"])
        fold.loaded = view.fold.loaded
        return Source(journal, view, fold)
    if not is_same_state or version < view.fold.oldest:
        raise DivergedError(
            f"This run read version {version} of {view.stream.where}, which was too large to "
            "copy into the run and has since been pruned or deleted, so the run cannot be "
            "replayed. Start a new run. To keep only a part of a large state, read it in a step.",
        )
    fold = source_at(journal, view, version).fold.copy()
    fold.commands = commands
    return Source(journal, view, fold)


def _room_after(stored: Stored, room: int) -> int:
    """Negative as soon as `stored` does not fit, so that a large one is not walked."""
    if type(stored) not in CONTAINERS:
        return room - (len(stored) + 3 if type(stored) is str else 8)
    room -= 2
    for item in stored:
        if room < 0:
            break
        room = _room_after(item, room)
        if type(stored) in DICTS:
            room = _room_after(stored[item], room)
    return room
