"""Scripted models and checks that the agent's tests share."""

import os
import signal
import threading

from perdure import Message
from perdure.testing import call, say, script


def calls(*replies):
    """One reply that makes all of these calls."""
    blocks = [block for reply in replies for block in reply.content]
    return Message.assistant(*blocks, stopReason="toolUse")


def priced(reply, tokens=100, cost=0.01):
    usage = {"input": tokens - 10, "output": 10, "totalTokens": tokens, "cost": {"total": cost}}
    return Message(reply.__plain__() | {"usage": usage})


def assert_paired(messages):
    """As providers demand: each call is followed at once by its result, in call order."""
    expected = []
    for message in messages:
        if expected:
            assert (message.role, message.tool_call_id) == ("toolResult", expected.pop(0))
        else:
            assert message.role in ("user", "assistant")
            expected = [each.id for each in message.tool_calls]
    assert not expected


class Recording:
    """A scripted model that keeps its requests, and refuses those that a provider would."""

    def __init__(self, *replies):
        self.requests, self._script = [], script(*replies)

    def __call__(self, request):
        self.requests.append(request)
        assert_paired(request.messages)
        return self._script(request)

    @property
    def seen(self):
        return [message.text for message in self.requests[-1].messages]


def once_then_done(tool, **arguments):
    return Recording(call(tool, **arguments), say("done"))


def results(session):
    return [message for message in session.messages() if message.role == "toolResult"]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(work):
    """Run `work` in a child process, which must die of SIGKILL."""
    if (pid := os.fork()) == 0:
        try:
            work()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


class Gate:
    """Holds a tool or a model at a known point while the test acts."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def hold(self):
        self.reached.set()
        assert self.opened.wait(60)

    def wait(self):
        assert self.reached.wait(60)

    def open(self):
        self.opened.set()


class Ledger:
    """Side effects, in a file, so that they outlive a process."""

    def __init__(self, path):
        self.path = path

    def add(self, line):
        with open(self.path, "a") as file:
            file.write(f"{line}\n")

    @property
    def lines(self):
        return self.path.read_text().splitlines() if self.path.exists() else []
