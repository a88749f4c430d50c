"""The part of `Store` that concerns workflows."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, TypeVar, overload

from perdure.errors import ConflictError, InvalidValueError, NotFoundError, StorageError
from perdure.ids import checked_id, new_id
from perdure.log import Log, Query
from perdure.plain import JsonObject
from perdure.session.handle import Session
from perdure.store.arguments import checked_limit, checked_prefix, require
from perdure.waiting import Work, block, twin, wait
from perdure.workflows import launch
from perdure.workflows.budget import Budget
from perdure.workflows.control import decisions, retention
from perdure.workflows.control.chores import Chores
from perdure.workflows.control.run import Run
from perdure.workflows.control.trace import RunSummary, summarise
from perdure.workflows.control.worker import Worker
from perdure.workflows.definitions import Workflow, find_declared, workflow_of
from perdure.workflows.fold import FINISHED, RUNS, STATUSES
from perdure.workflows.replay.branch import current_branch

T = TypeVar("T")


class Runs:
    log: Log
    _keep_runs: int | None = None

    @property
    def keep_runs(self) -> int | None:
        """If it is set, older finished runs are pruned as runs finish."""
        return self._keep_runs

    @keep_runs.setter
    def keep_runs(self, count: int | None) -> None:
        self._keep_runs = retention.checked_count(count, "keep_runs")

    @overload
    def run(self, workflow: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    def run(self, workflow: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    def run(self, workflow: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Start the run with this `id`, resume it, or return its stored result.

        Takes `id`, `budget` and `session`. All other arguments are the workflow's.
        """
        return block(self._run(workflow_of(workflow), args, **kwargs))

    @overload
    async def arun(self, workflow: Callable[..., Awaitable[T]], /, *args: Any, **kw: Any) -> T: ...
    @overload
    async def arun(self, workflow: Callable[..., T], /, *args: Any, **kw: Any) -> T: ...
    async def arun(self, workflow: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await wait(self._run(workflow_of(workflow), args, **kwargs))

    def _run(
        self,
        workflow: Workflow,
        args: tuple[Any, ...],
        /,
        id: str | None = None,
        budget: Budget | None = None,
        session: Session | str | None = None,
        **kwargs: Any,
    ) -> Work[Any]:
        input, links = workflow.signature.dump(args, kwargs), _links(session)
        journal = self.log.journal(RUNS, _id_for(id, budget))
        may_exist = id is not None and (journal.view.position or journal.stream.stamp())
        if may_exist and (view := journal.read()).position:
            launch.check_same(view, workflow, input)
            if view.fold.passive:
                raise ConflictError(
                    f"Run {id!r} is a child or an import. Use store.resume() for a child, "
                    "and another id for a new run."
                )
            launch.set_budget(journal, budget)
            if journal.view.fold.status in FINISHED:
                return launch.outcome(journal, workflow)
        begin = partial(launch.begin, journal, workflow, input, budget, claimed=True, **links)
        try:
            return (yield from launch.drive(journal, workflow, begin))
        finally:
            self._cap()

    @overload
    def submit(self, workflow: Callable[..., Awaitable[T]], /, *args: Any, **kw: Any) -> Run[T]: ...
    @overload
    def submit(self, workflow: Callable[..., T], /, *args: Any, **kw: Any) -> Run[T]: ...
    def submit(
        self,
        workflow: Any,
        /,
        *args: Any,
        id: str | None = None,
        budget: Budget | None = None,
        session: Session | str | None = None,
        **kwargs: Any,
    ) -> Run[Any]:
        """As `run`, but leave the work to a worker and return at once."""
        definition = workflow_of(workflow)
        input, links = definition.signature.dump(args, kwargs), _links(session)
        journal = self.log.journal(RUNS, _id_for(id, budget))
        if not launch.begin(journal, definition, input, budget, claimed=False, **links):
            launch.set_budget(journal, budget)
        return Run(self.log, journal.stream.id, definition)

    def resume(self, id: str, *, budget: Budget | None = None) -> Any:
        """Drive a run here, with its stored arguments. One that failed is retried from there.

        Its workflow must have been imported. A child is driven by way of its parents.
        """
        return block(self._resume(id, budget))

    async def aresume(self, id: str, *, budget: Budget | None = None) -> Any:
        return await wait(self._resume(id, budget))

    def _resume(self, id: str, budget: Budget | None) -> Work[Any]:
        journal = self.log.journal(RUNS, id)
        root = list(decisions.lineage(journal))[-1]
        header = root.view.header
        if root.view.fold.passive:
            raise ConflictError(f"Run {id!r} was imported: it can be inspected, but not resumed.")
        if (workflow := find_declared(header)) is None:
            raise NotFoundError(
                f"Run {id!r} needs the workflow {header.get('workflow')!r}, which this process "
                f"does not have. Import the module that defines it ({header.get('module')})."
            )

        def reopen() -> bool:
            decisions.retry(journal, budget)
            root.read()
            return False

        try:
            return (yield from launch.drive(root, workflow, reopen))
        finally:
            self._cap()

    def get_run(self, id: str) -> Run[Any]:
        launch.existing(self.log.journal(RUNS, id))
        return Run(self.log, id)

    def runs(
        self,
        *,
        status: str | None = None,
        workflow: str | None = None,
        session: Session | str | None = None,
        parent: str | None = None,
        prefix: str = "",
        after: RunSummary | None = None,
        limit: int | None = None,
    ) -> list[RunSummary]:
        """The most recently changed first. For the next page, pass the last one as `after`."""
        if status not in (None, *STATUSES, "damaged"):
            raise InvalidValueError(f"status must be one of {', '.join(STATUSES)}, not {status!r}.")
        require(isinstance(workflow, str | None), "workflow", "a workflow's name", workflow)
        require(isinstance(parent, str | None), "parent", "a run's id", parent)
        require(isinstance(after, RunSummary | None), "after", "a listed run", after)
        limit = checked_limit(limit)
        is_open = status in ("running", "interrupted")  # only a lease tells these apart
        wanted = {"workflow": workflow, "session": _links(session).get("session"), "parent": parent}
        query = Query(
            prefix=checked_prefix(prefix),
            statuses=["running", "interrupted"] if is_open else [status] if status else [],
            metadata={name: value for name, value in wanted.items() if value is not None},
            after=(after.updated, after.id) if after else None,
            limit=None if is_open else limit,
        )
        found = (summarise(self.log, each) for each in self.log.summaries(RUNS, query))
        return list(islice((run for run in found if status in (None, run.status)), limit))

    def worker(self, *sources: Any, concurrency: int = 16, grace: float = 30) -> Worker:
        """A worker for these workflows, named agents or modules, by default the caller's module."""
        caller = sys.modules.get(sys._getframe(1).f_globals.get("__name__", ""), sys)
        return Worker(Chores(self.log, sources or [caller], self._cap), concurrency, grace)

    def prune(
        self,
        *,
        keep: int | None = None,
        older_than: float | timedelta | None = None,
        dry_run: bool = False,
    ) -> list[str]:
        """Delete finished runs beyond the newest `keep` that ended over `older_than` seconds ago.

        Returns their ids, with those of their children.
        """
        return retention.prune(self.log, keep, older_than, dry_run)

    def _cap(self) -> None:
        if self.keep_runs is not None:
            with suppress(StorageError):  # it must not take the place of a run's outcome
                self.prune(keep=self.keep_runs)

    asubmit = twin(submit)
    aget_run = twin(get_run)
    aruns = twin(runs)
    aprune = twin(prune)


def _id_for(id: str | None, budget: Budget | None) -> str:
    if not isinstance(budget, Budget | None):
        raise InvalidValueError(f"budget must be a perdure.Budget, not {budget!r}.")
    if id is None and current_branch():
        raise InvalidValueError(
            "A run that a workflow starts needs an id, or each replay would start another. "
            "Pass one such as str(perdure.uuid()), or call the workflow to make it a child."
        )
    return new_id() if id is None else id


def _links(session: Session | str | None) -> JsonObject:
    if isinstance(session, Session):
        lane = {} if session.lane_name == "main" else {"lane": session.lane_name}
        return {"session": session.id, **lane}
    return {} if session is None else {"session": checked_id(session, "session's id")}
