"""Runs from the outside: handles, traces, workers and retention."""
