"""Graphs for the tests of the saver and of its guard."""

from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition

THREAD = {"configurable": {"thread_id": "t"}, "recursion_limit": 10_000}


def delta(every):
    def reduce(messages, writes):
        for write in writes:
            messages = add_messages(messages, write)
        return messages

    return DeltaChannel(reduce, snapshot_frequency=every)


def state_with(channel=add_messages):
    return TypedDict("State", {"messages": Annotated[list, channel]})


def say(text):
    return {"messages": [("user", text)]}


def tool_agent(saver, tool, *calls, **options):
    """After each prompt, its model makes these calls and then answers."""

    def model(state):
        messages = state["messages"]
        if messages[-1].type == "tool":
            return {"messages": [AIMessage("done")]}
        made = [
            {"name": tool.name, "args": args, "id": f"c{len(messages)}-{n}"}
            for n, args in enumerate(calls)
        ]
        return {"messages": [AIMessage("", tool_calls=made)]}

    graph = StateGraph(state_with()).add_node(model).add_node("tools", ToolNode([tool], **options))
    graph.add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(saver)
