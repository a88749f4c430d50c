"""A stream and its fold, kept in step: check, write, sync, and only then apply."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeVar

from perdure.errors import InvalidValueError, PerdureError, VersionError
from perdure.ids import now_ms
from perdure.log import lines
from perdure.log.contract import Commit, F, Key, Kind, Lease, Moved, Position, Record, Stream
from perdure.log.layout import mark_of
from perdure.log.view import View
from perdure.plain import JsonObject
from perdure.waiting import Work, pause

if TYPE_CHECKING:
    from perdure.log.log import Log

T = TypeVar("T")

# A checkpoint is saved once the tail has this many records or bytes.
TAIL_RECORDS = 128
TAIL_BYTES = 256 << 10
TURNS = 1000  # with other writers kept out, only a `decide` that itself raises `Moved` needs more

# What a fold raises when stored data is not shaped as it expects.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


class Draft(Generic[F]):
    """A commit in the making. `fold` includes the records added so far; `view` does not."""

    __slots__ = ("_indexed", "_newest", "fold", "keys", "now", "records", "seq", "view")

    def __init__(self, view: View[F]) -> None:
        self.view = view
        self.fold = view.fold.copy()
        self.seq = view.position.seq if view.position else 0
        self.now = now_ms()
        self.records: list[Record] = []
        self.keys: list[Key] = []
        self._newest: dict[str, int] = {}  # filled by `find`, which most commits never call
        self._indexed = 0

    def add(self, record: Record) -> Record:
        """Number `record` and apply it. It must be plain data that nobody changes afterwards."""
        record["seq"] = seq = self.seq + 1
        self.fold.apply(record)
        self.seq = seq
        self.records.append(record)
        for key in self.view.stream.kind.keys(record):
            self.keys.append((key, seq))
        return record

    def find(self, key: str) -> Record | None:
        self._newest.update(self.keys[self._indexed :])
        self._indexed = len(self.keys)
        if seq := self._newest.get(key):
            return self.records[seq - self.view.seq - 1]
        return self.view.find(key)


class Journal(Generic[F]):
    """Get one from `Log.journal`, which shares it between all threads of a process."""

    def __init__(self, log: Log, kind: Kind[F], stream: Stream) -> None:
        self.log, self.kind, self.stream = log, kind, stream
        self.view: View[F] = View(stream, {}, kind.fold(), None)  # as last seen; see `read`
        self.mutex = threading.RLock()
        self.listeners: tuple[Callable[[View[F]], object], ...] = ()
        self._tail_records = self._tail_bytes = self._checkpoint_bytes = 0

    def read(self) -> View[F]:
        """The stream as it is now. The very same view comes back until something changes."""
        with self.mutex:
            if self.view.position:
                try:
                    return self._catch_up(self.view, is_opening=False)
                except Moved:
                    pass
            self._tail_records = self._tail_bytes = self._checkpoint_bytes = 0
            with suppress(Moved):
                if restored := self._restore():
                    return self._catch_up(restored)
            empty = View(self.stream, {}, self.kind.fold(), None)
            return self._catch_up(empty if self.view.position else self.view)

    def commit(
        self,
        decide: Callable[[Draft[F]], T],
        *,
        lease: Lease | None = None,
        header: JsonObject | None = None,
    ) -> T:
        """Store what `decide` adds to its draft as one commit, and return what it returns.

        `decide` is called again if another writer got there first, so it must have no side
        effects. `header` gives the fields for a stream that this commit has to create.
        """
        with self.mutex:
            view = self.view if self.view.position else self.read()
            try:
                return self._attempt(view, decide, lease, header)
            except Moved:
                pass
            for _ in range(TURNS):
                with suppress(Moved):
                    return self.stream.in_turn(
                        lambda: self._attempt(self.read(), decide, lease, header)
                    )
            raise Moved(f"{self.stream.where} keeps changing. Try again.")

    def _attempt(
        self,
        view: View[F],
        decide: Callable[[Draft[F]], T],
        lease: Lease | None,
        header: JsonObject | None,
    ) -> T:
        draft, at = Draft(view), view.position
        if at and at.torn:
            for note in view.fold.after_tear(draft.now):
                draft.add(note)
        notes = len(draft.records)
        try:
            result = decide(draft)
        except Exception as error:
            if lease:  # a holder that was taken over cannot make sense of its successor's lines
                self.stream.check_lease(lease)
            if isinstance(error, PerdureError):
                self._confirm(view)
            raise
        if len(draft.records) == notes:
            self._confirm(view)
            return result
        if at:
            header, packed = view.header, lines.pack_commit(draft.records, at.seq + 1)
            at = self.stream.append(at, Commit(header, packed, draft.keys, draft.fold), lease)
        else:
            header = self._header(header or {})
            packed = list(lines.pack_stream(header, draft.records))
            at = self.stream.create(Commit(header, packed, draft.keys, draft.fold), lease)
        self._count(packed)
        self._publish(View(self.stream, header, draft.fold, at))
        return result

    def _confirm(self, view: View[F]) -> None:
        """A decision that writes nothing is not tested by `append`, and may rest on old news."""
        if self.read() is not view:
            raise Moved(f"{self.stream.where} has changed.")

    def create(self, header: JsonObject, records: Iterable[Record]) -> View[F]:
        """Publish a whole stream, or raise `Moved` if there is one. `records` is streamed."""
        with self.mutex:
            commit = self._whole(header, records)
            at = self.stream.create(commit, None)
            return self._publish(View(self.stream, commit.header, commit.fold, at))  # type: ignore[arg-type]

    def replace(
        self, stamp: str, header: JsonObject, records: Iterable[Record], *, keep: bool = False
    ) -> View[F]:
        """Rewrite the stream under a new generation, as `Stream.replace` describes."""
        with self.mutex:
            self.stream.replace(stamp, self._whole(header, records), keep=keep)
            return self.read()

    def delete(self, stamp: str) -> None:
        with self.mutex:
            self.stream.replace(stamp, None)
            self.read()

    def _whole(self, header: JsonObject, records: Iterable[Record]) -> Commit:
        header, fold = self._header(header), self.kind.fold()
        keys: list[Key] = []

        def numbered() -> Iterator[Record]:
            for seq, record in enumerate(records, 1):
                record["seq"] = seq
                fold.apply(record)
                for key in self.kind.keys(record):
                    keys.append((key, seq))
                yield record

        def counted() -> Iterator[bytes]:
            for line in lines.pack_stream(header, numbered()):
                self._tail_records += 1
                self._tail_bytes += len(line)
                yield line

        return Commit(header, counted(), keys, fold)

    def _header(self, fields: JsonObject) -> JsonObject:
        first = {"kind": "header", "id": self.stream.id, "createdAt": now_ms()}
        return lines.stamped(first | fields | {"id": self.stream.id})

    def lease(self, name: str, timeout: float = 0) -> Work[Lease | None]:
        """Take a lease, waiting up to `timeout` seconds. None means that it is still held."""
        began, delay = monotonic(), 0.0005
        while not (lease := self.stream.lease(name)) and (waited := monotonic() - began) < timeout:
            yield from pause(min(delay, timeout - waited))
            # A free lease lies idle until the next look, so that is kept small beside the wait.
            delay = min(2 * delay, max(0.003, waited / 64), 0.02)
        return lease

    def watch(self, listener: Callable[[View[F]], object]) -> Callable[[], None]:
        """Call `listener` with each new view, whoever wrote. Returns the way to stop.

        It runs on any thread while the journal is locked, so it must be quick and never raise:
        ring a `Bell`, or put the view in a queue.
        """

        def stop() -> None:
            with self.mutex:
                self.listeners = tuple(other for other in self.listeners if other is not listener)
                if not self.listeners:
                    self.log.watcher.remove(self)

        with self.mutex:
            self.listeners += (listener,)
            self.log.watcher.add(self)
        return stop

    def _restore(self) -> View[F] | None:
        saved = self.stream.load_checkpoint()
        if saved is None or not saved[1].startswith(mark := mark_of(self.kind.fold)):
            return None
        at, state = saved
        try:
            fold = self.kind.fold.load(state[len(mark) :])
        except MISSHAPEN:
            return None
        self._checkpoint_bytes = len(state)
        return View(self.stream, self._read_header(self.stream.page(at, 0, 0)[0]), fold, at)

    def _read_header(self, line: bytes) -> JsonObject:
        """A file that was copied to another name is the stream of that name."""
        header = lines.read_header(line, self.stream.where)
        if type(header.get("createdAt")) is not int:
            raise lines.damaged(self.stream.where, 1, "invalid_header", "the header has no time")
        return header | {"id": self.stream.id}

    def _catch_up(self, view: View[F], *, is_opening: bool = True) -> View[F]:
        header, fold, seq = view.header, view.fold, view.seq

        def take(page: list[bytes]) -> None:
            nonlocal header, fold, seq
            if is_opening:  # later lines are counted by whoever wrote them
                self._count(page)
            if fold is view.fold:
                fold = fold.copy()
            if not header:
                header, page = self._read_header(page[0]), page[1:]
            for line in page:
                seq += 1
                self._replay(fold, line, seq)

        at: Position | None = self.stream.catch_up(view.position, take)
        if at is not view.position and at != view.position:
            view = View(self.stream, header, fold, at)
        return view if view is self.view else self._publish(view)

    def _replay(self, fold: F, line: bytes, seq: int) -> None:
        stream = self.stream
        try:
            record = lines.unpack(line)
            if record["seq"] != seq:
                detail = f"record {record['seq']} stands where {seq} should"
                raise InvalidValueError(detail, code="non_consecutive_seq")
            fold.apply(record)
        except VersionError as error:
            place = f"{stream.where}, line {stream.line_of(seq)}"
            raise VersionError(f"{place}: {error} Upgrade perdure.") from None
        except MISSHAPEN as error:
            code = getattr(error, "code", "invalid_record")
            raise lines.damaged(stream.where, stream.line_of(seq), code, str(error)) from error

    def _count(self, page: list[bytes]) -> None:
        self._tail_records += len(page)
        self._tail_bytes += sum(map(len, page))

    def _publish(self, view: View[F]) -> View[F]:
        self.view = view
        if self._tail_records >= TAIL_RECORDS or self._tail_bytes >= TAIL_BYTES:
            self._checkpoint(view)
        for listener in self.listeners:
            listener(view)
        return view

    def _checkpoint(self, view: View[F]) -> None:
        # A large fold waits for a tail in proportion, so that bytes written follow the changes.
        if view.position and 2 * self._tail_bytes >= self._checkpoint_bytes:
            state = b""
            with suppress(ValueError):  # the commit is stored, and a cache must not fail it
                state = mark_of(self.kind.fold) + view.fold.dump()
                self.stream.save_checkpoint(view.position, state)
            self._tail_records, self._tail_bytes, self._checkpoint_bytes = 0, 0, len(state)
