"""Skips a test whose outside tool is absent, unless PERDURE_NO_SKIPS=1 asks for a failure."""

import os

import pytest


def missing(what, install):
    """Call as `missing("PgBouncer", "apt-get install pgbouncer")`. It never returns."""
    message = f"{what} was not found. To install it: {install}"
    if os.environ.get("PERDURE_NO_SKIPS") == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message, allow_module_level=True)
