"""Changing a session under an unfinished run repeats no effect, and wedges no lane."""

import pytest

import perdure
from perdure import Agent, BusyError, InvalidValueError, ModelError, tool
from perdure.formats import export_session, import_file
from perdure.store.repair import repair
from perdure.testing import call, say
from tests.support.agents import Gate, Recording, die, killed, once_then_done, results
from tests.support.provider import Call, Provider, Reply, Think

mail = tool(name="mail", approval=True)(lambda: "sent")


@pytest.fixture
def payer(ledger):
    """It pays at each prompt, and the first payment kills the process."""

    def pay(to: str) -> str:
        ledger.add(perdure.current().key)
        return "paid" if ledger.lines[1:] else die()

    def model(request):
        return call("pay", to="bob") if request.messages[-1].role == "user" else say("done")

    return Agent(model, tools=[pay])


def above(clerk):
    def model(request):
        return call("clerk", prompt="Pay.") if request.messages[-1].role == "user" else say("done")

    return Agent(model, tools=[clerk.as_tool("clerk")])


@pytest.fixture
def moved(tmp_path):
    """The session in another store, by way of an export."""
    with perdure.open(tmp_path / "other") as other:

        def move(session, format):
            with open(tmp_path / "export.jsonl", "wb") as out:
                export_session(session, format, out)
            return other.session(import_file(other, tmp_path / "export.jsonl").id)

        yield move


def reasons(result):
    return [each.reason for each in result.pending]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_call_that_was_cut_off_and_erased_is_not_repeated(session, payer, is_nested):
    agent = above(payer) if is_nested else payer
    killed(lambda: agent.run(session, "go"))
    session.abort()
    session.erase(session.entries()[-1].id)
    assert reasons(agent.run(session, "again")) == ["unknown_outcome"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_another_lane_does_not_repeat_a_call_that_was_cut_off(session, payer, ledger, is_nested):
    agent, start = above(payer) if is_nested else payer, session.append("Hello")
    killed(lambda: agent.run(session, "go"))
    side = session.create_lane("side", at=start.id)
    result = agent.run(side, "again")
    assert reasons(result) == ["unknown_outcome"]
    side.approve(result.pending[0].id)
    agent.resume(side)
    assert agent.run(side, "a new payment").status == "completed"
    first, repeat, new = ledger.lines
    assert first == repeat != new


def test_a_like_call_that_is_running_on_another_lane_is_no_repeat(session, background):
    gate = Gate()
    hold = tool(name="hold")(lambda: gate.reached.is_set() or gate.hold())
    session.append("Hello")
    side, agent = session.create_lane("side"), Agent(once_then_done("hold"), tools=[hold])
    running = background(agent.run, session, "go")
    gate.wait()
    assert agent.run(side, "go").status == "completed"
    gate.open()
    assert running.result(30).status == "completed"


@pytest.mark.parametrize("format", ["pi", "v4"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_unknown_outcome_survives_an_export(session, payer, moved, format, is_nested):
    agent = above(payer) if is_nested else payer
    killed(lambda: agent.run(session, "go"))
    agent.resume(session)
    assert reasons(agent.run(moved(session, format), "again")) == ["unknown_outcome"]


@pytest.mark.parametrize("loss", ["deleted", "not exported"])
def test_a_sub_agent_whose_session_is_gone_does_not_start_anew(
    store, session, payer, ledger, moved, loss
):
    agent = above(payer)
    killed(lambda: agent.run(session, "go"))
    if loss == "deleted":
        (child,) = (each.id for each in store.sessions() if each.id != session.id)
        store.session(child).delete()
    else:
        session = moved(session, "v4")
    assert agent.resume(session).status == "completed"
    assert "outcome is unknown" in results(session)[0].text
    assert (reasons(agent.run(session, "again")), len(ledger.lines)) == (["unknown_outcome"], 1)


def test_a_sub_agent_goes_on_after_its_prompt_was_erased(store, session):
    agent = above(Agent(once_then_done("mail"), tools=[mail]))
    (pending,) = agent.run(session, "go").pending
    child = store.session(pending.session_id)
    child.erase(child.entries()[0].id)
    session.approve(pending.id)
    assert agent.resume(session).text == "done"


def test_a_call_whose_start_a_repair_lost_can_be_decided(tmp_path):
    agent = above(Agent(once_then_done("mail"), tools=[mail]))
    with perdure.open(tmp_path) as store:
        agent.run(store.session("s"), "go")
    path = tmp_path / "sessions" / "s.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(b"###\n" if b'"tool_started"' in line else line for line in lines))
    with perdure.open(tmp_path) as store:
        repair(store, "s")
        (pending,) = agent.resume(session := store.session("s")).pending
        session.deny(pending.id)
        assert (pending.reason, agent.resume(session).text) == ("torn_log", "done")


def test_a_reply_that_is_appended_during_a_run_is_not_the_models(session):
    model = Recording(call("mail"), say("done"))
    agent = Agent(model, tools=[mail])
    (pending,) = agent.run(session, "go").pending
    with pytest.raises(BusyError, match="tool calls"):
        session.append(call("mail"))
    session.append(say("A note."))
    session.approve(pending.id)
    assert (agent.resume(session).text, model.seen[-2:]) == ("done", ["sent", "A note."])


def test_a_compaction_keeps_a_prompt_that_is_still_to_land(session):
    agent = Agent(model := Recording(say("done")), name="a")
    agent.submit(session, "The prompt.")
    session.compact("A summary.")
    agent.resume(session)
    assert model.seen[-1] == "The prompt."


def test_what_an_imported_compaction_copied_is_not_edited_in_vain(store, moved):
    projectors = {"cart": lambda entry: {"role": "user", "content": entry["data"]}}
    original = store.session("s", projectors=projectors)
    _, wrong = original.extend(["old", "wrong"])
    cart = original.append_custom("cart", "SECRET")
    original.compact("sum", keep_from=wrong.id)
    session = moved(original, "v4")
    session.projectors = projectors
    session.erase(cart.id)
    assert [each.text for each in session.context()] == ["sum", "wrong", "[erased]"]
    with pytest.raises(InvalidValueError, match="compact again"):
        session.hide(wrong.id)
    session.compact("sum", keep_from=wrong.id)
    session.hide(wrong.id)
    assert [each.text for each in session.context()] == ["sum"]


def test_another_provider_leaves_a_deferred_reply_to_its_owner(session):
    with Provider() as server:
        server.script(Reply("At last."))
        owner = Agent(server.model("openai"), model_settings={"openai_background": True})
        assert owner.run(session, "go").status == "waiting"
        with pytest.raises(ModelError, match="belongs to openai"):
            Agent(server.model("anthropic")).resume(session)
        server.ready = True
        assert owner.resume(session).text == "At last."


def test_an_edited_replys_call_is_sent_without_the_id_that_needs_its_reasoning(session):
    with Provider() as server:
        server.script(Reply(Think("Hm."), "Looking.", Call("look")), Reply("Done."), Reply("Bye."))
        agent = Agent(server.model("openai"), tools=[tool(name="look")(lambda: "found")])
        agent.run(session, "go")
        session.edit(session.entries()[1].id, "Edited.")
        agent.run(session, "Thanks.")
    before, after = (
        next(item for item in request["input"] if item.get("type") == "function_call")
        for request in server.requests[1:]
    )
    assert before["id"] and "id" not in after
