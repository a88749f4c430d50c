"""What a workload is given: a place for its data, a stopwatch, and processes to help it."""

import asyncio
import inspect
import multiprocessing
import os
import re
import resource
import struct
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import perdure

SPAWN = multiprocessing.get_context("spawn")
SYNCS_VARIABLE = "BENCHMARK_SYNCS"
SYNCS_LAYOUT = struct.Struct("qq")  # the count and the delay in microseconds, as in syncs.c


class Skipped(Exception):
    """This machine lacks something that the measurement needs."""


@dataclass
class Trial:
    """One run of one workload. `given` is the finished trial that made its fixture."""

    folder: Path
    url: str | None = None
    given: "Trial | None" = None
    sync_ms: int = 0
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def file(self):
        """Where a peer keeps its data."""
        return str(self.folder / "peer.db")

    @property
    def location(self):
        return self.url or str(self.folder / "store")

    def new_store(self):
        """A store that exists already, since no peer is timed while it makes its tables."""
        store = perdure.open(self.location)
        store.session("first").append("Hello.")
        return store

    def start(self):
        restart_syncs(self.sync_ms)
        self._started = perf_counter()

    def stop(self, per=1):
        self.figures["time"] = (perf_counter() - self._started) / per
        if (syncs := restart_syncs()) is not None:
            self.figures["syncs"] = syncs / per
        children = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        self.figures["memory"] = max(process_figure("status", "VmHWM"), children) * 1024

    @contextmanager
    def timed(self, per=1):
        self.start()
        yield
        self.stop(per)

    def each(self, function, items):
        """Time a call for each item, in turn. An async function's loop is made beforehand."""

        async def awaited():
            with self.timed(len(items)):
                return [await function(item) for item in items]

        if inspect.iscoroutinefunction(function):
            return asyncio.run(awaited())
        with self.timed(len(items)):
            return [function(item) for item in items]

    def once(self, function):
        async def awaited(_):
            return await function()

        is_async = inspect.iscoroutinefunction(function)
        return self.each(awaited if is_async else lambda _: function(), [None])[0]

    def weigh(self, per=1):
        """Note the size of the files. Close the store first."""
        sizes = (path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
        self.figures["bytes"] = sum(sizes) / per


def restart_syncs(delay_ms=0):
    """Return the number of syncs since the last call, or None where they are not counted."""
    if SYNCS_VARIABLE not in os.environ:
        return None
    with open(os.environ[SYNCS_VARIABLE], "r+b", buffering=0) as shared:
        count, _ = SYNCS_LAYOUT.unpack(shared.read())
        os.pwrite(shared.fileno(), SYNCS_LAYOUT.pack(0, delay_ms * 1000), 0)
    return count


def process_figure(file, name, pid="self"):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def crew(size, member, *arguments):
    """Run `member(gate, number, *arguments)` in processes. All, and the caller, meet at `gate`."""
    gate = SPAWN.Barrier(size + 1, timeout=180)
    members = [SPAWN.Process(target=member, args=(gate, i, *arguments)) for i in range(size)]
    for process in members:
        process.start()
    try:
        yield gate
    except BaseException:
        gate.abort()
        raise
    finally:
        for process in members:
            process.join()
    assert not any(process.exitcode for process in members)


def perform(workload, trial, options):
    """The whole life of a measured process."""
    workload(trial, **options)
    return trial
