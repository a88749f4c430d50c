"""Work on whole sessions: fork, export, import, check and repair."""

import json
import shutil
from pathlib import Path

import perdure
from benchmarks import inputs
from perdure import formats
from perdure.store import repair as repairs


def fork(trial, n):
    with perdure.open(trial.given.location) as store:
        copy = trial.once(lambda: store.session("chat").fork("copy"))
        assert store.sessions(prefix="copy")[0].messages == n
        copy.delete()  # the fixture serves other trials


def export(trial, n):
    with perdure.open(trial.given.location) as store, open(trial.file, "wb") as out, trial.timed():
        formats.export_session(store.session("chat"), "pi", out)
    assert sum(1 for _ in inputs.lines_of(trial.file)) == n + 1


def _sources(trial):
    """The export that was given, or else the real sessions."""
    return [trial.given.file] if trial.given else inputs.real_sessions()


def import_(trial):
    paths = _sources(trial)
    with trial.new_store() as store:
        with trial.timed():
            reports = [formats.import_file(store, path) for path in paths]
        stored = {each.id: each.messages for each in store.sessions()}
    for path, report in zip(paths, reports, strict=True):
        lines = sum(line.startswith(b'{"type":"message"') for line in inputs.lines_of(path))
        assert stored[report.id] == lines > 0 and not report.is_damaged


def parse(trial):
    paths = _sources(trial)
    with trial.timed():
        typed = sum("type" in json.loads(line) for path in paths for line in inputs.lines_of(path))
    assert typed > len(paths)


def _damaged_copy(trial, n):
    """A store in which the middle line is destroyed, so that there is something to find."""
    shutil.copytree(trial.given.location, trial.location)
    name = "sessions/chat.jsonl"
    with open(Path(trial.location, name), "wb") as out:
        for number, line in enumerate(inputs.lines_of(Path(trial.given.location, name))):
            out.write(b"destroyed\n" if number == n // 2 else line)
    return perdure.open(trial.location)


def check(trial, n):
    with _damaged_copy(trial, n) as store:
        report = trial.once(lambda: repairs.check(store, "chat"))
    assert report.findings[0].problems[0].line == n // 2 + 1


def repair(trial, n):
    with _damaged_copy(trial, n) as store:
        trial.once(lambda: repairs.repair(store, "chat"))
        assert store.sessions()[0].messages == n
