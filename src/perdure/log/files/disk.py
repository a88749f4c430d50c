"""Every call that changes the disk passes through here, so tests can swap in one that forgets."""

import os
from collections.abc import Iterable
from contextlib import suppress

from perdure.log.files import system

WRITE_BYTES = 1 << 20


class Disk:
    """The primitives come first. The methods after them are made of primitives alone."""

    pwrite = staticmethod(system.pwrite)
    sync = staticmethod(system.sync)
    sync_folder = staticmethod(system.sync_folder)
    truncate = staticmethod(os.ftruncate)
    rename = staticmethod(system.rename)
    remove = staticmethod(system.remove)
    rmdir = staticmethod(os.rmdir)

    def open(self, path: str, flags: int) -> int:
        return os.open(path, flags | system.OPEN_FLAGS, 0o600)

    def mkdir(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def write(self, fd: int, data: bytes, offset: int) -> None:
        written = self.pwrite(fd, data, offset)
        while written < len(data):  # a nearly full disk takes a part and reports no error
            written += self.pwrite(fd, data[written:], offset + written)

    def open_cache(self, path: str) -> int:
        """Open or create a file of the cache, whose folders may be deleted at any time."""
        try:
            return self.open(path, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:
            self.make_folders(os.path.dirname(path), sync=False)
            return self.open(path, os.O_RDWR | os.O_CREAT)

    def write_file(self, path: str, parts: Iterable[bytes], *, sync: bool) -> int:
        """Returns the size. A synced file still needs its folder synced."""
        fd, size, buffer = self.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 0, bytearray()
        try:
            for part in parts:
                buffer += part
                if len(buffer) >= WRITE_BYTES:
                    self.write(fd, bytes(buffer), size)
                    size, buffer = size + len(buffer), bytearray()
            self.write(fd, bytes(buffer), size)
            if sync:
                self.sync(fd)
        finally:
            os.close(fd)
        return size + len(buffer)

    def make_folders(self, path: str, *, sync: bool) -> None:
        parent, was_there = os.path.dirname(path), os.path.isdir(path)
        if not was_there:
            if parent != path:
                self.make_folders(parent, sync=sync)
            with suppress(FileExistsError):
                self.mkdir(path)
        if sync:  # also if it was there: its maker may have died before this
            try:
                self.sync_folder(parent)
            except PermissionError:  # a folder above the store need not be ours to read
                if not was_there:
                    raise

    def clear_folder(self, path: str, *, keep: Iterable[str] = ()) -> None:
        with suppress(FileNotFoundError):
            for name in sorted(set(os.listdir(path)).difference(keep)):
                with suppress(FileNotFoundError):
                    self.remove(os.path.join(path, name))

    def erase_folder(self, path: str, *, keep_folder: bool = False) -> None:
        """Remove its files so that a power cut cannot bring them back."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self.clear_folder(path)
            self.sync_folder(path)
            if not keep_folder:
                self.rmdir(path)
