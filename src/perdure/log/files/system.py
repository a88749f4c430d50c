"""All that differs between Linux, macOS and Windows: syncing, I/O, locks, names and mounts."""

import errno
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from time import sleep

MOUNTS = "/proc/self/mountinfo"
NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs"}
    | {"fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse"}
)
RETRY_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def patiently(change: Callable[..., None], *paths: str) -> None:
    """Windows refuses to rename or remove a file while a scanner or an indexer has it open."""
    for delay in RETRY_SECONDS:
        with suppress(PermissionError):
            return change(*paths)
        sleep(delay)
    return change(*paths)


if sys.platform == "win32":
    import msvcrt

    OPEN_FLAGS = os.O_BINARY
    rename, remove = partial(patiently, os.replace), partial(patiently, os.remove)

    def network_file_system(real_path: str) -> str | None:
        """The real path of a mapped drive names its server too."""
        return "a shared folder" if real_path.startswith("\\\\") else None

    def most_open_files() -> int:
        return 8192  # the C runtime's limit

    def skip_access_times(fd: int) -> None:
        """Windows has no such switch for one descriptor."""

    def pread(fd: int, size: int, offset: int) -> bytes:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.read(fd, size)

    def pwrite(fd: int, data: bytes, offset: int) -> int:
        os.lseek(fd, offset, os.SEEK_SET)
        return os.write(fd, data)

    def sync(fd: int) -> None:
        os.fsync(fd)

    def sync_folder(path: str) -> None:
        """Windows cannot open a folder to sync it."""

    def try_lock(fd: int, byte: int) -> bool:
        os.lseek(fd, byte, os.SEEK_SET)
        try:
            msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def unlock(fd: int, byte: int) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

    def is_locked(fd: int, byte: int) -> bool:
        if free := try_lock(fd, byte):
            unlock(fd, byte)
        return not free

else:
    import fcntl

    OPEN_FLAGS = 0
    pread, pwrite, rename, remove = os.pread, os.pwrite, os.replace, os.remove

    def network_file_system(real_path: str) -> str | None:
        """Its type, if the path is on one. macOS has no such table, and is never warned."""
        device = os.stat(real_path).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        with suppress(OSError), open(MOUNTS, encoding="latin-1", newline="\n") as mounts:
            for fields in (mount.split(" ") for mount in mounts):
                if fields[2] == number:
                    name = fields[fields.index("-", 6) + 1]
                    return name if name in NETWORK_FILE_SYSTEMS else None
        return None

    def most_open_files() -> int:
        return max(0, os.sysconf("SC_OPEN_MAX"))

    def skip_access_times(fd: int) -> None:
        """Or the read before each commit would update the inode. Only Linux, for the owner."""
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, getattr(os, "O_NOATIME", 0))

    # These locks belong to the open file, not to the process. Classic POSIX locks would all be
    # dropped if any code in the process, a backup for instance, opened and closed the same file.
    if sys.platform == "darwin":
        _SET, _GET, _LAYOUT, _TYPE_FIELD = 90, 92, struct.Struct("qqihh"), 3

        @lru_cache(1024)
        def _request(lock_type: int, byte: int) -> bytes:
            return _LAYOUT.pack(byte, 1, 0, lock_type, os.SEEK_SET)

        def sync(fd: int) -> None:
            try:
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                    raise
                os.fsync(fd)

    else:
        _SET, _GET = fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK
        _LAYOUT, _TYPE_FIELD = struct.Struct("hhqqi0q"), 0

        @lru_cache(1024)
        def _request(lock_type: int, byte: int) -> bytes:
            return _LAYOUT.pack(lock_type, os.SEEK_SET, byte, 1, 0)

        def sync(fd: int) -> None:
            os.fdatasync(fd)

    def sync_folder(path: str) -> None:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EROFS):  # not every file system can
                raise
        finally:
            os.close(fd)

    def try_lock(fd: int, byte: int) -> bool:
        try:
            fcntl.fcntl(fd, _SET, _request(fcntl.F_WRLCK, byte))
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True

    def unlock(fd: int, byte: int) -> None:
        fcntl.fcntl(fd, _SET, _request(fcntl.F_UNLCK, byte))

    def is_locked(fd: int, byte: int) -> bool:
        answer = fcntl.fcntl(fd, _GET, _request(fcntl.F_WRLCK, byte))
        return bool(_LAYOUT.unpack(answer)[_TYPE_FIELD] != fcntl.F_UNLCK)
