"""Crashes a scenario at every I/O call, fails every call in turn, and does both during recovery."""

import errno
import os
import random
from collections import Counter
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

from perdure.errors import StorageError
from perdure.log.files import FileLog
from tests.support.disk import ForgetfulDisk, Image

FAULTS = ("no space", "I/O error", "short write", "dead disk")


class Scenario:
    """Work that is run again after every crash, like a user's script.

    `world` is a list of all that no crash can undo: what was acknowledged, and which side effects
    happened. Only add to it.
    """

    def run(self, log, world):
        """Do whatever is left. Let StorageError through."""
        raise NotImplementedError

    def check(self, log, world):
        """What holds after any crash, before anything is written."""
        raise NotImplementedError

    def check_finished(self, log, world):
        """What also holds once `run` has returned."""


class Moment(NamedTuple):
    trail: str
    image: Image
    world: list
    call: str = ""  # the one that comes next
    is_killable: bool = True


class Explorer:
    def __init__(self, scenario, seed):
        self.scenario, self.seed = scenario, seed
        self.chance = random.Random(seed)
        self.counts = Counter()

    def explore(self):
        # The model does the forgetting, so the real files need no real disk.
        with TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as self.top:
            start = Moment("start", Image(sector=(512, 64)[self.seed % 2]), [])
            moments, calls = self.live(start)
            for moment in moments:
                self.crash(moment, again=True)
            for index, call in enumerate(calls):
                self.fail(start, index, call)
        return self.counts

    def crash(self, moment, *, again=False):
        """Recover from a kill or a power cut at this moment. With `again`, from both, and badly."""
        ways = ["power cut", "kill"][: 1 + moment.is_killable]
        for way in ways if again else [self.chance.choice(ways)]:
            image = moment.image if way == "kill" else moment.image.after_cut(self.chance)
            left = Moment(f"{moment.trail}, {way}", image, moment.world)
            self.counts["crash states"] += 1
            self.counts[f"{way}s"] += 1
            moments, calls = self.live(left, is_watched=again)
            if again:
                self.counts["during recovery"] += 2
                for _ in range(2):
                    self.crash(moments[self.early(len(moments))])
                is_unsynced = way == "kill" and moment.call.startswith("sync")
                for index, call in enumerate(calls[:4]):
                    if is_unsynced and call.startswith("sync"):  # now the dead writer's own
                        self.fail(left, index, call, ("I/O error",))
                if calls:
                    self.fail(left, index := self.early(len(calls)), calls[index])

    def early(self, count):
        """Recovery comes first, and the rest is much like any other run."""
        return min(int(self.chance.expovariate(0.15)), count - 1)

    def fail(self, start, index, call, faults=FAULTS):
        """Fail one call, and crash soon after it and when all seems well again."""
        fault = self.chance.choice([f for f in faults if f != "short write" or call == "write"])
        self.counts["failed calls"] += 1
        moments, _ = self.live(start, fault=(index, fault))
        self.crash(moments[self.early(len(moments))])
        self.crash(moments[-1]._replace(is_killable=False))

    def live(self, start, *, fault=None, is_watched=True):
        """One process's life. Returns the moments at which it could have died, and its calls."""
        life = Life(self, start, fault, is_watched)
        with self.telling(life.trail), closing(life):
            life.run()
        return life.moments, life.calls

    @contextmanager
    def telling(self, trail):
        try:
            yield
        except Exception as error:
            name = type(self.scenario).__name__
            error.add_note(f"What happened: {trail}.")
            error.add_note(f"Repeat it with: PERDURE_SEED={self.seed} pytest tests/power -k {name}")
            raise


class Life:
    def __init__(self, explorer, start, fault, is_watched):
        self.scenario, self.world, self.is_watched = (
            explorer.scenario,
            list(start.world),
            is_watched,
        )
        self.fault_at, self.fault = fault or (0, None)
        self.trail = start.trail + (f", {self.fault} at call {self.fault_at}" if fault else "")
        self.moments, self.calls, self.is_undoing = [], [], False
        self.disk = ForgetfulDisk(explorer.top, start.image.copy(), explorer.chance, self.on_call)
        self.log = FileLog(os.path.join(explorer.top, "store"), self.disk)

    def run(self):
        for attempt in range(2):  # as a caller would who catches the error and tries again
            try:
                self.scenario.check(self.log, self.world)
                self.scenario.run(self.log, self.world)
                self.scenario.check(self.log, self.world)
                self.scenario.check_finished(self.log, self.world)
                break
            except StorageError as error:
                if self.fault in (None, "short write"):
                    raise
                if attempt and self.fault != "dead disk" and "start again" not in str(error):
                    raise
        self.log.close()
        self.note("at the end")

    def on_call(self, call, path):
        index = len(self.calls)
        self.calls.append(call)
        if index >= self.fault_at + bool(self.fault):
            self.note(f"before call {index} ({call} {path[len(self.disk.top) :]})", call)
        # Between a failed sync and its undoing, only this process knows that reads are lying.
        self.is_undoing &= self.fault == "dead disk" or call != "sync"
        if self.fault and (
            index == self.fault_at or (self.fault == "dead disk" and index > self.fault_at)
        ):
            if self.fault == "short write":
                return "short"
            self.is_undoing |= call == "sync"
            code = errno.ENOSPC if self.fault == "no space" else errno.EIO
            raise OSError(code, os.strerror(code))
        return None

    def note(self, when, call=""):
        if self.is_watched:
            image, trail = self.disk.image.copy(), f"{self.trail}, {when}"
            self.moments.append(Moment(trail, image, list(self.world), call, not self.is_undoing))

    def close(self):
        self.disk.on_call = lambda call, path: None
        self.log.close()
        self.disk.wipe()
