"""The crash kit: kill your own agent or workflow at every point, and see what goes wrong."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from inspect import isawaitable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import msgspec

from perdure.store import Store
from perdure.testing.trial import Effect, Failure, Note, Point, trial

Scenario: TypeAlias = Callable[[Store], Any]


class Problem(msgspec.Struct, frozen=True):
    """`kind` is repeated_effect, diverged, error or check. `kills` are the points that show it."""

    kind: str
    detail: str
    kills: tuple[str, ...]

    def __str__(self) -> str:
        when = "Killed " + ", then again ".join(self.kills) if self.kills else "With no kill at all"
        return f"{when}:\n  {self.kind}: {self.detail}"


class CrashReport(msgspec.Struct, frozen=True):
    """`blocked` lists the kills after which a run rightly stopped on an unknown outcome."""

    trials: int
    problems: list[Problem]
    blocked: list[tuple[str, ...]]

    def __str__(self) -> str:
        verdict = (
            f"{self.trials} trials, {len(self.problems)} problems, {len(self.blocked)} blocked"
        )
        return "\n\n".join([verdict, *map(str, self.problems[:5])])


def crash_everywhere(
    scenario: Scenario,
    check: Scenario | None = None,
    *,
    twice: bool = False,
    new_store: Callable[[], str] | None = None,
) -> CrashReport:
    """Kill `scenario(store)` with SIGKILL around each commit and inside each effect, in turn.

    After each kill it runs again to its end, as a restarted script would, and then `check(store)`
    may assert what it likes. `twice` also kills each restart at each of its points. Every trial
    has a new store, from `new_store` if given, and a new working folder for files of your own.
    """
    with TemporaryDirectory(prefix="perdure-crash-") as root:
        explorer = _Explorer(scenario, check, Path(root), new_store)
        if explorer.attempt(()) and not explorer.problems:
            explorer.explore((), depth=2 if twice else 1)
        return CrashReport(explorer.trials, explorer.problems, explorer.blocked)


class _Explorer:
    def __init__(
        self,
        scenario: Scenario,
        check: Scenario | None,
        root: Path,
        new_store: Callable[[], str] | None,
    ) -> None:
        self._scenario, self._check = partial(_finish, scenario), check and partial(_finish, check)
        self._root, self._new_store, self._folders = root, new_store, count()
        self._usual: Counter[str] | None = None  # how often each call happens with no kill
        self.trials = 0
        self.problems: list[Problem] = []
        self.blocked: list[tuple[str, ...]] = []

    def explore(self, before: tuple[int, ...], depth: int) -> None:
        for point in count():
            if not self.attempt((*before, point)):
                return
            if depth > 1:
                self.explore((*before, point), depth - 1)

    def attempt(self, points: tuple[int, ...]) -> bool:
        """False if the scenario ended before it reached the last of these points."""
        (folder := self._root / str(next(self._folders))).mkdir()
        location = self._new_store() if self._new_store else str(folder / ".perdure")
        notes: list[Note] = []
        kills: list[str] = []
        for point in points:
            seen = trial(self._scenario, folder, location, point)
            reached = [note.what for note in seen if isinstance(note, Point)]
            if len(reached) <= point:
                return False
            notes += (note for note in seen if isinstance(note, Effect))
            kills.append(f"at point {point}, {reached[point]}")
        notes += trial(self._scenario, folder, location, None)
        self.trials += 1
        self._judge(
            notes, tuple(kills), partial(trial, folder=folder, location=location, kill_at=None)
        )
        return True

    def _judge(
        self, notes: list[Note], kills: tuple[str, ...], run: Callable[..., list[Note]]
    ) -> None:
        effects = [note for note in notes if isinstance(note, Effect) and not note.is_safe]
        self.problems += (
            Problem("repeated_effect", each, kills) for each in self._repeats(effects)
        )
        if failure := _failure(notes):
            if kills and failure.error.startswith("UnknownOutcomeError"):
                self.blocked.append(kills)
            else:
                kind = "diverged" if failure.error.startswith("DivergedError") else "error"
                self.problems.append(Problem(kind, failure.trace or failure.error, kills))
        elif self._check and (failure := _failure(run(self._check))):
            self.problems.append(Problem("check", failure.trace or failure.error, kills))

    def _repeats(self, effects: list[Effect]) -> Iterator[str]:
        calls = Counter(effect.call for effect in effects)
        self._usual = calls if self._usual is None else self._usual
        for call, times in calls.items():
            keys = {effect.key for effect in effects if effect.call == call}
            if times > min(len(keys), self._usual[call] or times):
                yield f"{call:.200} took effect {times} times"


def _failure(notes: list[Note]) -> Failure | None:
    return next((note for note in notes if isinstance(note, Failure)), None)


def _finish(scenario: Scenario, store: Store) -> None:
    if isawaitable(result := scenario(store)):
        import asyncio

        asyncio.run(result)  # type: ignore[arg-type]
