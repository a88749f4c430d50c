"""An OpenAI Agents SDK agent that pays a refund once, however often it is killed.

Run it with --crash, which kills it just after it has paid, and then without.
"""

import os
import signal
import sys
from pathlib import Path

from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool, set_tracing_disabled
from agents.testing import assistant_message, function_call

import perdure
from perdure.adapters.openai_agents import PerdureSession, durable

set_tracing_disabled(True)
store = perdure.open()
ledger = Path("ledger.txt")


def find_payment(key: str) -> str | None:
    return "Paid." if ledger.exists() and key in ledger.read_text() else None


@function_tool
def refund(order: str) -> str:
    """Pay an order back."""
    with ledger.open("a") as file:
        print(order, perdure.current().key, file=file)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Paid."


class Scripted(Model):
    """Stands in for a provider's model."""

    async def get_response(self, system_instructions, input, *args, **kwargs) -> ModelResponse:
        if "output" in input[-1]:
            item = assistant_message(f"Order 7: {input[-1]['output']}")
        else:
            item = function_call("refund", {"order": "7"}, call_id="call-1")
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


agent = durable(
    Agent(name="support", model=Scripted(), tools=[refund]), recover={"refund": find_payment}
)


@perdure.workflow
async def answer(ticket: str, prompt: str) -> str:
    result = await Runner.run(agent, prompt, session=PerdureSession(store, ticket))
    return result.final_output


print(store.run(answer, "ticket-7", "Refund order 7", id="msg-123"))
