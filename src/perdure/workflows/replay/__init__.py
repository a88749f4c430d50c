"""Runs a workflow's code against its records: one `Driver` for a run, one `Call` for a place."""
