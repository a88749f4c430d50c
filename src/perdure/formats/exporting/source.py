"""What an export reads, and its account of what it had to leave out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from perdure.errors import InvalidValueError, NotFoundError
from perdure.log import Record
from perdure.plain import JsonObject, encode
from perdure.session.branch import find_lane, places, read_at
from perdure.session.handle import Session

PROGRESS_EVERY = 1000


class Source:
    def __init__(
        self,
        session: Session,
        branch_only: bool,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        if not isinstance(session, Session):
            raise InvalidValueError(f"Export takes a `store.session(id)`, not {session!r:.80}.")
        self.session, self.view, self.branch_only = session, session.journal.read(), branch_only
        if self.view.position is None:
            raise NotFoundError(f"There is no session {session.id!r} to export.")
        self.lane = find_lane(self.view, session.lane_name)
        self.lost: Counter[str] = Counter()  # by sentence, with {} where the count goes
        self._progress, self._done = progress, 0

    @cached_property
    def branch(self) -> "list[int]":
        """The numbers of the lines on the lane's branch."""
        return list(places(self.view, self.lane.leaf, self.lane.leaf_by))

    def lines(self) -> Iterator[Record]:
        """All that is to be exported, in the log's order."""
        view = self.view
        return self.counted(read_at(view, self.branch) if self.branch_only else view.records())

    def entries(self, lines: Iterable[Record]) -> Iterator[Record]:
        """For a format that has no records."""
        for line in lines:
            if line["kind"] == "entry":
                yield line
            elif line["kind"] == "record":
                self.lost["Records of progress, usage and approval are left out: {}."] += 1

    def counted(self, lines: Iterable[Record]) -> Iterator[Record]:
        for line in lines:
            if line["kind"] == "entry":
                if self._progress and self._done % PROGRESS_EVERY == 0:
                    self._progress(self._done, self._total())
                self._done += 1
            yield line

    def _total(self) -> int:
        return len(self.branch) if self.branch_only else self.view.fold.entry_count

    def lose_pending_work(self) -> None:
        lanes = [self.lane] if self.branch_only else self.view.fold.lanes.values()
        for lane in lanes:
            self.lost["Open operations cannot be resumed from it: {}."] += len(lane.operations)
            queues = [lane.next_run, *(lane.operation.queues.values() if lane.operation else ())]
            self.lost["Queued messages and held writes are left out: {}."] += sum(map(len, queues))

    def finish(self) -> int:
        if self._progress:
            self._progress(self._done, self._total())
        return self._done

    def notes(self) -> list[str]:
        return [sentence.format(f"{n:,}") for sentence, n in self.lost.items() if n]


def json_line(fields: JsonObject) -> bytes:
    return encode(fields) + b"\n"
