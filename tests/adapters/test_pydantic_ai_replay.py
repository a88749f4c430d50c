"""What a replay makes of delegates, output functions, forks and arguments' defaults."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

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
