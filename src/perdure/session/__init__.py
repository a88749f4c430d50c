"""Branching conversations."""
