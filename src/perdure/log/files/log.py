"""A store as a folder."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from perdure.log.contract import Kind, Position, Query, Stream, Summary
from perdure.log.files.catalogue import Catalogue
from perdure.log.files.disk import Disk
from perdure.log.files.locks import Locks
from perdure.log.files.stream import FileStream
from perdure.log.log import Log

OPEN_FILES = 128


class FileLog(Log):
    def __init__(self, root: str | os.PathLike[str], disk: Disk | None = None) -> None:
        super().__init__()
        self.root = self.location = os.path.abspath(os.path.expanduser(root))
        self.disk = disk or Disk()
        self.locks = Locks(os.path.join(self.root, "locks", "table"))
        self.catalogue = Catalogue()
        self._prepared: set[str] = set()
        self._open: OrderedDict[FileStream, None] = OrderedDict()
        self._open_mutex = threading.Lock()

    def stream(self, kind: Kind[Any], id: str) -> FileStream:
        return FileStream(self, kind, id)

    def summaries(self, kind: Kind[Any], query: Query) -> list[Summary]:
        raise NotImplementedError

    def due(self, kind: Kind[Any], now: int) -> list[Summary]:
        raise NotImplementedError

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
