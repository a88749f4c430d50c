"""When a thread's messages join the conversation that its session shows.

LangGraph stores checkpoints in order, and writes in any order. So a write shows its messages only
if its checkpoint is stored and they all have ids. The next checkpoint shows the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import writes_sort_key
from langgraph.checkpoint.serde.base import SerializerProtocol
from xxhash import xxh3_64_hexdigest

from perdure.adapters.langgraph.messages import standing_for
from perdure.adapters.langgraph.thread import Thread
from perdure.adapters.langgraph.values import Encoder, decode, is_open
from perdure.plain import JsonObject

CHANNEL = "messages"  # only here does a dict, a pair or a text count as a message


def can_show(
    thread: Thread, checkpoint_id: str, task_id: str, writes: Sequence[tuple[str, Any]]
) -> bool:
    # With durability="exit", later steps write to the first one's checkpoint, under such ids.
    return (
        checkpoint_id in thread.namespaces
        and not task_id.startswith("ffffffff-")
        and all(
            isinstance(item, BaseMessage) and item.id
            for channel, value in writes
            if channel == CHANNEL
            for item in (value if type(value) is list else [value])
        )
    )


def show_news(
    values: Mapping[str, Any],
    namespace: str,
    parent: JsonObject | None,
    thread: Thread,
    encoder: Encoder,
    serde: SerializerProtocol,
) -> JsonObject:
    """Show what a checkpoint has that its parent lacks. Returns the fields that record this."""
    if not is_open(serde):
        return {}
    news, ends = list(_written(values, parent, thread, serde)), {}
    for channel, items in values.items():
        if type(items) is list and items:
            if channel == CHANNEL or isinstance(items[-1], BaseMessage):
                end = (parent or {}).get("ends", {}).get(channel)
                news += [(channel, item) for item in _after(end, items, serde)]
                ends[channel] = [len(items), _mark(items[-1], serde)]
    shown = []
    for channel, item in news:
        if channel == CHANNEL or isinstance(item, BaseMessage):
            # A subgraph starts with its parent's messages, and only ids could tell them from news.
            if (message := standing_for(item)) and (message.id or not namespace):
                shown.append(encoder.show(message))
    return {name: value for name, value in (("shown", shown), ("ends", ends)) if value}


def _written(
    values: Mapping[str, Any], parent: JsonObject | None, thread: Thread, serde: SerializerProtocol
) -> Iterator[tuple[str, Any]]:
    """A DeltaChannel has its news only in the parent's writes, which LangGraph stores first."""
    seqs = thread.unshown.get(parent["id"], ()) if parent else ()
    tasks = {batch["task"]: batch for batch in (thread.lines[seq]["data"] for seq in seqs)}
    for task in sorted(tasks, key=lambda task: writes_sort_key(tasks[task]["path"], task, 0)):
        for index, channel, node in tasks[task]["writes"]:
            if index >= 0 and type(values.get(channel)) is not list:
                value = decode(node, thread, serde)
                is_pair = type(value) is list and len(value) == 2 and type(value[0]) is str
                is_one = type(value) is not list or (is_pair and standing_for(value))
                yield from ((channel, item) for item in ([value] if is_one else value))


def _after(end: list[Any] | None, items: list[Any], serde: SerializerProtocol) -> list[Any]:
    """The items after the one that ended the parent's list, which may have been trimmed since."""
    length, mark = end or (0, None)
    for count in range(min(length, len(items)), 0, -1):
        if _mark(items[count - 1], serde) == mark:
            return items[count:]
    return items[length:]


def _mark(item: Any, serde: SerializerProtocol) -> str:
    return (isinstance(item, BaseMessage) and item.id) or xxh3_64_hexdigest(
        serde.dumps_typed(item)[1]
    )
