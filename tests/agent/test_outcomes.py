"""What follows when a call's outcome is unknown."""

import asyncio
import os

import pytest

import perdure
from perdure import Agent, tool
from perdure.testing import call, say
from tests.support.agents import Recording, die, killed, once_then_done, results

PARENT = os.getpid()


def paying(ledger, *, then=None, **options):
    """A refund that, in a child process, is killed just after it has paid."""

    @tool(**options)
    def refund(order: int) -> str:
        ledger.add(perdure.current().key)
        if os.getpid() != PARENT:
            die()
        return then() if then else "paid"

    return refund


def crash(agent, session, **options):
    killed(lambda: agent.run(session, "Refund 7", **options))


def twice():
    return Recording(call("refund", order=7), call("refund", order=7), say("done"))


def test_a_default_tool_does_not_run_again(store, session, ledger, drive):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger)])
    crash(agent, session)
    assert drive(agent.resume, session).status == "completed"
    assert len(ledger.lines) == 1
    assert "outcome is unknown" in results(session)[0].text


def test_what_was_cut_off_can_be_seen(store, session, ledger):
    crash(Agent(once_then_done("refund", order=7), tools=[paying(ledger)]), session)
    flight = session.in_flight()
    assert flight.status == store.sessions()[0].status == "interrupted"
    assert [(c.tool, c.arguments, c.reason) for c in flight.calls] == [
        ("refund", {"order": 7}, "started")
    ]


def test_a_safe_tool_runs_again_with_the_same_key(session, ledger, drive):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger, replay="safe")])
    crash(agent, session)
    drive(agent.resume, session)
    assert ledger.lines == [ledger.lines[0]] * 2
    assert results(session)[0].text == "paid"


@pytest.mark.parametrize(("then", "now"), [("never", "safe"), ("safe", "never")])
def test_a_tool_must_be_safe_both_then_and_now(session, ledger, then, now):
    model = once_then_done("refund", order=7)
    crash(Agent(model, tools=[paying(ledger, replay=then)]), session)
    Agent(model, tools=[paying(ledger, replay=now)]).resume(session)
    assert len(ledger.lines) == 1


def test_a_safe_tool_that_always_kills_its_process_is_given_up(session, ledger):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger, replay="safe")])
    for _ in range(4):
        crash(agent, session)
    assert agent.resume(session).status == "completed"
    assert len(ledger.lines) == 4
    assert "died in this call 4 times" in results(session)[0].text


@pytest.mark.parametrize(
    ("recover", "payments", "told"),
    [
        (lambda key: f"found {len(key)}", 1, "found 36"),
        (lambda key: None, 2, "paid"),
        (lambda key: 1 / 0, 1, "unknown"),
    ],
)
def test_recover_asks_the_outside_world(session, ledger, drive, recover, payments, told):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger, recover=recover)])
    crash(agent, session)
    drive(agent.resume, session)
    assert ledger.lines == [ledger.lines[0]] * payments
    assert told in results(session)[0].text


def test_a_repeat_waits_for_approval_and_inherits_the_key(session, ledger, drive):
    agent = Agent(twice(), tools=[paying(ledger)])
    crash(agent, session)
    (pending,) = drive(agent.resume, session).pending
    assert (pending.reason, len(ledger.lines)) == ("unknown_outcome", 1)
    session.approve(pending.id)
    assert drive(agent.resume, session).status == "completed"
    assert ledger.lines == [ledger.lines[0]] * 2
    # Now that the outcome is known, the same call is a new refund.
    Agent(
        lambda r: say("ok") if r.messages[-1].role == "toolResult" else call("refund", order=7),
        tools=agent.tools.values(),
    ).run(session, "Again")
    assert len(set(ledger.lines)) == 2


def test_a_person_is_told_the_key_to_ask_about(store, session, ledger):
    agent = Agent(twice(), tools=[paying(ledger)])
    crash(agent, session)
    cut_off, _ = store.attention()
    agent.resume(session)
    (repeat,) = store.attention()
    assert [cut_off.key] == [repeat.key] == ledger.lines


def test_a_repeat_still_waits_after_a_new_prompt_and_in_a_fork(session, ledger):
    agent = Agent(twice(), tools=[paying(ledger)])
    crash(agent, session, id="m1")
    assert agent.run(session, "Well?").status == "waiting"
    assert agent.run(session, "Refund 7", id="m1").error_code == "interrupted"
    fork = session.fork("fork", at=session.branch()[2].id)
    assert agent.run(fork, "Well?").status == "waiting"
    assert len(ledger.lines) == 1


@pytest.mark.parametrize("before_resume", [True, False])
def test_an_operator_gives_the_real_result(session, ledger, before_resume):
    agent = Agent(
        once_then_done("refund", order=7) if before_resume else twice(), tools=[paying(ledger)]
    )
    crash(agent, session)
    (open_call,) = session.in_flight().calls if before_resume else agent.resume(session).pending
    session.resolve(open_call.id, {"receipt": 9}, by="ada")
    assert agent.resume(session).status == "completed"
    assert (results(session)[-1].text, results(session)[-1].is_error) == ('{"receipt":9}', False)
    assert len(ledger.lines) == 1


def raising(error):
    def then():
        raise error

    return then


@pytest.mark.parametrize(
    ("then", "options", "status", "keys"),
    [
        (raising(TimeoutError()), {}, "waiting", [0]),
        (lambda: float("nan"), {}, "waiting", [0]),
        (raising(perdure.ToolError("no such order")), {}, "completed", [0, 1]),
        (raising(TimeoutError()), {"replay": "safe"}, "completed", [0, 0]),
        (raising(TimeoutError()), {"recover": lambda key: "found"}, "completed", [0]),
    ],
)
def test_a_repeat_after_an_exception(session, ledger, then, options, status, keys):
    agent = Agent(twice(), tools=[paying(ledger, then=then, **options)])
    assert agent.run(session, "Refund 7").status == status
    assert [ledger.lines.index(key) for key in ledger.lines] == keys


def test_the_same_prompt_resumes_and_another_closes(session, ledger):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger)])
    crash(agent, session)
    agent.run(session, "Refund 7")
    assert [m.role for m in session.messages()] == ["user", "assistant", "toolResult", "assistant"]


def test_instructions_of_a_run_are_used_again_on_resume(session, ledger):
    model = once_then_done("refund", order=7)
    agent = Agent(model, tools=[paying(ledger)], instructions="usual")
    crash(agent, session, instructions="special")
    agent.resume(session)
    assert model.requests[-1].instructions == "special"


def test_a_torn_commit_may_have_held_the_intent(tmp_path, ledger):
    agent = Agent(once_then_done("refund", order=7), tools=[paying(ledger)])
    crash(agent, perdure.open(tmp_path / "store").session("s"))
    log = tmp_path / "store/sessions/s.jsonl"
    log.write_bytes(log.read_bytes()[:-40])
    session = perdure.open(tmp_path / "store").session("s")
    session.steer("hurry")  # another writer sets the tail aside
    assert [each.reason for each in agent.resume(session).pending] == ["torn_log"]
    assert len(ledger.lines) == 1


def test_ctrl_c_is_no_crash(session, ledger):
    refund = paying(ledger, then=raising(KeyboardInterrupt()), replay="safe")
    model = once_then_done("refund", order=7)
    for _ in range(6):
        with pytest.raises(KeyboardInterrupt):
            Agent(model, tools=[refund]).run(session, "Refund 7")
    Agent(model, tools=[paying(ledger, replay="safe")]).resume(session)
    assert results(session)[0].text == "paid"


def test_a_cancelled_task_leaves_the_run_resumable(session):
    async def main():
        for _ in range(4):
            asked = asyncio.Event()

            async def slow(request, asked=asked):
                asked.set()
                await asyncio.sleep(60)

            task = asyncio.create_task(Agent(slow, max_attempts=2).arun(session, "go"))
            await asked.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert session.in_flight().status == "interrupted"

    asyncio.run(main())
    assert Agent(Recording(say("ok")), max_attempts=2).resume(session).text == "ok"
