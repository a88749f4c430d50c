"""Results that are objects, recorded with the name of an annotation that brings them back."""

from collections.abc import Mapping
from contextlib import suppress
from inspect import isroutine
from typing import Any

from perdure.effects.values import Codec, Signature
from perdure.errors import InvalidValueError
from perdure.plain import Json

_TYPE = "perdure.type"


class Types:
    """What a result may be: each is a type, or a function whose return annotation says."""

    def __init__(self, sources: Mapping[str, Any]) -> None:
        self._sources = sources

    def dump(self, value: Any) -> Json:
        """`value` under the first type that brings it back unchanged, or else None."""
        for name in self._sources:
            with suppress(InvalidValueError):
                codec = self._codec(name)
                back = codec.load(data := codec.dump(value))
                if type(back) is type(value) and back == value:  # a codec lets a tuple be a list
                    return {_TYPE: name, "value": data}
        return None

    def load(self, recorded: Json) -> Any:
        """What `dump` was given. Any other record stands for itself."""
        if isinstance(recorded, dict) and recorded.keys() == {_TYPE, "value"}:
            if recorded[_TYPE] in self._sources:
                return self._codec(recorded[_TYPE]).load(recorded["value"])
        return recorded

    def _codec(self, name: str) -> Codec:
        source = self._sources[name]
        return Signature(source).returns if isroutine(source) else Codec(source)
