"""Users' code that fails, and stops that come at awkward moments."""

import asyncio
import gc
import threading
from pathlib import Path

import pytest

import perdure
from perdure import Agent, Hooks, InvalidValueError, ModelError, Request, tool
from perdure.formats import import_file
from perdure.session.handle import Session
from perdure.testing import call, say, script
from tests.support.agents import (
    Gate,
    Recording,
    assert_paired,
    calls,
    once_then_done,
    priced,
    results,
)

SAMPLES = Path(__file__).parent.parent / "samples" / "sessions"


@pytest.fixture
def pay(ledger):
    return tool(name="pay")(lambda: ledger.add("paid") or "paid")


@pytest.mark.parametrize("at", ["text_delta", "tool_started", "operation_finished"])
def test_a_listener_that_raises_does_not_harm_the_run(session, ledger, pay, drive, at):
    def listen(event):
        if event.type == at:
            raise BrokenPipeError

    agent = Agent(once_then_done("pay"), tools=[pay])
    with pytest.raises(BrokenPipeError):
        drive(agent.run, session, "go", on_event=listen)
    assert (ledger.lines, results(session)[0].text) == (["paid"], "paid")
    assert session.in_flight() is None
    assert agent.resume(session).text == "done"


def test_a_listener_that_would_never_be_awaited_is_refused(session):
    with pytest.raises(InvalidValueError, match="astream"):
        Agent(script(say("hi"))).run(session, "go", on_event=asyncio.sleep)


def test_a_stream_tells_a_listener_too(session):
    heard = []
    assert list(Agent(script(say("hi"))).stream(session, "go", on_event=heard.append)) == heard


@pytest.mark.parametrize("then", ["resume", "abort"])
def test_a_cancel_between_intent_and_work_leaves_nothing_unknown(session, ledger, pay, then):
    agent = Agent(once_then_done("pay"), tools=[pay])

    async def cancelled():
        loop, delivered = asyncio.get_running_loop(), threading.Event()

        def listen(event):
            if event.type == "tool_started":
                loop.call_soon_threadsafe(lambda: (task.cancel(), delivered.set()))
                delivered.wait(60)

        task = asyncio.create_task(agent.arun(session, "go", on_event=listen))
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    assert ledger.lines == []
    if then == "abort":
        session.abort()
    agent.resume(session)
    assert ledger.lines == (["paid"] if then == "resume" else [])
    assert results(session)[0].text.endswith("paid" if then == "resume" else "not run.")


@pytest.mark.parametrize("then", ["resume", "new prompt"])
def test_a_tool_that_outlives_a_cancel_is_waited_for(session, ledger, background, then):
    gate = Gate()

    @tool(recover=lambda key: "found" if ledger.lines else None)
    def pay():
        gate.hold()
        ledger.add("paid")
        return "paid"

    agent = Agent(once_then_done("pay"), tools=[pay])

    async def cancelled():
        task = asyncio.create_task(agent.arun(session, "go"))
        await asyncio.to_thread(gate.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancelled())
    again = background(agent.run, session, "go" if then == "resume" else "next")
    with pytest.raises(TimeoutError):
        again.result(0.1)
    gate.open()
    assert again.result(30).text == "done"
    assert (ledger.lines, results(session)[0].text) == (["paid"], "paid")


def test_a_tool_that_changes_its_arguments_is_still_known_when_repeated(session, ledger):
    @tool
    def pay(orders):
        ledger.add(orders.pop())
        raise TimeoutError

    model = Recording(call("pay", orders=[7]), call("pay", orders=[7]), say("done"))
    result = Agent(model, tools=[pay]).run(session, "go")
    assert ([each.reason for each in result.pending], ledger.lines) == (["unknown_outcome"], ["7"])
    assert list(model.requests[-1].messages[1].tool_calls[0].arguments["orders"]) == [7]


def test_an_error_that_cannot_be_printed_is_still_an_outcome(session):
    class Mute(Exception):
        __str__ = None

    def fail():
        raise Mute

    assert Agent(once_then_done("fail"), tools=[fail]).run(session, "go").text == "done"
    assert results(session)[0].text == "Mute"


@pytest.mark.parametrize("verb", ["approve", "abort"])
def test_a_decision_that_races_with_the_wait_is_acted_on(session, monkeypatch, verb):
    pending = Session.pending

    def decided_first(self):
        monkeypatch.undo()
        self.approve(pending(self)[0].id) if verb == "approve" else self.abort()
        return pending(self)

    monkeypatch.setattr(Session, "pending", decided_first)
    agent = Agent(once_then_done("pay"), tools=[tool(name="pay", approval=True)(lambda: 1)])
    assert agent.run(session, "go").status == ("completed" if verb == "approve" else "aborted")


def test_an_approval_sent_twice_does_not_pass_a_later_call_with_its_id(session, ledger):
    def paying(n):
        block = {"type": "toolCall", "id": "call_0", "name": "pay", "arguments": {"n": n}}
        return {"role": "assistant", "content": [block]}

    pay = tool(name="pay", approval=True)(lambda n: ledger.add(n))
    agent = Agent(lambda request: paying(len(request.messages)), tools=[pay])
    (first,) = agent.run(session, "go").pending
    for _ in range(2):
        session.approve(first.id)
        (second,) = agent.resume(session).pending
    assert (ledger.lines, second.arguments) == (["1"], {"n": 3})


def test_every_hook_knows_where_it_is(session, drive):
    seen = []

    async def note(*_):
        seen.append((perdure.current().name, perdure.current().deps))

    hooks = Hooks(before_model=note, after_model=note, before_tool=note, after_tool=note)
    pay = tool(name="pay", approval=note)(lambda: 1)
    agent = Agent(once_then_done("pay"), tools=[pay], hooks=hooks, name="clerk")
    drive(agent.run, session, "go", deps=7)
    assert seen == [("clerk", 7)] * 2 + [("pay", 7)] * 3 + [("clerk", 7)] * 2


@pytest.mark.parametrize("error", [ModelError("rude", retry=True), ZeroDivisionError()])
def test_a_reply_that_a_hook_rejects_is_still_paid_for(session, error):
    errors = [error]

    def judge(reply):
        if errors:
            raise errors.pop()

    agent = Agent(script(priced(say("hi"))), hooks=Hooks(after_model=judge), retry_delay=0)
    if not isinstance(error, ModelError):
        with pytest.raises(ZeroDivisionError):
            agent.run(session, "go", id="m")
    assert agent.run(session, "go", id="m").usage.tokens == 200


def test_time_that_runs_out_in_the_last_attempt_is_named(session):
    async def hang(request):
        await asyncio.sleep(600)

    result = Agent(hang, max_seconds=0.05, max_attempts=1).run(session, "go")
    assert result.error_code == "max_seconds"


@pytest.mark.parametrize("after", [float("nan"), "soon", -1])
def test_an_odd_retry_delay_is_ignored(session, after):
    def model(request):
        raise ModelError("busy", retry=True, retry_after=after)

    assert Agent(model, retry_delay=0).run(session, "go").error_code == "model_error"


@pytest.mark.parametrize("method", ["resume", "compact", "navigate", "submit", "stream"])
def test_a_workflow_body_refuses_what_it_would_not_record(store, session, method):
    agent = Agent(script(say("hi")), name="a")
    agent.run(session, "go")
    arguments = {"navigate": [None], "submit": ["more"], "stream": ["more"]}.get(method, [])

    @perdure.workflow
    def body():
        getattr(agent, method)(session, *arguments)

    with pytest.raises(InvalidValueError, match="inside a step"):
        store.run(body)
    assert len(session.messages()) == 2


def test_a_finished_run_is_freed_without_the_collector(session, pay, drive):
    def held():
        return sum(type(each).__name__ in ("Scene", Request.__name__) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before, agent = held(), Agent(script(call("pay"), say("done")), tools=[pay])
        drive(agent.run, session, "go", on_event=lambda event: None)
        assert held() == before
    finally:
        gc.enable()


def test_failed_calls_do_not_grow_the_checkpoint(session):
    fail = tool(name="fail")(lambda n: 1 / 0)
    many = calls(*(call("fail", n=n) for n in range(200)))
    result = Agent(Recording(many, call("fail", n=0), say("done")), tools=[fail]).run(session, "go")
    assert [each.reason for each in result.pending] == ["unknown_outcome"]
    assert len(session.journal.read().fold.dump()) < 4000


def test_a_repaired_hole_puts_a_waiting_call_in_doubt(session):
    agent = Agent(once_then_done("pay"), tools=[tool(name="pay", approval=True)(lambda: 1)])
    agent.run(session, "go")
    session.commit(lambda writer: writer.note("torn", lost=True))
    assert [each.reason for each in agent.resume(session).pending] == ["torn_log"]


def test_an_imported_open_run_is_finished_without_a_repeat(store, ledger, drive):
    import_file(store, SAMPLES / "v4-interrupted-tool.jsonl", id="s")
    session = store.session("s")
    cut_off = [each for each in session.in_flight().calls if each.reason == "started"]
    tools = [tool(name=each.tool)(lambda **_: ledger.add("ran")) for each in cut_off]

    def model(request):
        assert_paired(request.messages)
        return say("done")

    assert drive(Agent(model, tools=tools).resume, session).text == "done"
    assert cut_off
    assert (ledger.lines, session.in_flight()) == ([], None)


@pytest.mark.parametrize("is_async", [True, False])
def test_a_tool_that_awaits_a_cancelled_task_has_failed(session, drive, is_async):
    async def fetch() -> str:
        (task := asyncio.create_task(asyncio.sleep(600))).cancel()
        return await task

    fn = tool(name="fetch")(fetch if is_async else lambda: asyncio.run(fetch()))
    agent = Agent(script(call("fetch"), say("done")), tools=[fn])
    assert drive(agent.run, session, "go").text == "done"
    assert "awaited something that was cancelled" in session.messages()[-2].text


def test_a_driver_that_lost_its_lease_does_not_return_anothers_answer(store, session, location):
    def model(request):
        raise ModelError("busy", retry=True)

    def take_over(event):
        if event.type == "usage":  # next it backs off, and then has nothing to write
            store.close()
            with perdure.open(location) as other:
                Agent(script(say("theirs"))).run(other.session(session.id), "new")
            session.messages()  # as the thread that watches for aborts would

    with pytest.raises(perdure.BusyError):
        Agent(model, retry_delay=0).run(session, "go", on_event=take_over)
