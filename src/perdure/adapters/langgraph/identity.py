"""What tells one guarded call from another."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, get_type_hints
from weakref import finalize

from langchain_core.tools import InjectedToolArg
from langgraph.config import get_config
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore

from perdure.adapters.langgraph.packing import fields_in
from perdure.adapters.steps import outlined
from perdure.effects.values import fingerprint
from perdure.plain import JsonObject

_labels: dict[int, JsonObject] = {}


class Identity(NamedTuple):
    name: str
    # Without the task's input, parts of which are not stored and differ when it runs again.
    arguments: JsonObject
    call: str  # with all arguments
    step: str  # without the graph's state, which a person may edit
    labels: JsonObject  # of a method's object, which is no data


def identify(fn: Callable[..., Any], args: Any, kwargs: Any) -> Identity:
    given, name = _own_arguments(fn, args, kwargs), fn.__name__
    owner = getattr(fn, "__self__", None)
    if "self" in given and hasattr(type(given["self"]), name):
        owner = given.pop("self")
    metadata, whole = get_config()["metadata"], outlined(given)
    node, path = metadata["langgraph_node"], metadata["langgraph_path"]
    arguments = {key: whole[key] for key, value in given.items() if not _is_state(key, value)}
    is_sent = node not in path  # by `Send` or as a @task, so its input is not the graph's state
    step = fingerprint([node, name, whole if is_sent else arguments])
    if is_sent and node == name:
        arguments = {}
    return Identity(name, arguments, fingerprint([name, whole]), step, _labels_of(owner))


def _own_arguments(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Without those that LangGraph supplies."""
    hints: dict[str, Any] = {}
    with suppress(NameError):
        hints = get_type_hints(fn, include_extras=True)

    def is_injected(name: str, value: Any) -> bool:
        marks = getattr(hints.get(name), "__metadata__", ())
        configurable = value.get("configurable") if isinstance(value, dict) else None
        return (
            isinstance(value, BaseStore | Runtime | ToolRuntime)
            or (isinstance(configurable, dict) and "checkpoint_ns" in configurable)
            or any(
                issubclass(m if isinstance(m, type) else type(m), InjectedToolArg) for m in marks
            )
        )

    given = inspect.signature(fn).bind(*args, **kwargs).arguments
    return {name: value for name, value in given.items() if not is_injected(name, value)}


def _is_state(name: str, value: Any) -> bool:
    """By its fields, which are the graph's channels. LangGraph has no public way to read them."""
    if (fields := fields_in(value)) is None:
        return False
    read, channels = get_config()["configurable"]["__pregel_read"], {}
    for field in fields:
        with suppress(KeyError):
            channels[field] = read([field]).get(field)
    if name == "state" and channels:  # a node may have added to it
        return True
    if isinstance(value, dict):
        return len(channels) == len(value) and all(
            value[key] is held or outlined({key: value[key]}) == outlined({key: held})
            for key, held in channels.items()
        )
    return len(channels) == len(fields)  # a schema may have converted the values


def _labels_of(owner: Any) -> JsonObject:
    """Its public texts and numbers as they first were, so that a counter changes nothing."""
    if (labels := _labels.get(id(owner))) is None:
        attributes = fields_in(owner) or getattr(owner, "__dict__", {})
        labels = {
            name: fingerprint(str(value))[:8]
            for name, value in attributes.items()
            if isinstance(value, str | int) and not str(name).startswith("_")
        }
        with suppress(TypeError):
            finalize(owner, _labels.pop, id(owner), None)
            _labels[id(owner)] = labels
    return labels
