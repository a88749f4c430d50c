"""Marks a checkpoint with the shape of its fold, so that no other release takes it for its own."""

from collections.abc import Iterator
from functools import cache
from inspect import get_annotations
from typing import get_args

import msgspec
from xxhash import xxh3_64_digest

from perdure.log.contract import Fold


@cache
def mark_of(fold: type[Fold]) -> bytes:
    return xxh3_64_digest(repr([fold.REVISION, *_fields(fold, set())]).encode())


def _fields(annotation: object, seen: set[type]) -> Iterator[object]:
    """The names and types of the fields of each struct that this annotation can hold."""
    for argument in get_args(annotation):
        yield from _fields(argument, seen)
    if not isinstance(annotation, type) or annotation in seen:
        return
    if issubclass(annotation, msgspec.Struct):
        seen.add(annotation)
        for base in annotation.__mro__:
            for name, field in get_annotations(base).items():
                yield name, field
                yield from _fields(field, seen)
