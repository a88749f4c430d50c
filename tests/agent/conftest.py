import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agents import Ledger


@pytest.fixture
def session(store):
    return store.session("s")


@pytest.fixture(params=["sync", "async"])
def drive(request):
    """Calls an agent's method, or its awaitable twin: `drive(agent.run, session, "Hi")`."""

    def driven(method, *args, **options):
        if request.param == "sync":
            return method(*args, **options)
        return asyncio.run(getattr(method.__self__, "a" + method.__name__)(*args, **options))

    return driven


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on."""
    skipped, real = [], time.time_ns
    monkeypatch.setattr("perdure.ids.time_ns", lambda: real() + sum(skipped) * 10**9)
    return skipped.append
