"""Several runs, or several steps, whose agents talk in one session."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import perdure
from perdure import Agent, workflow
from perdure.testing import call, say


def payer(world, *, after=lambda: None, **tool_options):
    """Pays whoever the newest prompt names, and calls `after` before it says so."""

    @perdure.tool(**tool_options)
    def pay(who: str) -> str:
        world.do(f"pay {who}")
        return "paid"

    def model(request):
        if request.messages[-1].role == "user":
            return call("pay", who=request.messages[-1].text)
        after()
        return say("done")

    return Agent(model, tools=[pay])


def chatting(agent, world, **options):
    @workflow
    def chat(who):
        return agent.run(perdure.open(world.location).session("chat"), who, **options).text

    return chat


@contextmanager
def occupied(store, world):
    """The session, while an agent outside any workflow is in the middle of a turn there."""
    session, gate = store.session("chat"), threading.Event()
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(payer(world, after=gate.wait).run, session, "host")
        try:
            world.until(lambda: world.done)
            yield session
        finally:
            gate.set()
        assert turn.result().status == "completed"


def test_a_run_keeps_its_turn_across_a_crash(store, world):
    agent = payer(world, after=world.die)
    first = chatting(agent, world)
    second = workflow(name="second")(lambda: agent.run(store.session("chat"), "bo").text)
    world.crash(first, "ann")
    run = store.submit(second)
    with store.worker(second):
        world.until(lambda: run.status in ("waiting", "completed"))
        assert store.run(first, "ann", id="r") == "done"
        assert run.result(30) == "done"
    assert world.done == ["pay ann", "pay bo"]


@pytest.mark.parametrize("is_child", [False, True])
def test_a_run_that_nobody_resumes_does_not_hang_the_next(store, world, monkeypatch, is_child):
    monkeypatch.setattr("perdure.workflows.calls.agents.WORKER_PATIENCE_MS", 0)
    chat = chatting(payer(world, after=world.die), world)
    flow = workflow(name="outer")(lambda who: chat(who)) if is_child else chat
    world.crash(flow, "ann")
    with pytest.raises(perdure.BusyError, match="Run 'r' was cut off"):
        store.run(flow, "bo", id="next")
    assert (store.run(flow, "ann", id="r"), store.run(flow, "bo", id="next")) == ("done", "done")
    assert world.done == ["pay ann", "pay bo"]


def test_a_step_keeps_its_turn_from_another_of_its_run(store, world):
    agent = payer(world, after=world.die)

    def item(who):
        if who == "bo":
            perdure.wait("go")
        return agent.run(perdure.open(world.location).session("chat"), who).text

    world.crash(flow := workflow(lambda: perdure.map(item, ["bo", "ann"], limit=1)))
    store.get_run("r").signal("go")  # so the replay comes to bo's agent first
    assert store.run(flow, id="r") == ["done", "done"]
    assert world.done == ["pay ann", "pay bo"]


@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_run_that_has_ended_keeps_no_turn(store, world, is_pruned):
    flow = chatting(payer(world, after=world.die), world)
    world.crash(flow, "ann")
    with pytest.raises(perdure.RunFailedError):
        store.run(flow, "ann", id="r", budget=perdure.Budget(seconds=0.001))
    if is_pruned:
        assert store.prune(keep=0) == ["r"]
    assert store.run(flow, "bo") == "done"


def test_a_step_that_its_workflow_gave_up_keeps_no_turn(store):
    @workflow
    async def flow():
        asked, session = asyncio.Event(), store.session("chat")

        async def hang(request):
            asked.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(Agent(hang).arun(session, "one"))
        await asked.wait()
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return (await Agent(lambda request: say("done")).arun(session, "two")).text

    assert store.run(flow) == "done"


def test_cancelling_a_run_withdraws_the_prompt_that_it_queued(store, world):
    flow = chatting(payer(world), world, if_busy="queue")
    with occupied(store, world) as session:
        run = store.submit(flow, "ann")
        with store.worker(flow):
            world.until(session.queued)
        assert run.cancel()
    assert world.done == ["pay host"]


def test_a_prompt_that_is_queued_just_after_the_cancel_is_withdrawn(store, world):
    class Late(Agent):
        def check(self, outer=None):
            store.get_run("r").cancel()

    flow = chatting(Late(lambda request: say("done")), world, if_busy="queue")
    with occupied(store, world), pytest.raises(perdure.RunFailedError, match="cancelled"):
        store.run(flow, "ann", id="r")
    assert world.done == ["pay host"]


@pytest.mark.parametrize("items", [1, 20])
def test_steps_that_wait_for_their_turn_give_up_the_workers_slot(store, world, items):
    agent, other = payer(world), workflow(name="other")(lambda: "ran")
    names = [str(n) for n in range(items)]
    flow = workflow(
        lambda: perdure.map(lambda who: agent.run(store.session("chat"), who).text, names)
    )
    with store.worker(flow, other, concurrency=1), occupied(store, world):
        run = store.submit(flow)
        world.until(run.steps)
        assert store.submit(other).result(30) == "ran"
        run.cancel()


def test_a_run_that_waits_behind_an_approval_is_not_due_until_the_decision(store, world):
    flow = chatting(payer(world, approval=lambda who: who == "ann"), world)
    session, first = store.session("chat"), store.submit(flow, "ann")
    store.worker(flow).run(until_idle=True)
    second = store.submit(flow, "bo")
    with store.worker(flow, concurrency=1):
        world.until(lambda: second.status == "waiting")
        (need,) = second.info().needs
        assert (need["kind"], need.get("until")) == ("approval", None)
        session.approve(session.pending()[0].id)
        assert (first.result(30), second.result(30)) == ("done", "done")
    assert world.done == ["pay ann", "pay bo"]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("verdict", "paid"), [("approve", ["pay ann"]), ("deny", [])])
def test_the_next_run_settles_the_request_of_a_run_that_failed(
    store, world, is_nested, verdict, paid
):
    second = chatting(payer(world, approval=lambda who: who == "ann"), world)
    first = workflow(name="parent")(lambda who: second(who)) if is_nested else second
    store.submit(first, "ann", id="r")
    store.worker(first).run(until_idle=True)
    with pytest.raises(perdure.RunFailedError):
        store.run(first, "ann", id="r", budget=perdure.Budget(seconds=0.001))
    session, run = store.session("chat"), store.submit(second, "bo")
    with store.worker(second):
        world.until(lambda: run.status == "waiting")
        getattr(session, verdict)(session.pending()[0].id)
        assert run.result(30) == "done"
    assert world.done == [*paid, "pay bo"]
    assert [message.text for message in session.messages()].count("done") == 1
    ends = [line for line in session.journal.read().records() if "outcome" in line]
    assert ends[0]["error"]["message"].startswith("What started this run has ended")


def test_a_step_that_was_given_up_does_not_keep_other_runs_waiting(store):
    @workflow
    async def impatient():
        async def hang(request):
            await asyncio.Event().wait()

        with suppress(TimeoutError):
            await asyncio.wait_for(Agent(hang).arun(store.session("chat"), "one"), 1)
        await perdure.await_signal("never")

    other = workflow(name="other")(
        lambda: Agent(lambda _: "hi").run(store.session("chat"), "two").text
    )
    run = store.submit(impatient)
    store.worker(impatient).run(until_idle=True)
    assert (run.status, store.run(other)) == ("waiting", "hi")
