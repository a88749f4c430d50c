"""A support agent whose large refunds wait for a person.

python support_agent.py                 # works on the ticket until it needs approval
python support_agent.py approve         # later, or elsewhere. Or: deny "the reason"
Set MODEL to a provider string, such as anthropic:claude-sonnet-4-5, to use a real model.
"""

import os
import sys

import perdure
from perdure.testing import call, say


@perdure.tool(replay="safe")
def look_up(order: int) -> dict[str, str | int]:
    """Find an order by its number."""
    return {"item": "espresso machine", "dollars": 420}


@perdure.tool(approval=lambda order, dollars: dollars > 100)
def refund(order: int, dollars: int) -> str:
    """Pay a customer back."""
    with open("ledger.txt", "a") as ledger:
        ledger.write(f"${dollars} for order {order}, key {perdure.current().key}\n")
    return "Paid."


def stand_in(request: perdure.Request) -> perdure.Message:
    last = request.messages[-1]
    if last.role == "user":
        return call("look_up", order=7)
    if last.tool_name == "look_up":
        return call("refund", order=7, dollars=420)
    return say("I could not refund that." if last.is_error else "Your $420 is on its way.")


agent = perdure.Agent(
    os.environ.get("MODEL", stand_in),
    tools=[look_up, refund],
    instructions="You handle refunds. Look the order up first.",
)

if __name__ == "__main__":
    session = perdure.open().session("ticket-7")
    for pending in session.pending():
        if sys.argv[1:2] == ["approve"]:
            session.approve(pending.id)
        elif sys.argv[1:2] == ["deny"]:
            session.deny(pending.id, " ".join(sys.argv[2:]))

    result = agent.run(session, "Order 7 arrived broken. Please refund it.", id="message-1")
    for pending in result.pending:
        print(f"Waiting for approval: {pending.tool}({pending.arguments})")
    print(result.text or result.status)
