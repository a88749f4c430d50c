"""After a real kill, `status` says what happened, and its commands settle it when pasted."""

import asyncio
from pathlib import Path

import perdure


def reasons(cli, **options):
    return [(item["id"], item["reason"]) for item in cli.json("status", **options)]


def ledger():
    return Path("ledger.txt").read_text().splitlines()


def test_an_approval_in_a_session_with_an_awkward_id(cli, store):
    id = "-it's $(touch x) \x1b[2J\0\ud800\\n é"
    cli.script(f"jobs.support.run(store.session({id!a}), 'Refund order 7')")
    (item,) = asyncio.run(store.aattention())
    assert (item.id, item.reason, item.arguments) == (id, "approval", {"order": 7})
    cli.paste("approve")
    assert reasons(cli) == [(id, "interrupted")]
    cli.process("worker", "jobs", "--until-idle")
    assert (ledger(), reasons(cli), Path("x").exists()) == (["refund 7"], [], False)


def test_a_tool_that_was_cut_off(cli, store):
    cli.script("jobs.billing.run(store.session('t'), 'Charge order 8')", DIE="1")
    assert reasons(cli) == [("t", "unknown_outcome"), ("t", "interrupted")]
    cli.paste("resolve")
    assert "Charged." in cli.process("session", "resume", "t", "-m", "jobs.py").stdout
    assert store.session("t").messages()[-2].text == "Done."
    assert (ledger(), reasons(cli)) == (["charge 8"], [])


def test_an_agent_that_failed_is_tried_again(cli, store):
    cli.script("jobs.moody.run(store.session('t'), 'Hi', id='m1', instructions='Be brief.')")
    assert reasons(cli) == [("t", "failed")]
    assert "session resume t --module MODULE" in cli("session", "show", "t").out
    assert "expired" in cli.process("session", "resume", "t", "-m", "jobs", status=1).stdout
    Path("needed.txt").touch()
    assert "Told: Be brief." in cli.process("session", "resume", "t", "-m", "jobs").stdout
    assert [m.text for m in store.session("t").messages() if m.role == "user"] == ["Hi"]
    assert reasons(cli) == []
    assert "no work" in cli("session", "resume", "t", "-m", "jobs", status=1).err


def test_a_step_that_was_cut_off(cli):
    cli.script("store.run(jobs.payroll, 'May', id='may')", DIE="1")
    assert reasons(cli) == [("may", "interrupted")]
    assert "may or may not" in cli.process("run", "resume", "may", "-m", "jobs", status=1).stderr
    assert reasons(cli) == [("may", "unknown_outcome")]
    assert cli.json("status")[0]["arguments"] == {"month": "May"}
    cli.paste("resolve", "if it happened")
    assert "May: None" in cli.paste("resume").stdout
    assert (ledger(), reasons(cli)) == (["pay May"], [])
    assert [(run["id"], run["status"]) for run in cli.json("run", "list")] == [("may", "completed")]
    assert "the process died" in cli("run", "show", "ma", "--timeline").out
    assert "pay\tcompleted" in cli("run", "show", "ma").out


def test_signals_failures_cancelling_and_pruning(files):
    files.script(
        "[store.submit(jobs.review, id=i) for i in 'ab']; store.submit(jobs.fragile, id='f')"
    )
    files.process("worker", "jobs.py", "--until-idle")
    assert sorted(reasons(files)) == [("a", "signal"), ("b", "signal"), ("f", "failed")]
    assert "jobs.py, line" in files.process("run", "resume", "f", "-m", "jobs", status=1).stderr
    files("run", "signal", "a", "verdict", "{oops", status=2)
    files("run", "signal", "a", "verdict", '{"score": 4}')
    assert files.json("run", "cancel", "b")["status"] == "aborted"
    Path("needed.txt").write_text("here")
    files.paste("retry")
    files.process("worker", "jobs", "--until-idle")
    assert [files.json("run", "show", id)["result"] for id in "af"] == [{"score": 4}, "here"]
    assert len(files.json("prune", "--keep", 1, "--dry-run")["runs"]) == 2
    files("prune", "--keep", 1, status=1)
    assert files.json("prune", "--older-than", "1d", "--yes")["runs"] == []
    assert len(files.json("run", "list")) == 3
    files("prune", "--keep", 1, answer="y\n")
    assert len(files.json("run", "list")) == 1


def test_deny_steer_and_abort(files):
    files.script("jobs.support.run(store.session('t'), 'Refund order 7')")
    assert "session approve t call_" in files("session", "show", "t").out
    assert "empty" in files("session", "steer", "t", " ", status=2).err
    assert files.json("session", "steer", "t", "Use EUR")["queue"] == "steer"
    files("session", "deny", "t", "--reason", "Too much")
    assert "No call waits" in files("session", "approve", "t", status=1).err
    assert "Withdrawn: Use EUR" in files("session", "abort", "t").err
    assert reasons(files) == []


def test_damage_is_found_and_repaired_only_on_request(files):
    with perdure.open(files.location) as store:
        for word in ("one", "two", "three"):
            store.session("t").append(word)
    files("check")
    log = Path(files.location, "sessions", "t.jsonl")
    log.write_bytes(damaged := log.read_bytes().replace(b'"two"', b"\0\0\0\0\0"))
    assert reasons(files, status=1) == [("t", "damaged")]
    assert "line 3" in files("check", status=1).out
    assert "line 3" in files("session", "show", "t", status=1).err
    assert "Not searched" in files("search", "one", status=1).err
    files("repair", "t", status=1, answer="n\n")
    assert log.read_bytes() == damaged
    files("repair", "t", "--yes")
    assert files.json("check", "t")["is_damaged"] is False
    assert "three" in files("session", "show", "t").out


def test_a_folder_that_holds_nothing_gets_no_all_clear(files):
    Path(files.location).mkdir()
    assert files("status")[1:] == ("", f"Nothing is stored in {files.location}.\n")
    perdure.open(files.location).session("t").append("Hi")
    assert files("status").out == "Nothing needs attention.\n"
