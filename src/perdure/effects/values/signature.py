"""A function's arguments and result as JSON."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from perdure.effects.values.codec import Codec, outline
from perdure.errors import InvalidValueError
from perdure.plain import JsonObject

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Signature:
    """Annotations are resolved at first use, so they may name types that are defined later.

    `*args` is stored as a list under its own name, and each of `**kwargs` under its key.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._source = source = _source_of(fn)
        self.name: str = getattr(fn, "__name__", None) or source.__name__
        self._locals = _defining_scope(source)

    @cached_property
    def returns(self) -> Codec:
        annotation = self._resolved(self._signature.return_annotation, "its result")
        if get_origin(annotation) in (Awaitable, Coroutine):
            annotation = get_args(annotation)[-1]
        return Codec(annotation)

    @property
    def description(self) -> str:
        return self._docstring[0]

    def dump(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JsonObject:
        """The arguments that were given, by the names of their parameters."""
        given = self._named(args, kwargs)
        return {name: self._codec(name).dump(value, name) for name, value in given.items()}

    def outline(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JsonObject:
        """As `dump`, for arguments that are only compared. A method's object is left out."""
        given = self._named(args, kwargs)
        return {n: outline(value, n) for n, value in given.items() if n not in ("self", "cls")}

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not kwargs and len(args) in self._simple_counts:
            return dict(zip(self._signature.parameters, args, strict=False))
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidValueError(f"{self.name}() cannot be called so: {error}.") from None
        rest: dict[str, Any] = given.pop(self._rest, {})
        return given | rest

    def bind(self, arguments: JsonObject) -> partial[Any]:
        """The call that `arguments` stand for, each checked and converted into a private copy."""
        if type(arguments) is not dict and not isinstance(arguments, Mapping):
            raise InvalidValueError(f"The arguments of {self.name} must be an object.")
        values = {}
        for name, data in arguments.items():
            values[name] = self._codec(name).load(data, name)
        for name in self._required:
            if name not in values:
                raise InvalidValueError(f"{self.name} needs the argument {name!r}.", path=name)
        args: list[Any] = []
        for parameter in self._positional:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                args.extend(values.pop(parameter.name, ()))
            else:
                args.append(values.pop(parameter.name, parameter.default))
        return partial(self.fn, *args, **values)

    def schema(self) -> JsonObject:
        """The JSON Schema of the object that `bind` takes."""
        properties, definitions = {}, {}
        for name, codec in self._codecs.items():
            properties[name] = schema = codec.schema()
            definitions.update(schema.pop("$defs", {}))
            if text := self._docstring[1].get(name) or _note_in(codec.annotation):
                schema["description"] = text
            if type(default := self._signature.parameters[name].default) in (str, int, bool):
                schema["default"] = default
        whole = {
            "type": "object",
            "properties": properties,
            "required": list(self._required),
            "additionalProperties": (properties.pop(self._rest) or True) if self._rest else False,
        }
        return whole | {"$defs": definitions} if definitions else whole

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    def _of_kind(self, *kinds: object) -> list[Parameter]:
        return [each for each in self._signature.parameters.values() if each.kind in kinds]

    @cached_property
    def _rest(self) -> str:
        return "".join(each.name for each in self._of_kind(Parameter.VAR_KEYWORD))

    @cached_property
    def _required(self) -> list[str]:
        parameters = self._signature.parameters.values()
        return [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]

    @cached_property
    def _positional(self) -> list[Parameter]:
        """The parameters that cannot be given by name."""
        if star := self._of_kind(Parameter.VAR_POSITIONAL):
            return self._of_kind(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD) + star
        return self._of_kind(Parameter.POSITIONAL_ONLY)

    @cached_property
    def _simple_counts(self) -> range:
        """How many arguments, all given by position, need no more matching than that."""
        names = self._of_kind(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        if any(each.name in self._required for each in self._of_kind(Parameter.KEYWORD_ONLY)):
            return range(0)
        return range(len(self._required), len(names) + 1)

    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        codecs = {}
        for name, parameter in self._signature.parameters.items():
            annotation = self._resolved(parameter.annotation, repr(name))
            if parameter.kind is Parameter.VAR_POSITIONAL:
                annotation = list[annotation]  # type: ignore[valid-type]
            elif parameter.default is None and annotation is not Any:
                annotation = annotation if _note_in(annotation) else annotation | None
            codecs[name] = Codec(annotation)
        return codecs

    def _codec(self, name: str) -> Codec:
        if codec := self._codecs.get(name) or self._codecs.get(self._rest):
            return codec
        known = ", ".join(self._codecs) or "none"
        raise InvalidValueError(
            f"{self.name} has no argument {name!r}. Its arguments: {known}.", path=name
        )

    def _resolved(self, annotation: Any, of: str) -> Any:
        if annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        scope = getattr(self._source, "__globals__", {})
        try:
            return get_type_hints(holder, scope, self._locals, include_extras=True)["it"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise InvalidValueError(
                f"{self.name} has an annotation for {of} that cannot be resolved: {error}. "
                "Import that type at run time, not only for type checkers."
            ) from None

    @cached_property
    def _docstring(self) -> tuple[str, dict[str, str | None]]:
        text = inspect.getdoc(self._source if isinstance(self.fn, partial) else self.fn)
        if not text:
            return "", {}
        from docstring_parser import parse

        parsed = parse(text)
        notes = {each.arg_name.lstrip("*"): each.description for each in parsed.params}
        return ((parsed.description or "").strip() if notes else text), notes


def _note_in(annotation: Any) -> str | None:
    """The text in `Annotated[int, "text"]`."""
    extras = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((extra for extra in extras if isinstance(extra, str)), None)


def _source_of(fn: Any) -> Any:
    """The plain function behind partials, decorators and callable objects."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) or isinstance(fn, type) else type(fn).__call__


def _defining_scope(source: Any) -> dict[str, Any]:
    """The local names that a nested function's quoted annotations refer to."""
    if "<locals>" not in getattr(source, "__qualname__", "") or not hasattr(source, "__code__"):
        return {}
    frame: FrameType | None = sys._getframe()
    while frame and not any(const is source.__code__ for const in frame.f_code.co_consts):
        frame = frame.f_back
    if frame is None:
        return {}
    written = str(inspect.get_annotations(source))
    return {name: value for name, value in frame.f_locals.items() if name in written}
