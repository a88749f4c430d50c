import pytest

from perdure.log import journal
from perdure.log.files import cache, turn


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Short scenarios reach checkpoints and segments, and nobody waits for a paused writer."""
    monkeypatch.setattr(journal, "TAIL_RECORDS", 4)
    monkeypatch.setattr(cache, "SEGMENT_KEYS", 6)
    monkeypatch.setattr(turn, "WRITER_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(turn, "READER_PATIENCE_SECONDS", 0)
