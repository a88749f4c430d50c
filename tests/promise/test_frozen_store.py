"""A store that the first release left in mid-flight. Every release must pass this unchanged."""

import json
import shutil
from pathlib import Path

import pytest

import perdure
from perdure.store.copy import copy
from perdure.store.repair import check
from tests.promise.frozen import program

FROZEN = Path(__file__).parent / "frozen" / "format-1"


@pytest.fixture(params=["files", "postgres"])
def thawed(request, tmp_path):
    program.effects.clear()
    with perdure.open(shutil.copytree(FROZEN, tmp_path / "store")) as files:
        if request.param == "files":
            yield files
            assert not check(files).is_damaged
        else:
            with perdure.open(request.getfixturevalue("postgres").new_store()) as target:
                assert [each.outcome for each in copy(files, target)] == ["copied"] * 5
                yield target
                assert not check(target).is_damaged


def key_of(effect):
    return json.loads((FROZEN / "keys.json").read_text())[effect]


def test_an_agent_that_died_inside_a_refund_finishes_without_paying_again(thawed):
    (listed,) = thawed.sessions(metadata={"customer": "ada"})
    assert (listed.id, listed.status) == (program.TICKET, "interrupted")
    session = thawed.session(program.TICKET, create=False)
    assert session.append(program.TEXT, id="hello").message.text == program.TEXT
    result = program.refunder.run(session, "Refund order 7", id="message-1")
    assert (result.status, program.effects) == ("completed", [])
    summary, *texts, unknown, steer, last = [message.text for message in session.context()]
    assert "They have met." in summary and "unknown" in unknown
    assert texts == [program.TEXT, "Refund order 7", "", "A teapot.", ""]
    assert (steer, last) == ("Use euros.", "Checking with the bank.")
    assert (session.messages()[0].text, session.info().labels) == (
        "Long ago.",
        {"hello": "greeting"},
    )


def test_a_repeat_of_that_refund_waits_and_then_has_its_key(thawed):
    def insistent(request):
        is_paid = request.messages[-1].text == "Paid."
        return program.say("Done.") if is_paid else program.call("refund", order=7)

    agent, session = perdure.Agent(insistent, tools=program.tools), thawed.session(program.TICKET)
    (pending,) = agent.resume(session).pending
    assert (pending.reason, program.effects) == ("unknown_outcome", [])
    session.approve(pending.id)
    assert agent.resume(session).text == "Done."
    assert program.effects == [("refund", key_of("refund"))]


def test_a_call_that_waited_can_be_approved(thawed):
    session = thawed.session("voucher")
    (pending,) = program.consoler.resume(session).pending
    session.approve(pending.id)
    assert program.consoler.resume(session).text == "On its way."
    assert [name for name, _ in program.effects] == ["send_voucher"]


def test_a_run_repeats_only_the_safe_step_in_which_it_died_and_with_the_same_key(thawed):
    assert thawed.get_run("order-1").status == "interrupted"
    result = thawed.run(program.order, ["tea", "cake"], id="order-1")
    assert result == "1.75 by 2030-01-02, to Elm Street"
    assert program.effects == [("pack", key_of("pack"))]


def test_a_state_knows_its_commands_and_takes_the_one_that_was_torn(thawed):
    stock = program.stock(thawed)
    assert stock.read()["n"] == 3
    moves = [{"by": 5}, {"by": -2}, {"by": 100}]
    results = [stock.execute(f"move-{n}", move, program.move) for n, move in enumerate(moves, 1)]
    assert results == [5, 3, 103]
    notes = {"last": {"text": program.TEXT, "by": 100}}
    assert stock.export() == {"n": 103, "moves": moves, "notes": notes}
