"""Turns a draft into records: a patch for the hot document, and entries for all the rest."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any

from perdure import plain
from perdure.errors import DamagedError, InvalidValueError
from perdure.plain import Json
from perdure.state.draft import DraftDict, DraftHistory, DraftList, DraftPart, Untouched
from perdure.state.entries import Entries
from perdure.state.large import CONTAINERS, DICTS, LISTS
from perdure.state.layout import (
    COLD,
    HISTORY,
    Reference,
    Shape,
    below,
    kind_of,
    path_text,
)
from perdure.state.patch import MISSING, Patch, Path, Stored, flat, same
from perdure.state.snapshot import ListFace

EDIT_BYTES = 256  # what reading one more edit of a cold value costs, beside its own size

_DRAFTS = frozenset({DraftDict, DraftList, DraftHistory})


class Plan(Entries):
    __slots__ = ()

    # Patches

    def patch(self, part: DraftPart, path: Path) -> Patch:
        if type(part) is DraftDict:
            return self._dict_patch(part, path)
        assert isinstance(part, DraftList)
        return self._list_patch(part, path)

    def _dict_patch(self, part: DraftDict, path: Path) -> Patch:
        base, shape, dropped = part._base, part._shape, part._dropped
        values, fields = {}, {}
        for key, value in part._replaced.items():
            old, inner = base[key], below(shape, key)
            self.leaves(old, inner)
            if not same(old, new := self.stored(value, inner, (*path, key), old)):
                values[key] = new
        for key, child in part._children.items():
            if key not in dropped and key not in part._replaced:
                edit, new = self._edited(child, (*path, key))
                if edit:
                    fields[key] = edit
                elif new:
                    values[key] = new
        for key in dropped if shape else ():
            _check_drop(base[key], shape, (*path, key))
            self.leaves(base[key], below(shape, key))
        for key, value in part._added.items():
            values[key] = self.stored(value, below(shape, key), (*path, key))
        if dropped and _is_put_back(part):
            for key in dropped:
                if same(base[key], values[key]):
                    del values[key]
            dropped = {}
        patch: Patch = {"drop": list(dropped)} if dropped else {}
        if values:
            patch["set"] = values
        if fields:
            patch["fields"] = fields
        return patch

    def _list_patch(self, part: DraftList, path: Path) -> Patch:
        base, inner = part._base, below(part._shape, 0)
        splices, gone, shifts = [], set(), 0
        for start, stop, values in _gaps(part):
            for index in range(start, stop) if inner or part._children else ():
                gone.add(index)
                self.leaves(base[index], inner)
            new = [
                self.stored(value, inner, (*path, at + shifts), _own(value, base, at, stop))
                for at, value in enumerate(values, start)
            ]
            shifts += len(new) - (stop - start)
            if splice := _trimmed(base, start, stop, new):
                splices.append(splice)
        items = []
        for index, child in part._children.items():
            if index not in gone:
                edit, reference = self._edited(child, (*path, index))
                if edit:
                    items.append([index, edit])
                elif reference:
                    splices.append([index, index + 1, [reference]])
        splices.sort(key=lambda splice: splice[:2])
        return {name: edits for name, edits in (("items", items), ("splice", splices)) if edits}

    def _edited(self, child: Any, path: Path) -> tuple[Patch | None, Reference | None]:
        """A patch for a part that is still in its place, or else its new reference."""
        if isinstance(child, DraftPart) and not child._cold:
            return self.patch(child, path), None
        if isinstance(child, DraftHistory):
            old, new = child._reference, self._history(child, path, child._reference)
        elif isinstance(child, DraftPart) and child._cold:
            old, new = child._cold, self._cold(child, path, child._cold)
        else:
            return None, None
        return None, None if new == old else new

    # Whole values

    def stored(self, value: Any, shape: Shape | None, path: Path, old: Stored = MISSING) -> Stored:
        """A private copy of `value` as the fold will hold it. `old` is what it replaces."""
        if type(value) in _DRAFTS and value._editing is not self.editing:
            value = checked_at(value, path)
        if type(value) is Untouched:
            if shape and shape.kind == COLD and kind_of(*value) == COLD:
                return self._placed(value.stored, [], old)
            value = self.editing.opened(*value) if value.shape or shape else flat(value.stored)
        if shape is None:
            return checked_at(value, path)
        if shape.kind:
            return (self._history if shape.kind == HISTORY else self._cold)(value, path, old)
        parts: Iterable[tuple[Any, Any]]
        if isinstance(value, DraftDict | DraftList):
            if isinstance(value, DraftDict) and value._shape is shape:
                for key in value._dropped:
                    _check_drop(value._base[key], shape, (*path, key))
            parts = value._parts()
            if old is not MISSING and value._base is not old:
                old = MISSING  # another record has moved here, with histories of its own
        elif isinstance(value, list | tuple | ListFace):
            parts = enumerate(value)
        elif isinstance(value, Mapping) and all(type(key) is str for key in value):
            parts = value.items()
        elif type(value := checked_at(value, path)) in CONTAINERS:
            parts = enumerate(value) if type(value) is list else value.items()
        else:
            return value
        if not isinstance(value, Mapping):
            return [
                self.stored(item, shape.other, (*path, index), _own(item, old, int(index)))
                for index, item in parts
            ]
        before = old if type(old) in DICTS else {}
        for name in shape.named:
            if name in before and name not in value:
                _check_drop(before[name], shape, (*path, name))
        return {
            key: self.stored(item, below(shape, key), (*path, key), before.get(key, MISSING))
            for key, item in parts
        }

    def _history(self, value: Any, path: Path, old: Stored) -> Stored:
        length = old["length"] if type(old) is dict else 0
        if isinstance(value, DraftHistory) and (value._reference == old or not length):
            more = checked_at(value._appended, path)
            value._written = self._placed(value._reference, more, old)
            return value._written
        entries = checked_at(value, path)
        if entries is None and not length:
            return None
        if type(entries) is not list:
            raise _refusal(path, f"is a history, so it must be a list, not {type(value).__name__}")
        if type(old) is not dict:
            return self._fresh(entries)
        source = self.editing.source
        if len(entries) < length or not all(
            map(same, source.entries(old["ref"], 0, length), entries)
        ):
            raise _only_grows(path)
        return self._placed(old, entries[length:], old)

    def _cold(self, value: Any, path: Path, old: Stored) -> Stored:
        source = self.editing.source
        if isinstance(value, DraftPart) and value._cold:
            patch, cold = self.patch(value, path), source.cold(value._cold)
            # Start afresh once the edits cost more to read than the value.
            if not patch or cold.edits_size + EDIT_BYTES * (cold.length - 1) < cold.size:
                return self._placed(value._cold, [patch] if patch else [], old)
        new = checked_at(value, path)
        if not isinstance(new, str | list | dict):
            return new
        with suppress(DamagedError):  # a value that was lost can still be replaced
            if type(old) is dict and same(source.cold(old).value, new):
                return self._placed(old, [], old)
        return self._fresh([new])

    def reference_to(self, history: DraftHistory) -> Reference:
        """For a receipt, after `settle`: the history as it stands at the end of this commit."""
        if history._written or not history._appended:
            return history._written or history._reference
        return self._fresh(plain.checked(history, "result", plain.MAX_BATCH_BYTES))


def checked_at(value: Any, path: Path) -> Json:
    """`plain.checked`, with the path and the depth counted from the document's root."""
    if type(value) is str or (type(value) is int and value.bit_length() < 64):
        return value
    for step in reversed(path):
        value = {str(step): value}
    value = plain.checked(value, "state", plain.MAX_BATCH_BYTES)
    for step in path:
        value = value[str(step)]
    return value


def _gaps(part: DraftList) -> Iterator[tuple[int, int, list[Any]]]:
    """Each stretch of the stored list that is gone, maybe empty, and the values in its place."""
    expected, values = 0, []
    for chunk in (*part._slots.chunks, [len(part._base)]):
        is_intact = type(chunk) is range
        for slot in chunk[:1] if is_intact else chunk:
            if type(slot) is not int:
                values.append(slot[0])
                continue
            if values or slot != expected:
                yield expected, slot, values
                values = []
            expected = slot + (len(chunk) if is_intact else 1)


def _own(value: Any, old: Stored, index: int, stop: float = inf) -> Stored:
    """The item of the list `old` at `index`, if `value` is a draft of just that item."""
    if type(old) not in LISTS or index >= min(stop, len(old)):
        return MISSING
    if isinstance(value, DraftPart):
        origin = value._cold or value._base
    elif isinstance(value, DraftHistory):
        origin = value._reference
    else:
        origin = value.stored if type(value) is Untouched else MISSING
    return origin if origin is old[index] else MISSING


def _trimmed(base: Stored, start: int, stop: int, new: list[Json]) -> list[Any] | None:
    first, last = 0, len(new)
    while start < stop and first < last and same(base[start], new[first]):
        start, first = start + 1, first + 1
    while start < stop and first < last and same(base[stop - 1], new[last - 1]):
        stop, last = stop - 1, last - 1
    return [start, stop, new[first:last]] if start < stop or first < last else None


def _is_put_back(part: DraftDict) -> bool:
    """Whether the keys that were dropped have all been set again, in the places that they had."""
    return part._dropped.keys() == part._added.keys() and list(reversed(part._added)) == list(
        islice(reversed(part._base), len(part._added))
    )


def _check_drop(stored: Stored, parent: Shape | None, path: Path) -> None:
    """A history that its pattern names by key goes only with the record that holds it."""
    if parent and kind_of(stored, parent.named.get(path[-1])) == HISTORY and stored["length"]:
        raise _only_grows(path)


def _only_grows(path: Path) -> InvalidValueError:
    return _refusal(
        path,
        "is a history, which only grows. Append to it, or delete the record that holds it before "
        "you store a new one",
    )


def _refusal(path: Path, reason: str) -> InvalidValueError:
    text = path_text(path)
    return InvalidValueError(f"{text[:200]} {reason}.", path=text, code="invalid_history")
