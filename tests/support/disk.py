"""A disk that forgets: real files, and beside them a model of what a power cut would leave.

Until a file is synced, each sector that was written may hold any of its versions, zeros or
garbage, and the file may have any size that it passed through. Until a folder is synced, any of
its new, renamed or removed names may be lost. A failed sync drops some of the data, and a later
one does not bring it back, although reads still show it.
"""

import errno
import os
import threading
from contextlib import contextmanager

from perdure.log.files.disk import Disk

REAL_SECTOR = 512


class File:
    """Its fields are never changed in place, so a copy is cheap."""

    def __init__(self, data=b""):
        self.data = self.durable = data
        self.sizes = (len(data),)  # since the last sync
        self.dirty = ()  # since the last sync: (sector numbers, the file's data at the time)

    def copy(self, seen):
        twin = File.__new__(File)
        twin.__dict__.update(self.__dict__)
        return twin

    def change(self, data, start, stop, sector):
        self.data, self.sizes = data, (*self.sizes, len(data))
        self.dirty += ((range(start // sector, -(-stop // sector)), data),)

    def flush(self, sector, lands=lambda: True):
        image = bytearray(self.durable.ljust(len(self.data), b"\0")[: len(self.data)])
        for number in sorted({number for numbers, _ in self.dirty for number in numbers}):
            if lands():
                place = slice(number * sector, (number + 1) * sector)
                image[place] = self.data[place]
        self.durable, self.sizes, self.dirty = bytes(image), (len(self.data),), ()

    def after_cut(self, chance, sector, seen):
        if chance is None or not self.dirty:
            return File(self.durable)
        versions = {}
        for numbers, data in self.dirty:
            for number in numbers:
                versions.setdefault(number, []).append(data[number * sector :][:sector])
        image = bytearray(self.durable.ljust(max(self.sizes) + sector, b"\0"))
        survival = chance.choice([0.2, 0.6, 0.9, 1])
        for number, written in versions.items():
            start = number * sector
            if chance.random() < survival:
                image[start : start + sector] = chance.choice(written).ljust(sector, b"\0")
            elif sector == REAL_SECTOR and start >= len(self.durable) and chance.random() < 0.5:
                image[start : start + sector] = chance.randbytes(sector)
        between = chance.randint(min(self.sizes), max(self.sizes))
        return File(bytes(image[: chance.choice([*self.sizes, len(self.data), between])]))


class Folder:
    def __init__(self, names=None):
        self.names = self.durable = names or {}
        self.pending = ()  # each a dict of names that change together; None removes one

    def copy(self, seen):
        def copied(names):
            return {name: node and _once(seen, node, node.copy) for name, node in names.items()}

        twin = Folder(copied(self.names))
        twin.durable, twin.pending = copied(self.durable), tuple(map(copied, self.pending))
        return twin

    def change(self, names):
        self.names, self.pending = _merged(self.names, names), (*self.pending, names)

    def after_cut(self, chance, sector, seen):
        names = self.durable
        for change in self.pending:
            if chance and chance.random() < 0.6:
                names = _merged(names, change)
        return Folder(
            {name: _once(seen, n, n.after_cut, chance, sector) for name, n in names.items()}
        )


def _merged(names, change):
    return {name: node for name, node in (names | change).items() if node}


def _once(seen, node, make, *arguments):
    if node not in seen:
        seen[node] = make(*arguments, seen)
    return seen[node]


class Image:
    """All that a disk and the system's cache hold at one instant."""

    def __init__(self, sector=REAL_SECTOR, top=None):
        self.sector, self.top = sector, top or Folder()

    def copy(self):
        """What a killed process leaves: nothing is lost, and nothing becomes durable."""
        return Image(self.sector, self.top.copy({}))

    def after_cut(self, chance=None):
        """What a power cut may leave. With no `chance`, only what was synced."""
        return Image(self.sector, self.top.after_cut(chance, self.sector, {}))


class ForgetfulDisk(Disk):
    """Lays out `image` in the empty folder `top`, and keeps the two in step.

    `on_call(name, path)` comes before each call that changes anything, and may raise OSError to
    fail it. A write that fails stores half of its bytes. If `on_call` returns "short", it stores
    half and reports that.
    """

    def __init__(self, top, image, chance, on_call=lambda name, path: None):
        self.top, self.image, self.on_call = str(top), image, on_call
        self._chance, self._files, self._mutex = chance, {}, threading.RLock()
        _lay_out(self.top, image.top)

    @contextmanager
    def unwatched(self):
        """Calls that are not under test: they neither count nor fail."""
        on_call, self.on_call = self.on_call, lambda name, path: None
        try:
            yield
        finally:
            self.on_call = on_call

    @contextmanager
    def meanwhile(self, act):
        """Let another process `act(name, path)` before each call."""
        on_call = self.on_call
        self.on_call = lambda name, path: act(name, path) or on_call(name, path)
        try:
            yield
        finally:
            self.on_call = on_call

    def _place(self, path):
        *folders, name = path[len(self.top) + 1 :].split(os.sep)
        folder = self.image.top
        for each in folders:
            folder = folder.names.get(each)
            if folder is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return folder, name

    def open(self, path, flags):
        with self._mutex:
            folder, name = self._place(path)
            if flags & os.O_TRUNC or (flags & os.O_CREAT and name not in folder.names):
                self.on_call("open", path)
            fd = super().open(path, flags)
            if name not in folder.names:
                folder.change({name: File()})
            file = folder.names[name]
            if flags & os.O_TRUNC and file.data:
                file.change(b"", 0, 0, self.image.sector)
            self._files[fd] = file, path
            return fd

    def pwrite(self, fd, data, offset):
        with self._mutex:
            half = data[: (len(data) + 1) // 2]
            try:
                is_short = self.on_call("write", self._files[fd][1]) == "short"
            except OSError:
                self._store(fd, half, offset)
                raise
            return self._store(fd, half if is_short else data, offset)

    def _store(self, fd, data, offset):
        file, end = self._files[fd][0], offset + len(data)
        if data:
            changed = file.data[:offset].ljust(offset, b"\0") + data + file.data[end:]
            file.change(changed, offset, end, self.image.sector)
        return os.pwrite(fd, data, offset)

    def truncate(self, fd, size):
        with self._mutex:
            file, path = self._files[fd]
            self.on_call("truncate", path)
            os.ftruncate(fd, size)
            file.change(file.data[:size].ljust(size, b"\0"), size, size + 1, self.image.sector)

    def sync(self, fd):
        with self._mutex:
            file, path = self._files[fd]
            try:
                self.on_call("sync", path)
            except OSError:
                file.flush(self.image.sector, lambda: self._chance.random() < 0.3)
                raise
            file.flush(self.image.sector)

    def sync_folder(self, path):
        with self._mutex:
            if path.startswith(self.top):
                parent, name = self._place(path)
                folder = parent.names.get(name) if name else parent
                os.stat(path)
                self.on_call("sync_folder", path)
                folder.durable, folder.pending = folder.names, ()

    def mkdir(self, path):
        self._change_name("mkdir", super().mkdir, path, Folder())

    def remove(self, path):
        self._change_name("remove", os.remove, path, None)

    def rmdir(self, path):
        self._change_name("rmdir", os.rmdir, path, None)

    def _change_name(self, call, real, path, node):
        with self._mutex:
            folder, name = self._place(path)
            self.on_call(call, path)
            real(path)
            folder.change({name: node})

    def rename(self, source, target):
        with self._mutex:
            (folder, old), (same, new) = self._place(source), self._place(target)
            assert folder is same
            self.on_call("rename", target)
            os.replace(source, target)
            folder.change({old: None, new: folder.names[old]})

    def wipe(self):
        """Leave `top` empty again."""
        _clear(self.top)


def _lay_out(path, folder):
    for name, node in folder.names.items():
        if isinstance(node, Folder):
            os.mkdir(f"{path}/{name}")
            _lay_out(f"{path}/{name}", node)
        else:
            fd = os.open(f"{path}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
            os.write(fd, node.data)
            os.close(fd)


def _clear(path):
    for entry in list(os.scandir(path)):
        if entry.is_dir():
            _clear(entry.path)
            os.rmdir(entry.path)
        else:
            os.remove(entry.path)
