"""Carries out what the planner asks for, while holding the lane."""
