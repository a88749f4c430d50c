"""Checks a document against its type, without reading what the commit did not touch."""

from perdure.effects.values import Codec
from perdure.errors import InvalidValueError
from perdure.plain import Json, to_plain
from perdure.state.large import DICTS, LISTS
from perdure.state.layout import COLD, HISTORY, Shape, below, kind_of
from perdure.state.patch import Stored, flat
from perdure.state.snapshot import Snapshot
from perdure.state.source import Source


def check(schema: Codec, source: Source) -> None:
    """The type may need what was left out, so only the whole document can be refused."""
    for all_cold in (False, True):
        try:
            schema.load(_touched(source.fold.document, source.shape, source, all_cold), "state")
        except InvalidValueError:
            if source.shape is None:
                raise
        else:
            return
    schema.load(to_plain(Snapshot(source)), "state")


def _touched(stored: Stored, shape: Shape | None, source: Source, all_cold: bool) -> Json:
    """The hot data, the new entries of histories, and the cold values that are new or named."""
    kind = kind_of(stored, shape)
    if kind == HISTORY:
        return source.unwritten.get(stored["ref"], (0, []))[1]
    if kind == COLD:
        return flat(source.cold(stored).value)
    if shape is None:
        return flat(stored)

    def is_needed(key: str | int, item: Stored) -> bool:
        is_cold = key not in shape.named and kind_of(item, shape.other) == COLD
        return all_cold or not is_cold or item["ref"] in source.unwritten

    if type(stored) in DICTS:
        needed = (pair for pair in stored.items() if is_needed(*pair))
        return {key: _touched(item, below(shape, key), source, all_cold) for key, item in needed}
    if type(stored) in LISTS:
        return [
            _touched(item, shape.other, source, all_cold) for item in stored if is_needed(0, item)
        ]
    return stored
