"""Whichever line of an agent's log is destroyed, going on after a repair repeats no payment."""

import pytest

import perdure
from perdure.log import lines
from perdure.store.repair import check, repair
from perdure.testing import call, say
from tests.repair.logs import GARBAGE

paid = []


def refund(order: str) -> str:
    paid.append(order)
    return "paid"


def insistent(request):
    """Asks for the refund until it sees that it was paid."""
    is_paid = any(message.text == "paid" for message in request.messages)
    return say("done") if is_paid else call("refund", order="7")


@pytest.mark.parametrize("approval", [False, True])
def test_no_line_is_the_only_guard_of_a_side_effect(tmp_path, approval):
    agent = perdure.Agent(insistent, tools=[perdure.tool(approval=approval)(refund)])
    with perdure.open(tmp_path / "whole") as store:
        session = store.session("s")
        for pending in agent.run(session, "Refund 7", id="m").pending:
            session.approve(pending.id)
        agent.run(session, "Refund 7", id="m")
    log = (tmp_path / "whole" / "sessions" / "s.jsonl").read_bytes().splitlines(keepends=True)
    start = next(at for at, line in enumerate(log) if b'"tool_started"' in line)
    crashes = [at + 1 for at in range(start, len(log)) if lines.ends_commit(log[at])]
    assert len(crashes) >= 3
    paid.clear()

    for end in crashes:
        for at in range(end):
            (folder := tmp_path / f"{end}-{at}" / "sessions").mkdir(parents=True)
            (folder / "s.jsonl").write_bytes(b"".join([*log[:at], GARBAGE, *log[at + 1 : end]]))
            with perdure.open(folder.parent) as store:
                repair(store, "s")
                result = agent.run(store.session("s"), "Refund 7", id="m")

                assert result.status in ("completed", "waiting"), (end, at)
                assert (paid, check(store).findings) == ([], []), (end, at)
