"""Exceptions as JSON, so that `try` and `except` take the same path after a restart.

A record names a class, but nothing is imported or called for it: the class is looked for among the
exceptions that the process already has, and the instance is made without its `__init__`.
"""

from collections.abc import Iterator
from contextlib import suppress
from traceback import format_exception
from types import MemberDescriptorType
from typing import Any, cast
from weakref import WeakValueDictionary

from perdure.errors import InvalidValueError
from perdure.plain import JsonObject, checked

MAX_TEXT = 20_000
_PLACES = "_perdure_places"

_classes: WeakValueDictionary[str, type[Exception]] = WeakValueDictionary()


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _text(error: BaseException) -> str | None:
    with suppress(Exception):
        return str(error)
    return None


def describe(error: Exception) -> JsonObject:
    kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    kinds = [kind for kind in kinds if _is_real(kind) or _is_missing(kind)]
    _classes.update({_name(kind): kind for kind in kinds if _is_real(kind)})
    message = _text(error) or ""
    failure: JsonObject = {
        "type": _name(kinds[0]),
        "message": message[:MAX_TEXT],
        "bases": [_name(kind) for kind in kinds[1:-1]],
        "fields": dict(_fields(error)),
        "traceback": "".join(format_exception(error))[-MAX_TEXT:],
    }
    if isinstance(error, ExceptionGroup):
        failure["errors"] = [describe(each) for each in error.exceptions]
    elif len(message) <= MAX_TEXT:
        with suppress(InvalidValueError):
            failure["args"] = checked(error.args)
    return failure


def _is_real(kind: type) -> bool:
    return "_stands_in" not in vars(kind)


def _is_missing(stand_in: type) -> bool:
    return _name(stand_in) != _name(stand_in.__mro__[1])


def _fields(error: Exception) -> Iterator[tuple[str, Any]]:
    """The attributes that JSON can hold, among them built-in ones such as `errno`."""
    kind = type(error)
    slots = [name for name in dir(kind) if type(getattr(kind, name, 0)) is MemberDescriptorType]
    for name in (*vars(error), *slots):
        value = getattr(error, name, None)
        if name.startswith("__") or name in (_PLACES, "obj") or (value is None and name in slots):
            continue
        with suppress(InvalidValueError):
            if len(str(data := checked(value))) <= MAX_TEXT:
                yield name, data


def rebuild(failure: JsonObject, original: BaseException | None = None) -> Exception:
    """An instance of the recorded class, or else of its nearest base that can be made."""
    at_hand = {_name(kind): kind for kind in reversed(type(original).__mro__) if _is_real(kind)}
    for name in (failure["type"], *failure.get("bases", ())):
        if kind := at_hand.get(name) or _find(name):
            with suppress(Exception):
                return _instance(kind, failure)
    return _instance(Exception, failure)


def _instance(kind: type[Exception], failure: JsonObject) -> Exception:
    message = failure["message"]

    def made(of: Any) -> Any:
        error: Any
        if issubclass(of, ExceptionGroup):
            parts = [rebuild(each) for each in failure["errors"]]
            error = ExceptionGroup.__new__(of, failure["fields"]["message"], parts)
        elif hasattr(of, "from_exception_data"):  # Pydantic's can be made in no other way
            error = of.from_exception_data(of.__name__, [])
        else:
            error = next(k for k in of.__mro__ if k.__module__ == "builtins").__new__(of)
            error.args = tuple(checked(failure.get("args", [message])))
        for name, value in checked(failure.get("fields", {})).items():
            with suppress(AttributeError, TypeError):
                if not name.startswith("__"):
                    object.__setattr__(error, name, value)
        return error

    error: Exception = made(kind)
    module, _, name = failure["type"].rpartition(".")
    if _text(error) == message and kind.__name__ == name:
        return error
    members = {"__module__": module or "builtins", "__str__": lambda _: message, "_stands_in": True}
    return cast(Exception, made(type(name, (kind,), members)))


def _find(name: str) -> type[Exception] | None:
    # A class inside a function is made anew by each replay, and the search meets the newest first.
    if "<locals>" not in name and (found := _classes.get(name)):
        return found
    tail, alike, kinds = name.rpartition(".")[2], None, [Exception]
    while kinds:
        kind = kinds.pop()
        kinds += kind.__subclasses__()
        if kind.__name__ != tail or not _is_real(kind):
            continue
        if _name(kind) == name:
            _classes[name] = kind
            return kind
        if name.startswith("__main__.") or kind.__module__ == "__main__":
            alike = kind  # a script's module has another name under a worker
    return alike


def blame(error: BaseException, places: list[str]) -> None:
    """Note which failed steps `error` stands for, so that a retry of the run knows them."""
    vars(error)[_PLACES] = places


def is_recorded(error: BaseException) -> bool:
    """Whether `error` is the outcome of a step."""
    return bool(vars(error).get(_PLACES))


def blamed(error: BaseException | None) -> list[str]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if places := vars(error).get(_PLACES):
            return list(places)
        if isinstance(error, BaseExceptionGroup):
            return [place for each in error.exceptions for place in blamed(each)]
        error = error.__cause__ or error.__context__
    return []
