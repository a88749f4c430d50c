"""An index of one thread's session, and the cache that keeps a few of them in memory.

A thread's lines are messages and records. Those with a `key` hold a value, once; checkpoints and
writes name values by their keys. The main lane has the messages in the order they were made.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from perdure import plain
from perdure.adapters.sessions import Sessions
from perdure.log import Record, lines
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store

T = TypeVar("T")

FRAMEWORK = "langgraph"
CHECKPOINT, WRITES, VALUE = "langgraph.checkpoint", "langgraph.writes", "langgraph.value"
GUARD = "langgraph.guard"

CACHED_BYTES = 48 << 20
CACHED_THREADS = 1024


class Thread:
    """Lines are kept as bytes: small, and each reader gets a copy."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.reset()

    def reset(self, generation: str | None = None) -> None:
        self._generation = generation
        self.seq = self.size = 0
        self.values: dict[str, bytes] = {}
        # A message is often written without an id, and gets one on its way into a checkpoint.
        self.unnamed: Counter[str] = Counter()
        self.unshown: dict[str, list[bytes]] = {}  # writes, until their checkpoint has a child
        self.checkpoints: dict[str, dict[str, bytes]] = {}  # by namespace and id
        self.hidden: set[tuple[str, str]] = set()  # deleted, but a DeltaChannel builds on them
        self.latest: dict[str, str] = {}
        self._writes: dict[tuple[str, str], list[bytes]] = {}
        self.namespaces: dict[str, str] = {}  # of each checkpoint
        self.sites: dict[str, JsonObject] = {}  # guarded calls, by where they were made
        self.calls: dict[str, list[JsonObject]] = {}  # and by what they were
        # The root checkpoints that the main lane goes on from: the last, and any turned to since.
        self.anchors: set[str] = set()

    def catch_up(self, view: SessionView) -> None:
        generation = view.position.generation if view.position else None
        if generation != self._generation or view.seq < self.seq:
            self.reset(generation)
        for page in view.pages(self.seq + 1) if view.seq > self.seq else ():
            for line in page:
                self._take(lines.unpack(line), line)

    def committed(self, records: list[Record]) -> None:
        """Spares reading back our own commit, which followed the last `catch_up`."""
        if self._generation:
            for record in records:
                self._take(record, plain.encode(record))

    def _take(self, record: Record, line: bytes) -> None:
        name, data = record.get("name"), record.get("data", record)
        if name == CHECKPOINT:
            namespace, id = data["ns"], data["id"]
            self.checkpoints.setdefault(namespace, {})[id] = line
            self.namespaces[id] = namespace
            self.unshown.pop(data["parent"], None)
            if data.get("hidden"):
                self.hidden.add((namespace, id))
            else:
                self.latest[namespace] = max(id, self.latest.get(namespace, id))
            if not namespace:
                self.anchors = {id}
        elif name == WRITES:
            self._writes.setdefault((data["ns"], data["id"]), []).append(line)
            if data.get("unshown"):
                self.unshown.setdefault(data["id"], []).append(line)
            if data.get("turned"):
                self.anchors.add(data["id"])
        elif name == GUARD:
            self.sites[data["site"]] = data
            self.calls.setdefault(data["call"], []).append(data)
        elif key := key_of(record):
            self.values[key] = line
            if name != VALUE:
                if "nameless" not in record:
                    self.unnamed[key] += 1
            elif "named" in data["value"]:
                nameless = data["value"]["named"]
                self.unnamed[nameless] = max(0, self.unnamed[nameless] - 1)
        self.seq, self.size = record["seq"], self.size + len(line)

    def checkpoint(self, namespace: str, id: str | None) -> JsonObject | None:
        line = self.checkpoints.get(namespace, {}).get(id or "")
        return plain.decode(line)["data"] if line else None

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
        return (plain.decode(line)["data"] for line in self._writes.get((namespace, id), ()))


def key_of(record: Record) -> str | None:
    return (record["data"] if record.get("name") == VALUE else record).get("key")


class Threads:
    """A store's threads. Those used last stay in memory, and others are read again when needed."""

    def __init__(self, store: Store) -> None:
        self.sessions = Sessions(store, FRAMEWORK)
        self._threads: OrderedDict[str, tuple[Thread, int]] = OrderedDict()
        self._size = 0
        self._mutex = threading.Lock()

    @contextmanager
    def reading(self, id: str) -> Iterator[Thread]:
        with (thread := self._thread(id)).mutex:
            try:
                self.sessions.look(id, thread.catch_up)
            finally:
                self._used(id, thread)
            yield thread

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
        with self._mutex:
            self._size += thread.size - self._threads.pop(id, (None, 0))[1]
            self._threads[id] = thread, thread.size
            while len(self._threads) > (1 if self._size > CACHED_BYTES else CACHED_THREADS):
                self._size -= self._threads.popitem(last=False)[1][1]

    def forget(self, id: str) -> None:
        with self._mutex:
            self._size -= self._threads.pop(id, (None, 0))[1]
