"""Finds the streams that are due without looking at the rest.

An empty file marks each stream that has a due time. It is made before the commit that sets one and
removed after the commit that clears it, so a kill can only leave a mark too many. Marks are not
synced and can be deleted, so a full listing restores them: once in each process, whenever the
token beside them changes, and now and then for files that people put there. In a large store a
listing also serves processes that start later, until it is due again or the machine restarts.
"""

import errno
import os
from contextlib import suppress
from operator import attrgetter
from time import monotonic, time
from typing import TYPE_CHECKING, Any

from perdure import plain
from perdure.errors import PerdureError
from perdure.log.contract import Kind, Summary
from perdure.log.files.catalogue import Catalogue
from perdure.log.files.shard import Row

if TYPE_CHECKING:
    from perdure.log.files.log import FileLog

TOKEN, SWEPT = ".token", ".swept"
PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)
LARGE_STREAMS = 5000
SWEEP_SECONDS = 60
SWEEP_SHARE = 0.002  # of the time, at most, goes to repeating the full listing


class Agenda:
    def __init__(self, log: "FileLog", kind: Kind[Any], catalogue: Catalogue) -> None:
        self._log, self._kind, self._catalogue = log, kind, catalogue
        self._folder = log.path("cache", "due", kind.name, "")
        self._rows: dict[str, Row] = {}
        self._token: bytes | None = None
        self._next_sweep = 0.0

    def due(self, now: int) -> list[Summary]:
        if self._token is None:
            self._adopt_sweep()
        rows = self._marked()
        if rows is None:
            rows = self._sweep()
        self._rows = {row.name: row for row in rows}
        found = (r.summary for r in rows if r.summary.due is not None and r.summary.due <= now)
        return sorted(found, key=attrgetter("due", "id"))

    def mark(self, name: str) -> bool:
        """False if the cache is gone or closed to us. Workers then list everything."""
        try:
            os.close(self._log.disk.open_cache(self._folder + name))
        except OSError as error:
            if error.errno in PASSING:  # a worker could write the token again, and miss this
                raise
            self.unmark(TOKEN)
            return False
        return True

    def unmark(self, name: str) -> None:
        """Hold the stream's lock."""
        with suppress(OSError):
            self._log.disk.remove(self._folder + name)

    def _marked(self) -> list[Row] | None:
        """The rows of the marked streams, or None if the marks may be incomplete."""
        try:
            names = set(os.listdir(self._folder)) - {TOKEN, SWEPT}
            is_complete = self._read_token() == self._token and os.access(self._folder, os.W_OK)
        except OSError:
            return None
        if not is_complete or monotonic() > self._next_sweep:
            return None
        rows = []
        for name in names:
            row = self._catalogue.row(name, self._rows.get(name))
            if row and (row.summary.due is not None or row.summary.status == "damaged"):
                rows.append(row)
            else:
                self._tidy(name, row)
        return rows

    def _tidy(self, name: str, row: Row | None) -> None:
        """Remove a mark that is left over, unless a writer is about to need it."""

        def tidy(is_locked: bool) -> None:
            if is_locked and self._log.stamp(self._kind, name) == (row and row.stamp):
                self.unmark(name)

        with suppress(OSError, PerdureError):
            self._log.lock_if_free(self._kind, name, tidy)

    def _sweep(self) -> list[Row]:
        if not self._log.exists():
            return []
        began, token, self._token = monotonic(), None, None
        with suppress(OSError):
            if self.mark(TOKEN) and not self._read_token():
                self._log.disk.write_file(self._folder + TOKEN, [os.urandom(8)], sync=False)
            token = self._read_token() or None
        listed = self._catalogue.rows()
        rows = [row for row in listed if row.summary.due is not None]
        with suppress(OSError):
            if all(self.mark(row.name) for row in rows):
                self._token = token
        self._next_sweep = monotonic() + max(SWEEP_SECONDS, (monotonic() - began) / SWEEP_SHARE)
        if self._token and len(listed) >= LARGE_STREAMS:
            self._share_sweep(self._token)
        return rows

    def _share_sweep(self, token: bytes) -> None:
        with suppress(OSError):
            note = [token.hex(), os.stat(self._folder).st_ino, _booted(), self._next_sweep]
            self._log.disk.write_file(self._folder + SWEPT, [plain.encode(note)], sync=False)

    def _adopt_sweep(self) -> None:
        """A restart may have lost marks, and a copy of the folder may lack some."""
        with suppress(OSError, ValueError, TypeError), open(self._folder + SWEPT, "rb") as file:
            token, inode, booted, next_sweep = plain.decode(file.read())
            if inode == os.stat(self._folder).st_ino and abs(booted - _booted()) < 1:
                self._token, self._next_sweep = bytes.fromhex(token), float(next_sweep)

    def _read_token(self) -> bytes:
        with open(self._folder + TOKEN, "rb", buffering=0) as file:
            return file.read(64)


def _booted() -> float:
    """When the monotonic clock began, which all processes share until the machine restarts."""
    return time() - monotonic()
