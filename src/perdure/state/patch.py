"""Patches: what a commit changed, in the shape of the document. See docs/format-state.md."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from perdure import plain
from perdure.plain import Json, JsonObject
from perdure.state.large import CONTAINERS, DICTS, LISTS, LONG, LargeDict, LargeList

Patch: TypeAlias = JsonObject
Path: TypeAlias = tuple[str | int, ...]
# A part of a document as the fold holds it: plain data, large containers and references.
Stored: TypeAlias = Any

MISSING: Any = object()
PIECE_BYTES = 1 << 20


def patched(old: Stored, patch: Patch, *, salvage: bool = False) -> Stored:
    """A new version of `old` that shares all that is unchanged. ValueError if it does not fit.

    With `salvage`, as much is applied as fits, since an earlier patch may be missing.
    """
    is_list = "splice" in patch or "items" in patch
    if type(old) not in (LISTS if is_list else DICTS):
        _misfit(salvage)
        old = [] if is_list else {}
    return (_patched_list if is_list else _patched_dict)(old, patch, salvage)


def _patched_dict(old: Stored, patch: Patch, salvage: bool) -> Stored:
    new: Stored
    if type(old) is dict and len(old) <= LONG:
        new = old.copy()
    elif 8 * sum(map(len, patch.values())) > len(old):
        new = old.copy() if type(old) is dict else old.whole()
    else:
        new = LargeDict(old)
    for key in patch.get("drop", ()):
        if key in new:
            del new[key]
        else:
            _misfit(salvage)
    if "set" in patch:
        for key, value in patch["set"].items():
            new[key] = value
    if "fields" in patch:
        for key, inner in patch["fields"].items():
            new[key] = patched(new.get(key), inner, salvage=salvage)
    return new


def _patched_list(old: Stored, patch: Patch, salvage: bool) -> Stored:
    new = LargeList(old)
    for index, inner in patch.get("items", ()):
        if 0 <= index < len(new):
            new[index] = patched(new[index], inner, salvage=salvage)
        else:
            _misfit(salvage)
    for start, stop, items in reversed(patch.get("splice", ())):
        if not 0 <= start <= stop <= len(new):
            _misfit(salvage)
        new.splice(min(start, len(new)), min(stop, len(new)), items)
    return new if len(new) > LONG else new.whole()


def _misfit(salvage: bool) -> None:
    if not salvage:
        raise ValueError("the change does not fit the document")


def changed_paths(patch: Patch, path: Path = ()) -> Iterator[Path]:
    """A list that gained or lost items is named as a whole, since its indices have moved."""
    if "splice" in patch:
        yield path
        return
    for key in dict.fromkeys((*patch.get("drop", ()), *patch.get("set", ()))):
        yield (*path, key)
    for key, inner in (*patch.get("fields", {}).items(), *patch.get("items", ())):
        yield from changed_paths(inner, (*path, key))


def flat(stored: Stored) -> Json:
    """A private copy with plain dicts and lists only."""
    return msgspec.to_builtins(stored, enc_hook=lambda large: large.whole())


def same(stored: Stored, value: Json) -> bool:
    """Stricter than ==, to which 1, 1.0 and True are alike, and so is any order of keys."""
    if type(stored) in CONTAINERS:
        return (
            type(value) in CONTAINERS
            and len(stored) == len(value)
            and plain.encode(flat(stored)) == plain.encode(value)
        )
    if type(stored) is float:
        return type(value) is float and repr(stored) == repr(value)
    return type(stored) is type(value) and bool(stored == value)


def pieces(value: Json) -> Iterator[Patch]:
    """Patches of bounded size that build a dict or a list from an empty one."""
    is_dict = type(value) is dict
    batch: list[tuple[Any, Json]] = []
    size = 0

    def filled() -> Patch:
        if is_dict:
            return {"set": dict(batch)}
        return {"splice": [[batch[0][0], batch[0][0], [item for _, item in batch]]]}

    for key, item in value.items() if is_dict else enumerate(value):
        weight = len(plain.encode([key, item]))
        splits = weight > PIECE_BYTES and type(item) in CONTAINERS
        batch.append((key, type(item)() if splits else item))
        size += weight
        if size > PIECE_BYTES:
            yield filled()
            batch, size = [], 0
        if splits:
            for piece in pieces(item):
                yield {"fields": {key: piece}} if is_dict else {"items": [[key, piece]]}
    if batch or not value:
        yield filled()
