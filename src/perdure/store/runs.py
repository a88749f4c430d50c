"""The part of `Store` that concerns workflows."""

from perdure.log import Log


class Runs:
    log: Log
