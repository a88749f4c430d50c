import asyncio

import pytest

import perdure
from perdure import Agent
from perdure.testing import call, say
from tests.support.agents import Gate, once_then_done

SHOWN = ("text_delta", "tool_started", "tool_finished", "operation_finished")


def model(request):
    if len(request.messages) == 1:
        return call("look")
    for piece in ("It ", "is ", "late."):
        request.on_delta("text", piece)
    return say("It is late.")


agent = Agent(model, tools=[perdure.tool(name="look")(lambda: "23:00")])
EXPECTED = [
    ("tool_started", ""),
    ("tool_finished", "23:00"),
    *(("text_delta", t) for t in ("It ", "is ", "late.")),
    ("operation_finished", ""),
]


def test_a_stream_has_deltas_and_tool_events(session):
    stream = agent.stream(session, "Time?")
    assert [(e.type, e.text) for e in stream if e.type in SHOWN] == EXPECTED
    assert stream.result().text == "It is late."


def test_so_does_an_async_one(session):
    async def main():
        stream = agent.astream(session, "Time?")
        assert [(e.type, e.text) async for e in stream if e.type in SHOWN] == EXPECTED
        assert (await stream.result()).text == "It is late."

    asyncio.run(main())


def test_closing_a_stream_does_not_stop_the_run(session):
    gate = Gate()
    with Agent(once_then_done("hold"), tools=[gate.hold]).stream(session, "go") as stream:
        assert next(iter(stream)).type == "operation_started"
    gate.open()
    assert stream.result().text == "done"


def test_a_stream_raises_what_the_run_raises(session):
    agent.stream(session, "Time?", id="m").result()
    with pytest.raises(perdure.ConflictError):
        list(agent.stream(session, "Other", id="m"))


def test_a_follower_reconnects_with_no_gap_and_no_repeat(location, session):
    gate, seen = Gate(), []
    stream = Agent(once_then_done("hold"), tools=[gate.hold]).stream(session, "go")
    while not seen or seen[-1].type != "operation_finished":
        with perdure.open(location) as other:
            seen.append(
                next(other.session("s").follow(seen[-1].position if seen else 0, timeout=60))
            )
        if seen[-1].type == "tool_started":
            gate.open()
    assert seen == [event for event in stream if event.position]
