"""Plain JSON data: the only thing that perdure stores."""

import json
from collections.abc import Mapping
from math import isfinite
from typing import Any, TypeAlias

import msgspec

from perdure.errors import InvalidValueError

Json: TypeAlias = Any
JsonObject: TypeAlias = dict[str, Any]

MAX_RECORD_BYTES = 64 << 20
MAX_BATCH_BYTES = 1 << 30  # for a value that is stored as many records
MAX_DEPTH = 200
MAX_DIGITS = 4000  # Python refuses to print or parse integers that are much longer
_INT_BOUND = 10**MAX_DIGITS

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


class _TooLarge(Exception):
    pass


class _Refused(Exception):
    """Gathers the path on the way up, so that good values pay nothing for it."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.steps: list[str] = []


def checked(value: object, name: str = "value", limit: int = MAX_RECORD_BYTES) -> Json:
    """A private copy of `value` as plain data, or InvalidValueError with the path to the fault.

    `limit` bounds its items and characters: parts that are shared may be vast once written out.
    """
    try:
        return _copy(value, MAX_DEPTH, [limit])
    except _TooLarge:
        raise InvalidValueError(
            f"{name} cannot be stored: it is too large, and the limit is {limit >> 20:,} MiB. "
            "Keep the value elsewhere and store a reference to it.",
            path=name,
            code="too_large",
        ) from None
    except _Refused as refused:
        path = name + "".join(reversed(refused.steps))
        shown = path if len(path) <= 200 else path[:200] + "..."
        raise InvalidValueError(f"{shown} cannot be stored: {refused.reason}.", path=path) from None


def _copy(value: Any, room: int, left: list[int]) -> Json:
    kind = type(value)
    if kind is dict or kind is list or kind is tuple:
        if not room:
            raise _Refused(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        key: Any = None
        copy: Any = value.copy() if kind is dict else list(value)
        size = 2 * len(copy)
        try:
            for key, item in value.items() if kind is dict else enumerate(value):
                if kind is dict:
                    if not isinstance(key, str):
                        raise _Refused(f"its key is {type(key).__name__}, and keys must be text")
                    size += len(key)
                if type(item) is str:
                    size += len(item)
                else:
                    copy[key] = _copy(item, room - 1, left)
        except _Refused as refused:
            refused.steps.append(f".{key}" if isinstance(key, str) else f"[{key!r}]")
            raise
        left[0] -= size
        if left[0] < 0:
            raise _TooLarge
        return copy
    if kind is str or kind is bool or value is None:
        return value
    if kind is int:
        if -_INT_BOUND < value < _INT_BOUND:
            return value
        raise _Refused(f"it has more than {MAX_DIGITS:,} digits")
    if kind is float:
        if isfinite(value):
            return value
        raise _Refused(f"JSON has no {value}")
    return _copy(_simplified(value), room, left)


def _simplified(value: Any) -> Any:
    if hasattr(value, "__plain__"):
        return value.__plain__()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    for base in (list, int, float):
        if isinstance(value, base):
            return base(value)  # type: ignore[arg-type]
    raise _Refused(f"{type(value).__name__} is not JSON data")


def to_plain(value: Any) -> Json:
    """Any message, entry, snapshot or result, or a collection of them, as plain JSON data."""
    while hasattr(value, "__plain__"):
        value = value.__plain__()
    if isinstance(value, Mapping):
        return dict(zip(value, map(to_plain, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, msgspec.Struct):
        fields = map(to_plain, msgspec.structs.astuple(value))
        return dict(zip(value.__struct_encode_fields__, fields, strict=True))
    if value is None or isinstance(value, str | int | float):
        return value
    return msgspec.to_builtins(value)


def encode(value: Json) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # msgspec cannot write lone surrogates
        value = msgspec.to_builtins(value)
        text = json.dumps(value, separators=(",", ":"))
        if json.loads(text) != json.loads(json.dumps(value, ensure_ascii=False)):
            raise InvalidValueError(
                "Text with both halves of a surrogate pair side by side cannot be stored: "
                "JSON would join them into one character. Join them first."
            ) from None
        return text.encode()


def decode(data: bytes) -> Json:
    """Parse JSON, or raise ValueError."""
    try:
        try:
            return _decode(data)
        except msgspec.DecodeError:  # msgspec cannot read lone surrogates
            return json.loads(data.decode(), parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(text: str) -> float:
    if isfinite(number := float(text)):
        return number
    raise ValueError(f"{text} is not a JSON number")


def well_formed(text: str) -> str:
    """`text` with each lone surrogate replaced, for providers and terminals."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )
