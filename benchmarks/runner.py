"""Runs cases: each in a fresh process and an empty place, taking turns, several times."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack
from functools import cached_property
from itertools import count
from pathlib import Path
from unittest.mock import patch

from benchmarks.trial import (
    SYNCS_LAYOUT,
    SYNCS_VARIABLE,
    Skipped,
    Trial,
    in_fresh_process,
    perform,
    restart_syncs,
)

NO_TELEMETRY = {
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Runner(ExitStack):
    """Owns the scratch folder, the fixtures and the server. `quick` cuts each `n` to a 200th."""

    def __init__(self, quick=False):
        super().__init__()
        self.quick, self._fixtures, self._numbers = quick, {}, count()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="perdure-")))
        self._environment = self.enter_context(patch.dict(os.environ, NO_TELEMETRY))
        if sys.dont_write_bytecode and not quick:  # or imports would be timed with compilation
            bytecode = str(self._folder / "bytecode")
            self._environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}

    def count_syncs(self):
        """Preload syncs.c into every process that starts from now on."""
        library, shared = self._folder / "syncs.so", self._folder / "syncs"
        command = [
            "cc",
            "-O2",
            "-shared",
            "-fPIC",
            "-o",
            library,
            Path(__file__).parent / "syncs.c",
        ]
        if not shutil.which("cc") or subprocess.run(command).returncode:
            print("Without a C compiler, syncs are neither counted nor slowed.", file=sys.stderr)
            return
        shared.write_bytes(SYNCS_LAYOUT.pack(0, 0))
        if os.geteuid() == 0:  # PostgreSQL then runs as another user
            self._folder.chmod(0o711)
            library.chmod(0o755)
            shutil.chown(shared, "nobody")
        self._environment |= {"LD_PRELOAD": str(library), SYNCS_VARIABLE: str(shared)}

    def medians(self, cases, runs):
        """For each case the median of each figure, or the exception that stopped it."""
        samples, stopped = {case: [] for case in cases}, {}
        for _ in range(1 if self.quick else runs):
            for case in (case for case in samples if case not in stopped):
                try:
                    samples[case].append(self.measure(case))
                except Skipped as reason:
                    stopped[case] = reason
                except Exception as error:  # one broken workload must not cost the whole run
                    traceback.print_exc()
                    stopped[case] = error
        return {case: stopped.get(case) or _medians(found) for case, found in samples.items()}

    def measure(self, case):
        trial = self._run(case)
        shutil.rmtree(trial.folder)
        if trial.url:
            self._server.sql(f"drop database {trial.folder.name} with (force)")
        return trial.figures

    def _run(self, case):
        if restart_syncs() is None and case.sync_ms:
            raise Skipped("needs a C compiler")
        if case.given and case.given not in self._fixtures:
            self._fixtures[case.given] = self._run(case.given)
        name = f"trial_{next(self._numbers)}"
        url = self._new_database(name) if case.postgres else None
        trial = Trial(self._folder / name, url, self._fixtures.get(case.given), case.sync_ms)
        trial.folder.mkdir()
        options = dict(case.options)
        if self.quick and "n" in options:
            options["n"] = max(options["n"] // 200, 4)
        return in_fresh_process(perform, case.workload, trial, options)

    def _new_database(self, name):
        self._server.sql(f"create database {name}")
        return f"{self._server.url.rpartition('/')[0]}/{name}"

    @cached_property
    def _server(self):
        from tests.support.postgres import NotInstalled, Postgres

        try:
            return self.enter_context(Postgres())
        except NotInstalled as missing:
            raise Skipped(f"needs {missing.args[1]}") from None


def _medians(samples):
    return {name: statistics.median(each[name] for each in samples) for name in samples[0]}
