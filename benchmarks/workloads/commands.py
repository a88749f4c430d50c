"""Whole programs: imports, the command line and the viewer."""

import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from benchmarks import inputs
from benchmarks.trial import process_figure

PERDURE = Path(sys.executable).with_name("perdure")


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def importing(trial, statement):
    """Without the interpreter's start-up, and with the bytecode cached by a first run."""
    program = f"from time import perf_counter as now\nt = now()\n{statement}\nprint(now() - t)"
    _output(sys.executable, "-c", program)
    trial.figures["time"] = float(_output(sys.executable, "-c", program))


def python(trial, statement):
    trial.once(lambda: _output(sys.executable, "-c", statement))


def usage(trial):
    assert "session" in trial.once(lambda: _output(PERDURE, "--help"))


def _command(trial, *words):
    """The second of two runs, since the first may build an index."""
    command = (PERDURE, "--store", trial.given.location, *words)
    _output(*command)
    return trial.once(lambda: _output(*command))


def _last_word(n):
    """A long word of the last message that `seed` or `seed_many` stored."""
    return max(filter(str.isalpha, inputs.texts(n)[-1].split()[1:-1]), key=len)


def list_sessions(trial, n, limit):
    listed = _command(trial, "session", "list", f"--limit={limit}")
    assert listed.count("chat-") == min(n, limit or n)


def show_end(trial, n):
    shown = _command(trial, "session", "show", "chat", "--full")
    assert _last_word(n) in shown


def search(trial, n):
    assert "chat-" in _command(trial, "search", _last_word(n))


def first_page(trial, n):
    """A long session's page, from a viewer that has so far served only its home page."""
    command = [PERDURE, "--store", trial.given.location, "ui"]
    fetch = build_opener(ProxyHandler({})).open
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as viewer:
        try:
            home = viewer.stdout.readline().strip()
            fetch(home, timeout=60).read()
            page = trial.once(lambda: fetch(f"{home}session?id=chat", timeout=60).read())
            trial.figures["memory"] = process_figure("status", "VmHWM", viewer.pid) * 1024
        finally:
            viewer.kill()
    assert _last_word(n) in page.decode()
