"""What a worker can do: which due streams are its own, and how each is taken on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from types import ModuleType
from typing import Any

from perdure.agent.agent import Agent
from perdure.effects.policy import MAX_CRASHES
from perdure.errors import BusyError, ConflictError, InvalidValueError
from perdure.ids import now_ms
from perdure.log import Journal, Lease, Log, Summary, holding
from perdure.session.fold import SESSIONS
from perdure.session.handle import family
from perdure.waiting import Work
from perdure.workflows import launch
from perdure.workflows.definitions import Workflow, declared, workflow_of
from perdure.workflows.errors import Leave
from perdure.workflows.fold import DRIVER, PARKED, RUNS, RunFold
from perdure.workflows.replay.driver import Driver
from perdure.workflows.replay.needs import can_go_on
from perdure.workflows.schedules import CATCH_UP, firing_id
from perdure.workflows.sessions import session_of

# A stream's id and, for a session, the lane.
Key = tuple[str, str | None]


class Chores:
    def __init__(self, log: Log, sources: Iterable[Any], cap: Callable[[], object]) -> None:
        self._log, self._cap, self._has_finished = log, cap, False
        self.workflows: dict[str, Workflow] = {}
        self.agents: dict[str, Agent] = {}
        self._drivers: set[Driver] = set()
        self._suspect: dict[None, Driver] = {}
        self._fired: dict[str, datetime | None] = {}
        self._second: datetime | None = None
        self.is_draining = False
        for source in sources:
            for each in _members(source):
                self._register(each)
        if not self.workflows and not self.agents:
            raise InvalidValueError(
                "This worker has nothing to run. Give it workflows, named agents, or a module "
                "that has them."
            )

    def _register(self, each: Any) -> None:
        known: dict[str, Any] = self.workflows if isinstance(each, Workflow) else self.agents
        if not each.name:
            raise InvalidValueError("A worker finds an agent's work by name: give it name=...")
        if known.setdefault(each.name, each) is not each:
            raise InvalidValueError(f"Two things are named {each.name!r}. Give one another name=.")

    def due(self) -> Iterator[tuple[Key, Summary]]:
        now = now_ms()
        for run in self._log.due(RUNS, now) if self.workflows else ():
            if run.metadata.get("workflow") in self.workflows:
                yield (run.id, None), run
        for session in self._log.due(SESSIONS, now) if self.agents else ():
            for lane, name in session.details.get("agents", {}).items():
                if name in self.agents:
                    yield (session.id, lane), session

    def do(self, key: Key, summary: Summary) -> Work[bool]:
        """Returns False if another has it, or there was nothing to do after all."""
        id, lane = key
        if lane is None:
            return (yield from self._drive(summary))
        agent = self.agents[summary.details["agents"][lane]]
        session = session_of(self._log, {"session": id, "lane": lane})
        if not family.can_go_on(session):  # another lane is due, or a sub-agent still waits
            return False
        before = session.journal.view.seq
        try:
            yield from agent.resume_work(session, guard=self._guard)
        except (BusyError, Leave):
            return False
        return session.journal.view.seq != before

    def _guard(self, _: object) -> None:
        if self.is_draining:
            raise Leave("queued")

    def _drive(self, run: Summary) -> Work[bool]:
        journal = self._log.journal(RUNS, run.id)
        if run.status in PARKED and not can_go_on(self._log, journal.read().fold):
            return False
        return (yield from holding(journal, DRIVER, partial(self._drive_held, journal)))

    def _drive_held(self, journal: Journal[RunFold], lease: Lease | None) -> Work[bool]:
        if lease is None:
            return False
        view = journal.read()
        workflow, due = self.workflows.get(view.header.get("workflow", "")), view.fold.due()
        if workflow is None or due is None or (view.fold.status in PARKED and due > now_ms()):
            return False
        driver = Driver(journal, lease, workflow, parks=True)
        self._drivers.add(driver)
        try:
            if self.is_draining or not self._may_risk(driver):
                return False
            yield from driver.drive()
        finally:
            self._drivers.discard(driver)
        self._has_finished = True
        return True

    def _may_risk(self, driver: Driver) -> bool:
        """Runs on their last chance take turns, so that only the one that kills is blocked."""
        if driver.fold.status != "running" or driver.fold.crashes != MAX_CRASHES - 2:
            return True
        other = self._suspect.get(None)
        if other and (other not in self._drivers or not other.fold.crashes):
            self._suspect.pop(None, None)
        return self._suspect.setdefault(None, driver) is driver

    def drain(self) -> None:
        self.is_draining = True
        for driver in list(self._drivers):
            driver.halt(Leave("queued"))

    def tidy(self) -> None:
        if self._has_finished:
            self._has_finished = False
            self._cap()

    def fire_schedules(self) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        for workflow in self.workflows.values() if now != self._second else ():
            time = workflow.schedule and workflow.schedule.latest(now)
            if time and time != self._fired.get(workflow.name) and now - time <= CATCH_UP:
                takes_time = workflow.schedule and workflow.schedule.takes_time
                input = workflow.signature.outline([time] if takes_time else [], {})
                journal = self._log.journal(RUNS, firing_id(workflow.name, time))
                with suppress(ConflictError):  # it was fired before its parameters changed
                    launch.begin(journal, workflow, input, None, claimed=False)
                self._fired[workflow.name] = time
        self._second = now


def _members(source: Any) -> Iterator[Any]:
    """A module stands for its named agents, and for all the workflows that have been declared."""
    if isinstance(source, ModuleType):
        yield from (each for each in vars(source).values() if isinstance(each, Agent) and each.name)
        for by_module in declared.values():
            own = [w for w in by_module.values() if w.signature.fn.__module__ == source.__name__]
            yield from own or by_module.values()
    else:
        yield source if isinstance(source, Agent) else workflow_of(source)
