"""Copies one store into another, byte for byte. It only ever adds to the target."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from perdure.errors import (
    DamagedError,
    InvalidValueError,
    NotFoundError,
    StorageError,
    VersionError,
)
from perdure.log import Commit, Draft, Journal, Kind, Moved, Query, Summary, View, lines
from perdure.log.contract import Key
from perdure.store.kinds import KINDS
from perdure.waiting import twin

if TYPE_CHECKING:
    from perdure.store import Store

Outcome: TypeAlias = Literal["copied", "extended", "same", "ahead", "gone", "differs", "failed"]

ATTEMPTS = 3


class Copied(msgspec.Struct, frozen=True):
    """What became of one stream. `detail` explains an outcome that is not `ok`."""

    kind: str
    id: str
    outcome: Outcome
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.outcome not in ("differs", "failed")


class _Unreadable(Exception):
    """Storage failed to give a stream of the source. A failure of the target ends the copy."""


def copy(
    source: "Store",
    target: "Store",
    progress: Callable[[Copied, int, int], object] | None = None,
    *,
    kinds: Sequence[Kind[Any]] = KINDS,
) -> list[Copied]:
    """Bring `target` up to date with `source`. Safe to interrupt, and to run again.

    `progress` is given each stream's outcome, the number of streams done, and the total.
    A stream that differs or cannot be read is reported, and does not stop the others.
    """
    if not source.log.exists():
        raise NotFoundError(f"There is no store at {source.log.location} to copy.")
    if source.log.location == target.log.location:
        raise InvalidValueError(f"{source.log.location} cannot be copied into itself.")
    streams = [(kind, each) for kind in kinds for each in source.log.summaries(kind, Query())]
    results: list[Copied] = []
    for kind, listed in streams:
        results.append(Copied(kind.name, listed.id, *_attempt(source, target, kind, listed)))
        if progress:
            progress(results[-1], len(results), len(streams))
    return results


acopy = twin(copy)


def _attempt(
    source: "Store", target: "Store", kind: Kind[Any], listed: Summary
) -> tuple[Outcome, str]:
    if listed.status == "damaged":  # it may be listed by its file's name, which opens nothing
        return "failed", listed.details["error"]
    ours, theirs = source.log.journal(kind, listed.id), target.log.journal(kind, listed.id)
    problem = ""
    for _ in range(ATTEMPTS):
        try:
            with _reading():
                view = ours.read()
            outcome = _copy_stream(view, theirs)
        except Moved as error:
            problem = str(error)
        except (DamagedError, VersionError) as error:
            return "failed", str(error)
        except _Unreadable as error:
            source.log.exists()  # raises if the server is gone, and not just this stream
            return "failed", str(error)
        else:
            if outcome == "differs":
                return outcome, f"{theirs.stream.where} holds other records, and was left as it is."
            return outcome, ""
    return "failed", problem


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise _Unreadable(str(error)) from error


def _copy_stream(source: View[Any], target: Journal[Any]) -> Outcome:
    if source.position is None:
        return "gone"
    fold, notes = _noting_tear(source)

    def wanted() -> Iterator[bytes]:
        with _reading():
            yield from chain(_lines(source), notes)

    there = target.read()
    if there.position is None:
        keys: list[Key] = []
        indexed = _indexed(wanted(), target.kind, keys)
        target.stream.create(Commit(source.header, indexed, keys, fold), None)
    elif relation := _compare(wanted(), there):
        return relation
    else:
        _extend(there, islice(wanted(), there.seq + 1, None))
    if _compare(wanted(), target.read()) not in ("same", "ahead"):
        raise StorageError(f"{target.stream.where} does not read back as it was written.")
    return "extended" if there.position else "copied"


def _noting_tear(view: View[Any]) -> tuple[Any, list[bytes]]:
    """A torn commit is not copied, so record what the next writer would have recorded of it."""
    if not (view.position and view.position.torn):
        return view.fold, []
    draft = Draft(view)
    # Dated by the stream and not by the clock, so that a second run finds the same bytes.
    for note in view.fold.after_tear(view.fold.summary(view.header).updated):
        draft.add(note)
    return draft.fold, lines.pack_commit(draft.records, view.seq + 1)


def _lines(view: View[Any]) -> Iterator[bytes]:
    assert view.position
    return chain(view.stream.page(view.position, 0, 0), chain.from_iterable(view.pages(1)))


def _indexed(packed: Iterator[bytes], kind: Kind[Any], keys: list[Key]) -> Iterator[bytes]:
    for seq, line in enumerate(packed):
        if seq:
            keys += ((key, seq) for key in kind.keys(lines.unpack(line)))
        yield line


def _compare(wanted: Iterator[bytes], there: View[Any]) -> Outcome | None:
    """None if `there` is a strict prefix. The first line holds the generation."""
    if there.position is None:
        raise Moved(f"{there.stream.where} was deleted during the copy. Try again.")
    for ours, theirs in zip_longest(wanted, _lines(there)):
        if ours != theirs:
            return "ahead" if ours is None else None if theirs is None else "differs"
    return "same"


def _extend(view: View[Any], rest: Iterator[bytes]) -> None:
    """One commit at a time, as they were made: only the last commit of a file may be torn."""
    draft, packed = Draft(view), []
    for line in rest:
        draft.add(lines.unpack(line))
        packed.append(line)
        if lines.ends_commit(line):
            assert view.position
            commit = Commit(view.header, packed, draft.keys, draft.fold)
            end = view.stream.append(view.position, commit, None)
            view = View(view.stream, view.header, draft.fold, end)
            draft, packed = Draft(view), []
