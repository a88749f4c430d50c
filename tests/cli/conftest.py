import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest

from perdure.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A project with jobs.py, and `perdure` on the PATH."""
    shutil.copy(Path(__file__).with_name("jobs.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("PERDURE_STORE", "NO_COLOR", "PERDURE_DEBUG", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)


class Cli:
    def __init__(self, location, capsys, monkeypatch):
        self.location, self._capsys, self._monkeypatch = location, capsys, monkeypatch

    def __call__(self, *words, status=0, answer=""):
        """In this process, which is quick. Commands that import a module need `process`."""
        self._monkeypatch.setattr(sys, "stdin", StringIO(answer))
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main(["--store", self.location, *map(str, words)])
        ran = Ran(exited.value.code, *self._capsys.readouterr())
        assert ran.status == status and "PERDURE_DEBUG" not in ran.err, ran
        return ran

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).out)

    def process(self, *words, status=0, **environment):
        command = ["perdure", "--store", self.location, *words]
        ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert ran.returncode == status and "Traceback" not in ran.stderr, ran
        return ran

    def on_terminal(self, *words, **environment):
        ours, theirs = pty.openpty()
        command, shown = ["perdure", "--store", self.location, *words], b""
        with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | environment):
            os.close(theirs)
            with suppress(OSError):
                while chunk := os.read(ours, 65536):
                    shown += chunk
        os.close(ours)
        return shown.decode().replace("\r\n", "\n")

    def paste(self, action, when=""):
        """Give a shell the command that `status` suggests."""
        command = next(
            each["command"]
            for item in self.json("status")
            for each in item["commands"]
            if each["action"] == action and when in each["when"]
        )
        assert command in self("status").out
        return subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True)

    def script(self, code, **environment):
        prelude = f"import perdure, jobs; store = perdure.open({self.location!r}); "
        return subprocess.run([sys.executable, "-c", prelude + code], env=os.environ | environment)


@pytest.fixture
def cli(location, capsys, monkeypatch):
    return Cli(location, capsys, monkeypatch)


@pytest.fixture
def files(tmp_path, capsys, monkeypatch):
    """For what is the same on every back end."""
    return Cli(str(tmp_path / "my store"), capsys, monkeypatch)
