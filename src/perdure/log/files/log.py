"""A store as a folder."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from perdure.errors import StorageError
from perdure.log.contract import Kind, Position, Query, Stream, Summary
from perdure.log.files import system
from perdure.log.files.agenda import Agenda
from perdure.log.files.catalogue import Catalogue
from perdure.log.files.disk import Disk
from perdure.log.files.locks import Locks, byte_for
from perdure.log.files.names import GOING, SUFFIX
from perdure.log.files.shard import Stamp, stamp_of
from perdure.log.files.stream import FileStream
from perdure.log.files.turn import Turn
from perdure.log.listing import select
from perdure.log.log import Log
from perdure.waiting.threads import if_free

OPEN_FILES = 128


class FileLog(Log):
    def __init__(self, root: str | os.PathLike[str], disk: Disk | None = None) -> None:
        self.root = self.location = os.path.realpath(os.path.expanduser(root))
        self.disk = disk or Disk()
        self.locks = Locks(self.path("locks", "table"))
        self.in_doubt: set[str] = set()  # files that may not hold what they seem to; see `Writer`
        self._listings: dict[Kind[Any], tuple[Catalogue, Agenda]] = {}
        self._prepared: set[str] = set()
        self._open: dict[FileStream, None] = {}  # oldest first
        self._open_mutex = threading.Lock()
        super().__init__()

    def stream(self, kind: Kind[Any], id: str) -> FileStream:
        return FileStream(self, kind, id)

    def summaries(self, kind: Kind[Any], query: Query) -> list[Summary]:
        with self._reporting(kind):
            return select([row.summary for row in self.listing(kind)[0].rows()], query)

    def stamps(self, kind: Kind[Any]) -> dict[str, str]:
        rows = self.listing(kind)[0].rows()
        return {row.summary.id: ":".join(map(str, row.stamp)) for row in rows}

    def due(self, kind: Kind[Any], now: int) -> list[Summary]:
        with self._reporting(kind):
            return self.listing(kind)[1].due(now)

    def moved(self, seen: Sequence[tuple[Stream, Position | None]]) -> list[bool]:
        return [isinstance(stream, FileStream) and stream.has_moved(at) for stream, at in seen]

    def exists(self) -> bool:
        return os.path.isdir(self.root)

    def cache_path(self, name: str) -> str | None:
        if self.exists():
            with suppress(OSError):
                os.close(self.disk.open_cache(path := self.path("cache", "store", name)))
                return path if os.access(os.path.dirname(path), os.W_OK) else None
        return None

    def close(self) -> None:
        super().close()
        with self._open_mutex:
            streams = list(self._open)
        for stream in streams:
            stream.close()
        self.locks.close()

    def forked(self) -> None:
        super().forked()
        self.locks.forked()
        self._open_mutex = threading.Lock()
        for stream in (*self._open, *(journal.stream for journal in self._journals.values())):
            if isinstance(stream, FileStream):
                stream.lock.reset()

    # For the rest of this package

    def path(self, *parts: str) -> str:
        return os.sep.join((self.root, *parts))

    def listing(self, kind: Kind[Any]) -> tuple[Catalogue, Agenda]:
        if kind not in self._listings:
            catalogue = Catalogue(self, kind)
            self._listings.setdefault(kind, (catalogue, Agenda(self, kind, catalogue)))
        return self._listings[kind]

    def stamp(self, kind: Kind[Any], name: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            return stamp_of(os.stat(self.path(kind.name, name + SUFFIX)))
        return None

    def lock_if_free(self, kind: Kind[Any], name: str, action: Callable[[bool], object]) -> None:
        """`action` is told whether it has the stream's lock."""
        Turn(self.locks, byte_for(kind.name, name), name).glance(action, wait=False)

    def settle_deletion(self, kind: Kind[Any], name: str) -> None:
        """Whoever finds a stream gone may report it deleted, so no power cut may bring it back."""
        mark = self.path(kind.name, name + SUFFIX + GOING)

        def settle(is_locked: bool) -> None:
            self.disk.sync_folder(self.path(kind.name))
            if is_locked:
                with suppress(OSError):
                    self.disk.remove(mark)

        if os.path.lexists(mark):
            self.lock_if_free(kind, name, settle)

    def prepare(self, kind: Kind[Any]) -> None:
        """Make the folders, which only a writer does. They may have been removed since."""
        self.locks.drop_if_replaced()
        folder = self.path(kind.name)
        if kind.name in self._prepared and self.locks.are_open() and os.access(folder, os.F_OK):
            return
        self.disk.make_folders(self.root, sync=True)
        if not self._prepared:
            self._warn_if_remote()
        self._hide_from_git()
        self.disk.make_folders(self.path("locks"), sync=False)
        self.disk.make_folders(folder, sync=True)
        self._prepared.add(kind.name)

    def _warn_if_remote(self) -> None:
        """One host alone may use such a folder, and nothing here can tell whether it is alone."""
        if name := system.network_file_system(self.root):
            message = (
                f"{self.root} is on a network file system ({name}). If a second host uses it, or "
                "its server drops a lock, commits can be lost and side effects repeated. Use a "
                "local disk, or PostgreSQL."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _hide_from_git(self) -> None:
        """Only in a folder of our own: elsewhere this would hide the user's files too."""
        ignore, names = self.path(".gitignore"), os.listdir(self.root)
        if not names or (names == [".gitignore"] and not os.path.getsize(ignore)):
            self.disk.write_file(ignore, [b"*\n"], sync=True)

    def opened(self, stream: FileStream) -> None:
        """Keep the number of open files bounded. A closed stream opens again when it is used.

        Work in progress holds a lease and will write again soon, so many leases raise the bound.
        """
        allowed = max(OPEN_FILES, min(2 * len(self.locks.holders), system.most_open_files() // 4))
        with self._open_mutex:
            self._open[stream] = None
            excess = len(self._open) - allowed
            others = list(islice(self._open, excess + 16)) if excess > 0 else []
        for other in others:
            if excess and other is not stream:
                excess -= if_free(other.lock.mutex, other.close)  # to wait could deadlock

    def closed(self, stream: FileStream) -> None:
        with self._open_mutex:
            self._open.pop(stream, None)

    @contextmanager
    def _reporting(self, kind: Kind[Any]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"Could not list {self.path(kind.name)}: {error.strerror or error}."
            raise StorageError(message) from error
