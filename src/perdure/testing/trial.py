"""Runs a scenario once, in a child process that can be killed at a chosen point."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

import perdure.store
from perdure.effects.current import Current
from perdure.effects.policy import Policy
from perdure.effects.witness import witnesses
from perdure.errors import PerdureError
from perdure.log import Commit, Kind, Stream, lines
from perdure.store import Store


class Effect(msgspec.Struct, frozen=True, tag=True):
    call: str  # its name and arguments
    key: str
    is_safe: bool


class Point(msgspec.Struct, frozen=True, tag=True):
    what: str


class Failure(msgspec.Struct, frozen=True, tag=True):
    error: str
    trace: str


Note = Effect | Point | Failure


def trial(
    work: Callable[[Store], object], folder: Path, location: str, kill_at: int | None
) -> list[Note]:
    """What the child saw. It is killed at the point of that number, if it gets that far."""
    if not hasattr(os, "fork"):
        raise PerdureError("The crash kit needs fork and SIGKILL, so it does not run on Windows.")
    notes = folder.with_suffix(".notes")
    sys.stdout.flush()
    with notes.open("wb", buffering=0) as file:
        if (pid := os.fork()) == 0:
            _Child(file.fileno(), kill_at).run(work, folder, location)
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    seen: list[Note] = msgspec.json.Decoder(Note).decode_lines(notes.read_bytes())
    was_killed = kill_at is not None and sum(isinstance(note, Point) for note in seen) > kill_at
    return seen if status == 0 or was_killed else [*seen, Failure(f"exit status {status}", "")]


class _Child:
    def __init__(self, notes: int, kill_at: int | None) -> None:
        self._notes, self._points_left = notes, kill_at
        self._mutex = threading.RLock()

    def run(self, work: Callable[[Store], object], folder: Path, location: str) -> NoReturn:
        try:
            os.chdir(folder)
            store = perdure.store.open(location)
            store.log.stream = partial(self._watched, store.log.stream)  # type: ignore[method-assign]
            witnesses.append(self._witness)
            with store:
                work(store)
        except BaseException as error:
            said = f"{type(error).__name__}: {error}"
            self._note(Failure(_printable(said), _printable(traceback.format_exc())))
        finally:
            sys.stdout.flush()
            os._exit(0)

    def _watched(self, make: Callable[..., Stream], kind: Kind[Any], id: str) -> Stream:
        stream = make(kind, id)
        for method in ("append", "create"):
            setattr(stream, method, partial(self._commit, stream, getattr(stream, method)))
        return stream

    def _commit(self, stream: Stream, write: Callable[..., Any], *args: Any) -> Any:
        commit = next(arg for arg in args if isinstance(arg, Commit))
        records = map(lines.unpack, commit.lines) if isinstance(commit.lines, list) else ()
        held = ", ".join(filter(None, (each.get("type") for each in records)))
        what = f"a commit to {stream.kind.name}/{stream.id} ({held})"
        self._point(f"before {what}")
        position = write(*args)
        self._point(f"after {what}")
        return position

    def _witness(self, policy: Policy, call: Current, fn: Callable[[], Any]) -> None:
        keywords = getattr(fn, "keywords", {})
        given = [*map(repr, getattr(fn, "args", ())), *(f"{k}={v!r}" for k, v in keywords.items())]
        shown = _printable(f"{call.name}({', '.join(given)})")
        with self._mutex:
            self._note(Effect(shown, call.key, policy.replay == "safe"))
            self._point(f"inside {shown:.200}, after its effect")

    def _point(self, what: str) -> None:
        with self._mutex:
            self._note(Point(_printable(what)))
            if self._points_left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if self._points_left:
                self._points_left -= 1

    def _note(self, note: Note) -> None:
        os.write(self._notes, msgspec.json.encode(note) + b"\n")


def _printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
