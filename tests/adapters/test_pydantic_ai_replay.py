"""What a replay makes of delegates, output functions, forks and arguments' defaults."""

from contextlib import nullcontext
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    ModelResponse,
    ModelRetry,
    PromptedOutput,
    TextOutput,
    TextPart,
    ToolCallPart,
    ToolOutput,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import perdure
from perdure.adapters.pydantic_ai import PerdureConversationStore, PerdureDurability
from tests.adapters.stopping import Stop, replayed


def agent(*replies, safe=(), recover=None, **options):
    """Each reply is a text, or a tool's name and arguments."""

    def model(messages, _):
        reply = replies[sum(message.kind == "response" for message in messages)]
        return ModelResponse([TextPart(reply) if isinstance(reply, str) else ToolCallPart(*reply)])

    durability = PerdureDurability(safe=safe, recover=recover)
    return Agent(FunctionModel(model), name="a", capabilities=[durability], **options)


async def output_of(agent):
    return (await agent.run("go")).output


def workflow_of(agent):
    @perdure.workflow
    async def answer() -> None:
        await agent.run("go")

    return answer


def test_the_calls_of_a_delegate_have_keys_that_outlast_a_crash(store):
    keys, stops = [], [Stop]

    def pay(amount: int) -> None:
        keys.append(perdure.current().key)

    clerk = agent(*[("pay", {"amount": amount}) for amount in (1, 2, 1)], "paid", tools=[pay])

    async def delegate() -> None:
        await clerk.run("go")
        if stops:
            raise stops.pop()

    answer = workflow_of(agent(("delegate", {}), "done", tools=[delegate], safe=["delegate"]))
    with pytest.raises(Stop):
        store.run(answer, id="r")
    store.run(answer, id="r")
    assert len(set(keys)) == 3
    assert keys[:3] == keys[3:]


class Order(BaseModel):
    amount: int
    id: UUID = Field(default_factory=uuid4)


def test_an_argument_with_a_fresh_default_is_the_same_call_in_a_replay(store):
    paid = []

    def pay(order: Order, note: str) -> None:
        paid.append(order)

    clerk = agent(("pay", {"order": {"amount": 1}, "note": ""}), "done", tools=[pay])
    assert replayed(store, lambda: output_of(clerk)) == "done"
    assert len(paid) == 1


def test_a_fork_has_the_same_id_in_a_replay(store):
    conversations, talker = PerdureConversationStore(store), agent("one", "two")

    async def fork():
        await conversations.save(first := await talker.run("go"))
        forked = await conversations.fork(first.conversation_id)
        await conversations.save(await talker.run("again", conversation=forked))
        return forked.conversation_id

    id = replayed(store, fork)
    assert [m.text for m in store.session(id).messages()] == ["go", "one", "again", "two"]


@pytest.mark.parametrize(
    ("marked", "reply"),
    [
        (lambda send: send, ("final_result", {"text": "x"})),
        (lambda send: [ToolOutput(send, name="send"), str], ("send", {"text": "x"})),
        (TextOutput, "x"),
        (PromptedOutput, '{"text": "x"}'),
        (
            lambda send: PromptedOutput([send, Order]),
            '{"result": {"kind": "send", "data": {"text": "x"}}}',
        ),
    ],
)
def test_a_replay_calls_no_output_function_again(store, marked, reply):
    sent = []

    def send(text: str) -> list[Order]:
        sent.append(Order(amount=1))
        if len(sent) == 1:
            raise ModelRetry("once more")
        return sent[1:]

    clerk = agent(reply, reply, output_type=marked(send))

    async def told():
        result = await clerk.run("go")
        return result.output, result.all_messages()[2].parts[0].content

    assert replayed(store, told) == (sent[1:], "once more")
    assert len(sent) == 2


@pytest.mark.parametrize("options", [{}, {"safe": ["send"]}, {"recover": {"send": str}}])
def test_an_output_function_that_was_cut_off_follows_the_rule_for_tools(store, options):
    keys = []

    async def send(text: str) -> str:
        keys.append(perdure.current().key)
        if len(keys) == 1:
            raise Stop
        return "sent"

    answer = workflow_of(agent(("final_result", {"text": "x"}), output_type=send, **options))
    with pytest.raises(Stop):
        store.run(answer, id="r")
    with nullcontext() if options else pytest.raises(perdure.UnknownOutcomeError, match="'send'"):
        store.run(answer, id="r")
    assert keys == [keys[0]] * (2 if "safe" in options else 1)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_budget_stops_a_delegate(store, streamed):
    asked = []

    def look() -> None:
        asked.append(store.get_run("r").info().tokens)

    async def calls(*_):
        yield {0: DeltaToolCall("look", "{}")}

    async def ignore(_, events):
        assert [event async for event in events]

    clerk = agent(*[("look", {})] * 30, "done", tools=[look])
    streaming = {"model": FunctionModel(stream_function=calls), "event_stream_handler": ignore}

    async def delegate() -> None:
        await clerk.run("go", **streaming if streamed else {})

    answer = workflow_of(agent(("delegate", {}), "done", tools=[delegate]))
    with pytest.raises(perdure.RunFailedError, match="budget of 300"):
        store.run(answer, id="r", budget=perdure.Budget(tokens=300))
    assert asked[-2] < 300 <= asked[-1]
    with pytest.raises(perdure.UnknownOutcomeError, match="'delegate'"):
        store.run(answer, id="r", budget=perdure.Budget(tokens=10_000))
