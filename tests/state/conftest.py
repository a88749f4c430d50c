import gc

import pytest

import perdure


@pytest.fixture
def reopen(location):
    """Opens a state through a store of its own, which knows only what was written."""
    stores = []

    def opened(name, **options):
        stores.append(perdure.open(location))
        return stores[-1].state(name, **options)

    yield opened
    for store in stores:
        store.close()
    gc.collect()


@pytest.fixture
def board(store):
    initial = {"n": 0, "jobs": {"a": {"status": "new", "history": []}}, "sources": {}}
    return store.state("board", initial, histories=["jobs/*/history"], cold=["sources/*"])


@pytest.fixture
def folder(tmp_path):
    """A file store, for tests that look at its bytes."""
    with perdure.open(tmp_path / "files") as store:
        yield store
