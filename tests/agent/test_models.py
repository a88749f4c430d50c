"""Retries, limits, typed output, hooks and deferred replies."""

import dataclasses
import threading

import msgspec
import pytest

import perdure
from perdure import Agent, Hooks, Message, ModelError, tool
from perdure.testing import call, say, script
from tests.support.agents import Recording, die, killed, once_then_done, priced, results

tick = tool(name="tick", replay="safe")(lambda: "tock")


def failing(*errors):
    left = list(errors)

    def model(request):
        if left:
            raise left.pop(0)
        return say("ok")

    return model


def test_errors_are_retried_and_leave_no_entry(session, drive):
    model = failing(OSError("reset"), ModelError("slow down", retry=True, retry_after=0.01))
    assert drive(Agent(model, retry_delay=0).run, session, "go").text == "ok"
    assert len(session.messages()) == 2
    assert [r["attempt"] for r in session.records() if r["type"] == "step_attempt"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("model", "told"),
    [
        (lambda request: failing(ModelError("no credit"))(request), "no credit"),
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: None, "cannot be used"),
        (
            lambda request: {"role": "assistant", "content": "x", "stopReason": "pending"},
            "not whole",
        ),
        (lambda request: Message.assistant("half", stopReason="length"), "cut off"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_model_that_gives_no_whole_answer_fails_the_run(session, model, told):
    result = Agent(model, retry_delay=0).run(session, "go")
    assert result.status == "failed"
    assert told in result.error
    assert Agent(Recording(say("ok"))).run(session, "again").text == "ok"


def test_the_count_of_attempts_survives_restarts(session):
    for _ in range(2):
        killed(lambda: Agent(lambda request: die()).run(session, "go"))
    result = Agent(failing(OSError("third")), max_attempts=3).resume(session)
    assert (result.status, result.error) == ("failed", "OSError: third")


@pytest.mark.parametrize(
    ("limit", "turns"), [({"max_turns": 3}, 3), ({"max_tokens": 350}, 4), ({"max_cost": 0.015}, 2)]
)
def test_limits_count_across_restarts(session, limit, turns):
    first = Agent(script(priced(call("tick"))), tools=[tool(name="tick")(lambda: die())], **limit)
    killed(lambda: first.run(session, "go"))
    session.follow_up("kept")
    result = Agent(script(priced(call("tick"))), tools=[tick], **limit).resume(session)
    assert (result.status, result.error_code, result.turns) == ("failed", *limit, turns)
    assert (result.usage.tokens, result.usage.cost) == (100 * turns, pytest.approx(turns / 100))
    assert session.messages()[-1].text == "kept"


def test_the_time_limit_cuts_a_request_short(session, drive):
    never = threading.Event()
    result = drive(Agent(lambda request: never.wait(600), max_seconds=0.05).run, session, "go")
    never.set()
    assert result.error_code == "max_seconds"


def test_an_unknown_price_is_not_zero(store, session):
    assert Agent(script(say("ok"))).run(session, "go").usage.cost is None
    looping = Agent(script(call("tick")), tools=[tick], max_cost=1)
    assert looping.run(store.session(), "go").error_code == "unknown_cost"


@dataclasses.dataclass
class Ruling:
    refund: bool
    amount: int


def test_typed_output_is_validated_and_asked_for_again(session, drive):
    replies = (
        say("Sure."),
        call("final_result", refund="maybe"),
        call("final_result", refund=True, amount=5),
    )
    agent = Agent(Recording(*replies), output=Ruling)
    assert drive(agent.run, session, "go", id="m").output == Ruling(True, 5)
    assert drive(agent.run, session, "go", id="m").output == Ruling(True, 5)


@pytest.mark.parametrize("reply", [call("final_result", value=[1, 2]), say("[1, 2]")])
def test_typed_output_need_not_be_an_object(session, reply):
    assert Agent(Recording(reply), output=list[int]).run(session, "go").output == [1, 2]


def test_a_model_that_never_gives_valid_output_fails(session):
    result = Agent(Recording(say("no")), output=Ruling, output_retries=1).run(session, "go")
    assert (result.error_code, result.turns) == ("invalid_output", 2)


def test_hooks_change_requests_block_calls_and_redact(session, ledger, drive):
    def read(path: str) -> str:
        ledger.add(path)
        return "key=hunter2"

    async def before_tool(call):
        if call.arguments["path"] != perdure.current().deps:
            raise perdure.ToolError("outside the folder")

    hooks = Hooks(
        before_model=lambda request: msgspec.structs.replace(request, instructions="hooked"),
        after_model=lambda reply: None if reply.tool_calls else say(reply.text[:4]),
        before_tool=before_tool,
        after_tool=lambda call, result: result.text.replace("hunter2", "***"),
    )
    model = Recording(call("read", path="/etc"), call("read", path="a"), say("done hunter2"))
    assert (
        drive(Agent(model, tools=[read], hooks=hooks).run, session, "go", deps="a").text == "done"
    )
    assert (ledger.lines, model.requests[0].instructions) == (["a"], "hooked")
    assert [m.text for m in results(session)] == [
        "The call was not run. outside the folder",
        "key=***",
    ]
    assert b"hunter2" not in b"".join(session.journal.stream.raw_lines())


def test_a_result_that_a_hook_could_not_review_is_withheld(session):
    hooks = Hooks(after_tool=lambda call, result: int(result.text))
    Agent(once_then_done("tick"), tools=[tick], hooks=hooks).run(session, "go")
    assert b"tock" not in b"".join(session.journal.stream.raw_lines())


class Later:
    handle = {"provider": "p", "modelId": "m", "api": "a", "id": "job-1"}

    def __init__(self):
        self.answer, self.asked, self.cancelled = None, [], []

    def __call__(self, request):
        self.asked.append(request.deferred)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer or Message.assistant(stopReason="deferred", deferred=self.handle)

    def cancel(self, handle):
        self.cancelled.append(handle)


@pytest.mark.parametrize(
    ("answer", "status"), [(say("ready"), "completed"), (ModelError("expired"), "failed")]
)
def test_a_deferred_reply_is_fetched_once_on_each_resume(session, drive, answer, status):
    model = Later()
    agent = Agent(model)
    assert (
        drive(agent.run, session, "go").status == drive(agent.resume, session).status == "waiting"
    )
    model.answer = answer
    assert drive(agent.resume, session).status == status
    assert model.asked == [None, model.handle, model.handle]


def test_abort_cancels_a_deferred_reply(session):
    model = Later()
    Agent(model).run(session, "go")
    session.abort()
    assert Agent(model).resume(session).status == "aborted"
    assert model.cancelled == [model.handle]


@dataclasses.dataclass
class Stars:
    count: int

    def __post_init__(self):
        self.count = {4: 4}[self.count]


@pytest.mark.parametrize("wrong", [call("final_result", count=9), say('{"count": 9}')])
def test_a_validator_may_refuse_with_any_error(session, wrong):
    agent = Agent(script(wrong, call("final_result", count=4)), output=Stars)
    assert agent.run(session, "go").output == Stars(4)
