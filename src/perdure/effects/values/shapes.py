"""Walks over users' values, for what the converting libraries do not check."""

import dataclasses
import json
from collections.abc import Mapping, Set
from typing import Any

import msgspec

from perdure.errors import InvalidValueError
from perdure.plain import Json

_SCALARS = frozenset({str, int, bool, type(None)})
_sorted = msgspec.json.Encoder(order="sorted").encode


def canonical(data: Json) -> bytes:
    try:
        return _sorted(data)
    except UnicodeEncodeError:  # msgspec cannot write lone surrogates
        return json.dumps(data, sort_keys=True).encode()


def _fields(value: Any) -> dict[str, Any] | None:
    """An object's fields by the names that they are stored under, or None if it has none."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return dict(zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    if hasattr(kind, "__pydantic_fields__"):
        return dict(value)
    return None


def sort_sets(value: Any, data: Json) -> None:
    """Put each list in `data` that was a set in `value` in an order that every process shares."""
    if not isinstance(data, list | dict):
        return
    parts = list(data.values()) if isinstance(data, dict) else data
    if (fields := _fields(value)) is not None:
        value = [*map(fields.get, data)] if isinstance(data, dict) else [*fields.values()]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | Set):
        for item, part in zip(value, parts, strict=False):
            sort_sets(item, part)
    if isinstance(value, Set):
        parts.sort(key=canonical)


def check_same(value: Any, back: Any, path: str) -> None:
    """Refuse `value` unless `back`, its copy by way of JSON, means the same."""
    if type(value) in _SCALARS and value == back:
        return
    if (fields := _fields(value)) is not None and type(value) is type(back):
        value, back = fields, _fields(back)
    if isinstance(value, Mapping) and isinstance(back, Mapping):
        if value.keys() == back.keys():
            for key, item in value.items():
                step = f".{key}" if isinstance(key, str) else f"[{key!r}]"
                check_same(item, back[key], path + step)
            return
        reason = "it would come back with other keys"
    elif isinstance(value, list | tuple) and isinstance(back, list | tuple):
        if len(value) == len(back):
            for index, item in enumerate(value):
                check_same(item, back[index], f"{path}[{index}]")
            return
        reason = "it would come back with another length"
    elif value == back:
        return
    elif type(value) is type(back):
        reason = f"this {type(value).__name__} would come back changed"
    else:
        reason = f"this {type(value).__name__} would come back as {type(back).__name__}"
    raise InvalidValueError(f"{path} cannot be stored: {reason}.", path=path)
