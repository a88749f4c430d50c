"""What a workflow's run keeps of a state, so that a replay sees the same."""

from typing import Any, NoReturn, TypeVar

from perdure.effects.body import Body, body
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


class Recorded(Source):
    """What a run was given by the state with this `origin`, which may have dropped it since."""

    __slots__ = ("_origin",)

    def __init__(
        self,
        journal: Journal[StateFold],
        view: View[StateFold],
        origin: Any,
        fold: StateFold | None = None,
    ) -> None:
        super().__init__(journal, view, fold)
        self._origin = origin

    def stored_view(self) -> View[StateFold]:
        if self._origin != origin_of(self.view):
            self._replaced()
        return super().stored_view()

    def _gone(self, why: str, code: str) -> NoReturn:
        _diverge(f"This run needs data that it did not copy. {why}")


def _diverge(why: str) -> NoReturn:
    error = DivergedError(
        f"{why} So the run cannot be replayed: start a new one. To keep a part of a state in a "
        "run, read it in a step."
    )
    if workflow := body.get():  # a broad `except` must not get past it
        workflow.stop(error)
    raise error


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
    origin, version, commands = note["origin"], note["version"], note["commands"]
    if "document" in note:
        fold = StateFold(note["document"], version, commands=commands, layout=note["layout"])
        fold.loaded = view.fold.loaded
        return Recorded(journal, view, origin, fold)
    if origin != origin_of(view) or version < view.fold.oldest:
        _diverge(
            f"This run read version {version} of {view.stream.where}, which was too large to "
            "copy into the run and has since been pruned or deleted."
        )
    fold = source_at(journal, view, version).fold.copy()
    fold.commands = commands
    return Recorded(journal, view, origin, fold)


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
