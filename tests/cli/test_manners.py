"""Pipes, terminals, hostile text and wrong calls."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import typer
from rich.cells import cell_len

import perdure
from perdure.cli.app import app
from perdure.cli.place import Place
from perdure.testing import call

HOSTILE = "word \x1b]0;title\x07\x1b[2J\x9b\u202e\r\0\ud800 [bold]x[/] [/nope] 東京"


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))
    if not hasattr(command, "commands"):
        yield path, command


def test_stored_text_is_inert_on_a_terminal_and_exact_in_json(files):
    with perdure.open(files.location) as store:
        session = store.session(HOSTILE)
        session.append(HOSTILE, id=HOSTILE)
        session.append(call(HOSTILE, text=HOSTILE))
        session.rename(HOSTILE)
        with store.state(HOSTILE).transaction() as draft:
            draft[HOSTILE] = HOSTILE
    for words in (
        *("session list", "session show word", "session tree word", "session export word"),
        *("search word", "state show word", "state history word --diff", "state export word"),
    ):
        shown = re.sub(r"\x1b\[[\d;]+m", "", files.on_terminal(*words.split()))
        assert "word" in shown and "error" not in shown, shown
        assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]", shown), words
    assert "[bold]x[/] [/nope]" in files("session", "show", "word").out
    assert files.json("session", "context", "word")[0]["content"] == HOSTILE
    assert files.json("session", "list")[0]["id"] == HOSTILE


def test_a_table_fits_and_has_colour_only_when_wanted(files):
    perdure.open(files.location).session("s" * 90).append("東京 " * 90)
    plain = files.on_terminal("session", "list", NO_COLOR="1")
    assert "\x1b" not in plain and max(map(cell_len, plain.splitlines())) <= 80
    assert "\x1b[" in files.on_terminal("session", "list")
    assert files("session", "list").out.startswith("s" * 90 + "\tidle\t")


def test_a_closed_pipe_is_quiet(files):
    perdure.open(files.location).session("s").extend(["x" * 1000] * 300)
    for words in (
        "session list",
        "session show s --all",
        "session export s",
        "session tree s --json",
    ):
        reading, writing = os.pipe()
        os.close(reading)
        command = ["perdure", "--store", files.location, *words.split()]
        ran = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
        os.close(writing)
        assert (ran.returncode, ran.stderr) == (141, b""), words


def test_no_command_creates_a_store_for_an_id_that_is_not_there(cli, store):
    for words in ("status", "search x", "session list", "run list", "state list"):
        assert cli.json(*words.split()) == []
    for words in (
        *(
            "check",
            "repair x -y",
            "copy elsewhere",
            "import none.jsonl",
            "state import x none.json",
        ),
        *(f"session {verb} x" for verb in ("show", "tail", "fork", "abort", "approve", "export")),
        *(
            "session steer x hello",
            "run show x",
            "run signal x go",
            "state show x",
            "state export x",
        ),
    ):
        assert cli(*words.split(), status=1).err.count("\n") == 1
    cli("prune", "--keep", 0, "--yes")
    assert not store.log.exists()


@pytest.mark.parametrize(
    "words",
    [
        *("nonsense", "session show", "session list -n -1", "session list --status x", "prune"),
        *("prune --older-than 3", "run resolve x", "run resume x", "session export x -f doc"),
        *("status --store", "session list --metadata x"),
    ],
)
def test_a_wrong_call_has_the_status_2(files, words):
    assert files(*words.split(), status=2).err.startswith("error: ")


def test_a_module_that_cannot_be_imported(files):
    Path("broken.py").write_text("\nimport not_installed\n")
    assert "no module 'absent'" in files.process("worker", "absent", status=1).stderr
    assert "broken.py, line 2" in files.process("worker", "broken", status=1).stderr


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://u:hunter2@h/d?sslmode=require", "postgresql://u@h/d?sslmode=require"),
        ("postgresql://:hunter2@h/d?password=hunter2&user=u", "postgresql://@h/d?user=u"),
        ("postgresql://h/d?user=u&sslpassword=hunter2", "postgresql://h/d?user=u"),
    ],
)
def test_a_password_is_never_shown(files, url, shown):
    assert shlex.split(Place(url).command("status")) == ["perdure", "--store", shown, "status"]
    assert "hunter2" not in files("status", url, status=2).err


def test_every_example_in_help_and_docs_is_a_right_call():
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for path, command in commands():
        name = " ".join(path)
        assert f"`{name}" in page, name
        examples = re.findall(rf"perdure {name}\b([^|>\n]*)", command.epilog)
        assert examples, name
        for example in examples + re.findall(rf"^\$ perdure {name}\b([^|>\n]*)", page, re.M):
            command.make_context(name, shlex.split(example))


def test_ids_are_completed(files):
    perdure.open(files.location).session("ticket-7").append("Hi")
    asked = {"COMP_WORDS": "perdure session show ti", "COMP_CWORD": "3"}
    asked |= {"_PERDURE_COMPLETE": "complete_bash", "PERDURE_STORE": files.location}
    command = [sys.executable, "-m", "perdure"]
    assert subprocess.check_output(command, env=os.environ | asked).split() == [b"ticket-7"]


def test_the_demo(files):
    assert "paid exactly once" in files.process("demo").stdout


def test_a_query_may_look_like_an_option(files):
    perdure.open(files.location).session("s").append("rm -rf --json")
    assert files("search", "rm", "-rf").out == files("search", "--", "--json").out != ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(files):
    perdure.open(files.location).session("s").append("Hi")
    with open("/dev/full", "w") as full:
        command = ["perdure", "--store", files.location, "session", "list"]
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1) and "No space" in ran.stderr


def test_the_viewer_is_served_and_exported(files):
    perdure.open(files.location).session("ticket-7").append("a teapot")
    assert "a teapot" in files("session", "export", "ticket", "--format", "html").out
    command = ["perdure", "--store", files.location, "ui"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            with build_opener(ProxyHandler({})).open(url) as page:
                assert page.status == 200
        finally:
            server.terminate()
