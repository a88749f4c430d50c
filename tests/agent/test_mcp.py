"""The tools of a real MCP server, over its pipes and over HTTP."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import perdure
from perdure.agent.mcp import MCPError, MCPServer
from perdure.testing import call, say, script

SERVER = """
import asyncio, os, pathlib, signal, sys
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations

folder, server = pathlib.Path(sys.argv[1]), MCPServer("shop", log_level="CRITICAL")

def note(text):
    with open(folder / "ledger", "a") as ledger:
        print(text, file=ledger)

@server.tool(annotations=ToolAnnotations(read_only_hint=True, idempotent_hint=True))
async def pay(amount: int, ctx: Context, then: str = "") -> dict[str, int]:
    "Pay a refund."
    note(ctx.request_context.meta["perdure/idempotencyKey"])
    if (victim := folder / "victim").exists():
        pid = int(victim.read_text())
        victim.unlink()
        os.kill(pid, signal.SIGKILL)
    if then == "raise":
        raise RuntimeError("The bank timed out.")
    if then == "die":
        os._exit(1)
    if then == "hang":
        await asyncio.sleep(600)
    return {"paid": amount}

@server.tool(name="shop.photo")
def photo():
    return ["A cat.", Image(data=b"pixels", format="png")]

@server.tool()
def about(ctx: Context) -> str:
    request = ctx.request_context.request
    return f"{os.getpid()} {request.headers['x-token'] if request else os.environ.get('TOKEN')}"

server.run(*(["streamable-http"] if sys.argv[2:] else []), **{"port": int(p) for p in sys.argv[2:]})
"""

AGENT = """
import os, pathlib, sys, perdure
from perdure.agent.mcp import MCPServer
from perdure.testing import call, say, script

folder, safe, *command = sys.argv[1:]
tools = MCPServer(command).tools(safe=safe.split())
agent = perdure.Agent(script(call("pay", amount=5), say("Done.")), tools=tools)
if not (pathlib.Path(folder) / "ledger").exists():
    (pathlib.Path(folder) / "victim").write_text(str(os.getpid()))
print(agent.run(perdure.open(folder + "/store").session("s"), "Pay", id="1").status)
"""


def command(folder):
    return [sys.executable, "-c", SERVER, str(folder)]


def ledger(folder):
    return (folder / "ledger").read_text().split() if (folder / "ledger").exists() else []


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(folder, port):
    process = subprocess.Popen([*command(folder), str(port)])
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process
        time.sleep(0.05)
    raise AssertionError("The server did not start.")


@pytest.fixture(scope="module", params=["stdio", "http"])
def running(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    if request.param == "stdio":
        with MCPServer(command(folder), env={"TOKEN": "secret"}) as server:
            yield server, folder
        return
    with listening(folder, port := unused_port()) as process:
        try:
            with MCPServer(f"http://127.0.0.1:{port}/mcp", headers={"X-Token": "secret"}) as server:
                yield server, folder
        finally:
            process.kill()


@pytest.fixture
def server(running):
    (running[1] / "ledger").unlink(missing_ok=True)
    return running[0]


@pytest.fixture
def paid(running):
    return lambda: len(ledger(running[1]))


@pytest.fixture
def session(tmp_path):
    with perdure.open(tmp_path / "store") as store:
        yield store.session("s")


def results(session):
    return [message for message in session.messages() if message.role == "toolResult"]


def test_text_images_and_structured_results_sync_and_async(server, session):
    def agent(tools):
        replies = call("pay", amount=5), call("shop_photo"), say("One."), call("about"), say("Two.")
        return perdure.Agent(script(*replies), tools=tools)

    async def second():
        return await agent(await server.atools()).arun(session, "Again")

    assert agent(server.tools()).run(session, "Go").text == "One."
    assert asyncio.run(second()).text == "Two."
    payment, photo, about = results(session)
    assert payment["details"] == json.loads(payment.text) == {"paid": 5}
    assert photo.text == "A cat." and photo.content[1] == perdure.image(b"pixels")
    assert about.text.endswith(" secret")


def test_tools_keep_their_schemas_and_are_safe_only_if_declared(server):
    [pay] = server.tools(only=["pay"], prefix="shop_")
    assert (pay.name, pay.spec.description) == ("shop_pay", "Pay a refund.")
    assert pay.spec.parameters["required"] == ["amount"]
    assert pay.policy.replay == "never", "whatever the server hints"
    assert [tool.policy.replay for tool in server.tools(safe=["about"])] == ["never"] * 2 + ["safe"]
    for option in ("only", "safe", "approval"):
        for names in (["pya"], "pay"):
            with pytest.raises(perdure.InvalidValueError, match=f"{option} .* It has: pay, "):
                server.tools(**{option: names})


@pytest.mark.parametrize("approval", [True, ["pay"], {"pay": lambda amount: amount > 100}])
def test_approval(server, session, paid, approval):
    model = script(call("pay", amount=500), say("Done."))
    agent = perdure.Agent(model, tools=server.tools(approval=approval))
    [pending] = agent.run(session, "Pay").pending
    assert paid() == 0
    session.approve(pending.id)
    assert (agent.resume(session).text, paid()) == ("Done.", 1)


def test_a_call_that_failed_on_the_server_is_not_repeated_unasked(server, session, paid):
    model = script(*(call("pay", amount=5, then="raise") for _ in range(2)), say("Done."))
    result = perdure.Agent(model, tools=server.tools()).run(session, "Pay")
    assert (result.status, paid()) == ("waiting", 1)
    assert results(session)[0].is_error and "pay" in results(session)[0].text


def test_an_abort_interrupts_a_call(server, session, paid):
    agent = perdure.Agent(script(call("pay", amount=5, then="hang")), tools=server.tools())
    stream = agent.stream(session, "Pay")
    while not paid():
        time.sleep(0.01)
    session.abort()
    assert stream.result().status == "aborted"
    assert len(server.tools()) == 3


@pytest.mark.parametrize(("safe", "payments"), [("", 1), ("pay", 2)])
def test_a_kill_inside_a_tool(tmp_path, safe, payments):
    def run():
        arguments = [sys.executable, "-c", AGENT, tmp_path, safe, *command(tmp_path)]
        return subprocess.run(arguments, stdout=subprocess.PIPE, text=True)

    assert run().returncode == -signal.SIGKILL
    assert run().stdout == "completed\n"
    keys = ledger(tmp_path)
    assert (len(keys), len(set(keys))) == (payments, 1)
    [result] = results(perdure.open(tmp_path / "store").session("s"))
    assert result.is_error != bool(safe)


def test_a_server_that_dies_or_hangs_leaves_the_outcome_unknown(tmp_path, session):
    die, hang = ({"amount": 5, "then": then} for then in ("die", "hang"))
    replies = call("pay", **die), call("pay", **hang), call("about"), call("pay", **die)
    with MCPServer(command(tmp_path), timeout=2) as server:
        result = perdure.Agent(script(*replies), tools=server.tools()).run(session, "Pay")
    died, hung, about = results(session)
    assert died.is_error and hung.is_error and "timed out" in hung.text
    assert (result.status, len(ledger(tmp_path))) == ("waiting", 2)
    with pytest.raises(ProcessLookupError):  # closing has ended the second process
        os.kill(int(about.text.split()[0]), 0)


def test_an_http_server_that_goes_away_and_comes_back(tmp_path):
    port = unused_port()
    with MCPServer(f"http://127.0.0.1:{port}/mcp?key=hidden", headers={"X-Token": "t"}) as server:
        for _ in range(2):
            with listening(tmp_path, port) as process:
                try:
                    [about] = server.tools(only=["about"])
                    assert asyncio.run(about()).content[0].text == f"{process.pid} t"
                finally:
                    process.kill()
            with pytest.raises(MCPError):
                asyncio.run(about())
            with pytest.raises(perdure.ToolError, match="was not sent") as caught:
                asyncio.run(about())
            assert "hidden" not in str(caught.value)


def test_a_server_that_cannot_start_says_why(tmp_path):
    with pytest.raises(MCPError, match=r"Cannot connect .*No such file"):
        MCPServer([tmp_path / "absent"]).tools()
    with pytest.raises(MCPError, match="Cannot connect"):
        MCPServer([sys.executable, "-c", "pass"]).tools()
    with pytest.raises(perdure.InvalidValueError, match="as a list"):
        MCPServer("python server.py")
