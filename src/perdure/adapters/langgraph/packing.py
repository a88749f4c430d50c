"""A value that stands alone, such as a guarded call's result, as JSON and back."""

from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic import BaseModel

from perdure.adapters import items
from perdure.adapters.langgraph.values import is_open, loaded, spelled
from perdure.plain import Json

_PACKED = "langgraph.value"


def packed(value: Any, serde: SerializerProtocol) -> Json:
    """Plain data is itself, so that a person can give it too."""
    if is_open(serde) and not (type(value) is dict and _PACKED in value):
        with suppress(ValueError):
            return items.exact_copy(value)
    return {_PACKED: spelled(*serde.dumps_typed(value)), "tuple": _tuples_in(value)}


def unpacked(data: Json, serde: SerializerProtocol) -> Any:
    if type(data) is not dict or _PACKED not in data:
        return data
    return _with_tuples(loaded(data[_PACKED], serde), data["tuple"])


def fields_in(value: Any) -> dict[Any, Any] | None:
    """The named parts of what could be a graph's state or an update to it."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return {"arg": value.arg} if isinstance(value, Send) else None


def _tuples_in(value: Any) -> Json:
    """The serializer makes lists of tuples, and a reducer takes a list for several updates.

    Parts are known by position, since their names may be secret.
    """
    parts = value if isinstance(value, list | tuple) else (fields_in(value) or {}).values()
    within = {str(at): found for at, part in enumerate(parts) if (found := _tuples_in(part))}
    return [type(value) is tuple, within] if within else type(value) is tuple


def _with_tuples(value: Any, tuples: Json) -> Any:
    is_tuple, within = tuples if type(tuples) is list else (tuples, {})
    if tuples and isinstance(value, list | tuple):
        parts = [_with_tuples(part, within.get(str(at))) for at, part in enumerate(value)]
        return tuple(parts) if is_tuple else getattr(value, "_make", type(value))(parts)
    if within and (named := fields_in(value)):
        value = copy(value)
        assign = type(value).__setitem__ if isinstance(value, dict) else object.__setattr__
        for at, (name, part) in enumerate(named.items()):
            if str(at) in within:
                assign(value, name, _with_tuples(part, within[str(at)]))
    return value
