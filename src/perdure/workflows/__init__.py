"""Durable workflows."""

__all__: list[str] = []
