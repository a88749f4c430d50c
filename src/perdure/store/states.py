"""The part of `Store` that concerns shared state."""

from perdure.log import Log


class States:
    log: Log
