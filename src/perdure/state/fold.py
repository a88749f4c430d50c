"""What a state's records add up to: its hot document. See docs/format-state.md."""

from collections.abc import Sequence
from typing import Self

import msgspec

from perdure import plain
from perdure.errors import VersionError
from perdure.log import Fold, Kind, Record, Summary
from perdure.plain import JsonObject
from perdure.state.layout import Layout
from perdure.state.loaded import Loaded
from perdure.state.patch import Stored, flat, patched

BLOCK = 256  # this many entries of a history share one key


class StateFold(Fold):
    document: Stored = {}
    version: int = 0
    oldest: int = 0  # the first version that can still be read
    updated: int = 0
    commands: int = 0
    lost: int = 0  # lines that a repair gave up on, and whose loss nobody has accepted yet
    layout: Layout | None = None  # once it differs from the header's
    # Copies share this, and a fold that is built afresh does not: its log may be another one.
    loaded: Loaded = msgspec.field(default_factory=Loaded)

    def apply(self, record: Record) -> None:
        kind = record["type"]
        if kind == "change" or kind == "base":
            version = _number(record, "version")
            if kind == "base":
                self.oldest = version
            elif version != self.version + 1 and not self.lost:
                raise ValueError(f"version {version} follows version {self.version}")
            self.document = patched(self.document, record["patch"], salvage=self.lost > 0)
            self.version, self.updated = version, _number(record, "at")
            self.layout = record.get("layout", self.layout)
        elif kind == "receipt":
            self.version, self.updated = _number(record, "version"), _number(record, "at")
            self.commands += 1
            if type(record["id"]) is not str:
                raise ValueError("its 'id' is not text")
        elif kind == "lost":
            self.lost += 1
            self.version += 1  # it may have been a change, whose number must not be used again
        elif kind == "accept":
            self.lost, self.version = 0, _number(record, "version")
        elif kind == "entries":
            _number(record, "version")
            _number(record, "start")
            if type(record["ref"]) is not str or type(record["items"]) is not list:
                raise ValueError("its 'ref' is not text, or its 'items' are not a list")
        else:
            raise VersionError(f"a record of the type {kind!r} is unknown.")

    def copy(self) -> Self:
        return self.__copy__()  # type: ignore[attr-defined,no-any-return]

    def summary(self, header: JsonObject) -> Summary:
        created = header["createdAt"]
        return Summary(
            header["id"],
            "repaired" if self.lost else "ok",
            created,
            self.updated or created,
            details={"version": self.version, "oldest": self.oldest, "commands": self.commands},
        )

    def dump(self) -> bytes:
        return plain.encode(flat(msgspec.structs.astuple(self)[:-1]))

    @classmethod
    def load(cls, checkpoint: bytes) -> Self:
        return cls(*plain.decode(checkpoint))


def _number(record: Record, field: str) -> int:
    value = record[field]
    if type(value) is not int or value < 0:
        raise ValueError(f"its {field!r} is not a whole number")
    return value


def receipt_key(id: str) -> str:
    return "command:" + id


def block_key(ref: str, block: int) -> str:
    return f"entries:{ref}:{block}"


def _keys(record: Record) -> Sequence[str]:
    kind = record["type"]
    if kind == "receipt":
        return (receipt_key(record["id"]),)
    if kind == "entries":
        first, last = record["start"], record["start"] + len(record["items"]) - 1
        return [block_key(record["ref"], n) for n in range(first // BLOCK, last // BLOCK + 1)]
    return ()


STATES = Kind("state", StateFold, _keys)
