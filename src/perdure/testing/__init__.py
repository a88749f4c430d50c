"""Helpers for testing agents and workflows: scripted models, and the crash kit."""

from perdure.testing.crashes import CrashReport, Problem, crash_everywhere
from perdure.testing.replies import call, say, script

__all__ = ["CrashReport", "Problem", "call", "crash_everywhere", "say", "script"]
