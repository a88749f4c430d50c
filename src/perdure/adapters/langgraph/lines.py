"""The lines of one thread that are in memory. Any other is read when it is asked for."""

from perdure import plain
from perdure.log import Record
from perdure.session.branch import SessionView


class Lines:
    """They are kept as bytes: small, and each reader gets a copy."""

    def __init__(self) -> None:
        self.view: SessionView | None = None
        self._kept: dict[int, bytes] = {}
        self.size = self._missed = 0

    def __getitem__(self, seq: int) -> Record:
        record: Record = plain.decode(self._kept.get(seq) or self._read(seq))
        return record

    def keep(self, seq: int, line: bytes) -> None:
        if seq not in self._kept:
            self._kept[seq] = line
            self.size += len(line)

    def drop(self) -> None:
        self._kept, self.size = {}, 0

    def _read(self, seq: int) -> bytes:
        """Its neighbours come too: a list is read forwards, and a history backwards."""
        assert self.view is not None
        backwards, self._missed = seq < self._missed, seq
        page = next(self.view.pages(seq, backwards=backwards))
        for at, line in enumerate(page, seq - len(page) + 1 if backwards else seq):
            self.keep(at, line)
        return self._kept[seq]
