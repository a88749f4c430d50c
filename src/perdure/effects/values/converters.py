"""The libraries that convert values: msgspec, and Pydantic for the user's own Pydantic types.

A converter reports a fault as msgspec does: "reason - at `$.path`".
"""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import lru_cache
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from perdure.errors import InvalidValueError
from perdure.plain import Json, JsonObject


def converter_for(annotation: Any) -> "_Msgspec | _Pydantic":
    try:
        return _Pydantic(annotation) if _uses_pydantic(annotation) else _Msgspec(annotation)
    except (TypeError, NameError, RuntimeError) as error:
        raise InvalidValueError(f"Values of type {annotation} cannot be stored: {error}") from error


def is_plain(annotation: Any) -> bool:
    """Whether the values of this type are JSON data already."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is dict and parts:
        return parts[0] is str and is_plain(parts[1])
    if origin in (list, Union, UnionType):
        return all(map(is_plain, parts))
    return annotation in (str, int, float, bool, None, NoneType, Any, list, dict)


def _uses_pydantic(annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return False
    return (
        hasattr(annotation, "__get_pydantic_core_schema__")
        or hasattr(annotation, "__pydantic_validator__")
        or type(annotation).__module__.startswith(("pydantic.", "annotated_types"))
        or any(map(_uses_pydantic, get_args(annotation)))
    )


class _Pydantic:
    def __init__(self, annotation: Any) -> None:
        from pydantic import TypeAdapter

        self._adapter = TypeAdapter(annotation)

    def dump(self, value: Any) -> Json:
        return self._adapter.dump_python(
            value, mode="json", round_trip=True, by_alias=False, warnings=False
        )

    def load(self, data: Json) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_python(data, strict=False, by_name=True)
        except ValidationError as error:
            first = error.errors()[0]
            path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
            raise ValueError(f"{first['msg']} - at `${path}`") from None

    def schema(self) -> JsonObject:
        return self._adapter.json_schema()


_pydantic: Callable[[Any], _Pydantic] = lru_cache(maxsize=256)(_Pydantic)


class _Msgspec:
    def __init__(self, annotation: Any) -> None:
        self._type = _supported(annotation)
        msgspec.json.Decoder(self._type)  # refuses a type that it cannot read

    def dump(self, value: Any) -> Json:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_other)

    def load(self, data: Json) -> Any:
        return msgspec.convert(data, self._type, str_keys=True, dec_hook=_load_other)

    def schema(self) -> JsonObject:
        schema = msgspec.json.schema(self._type, schema_hook=_schema_of_other)
        _hoist_definitions(schema, schema.setdefault("$defs", {}))
        return schema


class _Either(type):
    """Stands for a union that msgspec cannot tell apart. Its choices are tried in order."""

    choices: list[_Msgspec]

    def __instancecheck__(cls, instance: object) -> bool:
        return True

    def load(cls, data: Json) -> Any:
        found, reasons = [], []
        for choice in cls.choices:
            try:
                found.append(value := choice.load(data))
            except ValueError as error:
                reasons.append(str(error))
            else:
                if choice.dump(value) == data:  # a looser choice would drop fields
                    return value
        if not found:
            raise ValueError("It fits none of its types: " + "; ".join(reasons))
        return found[0]


def _supported(annotation: Any) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        try:
            msgspec.json.Decoder(annotation)
        except TypeError:
            return _Either("Either", (), {"choices": [_Msgspec(part) for part in parts]})
    if origin is Annotated:
        return Annotated[(_supported(parts[0]), *parts[1:])]
    if origin in (list, dict, tuple, set, frozenset, Sequence, Mapping, Set) and parts:
        return origin[tuple(map(_supported, parts))]
    return annotation


def _dump_other(value: Any) -> Json:
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "__plain__"):
        return value.__plain__()
    if _uses_pydantic(type(value)):
        return _pydantic(type(value)).dump(value)
    raise TypeError(f"{type(value).__name__} is not a type that JSON can bring back")


def _load_other(kind: Any, data: Json) -> Any:
    if isinstance(kind, _Either):
        return kind.load(data)
    if _uses_pydantic(kind):
        return _pydantic(kind).load(data)
    if isinstance(kind, type) and issubclass(kind, PathLike):
        return kind(data)  # type: ignore[call-arg]
    return data  # msgspec checks that it is of this type


def _schema_of_other(kind: Any) -> JsonObject:
    if isinstance(kind, _Either):
        return {"anyOf": [choice.schema() for choice in kind.choices]}
    if _uses_pydantic(kind):
        return _pydantic(kind).schema()
    if isinstance(kind, type) and issubclass(kind, PathLike):
        return {"type": "string"}
    raise InvalidValueError(f"{kind} has no JSON form. Use a dataclass or a Pydantic model.")


def _hoist_definitions(node: Json, definitions: JsonObject) -> None:
    """References are to the root, but the schemas of other types bring their own definitions."""
    for child in list(node.values() if isinstance(node, dict) else node):
        if isinstance(child, dict | list):
            _hoist_definitions(child, definitions)
            if isinstance(child, dict):
                definitions.update(child.pop("$defs", {}))
