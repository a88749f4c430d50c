import asyncio
from dataclasses import dataclass

import pytest

import perdure
from perdure import Agent, Budget, workflow
from perdure.testing import call, say

USAGE = {"input": 90, "output": 10, "totalTokens": 100, "cost": {"total": 0.25}}


def clerk(world, *, name=None, dies=False, **tool_options):
    """Pays whoever the prompt names, then says so."""

    @perdure.tool(**tool_options)
    def pay(who: str) -> str:
        world.do(f"pay {who}")
        return "paid"

    def model(request):
        who = request.messages[0].text
        if request.messages[-1].role == "user":
            reply = call("pay", who=who)
        else:
            reply = say(f"{who} {request.messages[-1].text}")
            if dies:
                world.die()
        return perdure.to_plain(reply) | {"usage": USAGE}

    return Agent(model, tools=[pay], name=name)


def approve(store, run, who):
    for need in run.info().needs:
        session = store.session(need["session"])
        for pending in session.pending():
            if pending.arguments == {"who": who}:
                session.approve(pending.id)


def test_an_agent_resumes_inside_its_linked_session(store, world):
    agent = clerk(world, dies=True)
    world.crash(flow := workflow(lambda: agent.run(None, "ann").text))
    assert store.run(flow, id="r") == "ann paid"
    assert world.done == ["pay ann"]
    (step,) = store.get_run("r").steps()
    assert [each.id for each in store.sessions(metadata={"run": "r"})] == [step.session_id]
    assert store.get_run("r").info().tokens == 200
    assert store.prune(keep=0) == ["r"]
    assert store.sessions() == []


def test_a_replay_gives_the_same_typed_result_without_the_model(store, world):
    @dataclass
    class Score:
        points: int

    def model(request):
        world.do("asked")
        return call(request.tools[0].name, points=3)

    agent = Agent(model, output=Score)

    @workflow
    def flow():
        world.do(agent.run(store.session("chat"), "rate it"))
        world.die()

    world.crash(flow)
    store.run(flow, id="r")
    asked, first, again = world.done
    assert (asked, first) == ("asked", again)
    assert "Score(points=3)" in first
    store.prune(keep=0)
    assert [each.id for each in store.sessions()] == ["chat"]


@pytest.mark.parametrize("style", ["map", "asyncio"])
def test_an_agent_that_waits_for_approval_parks_only_its_branch(store, world, style):
    agent = clerk(world, name="clerk", approval=lambda who: who != "cy")

    async def plain():
        results = await asyncio.gather(*(agent.arun(None, who) for who in ("ann", "bo", "cy")))
        return [result.text for result in results]

    def mapped():
        return perdure.map(lambda who: agent.run(None, who).text, ["ann", "bo", "cy"], limit=1)

    run = store.submit(flow := workflow(mapped if style == "map" else plain))
    with store.worker(flow, agent):
        world.until(lambda: len(run.info().needs) == 2)
        assert (run.status, world.done) == ("waiting", ["pay cy"])
        approve(store, run, "bo")
        world.until(lambda: len(run.info().needs) == 1)
        approve(store, run, "ann")
        assert run.result(30) == ["ann paid", "bo paid", "cy paid"]
    assert world.done == ["pay cy", "pay bo", "pay ann"]


def test_cancelling_a_run_withdraws_its_agents_request(store, world):
    agent = clerk(world, approval=True)
    run = store.submit(flow := workflow(lambda: agent.run(None, "ann").text))
    store.worker(flow).run(until_idle=True)
    session = store.session(run.steps()[0].session_id)
    assert session.pending()
    run.cancel()
    assert not session.pending()


def test_an_agent_that_fails_raises_and_can_be_retried(store):
    replies = iter([lambda: 1 / 0, lambda: say("fine")])
    agent = Agent(lambda request: next(replies)(), max_attempts=1)
    flow = workflow(name="asks")(lambda: agent.run(None, "hi").text)
    for _ in range(2):
        with pytest.raises(perdure.AgentFailedError, match="division by zero"):
            store.run(flow, id="r")
    assert store.resume("r") == "fine"


@pytest.mark.parametrize("budget", [Budget(tokens=300), Budget(cost=0.75)])
def test_the_budget_is_checked_before_each_model_call(store, world, budget):
    agent = clerk(world)
    child = workflow(name="child")(lambda who: agent.run(None, who).text)
    flow = workflow(lambda: [child("ann"), world.die(), child("bo")])
    world.crash(flow, budget=budget)
    with pytest.raises(perdure.RunFailedError, match="budget"):
        store.run(flow, id="r")
    assert store.get_run("r").info().tokens == 300
    assert store.run(flow, id="r", budget=Budget(tokens=400)) == ["ann paid", None, "bo paid"]
    assert (world.done, store.get_run("r").info().tokens) == (["pay ann", "pay bo"], 400)


def test_workers_drive_named_agents_that_are_submitted_approved_or_orphaned(store, world):
    agent = clerk(world, name="clerk", dies=True, approval=True)
    session, stranger = store.session("chat"), store.session("other")
    agent.submit(session, "ann")
    clerk(world, name="stranger").submit(stranger, "bo")
    process = world.spawn(lambda store: store.worker(agent).run())
    world.until(session.pending)
    session.approve(session.pending()[0].id)
    process.join(30)
    store.worker(agent).run(until_idle=True)
    assert (session.messages()[-1].text, world.done) == ("ann paid", ["pay ann"])
    assert stranger.in_flight()


def test_shared_state_takes_part_in_a_replay(store, world):
    def add(draft, amount):
        draft["n"] += amount
        return draft["n"]

    @workflow
    def flow():
        board = store.state("board", initial={"n": 0})
        seen = [board.read()["n"], board.execute(str(perdure.uuid()), 2, add)]
        world.die()
        return seen

    world.crash(flow)
    assert store.run(flow, id="r") == [0, 2]
    assert store.state("board").read()["n"] == 2


def test_cancel_and_prune_reach_sub_agents(store, world):
    def boss_of(agent):
        return Agent(lambda request: call("ask", prompt="ann"), tools=[agent.as_tool("ask")])

    agent = boss_of(boss_of(clerk(world, approval=True)))
    run = store.submit(flow := workflow(lambda: agent.run(None, "go").text))
    store.worker(flow).run(until_idle=True)
    (item,) = store.attention()
    run.cancel()
    assert store.attention() == []
    with pytest.raises(perdure.NotFoundError):
        store.session(item.id).approve(item.call_id)
    assert (store.prune(keep=0), store.sessions()) == ([run.id], [])


@pytest.mark.parametrize("approval", [True, False])
def test_a_retry_goes_on_with_an_agent_that_had_not_failed(store, world, approval):
    agent, faults = clerk(world, approval=approval), [ConnectionError("the listener has gone")]

    def listen(event):
        if faults:
            raise faults.pop()

    run = store.submit(flow := workflow(lambda: agent.run(None, "ann", on_event=listen).text))
    store.worker(flow).run(until_idle=True)
    assert run.retry()
    session = store.session(run.steps()[0].session_id)
    for pending in session.pending():
        session.approve(pending.id)
    with store.worker(flow):
        assert run.result(30) == "ann paid"
    assert (world.done, run.info().tokens) == (["pay ann"], 200)
