"""LangGraph: a checkpointer, with a guard for the tools and nodes that have side effects."""

from perdure.adapters import needing

with needing("langgraph", "The adapter for LangGraph"):
    from perdure.adapters.langgraph.saver import PerdureSaver

__all__ = ["PerdureSaver"]
