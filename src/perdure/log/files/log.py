"""A store as a folder."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from perdure.errors import StorageError
from perdure.log.contract import Kind, Position, Query, Stream, Summary
from perdure.log.files.agenda import Agenda
from perdure.log.files.catalogue import Catalogue, select
from perdure.log.files.disk import Disk
from perdure.log.files.locks import Locks, byte_for
from perdure.log.files.names import SUFFIX
from perdure.log.files.shard import Stamp, stamp_of
from perdure.log.files.stream import FileStream
from perdure.log.log import Log

OPEN_FILES = 128


class FileLog(Log):
    def __init__(self, root: str | os.PathLike[str], disk: Disk | None = None) -> None:
        super().__init__()
        self.root = self.location = os.path.abspath(os.path.expanduser(root))
        self.disk = disk or Disk()
        self.locks = Locks(os.path.join(self.root, "locks", "table"))
        self._listings: dict[Kind[Any], tuple[Catalogue, Agenda]] = {}
        self._prepared: set[str] = set()
        self._open: OrderedDict[FileStream, None] = OrderedDict()
        self._open_mutex = threading.Lock()

    def stream(self, kind: Kind[Any], id: str) -> FileStream:
        return FileStream(self, kind, id)

    def summaries(self, kind: Kind[Any], query: Query) -> list[Summary]:
        try:
            return select([row.summary for row in self.listing(kind)[0].rows()], query)
        except OSError as error:
            raise StorageError(f"Could not list {self.root}: {error.strerror}.") from error

    def due(self, kind: Kind[Any], now: int) -> list[Summary]:
        try:
            return self.listing(kind)[1].due(now)
        except OSError as error:
            raise StorageError(f"Could not list {self.root}: {error.strerror}.") from error

    def listing(self, kind: Kind[Any]) -> tuple[Catalogue, Agenda]:
        if kind not in self._listings:
            catalogue = Catalogue(self, kind)
            self._listings[kind] = catalogue, Agenda(self, kind, catalogue)
        return self._listings[kind]

    def stamp(self, kind: Kind[Any], name: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return stamp_of(os.stat(os.path.join(self.root, kind.name, name + SUFFIX)))
        return None

    @contextmanager
    def locked_if_free(self, kind: Kind[Any], name: str) -> Iterator[bool]:
        byte, holder = byte_for(kind.name, name), object()
        try:
            yield self.locks.acquire(byte, holder)
        finally:
            self.locks.release(byte, holder)

    def cache_path(self, name: str) -> str | None:
        folder = os.path.join(self.root, "cache", "store")
        if self.exists():
            with suppress(OSError):
                os.close(self.disk.open_cache(path := os.path.join(folder, name)))
                return path if os.access(folder, os.W_OK) else None
        return None

    def moved(self, seen: Sequence[tuple[Stream, Position | None]]) -> list[bool]:
        return [_size(stream.where) != (at and at.offset) for stream, at in seen]

    def exists(self) -> bool:
        return os.path.isdir(self.root)

    def prepare(self, kind: Kind[Any]) -> None:
        """Make the folders, which only a writer does."""
        if not self.locks.are_current():
            self.locks.close()
            self._prepared.clear()
        if kind.name in self._prepared:
            return
        is_new = not os.path.isdir(self.root) or not os.listdir(self.root)
        self.disk.make_folders(self.root, sync=True)
        if is_new:  # in a folder that holds other things, this would hide them from git
            self.disk.write_file(os.path.join(self.root, ".gitignore"), [b"*\n"], sync=False)
        self.disk.make_folders(os.path.dirname(self.locks.path), sync=False)
        self.disk.make_folders(os.path.join(self.root, kind.name), sync=True)
        self._prepared.add(kind.name)

    def opened(self, stream: FileStream) -> None:
        """Keep the number of open files bounded. A closed stream opens again when it is used."""
        with self._open_mutex:
            self._open[stream] = None
            self._open.move_to_end(stream)
            for _ in range(len(self._open) - OPEN_FILES):
                oldest = next(iter(self._open))
                if oldest.mutex.acquire(blocking=False):
                    del self._open[oldest]
                    oldest.close()
                    oldest.mutex.release()
                else:
                    self._open.move_to_end(oldest)

    def close(self) -> None:
        super().close()
        with self._open_mutex:
            streams, self._open = self._open, OrderedDict()
        for stream in streams:
            with stream.mutex:
                stream.close()
        self.locks.close()

    def forked(self) -> None:
        super().forked()
        self.locks.forked()
        self._open_mutex = threading.Lock()
        for stream in (*self._open, *(journal.stream for journal in self._journals.values())):
            if isinstance(stream, FileStream):
                stream.forked()


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except OSError:
        return None
