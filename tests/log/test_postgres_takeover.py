"""An agent is frozen, another process finishes its work, and the first wakes up too late."""

import signal
import subprocess
import sys
import time

import pytest

import perdure
from perdure.session.fold import SESSIONS

SCRIPT = """
import sys, perdure
from perdure.testing import call, say

url, ledger, pauses_in = sys.argv[1:]
session = perdure.open(url).session("ticket")

def pause(place):
    if place == pauses_in:
        print("paused")
        if input() == "catch up":  # as the thread that watches for aborts may do first
            session.messages()

@perdure.tool(replay="safe")
def look_up(order: str) -> str:
    pause("tool")
    return "paid"

@perdure.tool
def refund(order: str) -> str:
    with open(ledger, "a") as file:
        print(order, file=file)
    return "refunded"

def model(request):
    last = request.messages[-1].text
    if last == "paid":
        pause("model")
        return call("refund", order="7")
    return say("Done") if last == "refunded" else call("look_up", order="7")

agent = perdure.Agent(model, tools=[look_up, refund])
try:
    print(agent.run(session, "Refund order 7", id="first").text)
except perdure.BusyError:
    print("refused")
"""


@pytest.mark.parametrize("then", ["go on", "catch up"])
@pytest.mark.parametrize(("server", "place"), [("postgres", "model"), ("pgbouncer", "tool")])
def test_a_frozen_agent_is_taken_over_and_then_refused(request, tmp_path, server, place, then):
    url, ledger = request.getfixturevalue(server).new_store(lease_seconds=1), tmp_path / "ledger"
    command, pipe = [sys.executable, "-uc", SCRIPT, url, ledger], subprocess.PIPE
    with (
        perdure.open(url) as store,
        subprocess.Popen([*command, place], stdin=pipe, stdout=pipe, text=True) as first,
    ):
        try:
            assert first.stdout.readline() == "paused\n"
            first.send_signal(signal.SIGSTOP)
            deadline = time.monotonic() + 60
            while (second := subprocess.check_output([*command, "nowhere"])) == b"refused\n":
                assert time.monotonic() < deadline
            assert second == b"Done\n"
            stream = store.log.stream(SESSIONS, "ticket")
            finished = list(stream.raw_lines())
            first.send_signal(signal.SIGCONT)
            assert first.communicate(then + "\n")[0] == "refused\n"
        finally:
            first.kill()
        assert list(stream.raw_lines()) == finished
    assert ledger.read_text() == "7\n"
