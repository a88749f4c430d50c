"""Full-text search. The index only suggests records: each hit is read from the log and tested."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import msgspec

from perdure.errors import DamagedError, InvalidValueError, PerdureError, VersionError
from perdure.log import Kind, Log, Moved, Record, lines
from perdure.log.journal import MISSHAPEN
from perdure.session.fold import SESSIONS
from perdure.session.handle.base import checked_count
from perdure.store.search import passages
from perdure.store.search.index import Index, Indexed
from perdure.store.search.words import Question
from perdure.workflows.fold import RUNS

if TYPE_CHECKING:
    from perdure.store import Store

BEFORE, AFTER = 60, 140  # characters around a match

_PASSAGES: dict[Kind[Any], Callable[[Record], passages.Passage | None]] = {
    SESSIONS: passages.of_session,
    RUNS: passages.of_run,
}


class Hit(msgspec.Struct, frozen=True):
    """`snippet[start:end]` is what matched. The snippet is stored text."""

    kind: Literal["session", "run"]
    id: str
    seq: int  # the number of the record in its stream
    entry_id: str | None
    role: str  # a message's role, or else the type of the entry or record
    at: int | None
    snippet: str
    start: int
    end: int


def search(
    store: "Store",
    text: str,
    limit: int | None = 50,
    *,
    progress: Callable[[int, int], object] | None = None,
    on_damage: Callable[[PerdureError], object] | None = None,
) -> list[Hit]:
    """The records that have every word of `text`: the newest stream first, and its newest first.

    `progress` is given the streams that are new to the index. A stream that cannot be read is
    left out, and its error goes to `on_damage`.
    """
    if not isinstance(text, str):
        raise InvalidValueError(f"What to search for must be text, not {text!r:.80}.")
    limit = None if limit is None else checked_count(limit, "limit")
    question, log = Question(text), store.log
    if not question.keys or not log.exists():
        return []
    with ExitStack() as stack:
        file = _cache_file(log, stack)
        index = Index(file, log.cache_secret())
        stack.enter_context(closing(index.database))
        run = _Search(log, index, on_damage or (lambda _: None))
        run.catch_up(progress)
        index.save()
        return list(islice(stack.enter_context(closing(run.hits(question))), limit))  # type: ignore[type-var]


def _cache_file(log: Log, stack: ExitStack) -> BinaryIO | None:
    with suppress(OSError):
        if path := log.cache_path("search"):
            return stack.enter_context(open(path, "r+b", buffering=0))
    return None


class _Search:
    def __init__(self, log: Log, index: Index, on_damage: Callable[[PerdureError], object]) -> None:
        self._log, self._index, self._on_damage = log, index, on_damage
        self._streams = {
            index.hashed(f"{kind.name}/{id}"): (kind, id, stamp)
            for kind in _PASSAGES
            for id, stamp in log.stamps(kind).items()
        }

    def catch_up(self, progress: Callable[[int, int], object] | None) -> None:
        index = self._index
        if not index.streams.keys() <= self._streams.keys():
            index.clear()  # so that nothing stays of a file that was removed by hand
        stale = [
            name
            for name, (_, _, stamp) in self._streams.items()
            if name not in index.streams or index.streams[name].stamp != stamp
        ]
        for done, name in enumerate(stale, 1):
            kind, id, stamp = self._streams[name]
            known = index.streams.pop(name, None)
            try:
                if not (known and self._extend(kind, id, known)):
                    known = index.begin()
                    self._extend(kind, id, known)
                known.stamp, index.streams[name] = stamp, known
            except (DamagedError, VersionError) as error:
                self._on_damage(error)
            if progress:
                progress(done, len(stale))

    def _extend(self, kind: Kind[Any], id: str, known: Indexed) -> bool:
        """False if the stream did not just grow: it was replaced, or edited."""
        stream, before = self._log.journal(kind, id).stream, known.position
        seq = before.seq + 1 if before else 0

        def take(page: list[bytes]) -> None:
            nonlocal seq
            texts = []
            for line in page:
                record = lines.unpack(line) if seq else lines.read_header(line, stream.where)
                known.updated = max(known.updated, min(_time_of(record) or 0, 2**53))
                if (passage := _PASSAGES[kind](record)) and passage.text:
                    texts.append((seq, passage.text))
                seq += 1
            self._index.add(known, texts)

        try:
            known.position = stream.catch_up(before, take)
        except Moved:
            return False
        except MISSHAPEN as error:
            detail = "this record has a shape that perdure does not know"
            raise lines.damaged(stream.where, seq + 1, "invalid_record", detail) from error
        return known.position != before

    def hits(self, question: Question) -> Iterator[Hit]:
        numbers, query = self._index.candidates(question.keys)
        found = [
            (k, *self._streams[n]) for n, k in self._index.streams.items() if k.number in numbers
        ]
        found.sort(key=lambda each: (each[0].updated, each[2], each[1].name), reverse=True)
        for known, kind, id, _ in found:
            stream = self._log.journal(kind, id).stream
            try:
                if known.position and stream.catch_up(known.position, lambda _: None):
                    for seq in self._index.records(known, query):
                        record = lines.unpack(stream.page(known.position, seq, 0)[0])
                        if hit := _hit(kind, id, seq, record, question):
                            yield hit
            except Moved:  # it has just been erased or deleted
                continue
            except (DamagedError, VersionError) as error:
                self._on_damage(error)


def _time_of(record: Record) -> int | None:
    time = record.get("timestamp", record.get("at", record.get("createdAt")))
    return time if type(time) is int else None


def _hit(kind: Kind[Any], id: str, seq: int, record: Record, question: Question) -> Hit | None:
    passage = _PASSAGES[kind](record)
    if passage is None or (span := question.find(passage.text)) is None:
        return None
    (start, end), text = span, passage.text
    before = "…" * (start > BEFORE) + text[max(0, start - BEFORE) : start]
    snippet = before + text[start : end + AFTER] + "…" * (end + AFTER < len(text))
    return Hit(
        "session" if kind is SESSIONS else "run",
        id,
        seq,
        record["id"] if record.get("kind") == "entry" else None,
        passage.role,
        _time_of(record),
        snippet,
        len(before),
        len(before) + end - start,
    )
