"""An index of one thread's session, and the cache that keeps a few of them in memory.

A thread's lines are messages and records. Those with a `key` hold a value, once; checkpoints and
writes name values by their keys. The main lane has the messages in the order they were made.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import TypeVar

from perdure import plain
from perdure.adapters.langgraph.lines import Lines
from perdure.adapters.sessions import Sessions
from perdure.log import Record, lines
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.waiting.threads import if_free

T = TypeVar("T")

FRAMEWORK = "langgraph"
CHECKPOINT, WRITES, VALUE = "langgraph.checkpoint", "langgraph.writes", "langgraph.value"
GUARD, PROGRESS = "langgraph.guard", "langgraph.progress"

CACHED_BYTES = 48 << 20
CACHED_THREADS = 1024
INDEX_BYTES_PER_LINE = 250


class Thread:
    """The index has the numbers of lines, so it outlasts their bytes."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.reset()

    def reset(self, generation: str | None = None) -> None:
        self._generation = generation
        self.seq = self._index_size = 0
        self.lines = Lines()
        self.values: dict[str, int] = {}
        # A message is often written without an id, and gets one on its way into a checkpoint.
        self.unnamed: Counter[str] = Counter()
        self.unshown: dict[str, list[int]] = {}  # writes, until their checkpoint has a child
        self.checkpoints: dict[str, dict[str, int]] = {}  # by namespace and id
        self.hidden: set[tuple[str, str]] = set()  # deleted, but a DeltaChannel builds on them
        self.latest: dict[str, str] = {}
        self._writes: dict[tuple[str, str], list[int]] = {}
        self.namespaces: dict[str, str] = {}  # of each checkpoint
        self.sites: dict[str, JsonObject] = {}  # guarded calls, by where they were made
        self.calls: dict[str, list[JsonObject]] = {}  # and by what they were
        self.claims: dict[str, JsonObject] = {}  # the last for each run
        self._progress: dict[str, list[int]] = {}
        # The root checkpoints that the main lane goes on from: the last, and any turned to since.
        self.anchors: set[str] = set()

    @property
    def size(self) -> int:
        return self._index_size + self.lines.size

    def catch_up(self, view: SessionView) -> None:
        generation = view.position.generation if view.position else None
        if generation != self._generation or view.seq < self.seq:
            self.reset(generation)
        self.lines.view = view
        for page in view.pages(self.seq + 1) if view.seq > self.seq else ():
            for line in page:
                self._take(lines.unpack(line), line)
            if self.lines.size > CACHED_BYTES:
                self.lines.drop()

    def committed(self, records: list[Record]) -> None:
        """Spares reading back our own commit, which followed the last `catch_up`."""
        if self._generation:
            for record in records:
                self._take(record, plain.encode(record))

    def _take(self, record: Record, line: bytes) -> None:
        name, data, seq = record.get("name"), record.get("data", record), record["seq"]
        if name == CHECKPOINT:
            namespace, id = data["ns"], data["id"]
            self.checkpoints.setdefault(namespace, {})[id] = seq
            self.namespaces[id] = namespace
            self.unshown.pop(data["parent"], None)
            if data.get("hidden"):
                self.hidden.add((namespace, id))
            else:
                self.latest[namespace] = max(id, self.latest.get(namespace, id))
            if not namespace:
                self.anchors = {id}
        elif name == WRITES:
            self._writes.setdefault((data["ns"], data["id"]), []).append(seq)
            if data.get("unshown"):
                self.unshown.setdefault(data["id"], []).append(seq)
            if data.get("turned"):
                self.anchors.add(data["id"])
        elif name == GUARD:
            self.sites[data["site"]] = self.claims[data["run"]] = data
            for digest in {data["call"], data.get("step", data["call"])}:
                self.calls.setdefault(digest, []).append(data)
            self._index_size += 3 * len(line)
        elif name == PROGRESS:
            self._progress.setdefault(data["run"], []).append(seq)
        elif key := key_of(record):
            self.values[key] = seq
            if name != VALUE:
                if "nameless" not in record:
                    self.unnamed[key] += 1
            elif "named" in data["value"]:
                nameless = data["value"]["named"]
                self.unnamed[nameless] = max(0, self.unnamed[nameless] - 1)
        self.lines.keep(seq, line)
        self.seq, self._index_size = seq, self._index_size + INDEX_BYTES_PER_LINE

    def checkpoint(self, namespace: str, id: str | None) -> JsonObject | None:
        seq = self.checkpoints.get(namespace, {}).get(id or "")
        return self.lines[seq]["data"] if seq else None

    def visible(self) -> Iterator[tuple[str, str]]:
        for namespace, ids in self.checkpoints.items():
            yield from ((namespace, id) for id in ids if (namespace, id) not in self.hidden)

    def ancestors(self, checkpoint: JsonObject) -> Iterator[JsonObject]:
        seen = {checkpoint["id"]}
        while parent := self.checkpoint(checkpoint["ns"], checkpoint["parent"]):
            if parent["id"] in seen:
                return
            seen.add(parent["id"])
            yield (checkpoint := parent)

    def writes(self, namespace: str, id: str) -> Iterator[JsonObject]:
        return (self.lines[seq]["data"] for seq in self._writes.get((namespace, id), ()))

    def origin(self, id: str) -> str:
        """The checkpoint that this one is an edit or a fork of, or else itself."""
        return str((self.checkpoint(self.namespaces[id], id) or {}).get("origin", id))

    def progress(self, run: str) -> JsonObject:
        notes = (self.lines[seq]["data"] for seq in self._progress.get(run, ()))
        return {name: value for note in notes for name, value in note.items()}

    def has_finished(self, claim: JsonObject) -> bool:
        """Whether the task that made this guarded call has."""
        namespace = self.namespaces.get(claim["checkpoint"])
        if namespace is None:  # pruned, along with the progress of the tasks that had finished
            return not self.progress(claim["run"])
        own = (w for w in self.writes(namespace, claim["checkpoint"]) if w["task"] == claim["task"])
        return any(index >= 0 for batch in own for index, _, _ in batch["writes"])


def key_of(record: Record) -> str | None:
    return (record["data"] if record.get("name") == VALUE else record).get("key")


class Threads:
    """A store's threads. Those used last stay in memory, and others are read again when needed."""

    def __init__(self, store: Store) -> None:
        self.sessions = Sessions(store, FRAMEWORK)
        self._threads: OrderedDict[str, tuple[Thread, int]] = OrderedDict()
        self._size = 0
        self._mutex = threading.Lock()

    def read(self, id: str, find: Callable[[Thread], T]) -> T:
        """`find` starts over if another process rewrites the thread under it."""

        def look(view: SessionView) -> T:
            thread.catch_up(view)
            return find(thread)

        with (thread := self._thread(id)).mutex:
            try:
                return self.sessions.look(id, look)
            finally:
                self._used(id, thread)

    def commit(self, id: str, write: Callable[[Thread, Writer], T]) -> T:
        def decide(writer: Writer) -> tuple[T, list[Record]]:
            thread.catch_up(writer.draft.view)
            return write(thread, writer), writer.draft.records

        with (thread := self._thread(id)).mutex:
            try:
                result, records = self.sessions.commit(id, decide)
                thread.committed(records)
            finally:
                self._used(id, thread)
        return result

    def _thread(self, id: str) -> Thread:
        with self._mutex:
            return (self._threads.get(id) or self._threads.setdefault(id, (Thread(), 0)))[0]

    def _used(self, id: str, thread: Thread) -> None:
        thread.lines.view = None  # it would keep the stream open
        with self._mutex:
            self._size += thread.size - self._threads.pop(id, (None, 0))[1]
            self._threads[id] = thread, thread.size
            if self._size > CACHED_BYTES:
                self._drop_lines()
            while len(self._threads) > (1 if self._size > CACHED_BYTES else CACHED_THREADS):
                self._size -= self._threads.popitem(last=False)[1][1]

    def _drop_lines(self) -> None:
        """Lines go first: a turn needs few of them back, but an index needs them all."""
        for id, (thread, size) in list(self._threads.items()):
            if thread.lines.size and if_free(thread.mutex, thread.lines.drop):
                self._size += thread.size - size
                self._threads[id] = thread, thread.size
                if self._size <= CACHED_BYTES * 7 // 8:  # so that not every call comes here
                    return

    def forget(self, id: str) -> None:
        with self._mutex:
            self._size -= self._threads.pop(id, (None, 0))[1]
