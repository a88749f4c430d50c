"""The kit finds the mistakes that users make, and says where."""

import os
from pathlib import Path

import pytest

import perdure
from perdure.testing import call, crash_everywhere, say, script
from tests.support.agents import Ledger

ledger = Ledger(Path("ledger"))


@perdure.step
def send(text: str) -> None:
    ledger.add(text)


@perdure.step(replay="safe")
async def fetch(n: int) -> int:
    return n


def running(body):
    workflow = perdure.workflow(body)
    return lambda store: store.run(workflow, id="r")


def test_a_sound_workflow_passes_and_blocks_only_around_its_default_step(crash_test):
    async def flow():
        return await fetch(1) + await fetch(2)

    assert crash_test(running(flow)).blocked == []

    def mailer():
        send("a")

    blocked = crash_test(running(mailer), lambda store: ledger.lines == ["a"] or 1 / 0).blocked
    assert len(blocked) == 3
    assert "inside send('a')" in blocked[1][0]


def test_a_replay_that_diverges_is_found():
    def flow():
        send(str(os.getpid()))

    problems = crash_everywhere(running(flow)).problems
    assert {problem.kind for problem in problems} == {"diverged"}
    assert str(problems[0]).startswith("Killed at point ")


def test_a_recover_function_that_lies_is_found():
    pay = perdure.tool(name="pay", recover=lambda key: None)(lambda: "paid")
    agent = perdure.Agent(script(call("pay"), say("done")), tools=[pay])
    problems = crash_everywhere(lambda store: agent.run(store.session("s"), "go", id="m")).problems
    assert {problem.detail for problem in problems} == {"pay() took effect 2 times"}
    assert "inside pay()" in problems[0].kills[0]


def test_a_repeated_call_is_known_by_its_arguments():
    pay = perdure.tool(name="pay", recover=lambda key: None)(lambda order: "paid")
    agent = perdure.Agent(script(call("pay", order=7), say("done")), tools=[pay])
    problems = crash_everywhere(lambda store: agent.run(store.session("s"), "go", id="m")).problems
    assert {problem.detail for problem in problems} == {"pay(order=7) took effect 2 times"}


def test_a_script_that_gives_no_id_is_found():
    def flow():
        send("a")

    workflow = perdure.workflow(flow)
    problems = crash_everywhere(lambda store: store.run(workflow)).problems
    assert {problem.kind for problem in problems} == {"repeated_effect"}


def test_an_effect_outside_a_step_fails_the_check(crash_test):
    def flow():
        ledger.add("sent")

    def check(store):
        assert ledger.lines == ["sent"]

    with pytest.raises(pytest.fail.Exception, match="check: "):
        crash_test(running(flow), check)


def test_a_scenario_that_fails_by_itself_is_reported_once():
    (problem,) = crash_everywhere(lambda store: 1 / 0).problems
    assert (problem.kind, problem.kills) == ("error", ())
    assert "ZeroDivisionError" in problem.detail
