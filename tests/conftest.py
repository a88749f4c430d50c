import os

import pytest
from hypothesis import HealthCheck, settings

import perdure

os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["files"])
def location(request, tmp_path):
    """Where an empty store can be opened, once for each back end."""
    return str(tmp_path / "store")


@pytest.fixture
def store(location):
    with perdure.open(location) as opened:
        yield opened


@pytest.fixture
def anyio_backend():
    return "asyncio"
