"""Each safeguard is needed: with it taken out, the exploration fails."""

import os

import pytest

from perdure.errors import DamagedError
from perdure.log import lines
from perdure.log.files import agenda, system, writer
from tests.power.explorer import Explorer
from tests.power.scenarios import log
from tests.support.disk import ForgetfulDisk


def nothing(*arguments, **options):
    pass


def ends_in_newlines(found):
    return all(line.endswith(b'"}\n') for line in found)


def no_lock(fd, byte):
    return True


MUTATIONS = {
    "sync": (log.Appends, ForgetfulDisk, "sync", nothing),
    "folder sync": (log.Appends, ForgetfulDisk, "sync_folder", nothing),
    "checksum check": (log.Appends, lines, "are_intact", ends_in_newlines),
    "lock": (log.Rivals, system, "try_lock", no_lock),
    "sync of a dead writer's commit": (log.Appends, writer.Writer, "settle", nothing),
    "new write after its sync fails": (log.Appends, writer.Writer, "_write_again", nothing),
    "cutting off of a failed commit": (log.Appends, writer.Writer, "_cut", nothing),
    "mark of a tear": (log.Tears, writer, "TEAR", b""),
    "mark of a due stream": (log.Due, agenda.Agenda, "mark", lambda self, name: make_token(self)),
}


def make_token(self):
    os.close(self._log.disk.open_cache(self._folder + agenda.TOKEN))
    return True


@pytest.mark.parametrize("safeguard", MUTATIONS)
def test_the_exploration_fails_without_the(safeguard, monkeypatch):
    scenario, *mutation = MUTATIONS[safeguard]
    monkeypatch.setattr(*mutation)
    with pytest.raises((AssertionError, DamagedError)) as raised:
        for seed in range(10):
            Explorer(scenario(), seed).explore()
    assert (
        f"PERDURE_SEED={seed} pytest tests/power -k {scenario.__name__}"
        in raised.value.__notes__[1]
    )
