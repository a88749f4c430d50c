"""Awkward values and ids, through every interface: each comes back exactly, or is refused."""

import subprocess
import sys
from typing import Any

import pytest

import perdure
from perdure import InvalidValueError, to_plain
from perdure.formats import export_session, import_file
from perdure.store.copy import copy
from perdure.testing import call, say, script
from tests.support.agents import results


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = [value]
    return value


TEXT = "nul\0 high\ud83d low\udc00 \u2028\u2029\x85\r\n\ufeff 🙂"
GOOD = {
    "text": TEXT,
    "keys": {TEXT: 1, "": 2, "a/b~0": 3, "_log": "1:1.:0123456789abcdef", "seq": 4},
    "integers": [2**64, -(2**63) - 1, 10**3999],
    "integers beside a surrogate": [2**64, 10**400, "\ud800"],
    "floats": [-0.0, 5e-324, 1.7976931348623157e308, 1.0, 1e22],
    "deep": nested(180),
}
BAD = {
    "NaN": [float("nan")],
    "infinity": {"a": float("-inf")},
    "too deep": nested(201),
    "far too deep": nested(5000),
    "too many digits": [10**5000],
    "object": [object()],
    "split pair": ["\ud83d" + "\ude42"],
}
IDS = [
    *("../x", "..", ".", "/etc/x", "a/b", "a\\b", "CON", "con", "nul.txt", "x.", " x", "x.jsonl"),
    *("case", "Case", "\xe9", "e\u0301", "a\0b", "\ud800", "a\nb", "%", "x" * 1000, "🙂" * 1000),
]


def same(found, expected):
    """Equality would take 1 for 1.0, and 0.0 for -0.0."""
    return repr(to_plain(found)) == repr(expected)


@perdure.step
def echo(value: Any) -> Any:
    return value


@perdure.workflow
def relay(value: Any) -> Any:
    return [echo(value), perdure.wait("go")]


def put(draft, command):
    draft["hot"], draft["cold"] = command, command
    draft["history"].append(command)
    return command


def board(store, name="s"):
    return store.state(name, {"history": []}, histories=["history"], cold=["cold"])


def store_everywhere(store, id, value):
    session = store.session(id, metadata={"value": value})
    session.append({"role": "user", "content": "Hi", "value": value}, id=id)
    session.append_custom("note", value)

    @perdure.tool
    def keep(value: Any) -> perdure.ToolResult:
        return perdure.ToolResult("kept", details=value)

    agent = perdure.Agent(script(call("keep", value=value), say("done")), tools=[keep])
    assert agent.run(session, "Go", id=id[:-1] + "!").text == "done"
    store.submit(relay, value, id=id).signal("go", value, id=id)
    assert same(store.run(relay, value, id=id), [value, value])
    assert same(board(store, id).execute(id, value, put), value)


def check_session(session, id, value):
    assert same(session.info().metadata["value"], value)
    assert same(session.entry(id).message["value"], value)
    assert same(list(session.entries())[1]["data"], value)
    assert same(session.messages()[2].tool_calls[0].arguments["value"], value)
    assert same(results(session)[0]["details"], value)


def check_everywhere(store, id, value):
    check_session(store.session(id, create=False), id, value)
    assert same(store.run(relay, value, id=id), [value, value])
    assert same(board(store, id).execute(id, value, lambda draft, command: 1 / 0), value)
    found = board(store, id).export()
    assert same([found["hot"], found["cold"], *found["history"]], [value] * 3)


@pytest.fixture
def other(location, tmp_path, postgres):
    """An empty store on the other back end."""
    with perdure.open(tmp_path / "other" if "://" in location else postgres.new_store()) as opened:
        yield opened


@pytest.mark.parametrize("name", GOOD)
def test_a_value_comes_back_from_every_interface(store, location, other, tmp_path, name):
    value, file = GOOD[name], tmp_path / "export"
    store_everywhere(store, "a", value)
    with perdure.open(location) as reopened:
        check_everywhere(reopened, "a", value)
    assert all(each.ok for each in copy(store, other))
    check_everywhere(other, "a", value)
    with file.open("wb") as out:
        export_session(store.session("a"), "v4", out)
    import_file(store, file, id="b")
    check_session(store.session("b"), "a", value)
    with file.open("wb") as out:
        export_session(store.session("a"), "pi", out)
    import_file(store, file, id="c")
    assert same(store.session("c").messages()[0]["value"], value)
    board(store, "a").export_to(file, receipts=True)
    imported = store.import_state("b", file, histories=["history"], cold=["cold"])
    assert same(imported.execute("a", value, lambda draft, command: 1 / 0), value)
    assert same(imported.export(), board(store, "a").export())


def test_ids_stay_apart_in_every_interface(store, other, tmp_path):
    for number, id in enumerate(IDS):
        store_everywhere(store, id, number)
    assert all(each.ok for each in copy(store, other))
    for each in (store, other):
        for number, id in enumerate(IDS):
            check_everywhere(each, id, number)
        for listed in (each.sessions(limit=100), each.runs(limit=100), each.states()):
            assert sorted(item.id for item in listed) == sorted(IDS)
    assert {path.name for path in tmp_path.iterdir()} <= {"store", "other"}


def transact(store, value):
    with board(store).transaction() as draft:
        draft["hot"] = value


WRITES = {
    "message": lambda s, v: s.session("a").append({"role": "user", "content": "", "value": v}),
    "metadata": lambda s, v: s.session("a", metadata={"value": v}).append("Hi"),
    "custom entry": lambda s, v: s.session("a").append_custom("note", v),
    "arguments": lambda s, v: s.submit(relay, v, id="a"),
    "signal": lambda s, v: s.get_run("waits").signal("go", v),
    "initial": lambda s, v: s.state("s", {"value": v}).execute("c", 1, lambda *_: None),
    "transaction": transact,
    "command": lambda s, v: board(s).execute("c", v, put),
    "receipt": lambda s, v: board(s).execute("c", 1, lambda *_: v),
    "history": lambda s, v: board(s).execute("c", 1, lambda d, _: d["history"].append(v)),
    "import": lambda s, v: s.import_state("s", {"value": v}),
}
NAMINGS = {
    "session": lambda s, id: s.session(id).append("Hi"),
    "entry": lambda s, id: s.session("a").append("Hi", id=id),
    "operation": lambda s, id: perdure.Agent(script(say(""))).run(s.session("a"), "Hi", id=id),
    "run": lambda s, id: s.submit(relay, 1, id=id),
    "signal": lambda s, id: s.get_run("waits").signal("go", 1, id=id),
    "state": lambda s, id: board(s, id).execute("c", 1, put),
    "command": lambda s, id: board(s).execute(id, 1, put),
}


def not_refused(store, writes, values):
    """What happened instead of a refusal before any write."""
    run, wrong = store.submit(relay, 1, id="waits"), {}
    before = run.timeline()
    for where, write in writes.items():
        for name, value in values.items():
            try:
                write(store, value)
                wrong[where, name] = "accepted"
            except InvalidValueError:
                pass
            except Exception as error:
                wrong[where, name] = repr(error)[:100]
    if store.sessions() or store.states() or len(store.runs()) > 1 or run.timeline() != before:
        wrong["store"] = "written"
    return wrong


def test_a_value_that_cannot_come_back_is_refused_before_any_write(store):
    assert not_refused(store, WRITES, BAD) == {}


def test_a_key_that_is_not_text_is_refused_where_no_type_can_bring_it_back(store):
    untyped = {where: write for where, write in WRITES.items() if where != "signal"}
    assert not_refused(store, untyped, {"key": {1: "a"}}) == {}


def test_an_id_that_cannot_be_one_is_refused_before_any_write(store):
    ids = {
        "empty": "",
        "long": "x" * 1001,
        "number": 7,
        "bytes": b"a",
        "split": "\ud83d" + "\ude42",
    }
    assert not_refused(store, NAMINGS, ids) == {}


@pytest.mark.parametrize("name", [*BAD, "too large"])
def test_a_result_that_cannot_be_stored_never_runs_its_effect_again(store, name):
    value, effects = BAD.get(name) or ["x" * (65 << 20)], []

    def pay() -> Any:
        effects.append(perdure.current().key)
        return value

    paying = perdure.step(retries=2, backoff=0, recover=lambda key: None)(pay)
    workflow = perdure.workflow(name="pays")(lambda: paying())
    for _ in range(2):
        with pytest.raises(InvalidValueError):
            store.run(workflow, id="r")
    assert len(effects) == 1

    agent = perdure.Agent(script(call("pay"), call("pay"), say("done")), tools=[perdure.tool(pay)])
    for _ in range(2):
        result = agent.run(store.session("s"), "Pay", id="m")
        assert [each.reason for each in result.pending] == ["unknown_outcome"]
    assert len(effects) == 2


def test_a_result_of_50_megabytes_comes_back(store, location, other, tmp_path):
    large = "x" * 50_000_000
    produce = perdure.step(name="produce")(lambda: large)
    workflow = perdure.workflow(name="produces")(lambda: produce())
    store.run(workflow, id="r")
    agent = perdure.Agent(
        script(call("read"), say("done")), tools=[perdure.tool(name="read")(lambda: large)]
    )
    agent.run(store.session("s"), "Read it")
    board(store).execute("c", 1, lambda draft, _: draft.update(cold=large))
    assert all(each.ok for each in copy(store, other))
    found = [
        other.run(workflow, id="r"),
        results(other.session("s"))[0].text,
        board(other).read()["cold"],
    ]
    assert [each == large for each in found] == [True] * 3


UNDER_A_CAP = """
import resource, sys, perdure
from tests.promise.test_values import WRITES, nested, not_refused

loop = []
loop.append(loop)
values = {
    "large": "x" * (65 << 20),
    "vast": ["x" * (1 << 20)] * 5000,
    "deep": nested(100_000),
    "loop": loop,
    "digits": 1 << 100_000_000,
}
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
with perdure.open(sys.argv[1]) as store:
    print(not_refused(store, WRITES, values))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory of a process")
def test_the_limits_refuse_under_a_cap_on_memory(location):
    command = [sys.executable, "-c", UNDER_A_CAP, location]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("{}\n", 0), done.stderr[-2000:]
