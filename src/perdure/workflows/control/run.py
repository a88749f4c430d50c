"""`Run`: the handle of one run, for any process to hold."""

from time import monotonic
from typing import Any, Generic, TypeVar

import msgspec

from perdure.effects.values import outline
from perdure.errors import InvalidValueError, ToolError
from perdure.ids import checked_id
from perdure.log import Journal, Log
from perdure.waiting import Bell, Work, block, pause, twin, wait
from perdure.workflows import failures, launch
from perdure.workflows.budget import Budget
from perdure.workflows.control import decisions, trace
from perdure.workflows.control.trace import LogLine, RunEvent, RunInfo, StepInfo
from perdure.workflows.definitions import Workflow, find_declared
from perdure.workflows.errors import TimedOutError
from perdure.workflows.fold import FINISHED, RUNS, RunFold
from perdure.workflows.replay.needs import can_go_on

T = TypeVar("T")

_UNSET: Any = object()


class Run(Generic[T]):
    def __init__(self, log: Log, id: str, workflow: Workflow | None = None) -> None:
        self.id, self._log, self._workflow = id, log, workflow

    @property
    def journal(self) -> Journal[RunFold]:
        return self._log.journal(RUNS, self.id)

    @property
    def status(self) -> str:
        view = launch.existing(self.journal)
        return trace.summarise(self._log, view.fold.summary(view.header)).status

    def info(self) -> RunInfo:
        journal = self.journal
        view = launch.existing(journal)
        summary = trace.summarise(self._log, view.fold.summary(view.header))
        ending = launch.ending(journal)
        return RunInfo(
            **msgspec.structs.asdict(summary) | {"needs": ending.get("needs", [])},
            input=view.header.get("input", {}),
            result=ending.get("result"),
            error=ending.get("error"),
            budget=msgspec.to_builtins(view.fold.budget),
        )

    def steps(self) -> list[StepInfo]:
        """Each step, child, agent, sleep and wait as it stands now, in the order they began."""
        return trace.steps_in(launch.existing(self.journal).records())

    def timeline(self) -> list[RunEvent]:
        """All that has happened, with retries, waits, crashes and resumptions."""
        return list(trace.events_in(launch.existing(self.journal).records()))

    def logs(self) -> list[LogLine]:
        return trace.logs_in(launch.existing(self.journal).records())

    def result(self, timeout: float | None = None) -> T:
        """Wait for the run to end, and return or raise what it did. A blocked run raises too."""
        return block(self._result(timeout))

    async def aresult(self, timeout: float | None = None) -> T:
        return await wait(self._result(timeout))

    def _result(self, timeout: float | None) -> Work[T]:
        journal, bell = self.journal, Bell()
        deadline = None if timeout is None else monotonic() + timeout
        unwatch = journal.watch(lambda view: bell.ring() if view.fold.status != "running" else None)
        try:
            while True:
                bell.rung = False
                view = launch.existing(journal)
                status = view.fold.status
                if status in FINISHED or (
                    status == "blocked" and not can_go_on(self._log, view.fold)
                ):
                    workflow = self._workflow or find_declared(view.header)
                    return launch.outcome(journal, workflow)  # type: ignore[no-any-return]
                left = 1.0 if deadline is None else deadline - monotonic()
                if left <= 0:
                    hint = " Is a worker running?" if status == "queued" else ""
                    raise TimedOutError(
                        f"Run {self.id!r} is still {self.status} after {timeout:g} s.{hint}"
                    )
                yield from pause(min(left, 1), bell)
        finally:
            unwatch()

    def signal(self, name: str, value: Any = None, *, id: str | None = None) -> None:
        """Hand `value` to the run's next wait for `name`. With an `id`, a repeat does nothing."""
        name, id = checked_id(name, "signal's name"), id if id is None else checked_id(id)
        decisions.signal(self.journal, name, outline(value, "value"), id)

    def cancel(self) -> bool:
        """End the run and its children. Returns False if it had ended already."""
        return decisions.cancel(self.journal)

    def resolve(
        self,
        step: str | None = None,
        *,
        retry: bool = False,
        result: Any = _UNSET,
        error: Exception | str | None = None,
    ) -> None:
        """Settle a step whose outcome is unknown: run it again, give its result, or fail it.

        `step` is its place or its name, and may be left out when there is only one.
        """
        if retry + (result is not _UNSET) + (error is not None) != 1:
            raise InvalidValueError("Give exactly one of retry=True, result=... and error=...")
        if retry:
            decisions.resolve(self.journal, step, "pending")
        elif error is None:
            decisions.resolve(self.journal, step, "completed", result=outline(result, "result"))
        else:
            failure = failures.describe(ToolError(error) if isinstance(error, str) else error)
            decisions.resolve(self.journal, step, "failed", error=failure)

    def retry(self, *, budget: Budget | None = None) -> bool:
        """Queue a run that failed or kept crashing, from that point. False if it had not."""
        return decisions.retry(self.journal, budget)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    ainfo = twin(info)
    asteps = twin(steps)
    atimeline = twin(timeline)
    alogs = twin(logs)
    asignal = twin(signal)
    acancel = twin(cancel)
    aresolve = twin(resolve)
    aretry = twin(retry)
