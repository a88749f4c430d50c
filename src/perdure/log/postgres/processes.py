"""Names this process so that another on the same machine can prove that it has died."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from perdure.log.postgres.wire import ref_for


@cache
def _scope(pid: int) -> str | None:
    """The same for processes that mean the same by a pid. Only Linux can tell."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return ref_for(socket.gethostname(), boot, os.readlink("/proc/self/ns/pid")).hex()
    return None


def new_holder() -> str:
    pid = os.getpid()
    return f"{_scope(pid)}/{pid}/{os.urandom(8).hex()}"


def has_died(holder: str) -> bool:
    """False whenever there is doubt."""
    scope, pid, _ = holder.split("/")
    if scope != _scope(os.getpid()):
        return False
    try:
        os.kill(int(pid), 0)
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return state == b"Z"  # dead, though its parent has not collected it
