"""A command's result, to and from its receipt. Histories in it are kept by reference."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import lru_cache
from types import FunctionType, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from perdure import plain
from perdure.effects.values import Codec, Signature
from perdure.effects.values.converters import is_plain
from perdure.plain import Json, JsonObject, to_plain
from perdure.state.draft import DraftDict, DraftHistory, DraftList
from perdure.state.patch import Path, same
from perdure.state.plan import Plan
from perdure.state.snapshot import History
from perdure.state.source import Source


def result_codec(handler: Callable[..., Any]) -> Codec | None:
    """None if the handler's results are plain data."""
    if type(handler) is FunctionType and "return" not in handler.__annotations__:
        return None
    return _returns(handler) if isinstance(handler, Hashable) else _returns.__wrapped__(handler)


@lru_cache(256)
def _returns(handler: Callable[..., Any]) -> Codec | None:
    codec = Signature(handler).returns
    return None if _is_data(codec.annotation, ()) else codec


def _is_data(annotation: Any, within: tuple[Any, ...]) -> bool:
    """Whether plain data fits this type as it is. Converting would read each history whole."""
    if is_plain(annotation) or annotation in (object, History, *within):
        return True
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if hasattr(kind, "__required_keys__"):  # a TypedDict, of typing or of typing_extensions
        return all(_is_data(part, (*within, annotation)) for part in get_type_hints(kind).values())
    if kind is Literal:
        return all(type(part) in (str, int, bool, NoneType) for part in parts)
    if kind in (dict, Mapping, MutableMapping):
        return not parts or (parts[0] is str and _is_data(parts[1], within))
    if kind in (list, Sequence, MutableSequence, Union, UnionType):
        return all(_is_data(part, within) for part in parts)
    return False


def outcome_of(result: Any, codec: Codec | None, plan: Plan) -> JsonObject:
    """`result` as a receipt holds it."""
    if plan.editing.source.shape is None:
        return {"result": (codec.dump if codec else plain.checked)(result, "result")}
    if codec:
        result = _with_histories(codec.dump(result, "result"), result)
    histories: list[Json] = []

    def stripped(value: Any, path: Path) -> Any:
        if isinstance(value, DraftHistory) and value._editing is plan.editing:
            histories.append([list(path), plan.reference_to(value)])
            return None
        if len(path) <= plain.MAX_DEPTH:
            if type(value) is dict or type(value) is DraftDict:
                return {key: stripped(item, (*path, key)) for key, item in value.items()}
            if type(value) in (list, tuple, DraftList):
                return [stripped(item, (*path, index)) for index, item in enumerate(value)]
        return value

    data = plain.checked(stripped(result, ()), "result")
    return {"result": data, "histories": histories} if histories else {"result": data}


def _with_histories(data: Json, value: Any) -> Any:
    """`data`, which is `value` converted, with its histories back in place of their copies."""
    if isinstance(value, DraftHistory):
        return value if same(data, to_plain(value)) else data
    if type(data) is dict:
        if not isinstance(value, Mapping):
            value = {key: getattr(value, key, None) for key in data}
        return {key: _with_histories(item, value.get(key)) for key, item in data.items()}
    if type(data) is list and isinstance(value, Sequence) and len(value) == len(data):
        return list(map(_with_histories, data, value))
    return data


def result_of(outcome: JsonObject, codec: Codec | None, source: Source) -> Any:
    holder = [plain.checked(outcome["result"])]
    for path, reference in outcome.get("histories", ()):
        parent, step = holder, 0
        for following in path:
            parent, step = parent[step], following
        parent[step] = History(reference, source)
    return codec.load(holder[0], "result") if codec else holder[0]
