"""Lists a folder of streams. A summary is kept for as long as its file's `stat` stays the same."""

import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

from perdure.errors import DamagedError, PerdureError, StorageError
from perdure.log.contract import Kind, Summary
from perdure.log.files.locks import byte_for
from perdure.log.files.names import GOING, SUFFIX, id_in
from perdure.log.files.shard import Row, Shard, stamp_of
from perdure.log.files.turn import Turn
from perdure.log.journal import MISSHAPEN, Journal
from perdure.log.listing import summary_of
from perdure.plain import JsonObject

if TYPE_CHECKING:
    from perdure.log.files.log import FileLog

SHARDS = 32  # so that a change to one stream rewrites a small part


class Catalogue:
    def __init__(self, log: "FileLog", kind: Kind[Any]) -> None:
        self._log, self._kind = log, kind
        self._streams = log.path(kind.name, "")
        self._folder = log.path("cache", "catalogue", kind.name)

    def rows(self) -> list[Row]:
        """A row for every file in the folder, in no order."""
        try:
            files = os.listdir(self._streams)
        except FileNotFoundError:
            return []
        groups: list[list[str]] = [[] for _ in range(SHARDS)]
        for file in files:
            if file.endswith(SUFFIX) and file[0] != ".":  # editors and macOS leave dot files
                groups[_shard_of(name := file.removesuffix(SUFFIX))].append(name)
            elif file.endswith(SUFFIX + GOING):
                self._log.settle_deletion(self._kind, file.removesuffix(SUFFIX + GOING))
        rows = []
        for number, names in enumerate(groups):
            if names:
                rows += self._refreshed(number, names)
        return rows

    def _refreshed(self, number: int, names: list[str]) -> list[Row]:
        with Shard(self._log.disk, self._path(number)) as shard:
            known = shard.read()
            rows = [row for name in names if (row := self.row(name, known.get(name)))]
            # What failed is read again next time: the cause may be this process or this version.
            sound = {row.name: row for row in rows if row.summary.status != "damaged"}
            if not shard.is_tidy or not known.keys() <= sound.keys():
                shard.write(sound.values())
            elif fresh := [row for name, row in sound.items() if row is not known.get(name)]:
                shard.add(fresh)
        return rows

    def row(self, name: str, known: Row | None) -> Row | None:
        """`known` if the file is unchanged, else what it holds now. None if it is gone."""
        path, stamp = self._streams + name + SUFFIX, (0, 0, 0, 0)
        id = name
        try:
            stamp = stamp_of(os.stat(path))  # before reading, so that no commit can slip between
            if known and known.stamp == stamp:
                return known
            id = id_in(path, name)
            stream = self._log.stream(self._kind, id)
            try:
                view = Journal(self._log, self._kind, stream).read()
            finally:
                stream.close()
            return Row(name, stamp, summary_of(view.header, view.fold)) if view.position else None
        except FileNotFoundError:
            return None
        except (PerdureError, OSError, *MISSHAPEN) as error:
            details: JsonObject = {
                "error": str(error) if isinstance(error, PerdureError | OSError) else repr(error)
            }
            if isinstance(error, DamagedError):
                details |= {"code": error.code, "line": error.line}
            elif isinstance(error, StorageError | OSError):  # the disk's fault, not the file's
                details["unreadable"] = True
            changed = stamp[2] // 1_000_000
            return Row(name, stamp, Summary(id, "damaged", changed, changed, details=details))

    def note(self, row: Row) -> None:
        """A writer's own summary, which spares the next listing a read. Hold the stream's lock."""
        with Shard(self._log.disk, self._path(_shard_of(row.name))) as shard:
            shard.add([row])

    def forget(self, name: str) -> None:
        """Durably remove what is cached of this stream. Hold the stream's lock."""
        if os.path.isdir(self._folder):
            turn = Turn(self._log.locks, byte_for(self._kind.name), self._folder)
            turn.glance(partial(self._remove_row, name))

    def _remove_row(self, name: str, is_alone: bool) -> None:
        disk, path = self._log.disk, self._path(_shard_of(name))
        with Shard(disk, path) as old:
            rows = old.read()
        with suppress(FileNotFoundError):
            disk.remove(path)
        disk.sync_folder(self._folder)
        if is_alone and rows.keys() - {name}:  # two at once could each put back the other's row
            with Shard(disk, path) as new:
                new.write(row for row in rows.values() if row.name != name)

    def _path(self, shard: int) -> str:
        return f"{self._folder}{os.sep}{shard}"


def _shard_of(name: str) -> int:
    return crc32(name.encode("utf-8", "surrogatepass")) % SHARDS
