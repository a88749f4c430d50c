"""One place in a run: what the code asks for there, and what the run has recorded."""

from typing import Any, NoReturn, TypeVar

from xxhash import xxh3_128_hexdigest

from perdure import plain
from perdure.effects.values import Codec
from perdure.effects.values.shapes import canonical
from perdure.errors import DivergedError, InvalidValueError
from perdure.log import Record
from perdure.plain import Json
from perdure.waiting import Work, block, offload, wait
from perdure.workflows import failures
from perdure.workflows.errors import Halt
from perdure.workflows.replay.branch import Branch
from perdure.workflows.replay.strays import refuse_ambiguous

T = TypeVar("T")

# A larger input is kept only as its digest and its start, or each hop would store it again.
MAX_INPUT_BYTES = 2000
READ_AHEAD = 256


class Call:
    """Making one takes the next place of `branch`, so do it on the branch's thread or task."""

    __slots__ = ("_text", "branch", "digest", "driver", "input", "kind", "last", "name", "place")

    def __init__(
        self, branch: Branch, kind: str, name: str, input: Json = None, place: str | None = None
    ) -> None:
        self.branch, self.driver = branch, branch.driver
        if self.driver.stop or branch.needs:  # the code caught a Halt, or is cleaning up after one
            raise Halt
        self.kind, self.name, self.input = kind, name, input
        self._text = canonical(input)
        self.digest = xxh3_128_hexdigest(self._text)
        self.last: Record = {}
        if place is None:
            place = branch.next_place
            branch.count += 1
            branch.notes = 0
            if branch.tasks:
                branch.tasks = []
        self.place: str = place

    @property
    def state(self) -> str | None:
        return self.last.get("state")

    @property
    def is_over(self) -> bool:
        return self.last.get("state") in ("completed", "failed")

    @property
    def key(self) -> str:
        seed = f"{self.driver.nonce}/{self.place}/{self.last.get('replaces', '')}"
        x = xxh3_128_hexdigest(seed.encode())
        return f"{x[:8]}-{x[8:12]}-8{x[13:16]}-8{x[17:20]}-{x[20:]}"

    def recall(self) -> None:
        """Load `last`, and stop the run if it is the record of some other call."""
        if self.branch.unannounced:
            announce(self.branch)
        last = self.branch.recorded(self.place)
        if last is None:
            return
        if last["digest"] == self.digest and (last["name"], last["kind"]) == (self.name, self.kind):
            self.last = last
            self.driver.claim_if_caught_up()
        elif self.driver.history.is_rewound(last):  # such as the clean-up after a failure
            self.last = {"replaces": last["seq"]}
        else:
            diverge(self.branch, last, shown(self.record("")))

    def record(self, state: str, **fields: Any) -> Record:
        record = {
            "type": "step",
            "place": self.place,
            "kind": self.kind,
            "name": self.name,
            "state": state,
            **fields,
            "digest": self.digest,
        }
        if "replaces" in self.last:
            record["replaces"] = self.last["replaces"]
        if "state" not in self.last or state == "unknown":
            if len(self._text) > MAX_INPUT_BYTES:
                record["preview"] = self._text[:500].decode(errors="ignore")
            elif self.input is not None:
                record["input"] = self.input
        return record

    def write(self, state: str, **fields: Any) -> None:
        record = self.record(state, **fields)
        self.driver.recorder.commit(record)
        self._remember(record)

    def write_later(self, state: str, **fields: Any) -> None:
        """For what only has to be durable before the run's next effect."""
        record = self.record(state, **fields)
        self.driver.recorder.pending.append(record)
        self._remember(record)

    def mark(self) -> None:
        """Record a call that has no outcome of its own."""
        self.recall()
        if not self.is_over:
            self.write_later("completed")

    def _remember(self, record: Record) -> None:
        self.last = record
        if self.branch.trail is not None:
            self.branch.trail[self.place] = record

    def complete(self, codec: Codec, value: Any, **fields: Any) -> None:
        try:
            result = codec.dump(value, f"The result of {self.name}")
            self.write("completed", result=result, **fields)
        except InvalidValueError as error:
            self.fail(error, **fields)

    def fail(self, error: Exception, **fields: Any) -> None:
        self.write("failed", error=failures.describe(error), **fields)

    def outcome(self, codec: Codec, cause: BaseException | None = None) -> Any:
        """Return or raise what is recorded, the first time just as in a replay."""
        last, driver = self.last, self.driver
        self.branch.passed(last)
        if driver.parent and last["seq"] > driver.claimed:
            driver.parent.driver.progressed()
        if last["state"] == "failed":
            error = failures.rebuild(last["error"], cause)
            failures.blame(error, [self.place])
            raise error from cause
        try:
            return codec.load(last.get("result"), f"The result of {self.name}")
        except InvalidValueError as error:
            diverge(self.branch, last, f"a result of another type ({str(error)[:-1]})")

    async def awaited(self, work: Work[T], *, starts_at_once: bool = False) -> T:
        """Do this call's `work` for async code.

        Work that `starts_at_once` touches no storage before it waits for its one job.
        """
        import asyncio

        driver, history = self.driver, self.driver.history
        if asyncio.current_task() not in driver.tasks:
            refuse_ambiguous(self)
        try:
            if starts_at_once:
                return await _begun_here(work)
            if history.is_at_hand(self.place) and not self.branch.unannounced:
                return block(work)  # it only returns what has been read already
            return await wait(self._after_reading(work))
        except Halt:
            while driver.effects:  # or a task group would cut its other steps off
                await asyncio.sleep(0.01)
            raise

    def _after_reading(self, work: Work[T]) -> Work[T]:
        self.driver.history.read_ahead(READ_AHEAD)
        return (yield from work)


async def _begun_here(work: Work[T]) -> T:
    """As `wait`, but the first stretch runs on the loop, which saves a trip to a thread."""
    import asyncio

    loop, done = asyncio.get_running_loop(), asyncio.Event()
    (job,) = next(work).jobs
    job.start(done.set, loop)  # an async job ends on this loop
    try:
        await done.wait()
    except asyncio.CancelledError as cancelled:
        job.cancel()
        await offload(work.throw, cancelled)
        raise
    return await wait(work)


def announce(branch: Branch) -> None:
    """Record this task and those started before it, so that a change among them is noticed.

    Tasks that come last and make no calls, as a library's may, leave no record.
    """
    with branch.driver.history.mutex:
        if branch.unannounced and (parent := branch.parent):
            (tasks, count), branch.unannounced = branch.unannounced, None
            announce(parent)
            first = count
            while first and tasks[first - 1][0]:
                first -= 1
            for index in range(first, count):
                (place, name), tasks[index] = tasks[index], ("", "")
                Call(parent, "task", name, place=place).mark()


def shown(record: Record) -> str:
    if "input" in record:
        detail = f" with {plain.encode(record['input']).decode()}"
    else:
        detail = f" with {record['preview']}..." if "preview" in record else ""
    return f"{record['kind']} {record['name']!r}{detail}"


def diverge(branch: Branch, recorded: Record, asked: str) -> NoReturn:
    driver, place = branch.driver, recorded["place"]
    if "input" not in recorded:  # only a step's first record has it
        records = (r for r in driver.journal.view.records() if r.get("place") == place)
        alike = (r for r in records if r.get("digest") == recorded["digest"])
        recorded = next(alike, recorded)
    driver.halt(
        DivergedError(
            f"Run {driver.id!r} has diverged from its records at place {place}.\n"
            f"  recorded:  {shown(recorded)}\n  asked for: {asked}\n"
            "Its steps are as they were. Run it with the code that began it, or put the change "
            "behind perdure.patched(). Whatever differs from run to run belongs in a step."
        )
    )
    raise Halt
