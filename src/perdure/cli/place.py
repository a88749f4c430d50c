"""The store that a command works on: finding ids in it, and writing commands that name it."""

import os
import shlex
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import typer

from perdure.cli.output.terminal import hint, is_inert, without_passwords
from perdure.errors import ConflictError, NotFoundError
from perdure.log import Kind, Query
from perdure.session.fold import SESSIONS
from perdure.session.handle import Session
from perdure.state import State
from perdure.state.fold import STATES
from perdure.store import Store
from perdure.store import open as open_store
from perdure.workflows.control.run import Run
from perdure.workflows.fold import RUNS

NOUNS = {"sessions": "session", "runs": "run", "state": "state"}


class Place:
    def __init__(self, location: str | None) -> None:
        if location == "":  # most likely a variable that is not set
            raise typer.BadParameter("it is empty.", param_hint="--store")
        self._location = location

    @cached_property
    def store(self) -> Store:
        return open_store(self._location)

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()

    def found_none(self, message: str) -> None:
        log = self.store.log
        hint(message if log.exists() else f"There is no store at {log.location} yet.")

    def find(self, start: str, *kinds: Kind[Any]) -> str:
        """The id that is `start`, or else the only one that begins with it."""
        log, nouns = self.store.log, " or ".join(NOUNS[kind.name] for kind in kinds)
        if any(log.journal(kind, start).stream.stamp() for kind in kinds):
            return start
        query = Query(prefix=start, limit=6)
        ids = sorted({each.id for kind in kinds for each in log.summaries(kind, query)})
        if len(ids) == 1:
            return ids[0]
        if ids:
            choices = ", ".join(map(repr, ids[:5])) + ", ..." * (len(ids) > 5)
            raise ConflictError(f"More than one {nouns} begins with {start!r}: {choices}.")
        if not log.exists():
            raise NotFoundError(f"There is no store at {log.location}. Name one with --store.")
        raise NotFoundError(f"There is no {nouns} {start!r} in {log.location}.")

    def session(self, id: str, lane: str = "main") -> Session:
        return self.store.session(self.find(id, SESSIONS)).lane(lane)

    def run(self, id: str) -> Run[Any]:
        return self.store.get_run(self.find(id, RUNS))

    def state(self, name: str) -> State:
        return self.store.state(self.find(name, STATES))

    def command(self, name: str, *values: str, **options: str | bool | None) -> str:
        """A command on this store that a POSIX shell reads back as these very words."""
        flags = []
        for option, value in options.items():
            flag = "--" + option.replace("_", "-")
            if isinstance(value, str):
                flags += [f"{flag}={value}"] if value.startswith("-") else [flag, value]
            elif value:
                flags.append(flag)
        looks_like_option = any(value.startswith("-") for value in values)
        rest = [*flags, "--", *values] if looks_like_option else [*values, *flags]
        words = [*self._store_option(), *name.split(), *rest]
        if not all(map(is_inert, words)):
            words = ["--escaped", *(word.encode("unicode_escape").decode() for word in words)]
        return shlex.join(["perdure", *words])

    def _store_option(self) -> list[str]:
        if self._location in (None, os.environ.get("PERDURE_STORE")):
            return []
        return ["--store", without_passwords(self._location or "")]

    @property
    def hides_password(self) -> bool:
        return self._store_option()[1:] not in ([], [self._location])


def at(ctx: typer.Context) -> Place:
    place: Place = ctx.obj
    return place


def normalised(arguments: Sequence[str]) -> list[str]:
    """With `--escaped` carried out, and with `--store` in front wherever it stood."""
    front: list[str] = []
    rest: list[str] = []
    remaining = iter(arguments)
    for word in remaining:
        if word == "--":
            rest += [word, *remaining]
        elif word == "--store":
            front += [word, next(remaining, "")]
        else:
            (front if word.startswith("--store=") else rest).append(word)
    if rest[:1] != ["--escaped"]:
        return front + rest
    try:
        return [w.encode("raw_unicode_escape").decode("unicode_escape") for w in front + rest[1:]]
    except UnicodeError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--escaped") from None


def unique_prefix(start: str, ids: Sequence[str]) -> str:
    """The only one of `ids` that begins with `start`. Failing that, `start` as it is."""
    found = {id for id in ids if start and id.startswith(start)}
    return found.pop() if len(found) == 1 else start


def require_whole(given: str, found: str, is_unasked: bool) -> None:
    """Or deleting `job-1` twice would take `job-10` the second time."""
    if is_unasked and given != found:
        raise NotFoundError(
            f"There is no {given!r}, only {found!r}. With --yes, give the whole id."
        )
