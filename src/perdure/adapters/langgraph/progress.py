"""What a thread notes of a guarded call, since the call's run may be pruned while it is needed.

begun       the key of the run that may have had the effect, or null if nothing happened
result      noted before the run completes
COUNTER     how many of these positions the call takes, noted before it takes them
asked N     the question of its Nth interrupt
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.errors import GraphInterrupt

from perdure.adapters.langgraph import positions
from perdure.adapters.langgraph.packing import packed, unpacked
from perdure.adapters.langgraph.thread import PROGRESS, Threads
from perdure.effects.values import fingerprint
from perdure.errors import ConflictError
from perdure.plain import Json, JsonObject
from perdure.workflows.fold import RUNS


def prefix(thread_id: str) -> str:
    return f"guard-{fingerprint(thread_id)[:16]}-"


def run_in(thread_id: str, recorded: str) -> str:
    """A copied thread has its source's records, but runs of its own."""
    return (own := prefix(thread_id)) + recorded[len(own) :]


class Progress:
    def __init__(
        self, threads: Threads, serde: SerializerProtocol, thread_id: str, recorded: str
    ) -> None:
        self._threads, self._serde, self._thread_id = threads, serde, thread_id
        self._recorded, self.run_id = recorded, run_in(thread_id, recorded)
        self.noted = threads.read(thread_id, lambda thread: thread.progress(recorded))
        self._has_run = False

    def note(self, news: JsonObject) -> None:
        if any(self.noted.get(name, ...) != value for name, value in news.items()):
            data = {"run": self._recorded} | news
            self._threads.commit(
                self._thread_id,
                lambda _, writer: writer.record("extension", name=PROGRESS, data=data),
            )
            self.noted |= news

    def begin(self) -> None:
        """A run that is made anew has another key, and knows nothing of the effect."""
        log = self._threads.sessions.store.log
        key = log.journal(RUNS, self.run_id).read().header["key"]
        if self.noted.get("begun") not in (None, key):
            raise ConflictError(
                f"This call may have had its effect, and its run {self.run_id!r} has been "
                "deleted, so it did not run again. To make it anew, give the graph new input."
            )
        self.note({"begun": key})

    @contextmanager
    def running(self) -> Iterator[None]:
        taken: Counter[str] = Counter()

        def take(counter: str) -> None:
            taken[counter] += 1
            if taken[counter] > self.noted.get(counter, 0):
                self.note({counter: taken[counter]})

        self._has_run = True
        try:
            with positions.watching(take):
                yield
        except GraphInterrupt as pause:
            name = f"asked {taken[positions.INTERRUPTS] - 1}"
            if taken[positions.INTERRUPTS] and pause.args[0] and name not in self.noted:
                self.note({name: packed(pause.args[0][0].value, self._serde)})
            raise

    def catch_up(self) -> None:
        """Leave the task where the function would have left it."""
        if not self._has_run:
            positions.skip(self.noted, self._question)

    def _question(self, index: int) -> Json:
        unknown = f"Run {self.run_id} has had its answer. Resume with that answer again."
        return unpacked(self.noted.get(f"asked {index}", unknown), self._serde)
