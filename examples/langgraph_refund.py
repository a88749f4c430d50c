"""A LangGraph agent that pays a refund once, however often it is killed.

Run it with --crash, which kills it just after it has paid, and then without.
"""

import os
import signal
import sys
from pathlib import Path

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import perdure
from perdure.adapters.langgraph import PerdureSaver

saver = PerdureSaver(perdure.open())
ledger = Path("ledger.txt")


def find_payment(key: str) -> str | None:
    return "Paid." if ledger.exists() and key in ledger.read_text() else None


@tool
@saver.guard(recover=find_payment)
def refund(order: str) -> str:
    """Pay an order back."""
    with ledger.open("a") as file:
        print(order, perdure.current().key, file=file)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return "Paid."


def model(state: MessagesState) -> dict:
    """Stands in for a chat model with `bind_tools([refund])`."""
    last = state["messages"][-1]
    if last.type == "tool":
        return {"messages": [AIMessage(f"Order 7: {last.text}")]}
    call = {"name": "refund", "args": {"order": "7"}, "id": "call-1"}
    return {"messages": [AIMessage("", tool_calls=[call])]}


builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([refund]))
builder.add_edge(START, "model").add_edge("tools", "model")
graph = builder.add_conditional_edges("model", tools_condition).compile(checkpointer=saver)

thread = {"configurable": {"thread_id": "ticket-7"}}
prompt = None if graph.get_state(thread).values else {"messages": [("user", "Refund order 7")]}
print(graph.invoke(prompt, thread, durability="sync")["messages"][-1].text)
