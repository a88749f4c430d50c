"""LangGraph's checkpointer, with a session for each thread."""

import builtins
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, TypeVar, overload

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from perdure.adapters.langgraph.guard import Guard
from perdure.adapters.langgraph.pruning import pruned
from perdure.adapters.langgraph.showing import can_show, show_news
from perdure.adapters.langgraph.thread import CHECKPOINT, WRITES, Thread, Threads
from perdure.adapters.langgraph.values import Encoder, Node, decode
from perdure.adapters.steps import Recover
from perdure.effects.policy import Policy, Replay
from perdure.errors import ConflictError, InvalidValueError
from perdure.log import Moved, Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.writer import Writer
from perdure.store import Store
from perdure.waiting import offload, twin

Fn = TypeVar("Fn", bound=Callable[..., Any])

_random = Random()  # of our own, since users seed the shared one

Place = tuple[str, str]  # a checkpoint's namespace and id


class PerdureSaver(BaseCheckpointSaver[str]):
    """Use it as `graph.compile(checkpointer=PerdureSaver(store))`, sync or async."""

    def __init__(self, store: Store, *, serde: SerializerProtocol | None = None) -> None:
        super().__init__(serde=serde)
        self._threads = Threads(store)
        self._sessions, self._guard = self._threads.sessions, Guard(self._threads, self.serde)

    def get_next_version(self, current: str | None, channel: None) -> str:
        """The random part keeps the versions on two forks apart."""
        count = "0" * 10 if current is None else str(current).partition(".")[0]
        return f"{int(count) + 1:0{len(count)}}.{_random.getrandbits(32):08x}"

    @overload
    def guard(self, fn: Fn, /) -> Fn: ...
    @overload
    def guard(
        self, /, *, replay: Replay = "never", recover: Recover | None = None
    ) -> Callable[[Fn], Fn]: ...
    def guard(
        self, fn: Any = None, /, *, replay: Replay = "never", recover: Recover | None = None
    ) -> Any:
        """Decorate a tool's or a node's function, so that resuming never repeats its effect."""
        policy = Policy(replay, recover)
        return self._guard.wrap(fn, policy) if fn else lambda fn: self._guard.wrap(fn, policy)

    # Reading

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread_id, namespace = _address(config)

        def find(thread: Thread) -> CheckpointTuple | None:
            id = get_checkpoint_id(config) or thread.latest.get(namespace)
            stored = thread.checkpoint(namespace, id)
            if stored is None or stored.get("hidden"):
                return None
            values = {name: self._decode(node, thread) for name, node in stored["values"].items()}
            parent = stored["parent"]
            return CheckpointTuple(
                _config(config, stored["id"]),
                self._decode(stored["checkpoint"], thread) | {"channel_values": values},
                self._decode(stored["metadata"], thread),
                _config(config, parent) if parent else None,
                [
                    (task, channel, self._decode(node, thread))
                    for task, channel, node in _pending(thread, stored)
                ],
            )

        return self._threads.read(thread_id, find)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for match in self._matches(config, filter, before, limit):
            if found := self.get_tuple(match):
                yield found

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for match in await offload(self._matches, config, filter, before, limit):
            if found := await self.aget_tuple(match):
                yield found

    def _matches(
        self,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> builtins.list[RunnableConfig]:
        wanted = (config or {}).get("configurable", {})
        only_ns, only_id = wanted.get("checkpoint_ns"), wanted.get("checkpoint_id") or None
        end = get_checkpoint_id(before) if before else None

        def find(thread: Thread) -> builtins.list[Place]:
            return [
                (namespace, id)
                for namespace, id in thread.visible()
                if only_ns in (None, namespace) and only_id in (None, id)
                if not (end and id >= end) and self._has(thread, (namespace, id), filter)
            ]

        thread_ids = [wanted["thread_id"]] if "thread_id" in wanted else self._thread_ids()
        found = [
            (id, thread_id, namespace)
            for thread_id in thread_ids
            for namespace, id in self._threads.read(str(thread_id), find)
        ]
        found.sort(reverse=True)
        return [
            {"configurable": {"thread_id": thread, "checkpoint_ns": ns, "checkpoint_id": id}}
            for id, thread, ns in found[: limit and max(limit, 0)]
        ]

    def _has(self, thread: Thread, place: Place, wanted: Mapping[str, Any] | None) -> bool:
        metadata = self._metadata(thread, place) if wanted else {}
        return all(metadata.get(name) == value for name, value in (wanted or {}).items())

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread_id, namespace = _address(config)

        def find(thread: Thread) -> dict[str, DeltaChannelHistory]:
            found: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
            wanted = set(channels)
            id = get_checkpoint_id(config) or thread.latest.get(namespace)
            start = thread.checkpoint(namespace, id)
            for ancestor in thread.ancestors(start) if start else ():
                for task, channel, node in reversed(_pending(thread, ancestor)):
                    if channel in wanted:
                        found[channel]["writes"].append((task, channel, self._decode(node, thread)))
                for channel in wanted & ancestor["values"].keys():
                    found[channel]["seed"] = self._decode(ancestor["values"][channel], thread)
                    wanted.remove(channel)
                if not wanted:
                    break
            for history in found.values():
                history["writes"].reverse()
            return found

        return self._threads.read(thread_id, find)

    # Writing

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (thread_id, namespace), parent_id = _address(config), get_checkpoint_id(config)
        rest = {name: value for name, value in checkpoint.items() if name != "channel_values"}

        def write(thread: Thread, writer: Writer) -> None:
            parent = thread.checkpoint(namespace, parent_id)
            _follow(parent, thread, writer)
            encoder, values = Encoder(thread, writer, self.serde), {}
            given = checkpoint["channel_values"]
            shown = show_news(given, namespace, parent, thread, encoder, self.serde)
            before = (
                self._decode(parent["checkpoint"], thread)["channel_versions"] if parent else {}
            )
            for channel, value in given.items():
                version = checkpoint["channel_versions"].get(channel)
                is_same = channel not in new_versions and version == before.get(channel, ...)
                if parent and is_same and channel in parent["values"]:
                    values[channel] = parent["values"][channel]
                else:
                    values[channel] = encoder.node(value)
            data = {
                "ns": namespace,
                "id": checkpoint["id"],
                "parent": parent_id,
                "leaf": writer.lane.leaf,
                "checkpoint": encoder.whole(rest),
                "metadata": encoder.whole(get_checkpoint_metadata(config, metadata)),
                "values": values,
            }
            if parent and metadata.get("source") in ("update", "fork"):
                data["origin"] = parent.get("origin", parent_id)
            writer.record("extension", name=CHECKPOINT, data=data | shown)

        self._threads.commit(thread_id, write)
        return _config(config, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        (thread_id, namespace), id = _address(config), config["configurable"]["checkpoint_id"]

        def write(thread: Thread, writer: Writer) -> None:
            data: JsonObject = {"ns": namespace, "id": id, "task": task_id, "path": task_path}

            # Writes can come after the next checkpoint, so only news may turn the lane back.
            def on_message() -> None:
                if id not in thread.anchors and "turned" not in data:
                    if _follow(thread.checkpoint(namespace, id), thread, writer):
                        data["turned"] = True

            if not (shows := can_show(thread, id, task_id, writes)):
                data["unshown"] = True
            encoder = Encoder(thread, writer, self.serde, on_message, shows=shows)
            data["writes"] = [
                [WRITES_IDX_MAP.get(channel, index), channel, encoder.node(value)]
                for index, (channel, value) in enumerate(writes)
            ]
            writer.record("extension", name=WRITES, data=data)

        self._threads.commit(thread_id, write)

    # Copying and deleting. What is deleted is erased, except what a DeltaChannel still builds on.

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = self._sessions.read(str(source_thread_id)), str(target_thread_id)
        if source.position:
            header = {name: source.header[name] for name in ("version", "cwd", "metadata")}
            header["parentSessionId"] = source.stream.id
            try:
                self._sessions.session(target).journal.create(header, source.records())
            except Moved as error:
                if self._sessions.read(target).position is None:
                    raise
                raise ConflictError(f"Thread {target!r} exists. Copy to a new id.") from error
            self._guard.copy(source.stream.id, target)

    def delete_thread(self, thread_id: str) -> None:
        self._sessions.delete(str(thread_id))
        self._guard.forget(str(thread_id))
        self._threads.forget(str(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        doomed = set(map(str, run_ids))

        def others(thread: Thread) -> set[Place]:
            runs = {
                place: self._metadata(thread, place).get("run_id") for place in thread.visible()
            }
            return {place for place, run in runs.items() if run is None or str(run) not in doomed}

        for thread_id in self._thread_ids() if doomed else ():
            self._keep(thread_id, others)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidValueError(f'strategy is "keep_latest" or "delete", not {strategy!r}.')
        if isinstance(thread_ids, str):
            raise InvalidValueError(f"`prune` takes a list of ids, such as [{thread_ids!r}].")
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._keep(str(thread_id), lambda thread: set(thread.latest.items()))

    def _keep(self, thread_id: str, choose: Callable[[Thread], set[Place]]) -> None:
        def change(view: SessionView) -> builtins.list[Record] | None:
            thread = Thread()
            thread.catch_up(view)

            def deltas_of(stored: JsonObject) -> Any:
                metadata = self._decode(stored["metadata"], thread)
                return metadata.get("counters_since_delta_snapshot") or ()

            return pruned(view, thread, choose(thread), deltas_of)

        if self._threads.read(thread_id, lambda thread: choose(thread) == set(thread.visible())):
            return
        self._sessions.rewrite(thread_id, change)
        self._threads.forget(thread_id)

    # mypy wants the base class as the type of `self` in an assignment that overrides.
    aget_tuple = twin(get_tuple)  # type: ignore[arg-type]
    aget_delta_channel_history = twin(get_delta_channel_history)  # type: ignore[arg-type]
    aput = twin(put)  # type: ignore[arg-type]
    aput_writes = twin(put_writes)  # type: ignore[arg-type]
    acopy_thread = twin(copy_thread)  # type: ignore[arg-type]
    adelete_thread = twin(delete_thread)  # type: ignore[arg-type]
    adelete_for_runs = twin(delete_for_runs)  # type: ignore[arg-type]
    aprune = twin(prune)  # type: ignore[arg-type]

    def _decode(self, node: Node, thread: Thread) -> Any:
        return decode(node, thread, self.serde)

    def _metadata(self, thread: Thread, place: Place) -> Any:
        return self._decode((thread.checkpoint(*place) or {})["metadata"], thread)

    def _thread_ids(self) -> builtins.list[str]:
        return [listed.id for listed in self._sessions.listed()]


def _address(config: RunnableConfig) -> tuple[str, str]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise InvalidValueError('Name the thread: config={"configurable": {"thread_id": "..."}}.')
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _config(config: RunnableConfig, id: str) -> RunnableConfig:
    given = config["configurable"]
    address = {"thread_id": given["thread_id"], "checkpoint_ns": given.get("checkpoint_ns") or ""}
    return {"configurable": address | {"checkpoint_id": id}}


def _follow(checkpoint: JsonObject | None, thread: Thread, writer: Writer) -> bool:
    """After time travel, the conversation goes on from where this root checkpoint left it."""
    if checkpoint is None or checkpoint["ns"] or checkpoint["id"] in thread.anchors:
        return False
    writer.move(writer.name, checkpoint["leaf"])
    return True


def _pending(thread: Thread, checkpoint: JsonObject) -> list[tuple[str, str, Node]]:
    """Of a task's writes at one index the first counts, and at a special index the last."""
    found: dict[tuple[str, int], tuple[str, str, Node]] = {}
    for batch in thread.writes(checkpoint["ns"], checkpoint["id"]):
        for index, channel, node in batch["writes"]:
            if index < 0 or (batch["task"], index) not in found:
                found[batch["task"], index] = batch["path"], channel, node
    order = sorted(found, key=lambda place: writes_sort_key(found[place][0], *place))
    return [(task, *found[task, index][1:]) for task, index in order]
