import pytest
from msgspec.structs import replace

from perdure import Agent, Compaction, Hooks, Message, ModelError, tool
from perdure.testing import call, say
from tests.support.agents import Recording, assert_paired, die, killed, priced

page = tool(name="page", replay="safe")(lambda: "x" * 4000)


def chat(session, turns=5):
    for n in range(turns):
        session.extend([f"question {n}", say(f"answer {n}")])


def size(request):
    return sum(len(message.text) for message in request.messages)


def test_compaction_on_request_is_written_by_the_agents_model(session, drive):
    chat(session)
    model = Recording(priced(say("the gist")))
    result = drive(Agent(model).compact, session, instructions="Keep the numbers.")
    assert (result.status, result.usage.tokens) == ("completed", 100)
    assert model.requests[0].instructions.endswith("Keep the numbers.")
    assert "question 0" in model.seen[0]
    texts = [m.text for m in session.context()]
    assert (texts[0], texts[-1]) == ("the gist", "answer 4")
    assert "question 0" not in texts
    assert len(session.messages()) == 10


def test_a_killed_compaction_resumes_with_its_own_instructions(session):
    chat(session)
    dying = Agent(say, compaction=Compaction(summarise=lambda messages, instructions: die()))
    killed(lambda: dying.compact(session, instructions="briefly"))
    Agent(say, compaction=Compaction(summarise=lambda _, instructions: instructions)).resume(
        session
    )
    assert session.context()[0].text == "briefly"


def test_a_threshold_keeps_a_long_run_small(session, drive):
    sizes = []

    def model(request):
        assert_paired(request.messages)
        sizes.append(size(request))
        return call("page") if len(sizes) < 20 else say("done")

    compaction = Compaction(threshold=5000, keep=1500, summarise=lambda messages, _: "so far")
    agent = Agent(model, tools=[page], compaction=compaction, max_attempts=1)
    assert drive(agent.run, session, "go").text == "done"
    assert 12_000 < max(sizes) < 20_000


def test_an_overflow_compacts_once_and_the_summary_is_made_in_parts(session, drive):
    for n in range(8):
        session.extend([f"{n}" * 1000, say("noted")])

    def model(request):
        if size(request) > 3000:
            raise ModelError("too long", overflow=True)
        return say("gist" if request.instructions else "fits")

    assert drive(Agent(model, compaction=Compaction(keep=300)).run, session, "go").text == "fits"
    assert session.context()[0].text == "gist"


def test_a_second_overflow_fails_the_run(session):
    def model(request):
        raise ModelError("too long", overflow=True)

    chat(session)
    result = Agent(model, compaction=Compaction(summarise=lambda *_: "gist")).run(session, "go")
    assert (result.status, result.error) == ("failed", "too long")
    assert [entry.type for entry in session.branch()].count("compaction") == 1


@pytest.mark.parametrize("summarise", [True, False])
def test_navigation_carries_a_summary_of_the_branch_left(session, drive, summarise):
    chat(session, 3)
    target = session.branch()[1].id
    joined = Compaction(summarise=lambda messages, how: how + "|".join(m.text for m in messages))
    agent = Agent(say, compaction=joined)
    drive(agent.navigate, session, target, summarise=summarise, instructions="left: ", label="here")
    left = ["left: question 1|answer 1|question 2|answer 2"] * summarise
    assert [m.text for m in session.context()] == ["question 0", "answer 0", *left]
    assert session.info().labels == {target: "here"}


def test_a_hook_redacts_what_the_summariser_is_sent_but_not_its_task(session, drive):
    def redact(request):
        said = [Message.user(each.text.replace("question", "***")) for each in request.messages]
        return replace(request, messages=said, instructions="Be a pirate.")

    chat(session)
    model = Recording(say("the summary"))
    drive(Agent(model, hooks=Hooks(before_model=redact)).compact, session)
    (request,) = model.requests
    assert "*** 0" in request.messages[0].text and "question" not in request.messages[0].text
    assert "Summarise it" in request.instructions
