"""The part of `Store` that concerns sessions."""

from perdure.log import Log


class Sessions:
    log: Log
