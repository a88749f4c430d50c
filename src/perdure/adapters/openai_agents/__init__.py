"""The OpenAI Agents SDK: a session, and agents whose model and tool calls are steps."""

from perdure.adapters import needing

with needing("openai-agents", "The adapter for the OpenAI Agents SDK"):
    from perdure.adapters.openai_agents.agents import durable
    from perdure.adapters.openai_agents.session import PerdureSession

__all__ = ["PerdureSession", "durable"]
