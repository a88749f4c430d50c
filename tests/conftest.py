import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import perdure
from tests.support.needs import missing
from tests.support.postgres import NotInstalled, PgBouncer, Postgres

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """What hung once may hang in each later test, and the run would never get to its report."""
    if call.excinfo and "from pytest-timeout" in str(call.excinfo.value):
        item.session.shouldfail = "a test hung"
    return (yield)


def _running(server):
    try:
        with server:
            yield server
    except NotInstalled as absent:
        missing(*absent.args)


@pytest.fixture(scope="session")
def postgres():
    """One server for all tests, which must not stop it. `.new_store()` gives an empty store."""
    yield from _running(Postgres(fsync="off", max_connections=300))


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    yield from _running(PgBouncer(postgres))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["files", "postgres"])
def location(request, tmp_path):
    """Where an empty store can be opened, once for each back end."""
    if request.param == "files":
        return str(tmp_path / "store")
    return request.getfixturevalue(request.param).new_store()


@pytest.fixture
def store(location):
    with perdure.open(location) as opened:
        yield opened


@pytest.fixture
def anyio_backend():
    return "asyncio"
