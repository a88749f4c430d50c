import asyncio
import dataclasses
import threading

import pytest

import perdure
from perdure import Agent, Message, ToolResult, tool
from perdure.testing import call, say, script
from tests.support.agents import Gate, Recording, calls, once_then_done, priced, results


@tool(replay="safe")
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


def test_a_run_calls_tools_until_the_model_answers(session, drive):
    model = Recording(call("add", a=2, b=3), say("It is 5."))
    result = drive(Agent(model, tools=[add], instructions="Be brief.").run, session, "2+3?")
    assert (result.status, result.text, result.turns) == ("completed", "It is 5.", 2)
    assert [m.text for m in session.messages()] == ["2+3?", "", "5", "It is 5."]
    assert model.requests[0].instructions == "Be brief."
    assert len(model.requests[0].messages) == 1  # a request does not grow afterwards
    (spec,) = model.requests[0].tools
    assert (spec.name, spec.description) == ("add", "Add two numbers.")
    assert spec.parameters["properties"]["a"] == {"type": "integer", "description": "The first."}
    assert spec.parameters["required"] == ["a"]
    assert session.in_flight() is None
    assert add(1, 2) == 3


def test_models_and_tools_may_be_async(session, drive):
    async def shout(text: str) -> str:
        await asyncio.sleep(0)
        return text.upper() + perdure.current().deps

    async def model(request):
        return say(request.messages[-1].text) if request.messages[1:] else call("shout", text="a")

    assert drive(Agent(model, tools=[shout]).run, session, "go", deps="!").text == "A!"


def test_a_method_can_be_a_tool(session):
    class Shop:
        stock = 3

        @tool(replay="safe")
        def count(self, item: str) -> str:
            return f"{self.stock} {item}"

    Agent(once_then_done("count", item="pears"), tools=[Shop().count]).run(session, "go")
    assert results(session)[0].text == "3 pears"


def test_deps_and_settings_are_never_stored(session):
    def whoami() -> str:
        return perdure.current().deps["user"]

    model = once_then_done("whoami")
    agent = Agent(model, tools=[whoami], model_settings={"max_tokens": 5, "timeout": 1})
    agent.run(
        session,
        "go",
        deps={"user": "ada", "token": "hunter2"},
        model_settings={"timeout": "hunter3"},
    )
    assert model.requests[0].settings == {"max_tokens": 5, "timeout": "hunter3"}
    assert results(session)[0].text == "ada"
    assert b"hunter" not in b"".join(session.journal.stream.raw_lines())


def test_a_lone_sync_tool_runs_on_the_callers_thread(session):
    def where() -> int:
        return threading.get_ident()

    Agent(once_then_done("where"), tools=[where]).run(session, "go")
    assert results(session)[0].text == str(threading.get_ident())


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("add", a="two"), "a is not valid"),
        (call("add"), "needs the argument 'a'"),
        (call("add", a=1, c=2), "no argument 'c'"),
        (call("subtract"), "There is no tool 'subtract'"),
        (call("explode"), "ZeroDivisionError"),
        (Message(call("add", a=1).__plain__() | {"stopReason": "length"}), "cut off"),
    ],
)
def test_a_bad_call_becomes_an_error_for_the_model(session, reply, told):
    def explode():
        return 1 / 0

    result = Agent(Recording(reply, say("sorry")), tools=[add, explode]).run(session, "go")
    assert result.text == "sorry"
    assert results(session)[0].is_error
    assert told in results(session)[0].text


@dataclasses.dataclass
class Point:
    x: int
    y: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        ({"a": [1]}, '{"a":[1]}'),
        (Point(1, 2), '{"x":1,"y":2}'),
        ([Point(1, 2)], '[{"x":1,"y":2}]'),
        ("\0\ud83d\u2028", "\0\ud83d\u2028"),
    ],
)
def test_results_reach_the_model_as_text(session, value, text):
    model = once_then_done("give")
    Agent(model, tools=[tool(name="give")(lambda: value)]).run(session, "go")
    assert model.seen[-1] == text


def test_prompts_and_results_hold_images(session):
    picture = perdure.image(b"\x89PNG")
    model = once_then_done("look")
    Agent(model, tools=[tool(name="look")(lambda: ["a leaf", picture])]).run(
        session, ["See?", picture]
    )
    prompt, _, result = model.requests[-1].messages
    assert prompt.content[1] == result.content[1] == picture


def test_a_long_result_is_stored_whole_and_sent_clipped(session):
    model, text = once_then_done("dump"), "a" * 500 + "z" * 500
    Agent(model, tools=[tool(name="dump")(lambda: text)], max_result_chars=10).run(session, "go")
    assert model.seen[-1] == "aaaaa\n[990 characters left out]\nzzzzz"
    assert results(session)[0].text == text


def test_terminate_ends_the_run_without_another_turn(session):
    hand_over = tool(name="hand_over")(lambda: ToolResult("bye", details={"to": 1}, terminate=True))
    model = once_then_done("hand_over")
    assert Agent(model, tools=[hand_over]).run(session, "go").status == "completed"
    assert len(model.requests) == 1
    assert results(session)[0]["details"] == {"to": 1}


def test_parallel_results_are_stored_as_they_finish_and_sent_in_call_order(session, drive):
    def wait_for(other: str, name: str) -> str:
        for event in session.follow(timeout=60) if other else ():
            if event.type == "tool_finished" and event.text == other:
                break
        return name

    model = Recording(
        calls(call("wait_for", other="b", name="a"), call("wait_for", other="", name="b")),
        say("ok"),
    )
    drive(Agent(model, tools=[wait_for]).run, session, "go")
    assert [m.text for m in results(session)] == ["b", "a"]
    assert model.seen[-2:] == ["a", "b"]


def test_no_more_tools_start_than_the_limit(session, drive):
    pair, open_at_once = threading.Barrier(2), []

    def work(n: int) -> int:
        open_at_once.append(sum(c.reason == "started" for c in session.in_flight().calls))
        pair.wait(60)
        return n

    model = Recording(calls(*(call("work", n=n) for n in range(6))), say("ok"))
    drive(Agent(model, tools=[work], max_parallel_tools=2).run, session, "go")
    assert max(open_at_once) == 2
    assert model.seen[-6:] == list("012345")


def test_calls_that_share_an_id_are_told_apart(session):
    reply = call("add", a=1)
    model = Recording(calls(reply, reply), say("ok"))
    Agent(model, tools=[add]).run(session, "go")
    assert len({m.tool_call_id for m in results(session)}) == 2


def test_an_id_returns_the_stored_result(location, session, drive):
    model = Recording(priced(say("first")), say("second"))
    agent = Agent(model)
    first = drive(agent.run, session, "a", id="m1")
    drive(agent.run, session, "b", id="m2")
    with perdure.open(location) as other:
        assert drive(agent.run, other.session("s"), "a", id="m1") == first
    assert len(model.requests) == 2
    assert drive(agent.resume, session).text == "second"
    with pytest.raises(perdure.ConflictError, match="m1"):
        drive(agent.run, session, "something else", id="m1")


def test_a_second_driver_of_a_lane_is_refused_but_not_one_of_another(location, session, background):
    gate = Gate()
    session.append("start")
    side = session.create_lane("side")
    agent = Agent(once_then_done("hold"), tools=[gate.hold])
    running = background(agent.run, session, "go")
    gate.wait()
    with perdure.open(location) as other:
        assert other.session("s").in_flight().status == "running"
        for attempt in (lambda s: agent.run(s, "go"), agent.resume, agent.compact):
            with pytest.raises(perdure.BusyError):
                attempt(other.session("s"))
    assert Agent(script(say("aside"))).run(side, "and you?").text == "aside"
    gate.open()
    assert running.result().text == "done"


def test_a_run_sees_what_changed_since_the_last_one(session):
    model = Recording(say("ok"))
    agent = Agent(model)
    agent.run(session, "one")
    secret = session.append("secret")
    session.append({"role": "system", "content": "Speak French."})
    agent.run(session, "two")
    assert model.seen == ["one", "ok", "secret", "two"]
    assert model.requests[-1].instructions == "Speak French."
    session.hide(secret.id)
    agent.run(session, "three")
    assert model.seen == ["one", "ok", "two", "ok", "three"]
    session.move(None)
    agent.run(session, "anew")
    assert model.seen == ["anew"]


@pytest.mark.parametrize("hidden", [1, 2, 3])
def test_no_edit_unpairs_a_request(session, hidden):
    model = Recording(calls(call("add", a=1), call("add", a=2)), say("ok"))
    Agent(model, tools=[add]).run(session, "go")
    session.hide(session.branch()[hidden].id)
    assert Agent(Recording(say("fine")), max_attempts=1).run(session, "again").text == "fine"


def test_the_session_chooses_among_the_agents_models_tools_and_thinking(session):
    def big(request):
        return say(f"big {[spec.name for spec in request.tools]} {request.thinking_level}")

    agent = Agent(script(say("small")), models=[big], tools=[add, tool(name="other")(lambda: 1)])
    assert agent.run(session, "a").text == "small"
    session.set_model("custom", "big")
    session.set_active_tools(["add"])
    session.set_thinking_level("high")
    assert agent.run(session, "b").text == agent.run(session, "c").text == "big ['add'] high"


def test_a_turn_is_two_commits(session):
    model = Recording(*(call("add", a=n) for n in range(10)), say("ok"))
    Agent(model, tools=[add]).run(session, "go")
    commits = {line.rsplit(b":", 2)[1].rstrip(b"+.") for line in session.journal.stream.raw_lines()}
    assert len(commits) == 2 * 10 + 2


def test_mistakes_are_named_before_anything_is_written(store, session):
    agent = Agent(script(say("ok")))
    with pytest.raises(perdure.InvalidValueError, match="needs a session"):
        agent.run(None, "go")
    with pytest.raises(perdure.InvalidValueError, match="needs a prompt"):
        agent.run(session)
    with pytest.raises(perdure.InvalidValueError, match="if_busy"):
        agent.run(session, "go", if_busy="wait")
    with pytest.raises(TypeError, match="idd"):
        agent.run(session, "go", idd="1")
    with pytest.raises(perdure.NotFoundError):
        agent.resume(session)
    with pytest.raises(perdure.InvalidValueError, match="is taken"):
        Agent(agent, tools=[add, add])
    with pytest.raises(perdure.InvalidValueError, match="max_cost"):
        Agent(agent, max_cost=0)
    assert store.sessions() == []
