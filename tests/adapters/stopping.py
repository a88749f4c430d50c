"""Ways to cut a run off."""

import pytest

import perdure
from perdure.adapters import steps


class Stop(BaseException):
    """Ends a run as Ctrl-C does."""


def stop_after_storage(monkeypatch, run):
    """Stop between a storage step's write and the record of its outcome."""
    offload = steps.offload

    async def stopping(*args):
        await offload(*args)
        raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(steps, "offload", stopping)
        run()


def replayed(store, work):
    """What `work` gives in a workflow, which must be what it gives in a replay."""
    seen = []

    @perdure.workflow
    async def twice() -> None:
        seen.append(await work())
        if len(seen) == 1:
            raise Stop

    with pytest.raises(Stop):
        store.run(twice, id="r")
    store.run(twice, id="r")
    assert seen[0] == seen[1]
    return seen[0]
