"""Each peer at its best durable settings. Imports are local, so a process loads only its own."""

import operator
import sqlite3
from contextlib import contextmanager
from typing import Annotated, TypedDict
from uuid import NAMESPACE_OID, uuid5

THREAD = {"configurable": {"thread_id": "chat"}, "recursion_limit": 10**6}


def sqlite(path):
    connection = sqlite3.connect(path, timeout=120, isolation_level=None)
    connection.executescript("pragma journal_mode = wal; pragma synchronous = full")
    return connection


@contextmanager
def dbos(trial, executor="main"):
    """DBOS, to be launched once its functions are declared."""
    from dbos import DBOS

    if not trial.url:
        sqlite(trial.file).close()  # WAL stays with the file, and saves DBOS three syncs a step
    settings = {
        "name": "benchmark",
        "application_version": "1",
        "executor_id": executor,
        "system_database_url": trial.url or f"sqlite:///{trial.file}",
        "enable_otlp": False,
        "log_level": "ERROR",
    }
    DBOS(config=settings)
    try:
        yield DBOS
    finally:
        DBOS.destroy()


def eventsourcing(trial):
    """Do the imports, and return the function that opens the application and its log."""
    import eventsourcing.sqlite as backend
    from eventsourcing import application, domain, utils

    class Said(domain.DomainEvent):
        TOPIC = "Said"
        role: str
        content: str

    utils.get_topic(Said)  # a local class can be found again only once it is registered

    def connect():
        settings = {"PERSISTENCE_MODULE": backend.__name__, "SQLITE_DBNAME": trial.file}
        app = application.Application(env=settings)
        return app, application.EventSourcedLog(app.events, uuid5(NAMESPACE_OID, "chat"), Said)

    return connect


def checkpointer(trial):
    """Do the imports, and return a context manager that opens LangGraph's own saver."""
    if trial.url:
        from langgraph.checkpoint.postgres import PostgresSaver as Saver
    else:
        from langgraph.checkpoint.sqlite import SqliteSaver as Saver

    @contextmanager
    def opened():
        with Saver.from_conn_string(trial.url or trial.file) as saver:
            saver.setup()
            yield saver

    return opened()


def graph(channel, results=()):
    """A LangGraph agent that calls its tool once for each of `results`, not yet compiled."""
    from langchain_core.messages import AIMessage, ToolMessage
    from langgraph.channels import DeltaChannel
    from langgraph.graph import END, START, StateGraph, add_messages
    from langgraph.graph.message import _messages_delta_reducer as merge

    reducer = {
        "dicts": operator.add,
        "list": add_messages,
        "delta": DeltaChannel(merge, snapshot_frequency=100),
        "delta, no snapshots": DeltaChannel(merge, snapshot_frequency=10**6),
    }[channel]

    class State(TypedDict):
        messages: Annotated[list, reducer]

    def think(state):
        turn = len(state["messages"]) // 2
        calls = [{"id": f"call{turn}", "name": "work", "args": {"turn": turn}}]
        reply = AIMessage("", id=f"reply{turn}", tool_calls=calls if turn < len(results) else [])
        return {"messages": [reply]}

    def act(state):
        (call,) = state["messages"][-1].tool_calls
        turn = call["args"]["turn"]
        return {"messages": [ToolMessage(results[turn], id=f"out{turn}", tool_call_id=call["id"])]}

    def after_thinking(state):
        return "act" if getattr(state["messages"][-1], "tool_calls", ()) else END

    builder = StateGraph(State).add_node(think).add_node(act)
    builder.add_edge(START, "think").add_edge("act", "think")
    return builder.add_conditional_edges("think", after_thinking)
