"""Pydantic AI: a store of conversations, and a capability that makes calls steps."""

from perdure.adapters import needing

with needing("pydantic-ai", "The adapter for Pydantic AI"):
    from perdure.adapters.pydantic_ai.conversations import PerdureConversationStore
    from perdure.adapters.pydantic_ai.durability import PerdureDurability

__all__ = ["PerdureConversationStore", "PerdureDurability"]
