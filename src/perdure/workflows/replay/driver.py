"""Drives one run, from taking its lease until it ends, parks or is stopped."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from perdure.effects.policy import MAX_CRASHES
from perdure.errors import DivergedError, InvalidValueError, PerdureError
from perdure.ids import now_ms
from perdure.log import Journal, Lease, Record, View
from perdure.plain import JsonObject
from perdure.waiting import Bell, Job, Wait, Work, pause
from perdure.workflows import failures
from perdure.workflows.errors import Halt, Leave, RunFailedError
from perdure.workflows.fold import RunFold
from perdure.workflows.replay import needs as waits
from perdure.workflows.replay import spend
from perdure.workflows.replay.branch import Branch
from perdure.workflows.replay.call import Call, diverge
from perdure.workflows.replay.history import History
from perdure.workflows.replay.recorder import Recorder
from perdure.workflows.replay.strays import watch_threads
from perdure.workflows.sessions import tell_session

if TYPE_CHECKING:
    from asyncio import Future

    from perdure.workflows.definitions import Workflow

# A shorter sleep is cheaper to sit out than to park for.
LINGER_MS = 50

# The claims that this process gave up while storage would not even take a record of that.
_left: WeakKeyDictionary[Journal[RunFold], int] = WeakKeyDictionary()


class Driver:
    """One that `parks` lets go of a run that can only wait. Another waits along with it."""

    def __init__(
        self,
        journal: Journal[RunFold],
        lease: Lease,
        workflow: "Workflow",
        *,
        parks: bool,
        parent: Call | None = None,
    ) -> None:
        self.journal, self.workflow, self.parks, self.parent = journal, workflow, parks, parent
        self.id: str = journal.stream.id
        self.recorder = Recorder(journal, lease)
        self.stop: BaseException | None = None  # why no further call may start
        self.ending: Record | None = None  # the last status that this driver wrote
        self.error: Exception | None = None  # what the workflow's code raised
        self.active: set[str] = set()  # the places where something is going on
        # The prompts of agent steps that the code has cancelled, here or elsewhere in the family.
        self.given_up: set[str | None] = parent.driver.given_up if parent else set()
        self.effects: set[Job] = set()
        self.children: set[Driver] = set()
        self.tasks: set[Future[Any]] = set()
        self.holders: dict[Bell, list[JsonObject]] = {}
        self.bells: set[Bell] = set()
        self.unknown: dict[str, JsonObject] = {}
        self.is_resting = self.is_ending = self.has_left = False
        self.claimed = 0
        self._live_since: int | None = None  # when the replay first met something new
        self._mutex = threading.RLock()

    @property
    def fold(self) -> RunFold:
        return self.journal.view.fold

    def drive(self, *, is_new: bool = False) -> Work[None]:
        """Raises what stopped the run without being its outcome, such as DivergedError."""
        before, self._began = self.fold, now_ms()
        has_died = before.status == "running" and _left.get(self.journal) != before.status_seq
        crashes = 0 if self.parent else before.crashes + (has_died and not is_new)
        code = self._code()
        try:
            with suppress(Halt):
                if crashes >= MAX_CRASHES:
                    self._write("blocked", reason="crashes", crashes=crashes)
                else:
                    if not is_new:
                        self._claim(crashes)
                    yield from self._replay(code, before, crashes)
        finally:
            failure = self._leave()
            self.stop, stop = self.stop or Halt(), self.stop
            self._cancel_tasks()
        for error in (failure, stop):
            if error and not isinstance(error, Halt | RunFailedError):
                raise error

    def _claim(self, crashes: int) -> None:
        """A claim counts a crash, and waits for the replay so that wrong code changes nothing.

        A worker's cannot wait, or a replay that kills each worker would never be counted.
        Nor can one after a torn write, since it brings the record of that gap.
        """
        view = self.journal.view
        claim = {"status": "running", "claim": True, "crashes": crashes, "after": view.fold.status}
        self.recorder.claim = {"type": "status", **claim}
        is_worker, is_torn = self.parks and not self.parent, view.position and view.position.torn
        if is_worker or is_torn or not view.fold.has_history:
            self._write_claim()

    def claim_if_caught_up(self) -> None:
        if self.recorder.claim and self.history.is_spent():
            self._write_claim()

    def _write_claim(self) -> None:
        self.recorder.write_claim()
        if self.recorder.failure:
            raise Halt

    def _replay(self, code: partial[Any], before: RunFold, crashes: int) -> Work[None]:
        view = self.journal.view
        self.history, self.gaps = History(view, self.halt), view.fold.gaps
        self.nonce, self.claimed, self._signals = view.header["key"], view.seq, view.fold.signals
        self.root = Branch(self)
        job = self.root.job(code, awaits=self.workflow.awaits, inline=True)
        watch_threads()
        unwatch = self.journal.watch(self._changed)
        try:
            try:
                self._changed(self.journal.view)
                yield from self._run(job)
            except BaseException as interruption:
                self.halt(interruption, interrupt=True)
                self.stop = interruption
            self._conclude(job, before, crashes)
        finally:
            unwatch()

    def _leave(self) -> BaseException | None:
        """Returns any trouble with storage, which must not pass for the death of this process."""
        failure, self.has_left = self.recorder.close(), True
        if self.fold.status == "running" and not self.recorder.claim:
            status = {"type": "status", "status": "interrupted", "crashes": self.fold.crashes}
            self.recorder.write_last(status)
            _left[self.journal] = self.fold.status_seq
        return failure

    def _code(self) -> partial[Any]:
        try:
            return self.workflow.signature.bind(self.journal.view.header.get("input", {}))
        except InvalidValueError as error:
            raise DivergedError(
                f"Run {self.id!r} has arguments that {self.workflow.name} no longer takes: {error}"
            ) from None

    def _run(self, job: Job) -> Work[None]:
        bell = Bell()
        self.bells.add(bell)
        while not job.done:
            bell.rung = False
            if self.stop and job.started and not self.active:
                job.cancel()  # it may wait for a task that has halted
            yield Wait((job,), waits.GLANCE_SECONDS if self.stop else None, bell)
        if isinstance(self.stop, KeyboardInterrupt | SystemExit):
            raise self.stop
        if not isinstance(job.error, Exception | Halt | None) and not self.stop:
            raise job.error
        # Steps in other tasks finish, even when one of them has failed the workflow.
        self.is_ending, glances = True, 0
        while self.active or (self.tasks and not self.stop and glances < waits.GLANCES):
            yield from pause(0.005 if glances else 0)
            glances = 1 if self.active else glances + 1

    def _conclude(self, job: Job, before: RunFold, crashes: int) -> None:
        if self.recorder.failure:
            return
        if not self.stop:
            with suppress(Halt):
                self._check_ending(job.error)
        stop = self.stop
        if stop is None:
            self._end(job)
        elif isinstance(stop, RunFailedError):
            tell_session(self.journal, "failed")
            self._write("failed", reason=stop.reason, error=failures.describe(stop))
        elif isinstance(stop, Leave):
            self._write(stop.status, **({"needs": stop.needs} if stop.needs else {}))
        elif isinstance(stop, DivergedError):
            self.recorder.pending.clear()
            if self.recorder.claim:
                return
            status = "interrupted" if before.status == "running" else before.status
            error = {"type": "DivergedError", "message": str(stop)}
            self._write(status, reason="diverged", error=error, needs=before.needs, crashes=crashes)
        else:
            self._write("interrupted")

    def _check_ending(self, error: BaseException | None) -> None:
        history = self.history
        if self.unknown:
            self.halt(Leave("blocked", list(self.unknown.values())))
        elif (left := history.peek(self.root.next_place)) and not history.is_rewound(left):
            how = f"raised {error!r:.300}" if error else "ended"
            diverge(self.root, left, f"nothing more: the workflow {how}")

    def _end(self, job: Job) -> None:
        self.error = job.error if isinstance(job.error, Exception) else None
        try:
            if self.error is None:
                result = self.workflow.signature.returns.dump(job.result(), "The workflow's result")
                tell_session(self.journal, "completed")
                self._write("completed", result=result)
        except InvalidValueError as error:
            self.error = error
        if self.error is not None:
            tell_session(self.journal, "failed")
            failure, places = failures.describe(self.error), failures.blamed(self.error)
            self._write("failed", reason="error", error=failure, places=places)

    def _write(self, status: str, **fields: Any) -> None:
        record = {"type": "status", "status": status, **fields}
        self.recorder.commit(record)
        self.ending = record

    # Stopping

    def halt(self, reason: BaseException, *, interrupt: bool = False) -> None:
        """Start nothing more. Steps in progress finish, unless they are async and interrupted."""
        self.stop = self.stop or reason
        for child in list(self.children):
            child.halt(Leave("interrupted"), interrupt=interrupt)
        for job in list(self.effects) if interrupt else ():
            job.cancel()
        self._ring()

    @contextmanager
    def own_faults(self) -> Iterator[None]:
        """Trouble with storage stops the run. Its code must not take it for a step's failure."""
        try:
            yield
        except PerdureError as error:
            self.halt(error)
            raise Halt from None

    def _changed(self, view: View[RunFold]) -> None:
        fold = view.fold
        if fold.status == "aborted" and not self.stop:
            self.halt(Leave("aborted"), interrupt=True)
        elif fold.signals is not self._signals:
            self._signals = fold.signals
            self._ring()

    def _ring(self) -> None:
        for bell in list(self.bells):
            bell.ring()

    def adopt(self, task: "Future[Any]", branch: Branch) -> None:
        def done(_: object) -> None:
            self.tasks.discard(task)
            if branch.parent:
                branch.parent.cleared = max(branch.parent.cleared, branch.cleared)
            if self.stop and not task.cancelled():
                task.exception()  # or asyncio would report the Halt as never retrieved

        self.tasks.add(task)
        task.add_done_callback(done)

    def _cancel_tasks(self) -> None:
        for task in list(self.tasks):
            with suppress(RuntimeError):  # its loop is closed
                task.get_loop().call_soon_threadsafe(task.cancel)

    # Waiting

    def can_meet(self, needs: list[JsonObject]) -> bool:
        # A resolved step is in records that this replay cannot see, so it takes a new one.
        log, fold, now = self.journal.log, self.fold, now_ms()
        with self.own_faults():
            return any(n["kind"] != "unknown" and waits.is_met(log, fold, n, now) for n in needs)

    def rest(self) -> None:
        """Nothing can happen until a need is met."""
        needs = [need for held in list(self.holders.values()) for need in held]
        timers, now = [need for need in needs if waits.is_timer(need)], now_ms()
        # Waiting here for as long as a replay takes keeps a loop of sleeps from going quadratic.
        linger = LINGER_MS + 2 * ((self._live_since or now) - self._began) + self.fold.steps // 50
        if any(need.get("until", now + linger) < now + linger for need in timers):
            return
        own = sorted((n for n in timers if n["kind"] != "child"), key=lambda need: need["until"])
        needs = own[:1] + [n for n in needs if n["kind"] == "child" or not waits.is_timer(n)]
        needs += spend.deadlines(self)
        is_blocked = any(map(waits.is_blocked, needs))
        if self.parks or (is_blocked and not timers):
            self.halt(Leave("blocked" if is_blocked else "waiting", needs))
            raise Halt
        with self._mutex:
            self._write("waiting", needs=needs)
            self.is_resting = True

    def wake(self) -> None:
        with self._mutex:
            if self.is_resting:
                self._write("running")
                self.is_resting = False
                self._ring()

    def progressed(self) -> None:
        """A child or an agent has got further, so this run is not stuck on a crash."""
        if self.parent:
            self.parent.driver.progressed()
        elif self.fold.crashes and not self.is_resting:
            self._write("running")

    def check_limits(self, *, spending: bool = False, is_priced: bool = True) -> None:
        """Raise Halt if the run must stop. Tokens and cost stop only calls that spend more."""
        self._live_since = self._live_since or now_ms()
        if self.recorder.claim and not self.stop:
            self._write_claim()
        if spending or self.parent or self.fold.budget.seconds is not None:
            for driver in spend.lineage(self):
                if overrun := spend.overrun(driver, spending, is_priced):
                    driver.halt(overrun)
                if driver.stop and driver is not self:
                    self.halt(Leave("interrupted"))
        if self.stop or self.recorder.failure:
            raise Halt
