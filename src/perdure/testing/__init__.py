"""Helpers for testing agents and workflows."""

from perdure.testing.replies import call, say, script

__all__ = ["call", "say", "script"]
