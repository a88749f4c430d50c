"""Fixtures that pytest finds by itself once perdure is installed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

import perdure.store
from perdure.store import Store
from perdure.testing.crashes import CrashReport, crash_everywhere


@pytest.fixture
def perdure_store(tmp_path: Path) -> Iterator[Store]:
    """An empty store."""
    with perdure.store.open(tmp_path / ".perdure") as store:
        yield store


@pytest.fixture
def crash_test() -> Callable[..., CrashReport]:
    """`crash_everywhere`, but any problem fails the test."""

    def run(*args: Any, **options: Any) -> CrashReport:
        report = crash_everywhere(*args, **options)
        if report.problems:
            pytest.fail(str(report), pytrace=False)
        return report

    return run
