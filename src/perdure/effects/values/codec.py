"""One annotation's way to JSON and back."""

import re
from typing import Any

from xxhash import xxh3_128_hexdigest

from perdure.effects.values.converters import converter_for, is_plain
from perdure.effects.values.shapes import canonical, check_same, sort_sets
from perdure.errors import InvalidValueError
from perdure.plain import Json, JsonObject, checked

_PLACE = re.compile(r" - at `(?:key` in `)?\$(.*)`$")


def fingerprint(data: Json) -> str:
    """A digest of plain data that does not depend on the order of its keys."""
    return xxh3_128_hexdigest(canonical(data))


def outline(value: Any, name: str) -> Json:
    """`value` as plain data that tells it from others, but need not bring it back."""
    if type(value) is str or value is None:
        return value
    try:
        return checked(value, name)
    except InvalidValueError:
        return _UNTYPED.dumped(value, name)


class Codec:
    """`Any` stands for no annotation, and takes plain JSON data only."""

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = type(None) if annotation is None else annotation
        self._untyped = annotation is Any or annotation is object
        self._as_is = {
            kind for kind in (str, bool, type(None)) if self._untyped or self.annotation is kind
        }
        self._bare = self._untyped or self.annotation is int
        self._plain = is_plain(self.annotation)
        self._converter = converter_for(Any if self._untyped else self.annotation)

    def dump(self, value: Any, name: str = "value") -> Json:
        """`value` as plain data, or InvalidValueError if it would come back changed."""
        if type(value) in self._as_is:
            return value
        if self._untyped or (self._bare and type(value) is int):
            return _unannotated(value, name)
        if self._plain:
            data = checked(value, name)
            self._convert(data, name)
            return data
        data = self.dumped(value, name)
        check_same(value, self.load(data, name), name)
        return data

    def dumped(self, value: Any, name: str) -> Json:
        """As `dump`, without the check that it comes back."""
        try:
            dumped = self._converter.dump(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidValueError(f"{name} cannot be stored: {error}.", path=name) from error
        data = checked(dumped, name)
        sort_sets(value, data)
        return data

    def load(self, data: Json, name: str = "value") -> Any:
        """A private copy of what `data` stands for, or InvalidValueError with the path."""
        if type(data) in self._as_is or (self._bare and type(data) is int):
            return data
        copy = checked(data, name)
        return copy if self._untyped else self._convert(copy, name)

    def schema(self) -> JsonObject:
        """A JSON Schema, with references only where the type contains itself."""
        schema = self._converter.schema()
        known = schema.pop("$defs", {})
        recursive: JsonObject = {}

        def inlined(node: Json, within: tuple[str, ...]) -> Json:
            if isinstance(node, list):
                return [inlined(item, within) for item in node]
            if not isinstance(node, dict):
                return node
            fields = {key: inlined(item, within) for key, item in node.items()}
            if isinstance(fields.get("discriminator", 0), dict):
                fields["discriminator"].pop("mapping", None)  # it names definitions that are gone
            target = str(node.get("$ref", "")).removeprefix("#/$defs/")
            if target in within and target not in recursive:
                recursive[target] = {}
                recursive[target] = inlined(known[target], (target,))
            if target not in known or target in within:
                return fields
            del fields["$ref"]
            return inlined(known[target], (*within, target)) | fields

        whole: JsonObject = inlined(schema, ())
        return whole | {"$defs": recursive} if recursive else whole

    def _convert(self, data: Json, name: str) -> Any:
        try:
            return self._converter.load(data)
        except (TypeError, ValueError) as error:
            place = _PLACE.search(str(error))
            path = name + (place[1] if place else "")
            reason = _PLACE.sub("", str(error))
            raise InvalidValueError(f"{path} is not valid: {reason}.", path=path) from None


_UNTYPED = Codec()


def _unannotated(value: Any, name: str) -> Json:
    try:
        return checked(value, name)
    except InvalidValueError as error:
        if "JSON data" not in str(error) and "keys must" not in str(error):
            raise
        advice = "Annotate its type, so that it can be brought back."
        raise InvalidValueError(f"{error} {advice}", path=error.path) from None
