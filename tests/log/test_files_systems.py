"""Network file systems, files that Windows holds, and links. The first two are simulated."""

import errno
import os
import sys
from contextlib import closing
from functools import partial

import pytest

import perdure
from perdure.errors import InvalidValueError, StorageError
from perdure.log.files import FileLog, system
from perdure.log.files.disk import Disk
from perdure.store.copy import copy


@pytest.fixture
def mounted_as(tmp_path, monkeypatch):
    def mount(name):
        device = os.stat(tmp_path).st_dev
        (tmp_path / "mounts").write_text(
            "21 1 999:1 / /other rw - nfs server:/other rw\n"
            f"22 1 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {name} x:/y rw\n"
        )
        monkeypatch.setattr(system, "MOUNTS", str(tmp_path / "mounts"))

    return mount


@pytest.mark.parametrize("name", ["nfs4", "cifs", "fuse.sshfs"])
def test_the_first_write_to_a_network_file_system_warns(tmp_path, mounted_as, name):
    mounted_as(name)
    with perdure.open(tmp_path / "store") as store:
        with pytest.warns(RuntimeWarning, match=f"{name}.*PostgreSQL") as warned:
            store.session("a").append("one")
            store.state("b", {}).execute("c", {}, lambda draft, command: None)
        assert len(warned) == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_local_disk_does_not_warn(tmp_path, mounted_as):
    mounted_as("ext4")
    with perdure.open(tmp_path / "store") as store:
        assert store.session("a").append("one")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the table of mounts")
def test_the_real_table_of_mounts_is_understood(monkeypatch):
    monkeypatch.setattr(system, "NETWORK_FILE_SYSTEMS", {"proc"})
    assert system.network_file_system("/proc") == "proc"


@pytest.mark.parametrize("refusals", [3, 1000])
def test_a_rename_is_tried_again_while_another_program_holds_the_file(
    tmp_path, monkeypatch, refusals
):
    def held(source, target):
        if left:
            left.pop()
            raise PermissionError(errno.EACCES, "used by another process")
        os.replace(source, target)

    monkeypatch.setattr(system, "RETRY_SECONDS", [0] * len(system.RETRY_SECONDS))
    disk, left = Disk(), []
    disk.rename = partial(system.patiently, held)
    with closing(FileLog(tmp_path, disk)) as log:
        session = perdure.Store(log).session("a")
        entry = session.append("secret")
        left += range(refusals)
        if refusals == 3:
            session.erase(entry.id)
        else:
            with pytest.raises(StorageError, match="used by another process"):
                session.erase(entry.id)
        session.append("next")
        first = "[erased]" if refusals == 3 else "secret"
        assert [message.text for message in session.messages()] == [first, "next"]


def test_a_link_to_a_store_is_the_same_store(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real", target_is_directory=True)
    with perdure.open(tmp_path / "link") as linked, perdure.open(tmp_path / "real") as real:
        with linked.state("s", {"n": 0}).transaction() as draft:
            draft["n"] = 1
            nested = real.state("s", {"n": 0}).transaction(timeout=1)
            with pytest.raises(perdure.ConflictError), nested:
                pass
        with pytest.raises(InvalidValueError, match="into itself"):
            copy(linked, real)
