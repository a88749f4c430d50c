"""A Pydantic AI agent that pays a refund once, however often it is killed.

Run it with --crash, which kills it just after it has paid, and then without.
"""

import os
import signal
import sys
from pathlib import Path

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.conversation import Conversation
from pydantic_ai.models.function import FunctionModel

import perdure
from perdure.adapters.pydantic_ai import PerdureConversationStore, PerdureDurability

store = perdure.open()
conversations = PerdureConversationStore(store)
ledger = Path("ledger.txt")


def find_payment(key: str) -> str | None:
    return "Paid." if ledger.exists() and key in ledger.read_text() else None


def refund(order: str) -> str:
    """Pay an order back."""
    with ledger.open("a") as file:
        print(order, perdure.current().key, file=file)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Paid."


def model(messages: list, info: object) -> ModelResponse:
    """Stands in for a provider's model."""
    last = messages[-1].parts[-1]
    if last.part_kind == "tool-return":
        return ModelResponse([TextPart(f"Order 7: {last.content}")])
    return ModelResponse([ToolCallPart("refund", {"order": "7"})])


agent = Agent(
    FunctionModel(model),
    name="support",
    tools=[refund],
    capabilities=[PerdureDurability(recover={"refund": find_payment})],
)


@perdure.workflow
async def answer(ticket: str, prompt: str) -> str:
    conversation = await conversations.load(ticket) or Conversation(conversation_id=ticket)
    result = await agent.run(prompt, conversation=conversation)
    await conversations.save(result)
    return result.output


print(store.run(answer, "ticket-7", "Refund order 7", id="msg-123"))
