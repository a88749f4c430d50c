"""Ways to cut a run off."""

import pytest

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
