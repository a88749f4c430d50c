"""A whole state as one JSON document, in and out."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from perdure import plain
from perdure.effects.values import fingerprint
from perdure.errors import DamagedError, InvalidValueError, NotFoundError, StorageError
from perdure.ids import checked_id
from perdure.log import Moved, Record
from perdure.plain import Json, JsonObject
from perdure.state.large import DICTS, LISTS
from perdure.state.layout import COLD, HISTORY, Shape, below, kind_of
from perdure.state.patch import Stored, flat
from perdure.state.receipts import receipt_of
from perdure.state.results import result_of
from perdure.state.snapshot import History
from perdure.state.source import Source
from perdure.state.versions import records_of

RECEIPTS = "$receipts"


def exported(source: Source, receipts: bool, salvage: bool) -> Iterator[bytes]:
    """The document as JSON text, in parts, so that no history is ever held whole."""
    document = source.fold.document
    if receipts and RECEIPTS in document:
        raise InvalidValueError(f"The receipts cannot go under {RECEIPTS!r}: that key is in use.")

    def text(stored: Stored, shape: Shape | None) -> Iterable[bytes]:
        kind = kind_of(stored, shape)
        if kind == HISTORY:
            entries = source.entries(stored["ref"], 0, stored["length"], salvage=salvage)
            return _joined(b"[]", ((plain.encode(entry),) for entry in entries))
        if kind == COLD:
            with suppress(*[DamagedError] * salvage):
                return text(source.cold(stored).value, None)
            return (b"null",)
        if shape and type(stored) in DICTS:
            return _joined(b"{}", fields(stored, shape))
        if shape and type(stored) in LISTS:
            return _joined(b"[]", (text(item, shape.other) for item in stored))
        return (plain.encode(flat(stored)),)

    def fields(stored: Stored, shape: Shape | None) -> Iterator[Iterable[bytes]]:
        for key, item in stored.items():
            yield chain((plain.encode(key), b":"), text(item, below(shape, key)))

    def receipt_text(receipt: Record) -> Iterable[bytes]:
        result = _inlined(result_of(receipt, None, source), salvage)
        return (plain.encode({"id": receipt["id"], "digest": receipt["digest"], "result": result}),)

    listed = chain(
        (b'"%b":' % RECEIPTS.encode(),), _joined(b"[]", map(receipt_text, _receipts(source)))
    )
    return _joined(b"{}", chain(fields(document, source.shape), [listed] * receipts))


def _joined(brackets: bytes, items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield brackets[:1]
    for index, item in enumerate(items):
        if index:
            yield b","
        yield from item
    yield brackets[1:]


def _inlined(value: Any, salvage: bool) -> Json:
    if isinstance(value, History):
        return list(value._source.entries(value._ref, 0, len(value), salvage=salvage))
    if type(value) is dict:
        return {key: _inlined(item, salvage) for key, item in value.items()}
    return [_inlined(item, salvage) for item in value] if type(value) is list else value


def _receipts(source: Source) -> Iterator[Record]:
    """Those that `source` knows. A pruning meanwhile keeps them all, in their order."""
    if not source.fold.commands:
        return
    view, done = source.stored_view(), 0
    while True:
        try:
            for receipt in islice(records_of(view, ("receipt",)), done, source.fold.commands):
                yield receipt
                done += 1
            return
        except Moved:
            view = source.successor(view)


def write_file(path: str | os.PathLike[str], parts: Iterable[bytes]) -> None:
    """Whole or not at all, and readable only by its owner, as the store is."""
    from tempfile import NamedTemporaryFile

    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe must not be replaced
            with open(path, "wb") as pipe:
                return pipe.writelines(parts)
        target = os.path.realpath(path)
        with NamedTemporaryFile(dir=os.path.dirname(target), delete=False) as file:
            try:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
                file.close()
                os.replace(file.name, target)
            except BaseException:
                file.close()
                os.remove(file.name)
                raise
    except OSError as error:
        raise StorageError(f"Could not write {path}: {error.strerror or error}.") from error


def read_file(path: str | os.PathLike[str]) -> Json:
    try:
        with open(path, "rb") as file:
            return plain.decode(file.read().removeprefix(BOM_UTF8))
    except FileNotFoundError:
        raise NotFoundError(f"There is no file {path}.") from None
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise InvalidValueError(f"{path} is not one JSON document in UTF-8: {error}.") from None


def split_receipts(document: Any, key: str | None) -> tuple[JsonObject, list[Record]]:
    """The document without the list under `key`, and that list as receipts."""
    if not isinstance(document, Mapping):
        raise InvalidValueError(f"A state must be a JSON object, not {type(document).__name__}.")
    document = dict(document)
    if key is None or (key == RECEIPTS and key not in document):
        return document, []
    listed = document.pop(key, None)
    if not isinstance(listed, list):
        raise InvalidValueError(f"The document has no list of receipts under {key!r}.", path=key)
    receipts: dict[str, Record] = {}
    for index, fields in enumerate(listed):
        receipt = _receipt(fields, f"{key}[{index}]")
        if receipts.setdefault(receipt["id"], receipt) is not receipt:
            raise InvalidValueError(f"Two receipts have the id {receipt['id']!r}.", path=key)
    return document, list(receipts.values())


def _receipt(fields: Any, name: str) -> Record:
    """Ours have a digest. Another program's may have the command, as data or as JSON text."""
    if not isinstance(fields, Mapping):
        raise InvalidValueError(f"{name} must be an object with an id and a result.", path=name)
    id = checked_id(fields.get("id", fields.get("commandId")), f"id of {name}")
    digest = fields.get("digest")
    if "command" in fields:
        digest = fingerprint(plain.checked(fields["command"], f"{name}.command"))
    elif isinstance(text := fields.get("fingerprint"), str) and text.startswith(("{", "[")):
        with suppress(ValueError):
            digest = fingerprint(plain.decode(text.encode()))
    if not isinstance(digest, str | None):
        raise InvalidValueError(f"{name}.digest must be text.", path=name)
    return receipt_of(
        id, digest, 0, {"result": plain.checked(fields.get("result"), f"{name}.result")}
    )
