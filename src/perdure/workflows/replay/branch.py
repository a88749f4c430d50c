"""One line of work in a run. It numbers its calls, which gives each a place of its own.

    "2"        the third call of the workflow's code
    "2.7.0"    the first call of item 7 of the map at "2"
    "2t1.0"    the first call of the second asyncio task that was started just before "2"

So a place never depends on the order in which parallel work finishes.
"""

import sys
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakSet

from perdure.effects.body import body
from perdure.effects.current import running
from perdure.errors import DivergedError, PerdureError
from perdure.log import Record
from perdure.plain import Json, JsonObject
from perdure.waiting import Job, Work
from perdure.workflows import failures
from perdure.workflows.errors import Halt

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

    from perdure.workflows.replay.driver import Driver


class Branch:
    def __init__(self, driver: "Driver", prefix: str = "", parent: "Branch | None" = None) -> None:
        self.driver, self.prefix, self.parent = driver, prefix, parent
        self.count = self.notes = 0
        # How many of the log's gaps are known not to hide the intent of this branch's next call.
        self.cleared: int = parent.cleared if parent else 0
        self.patches: dict[str, bool] = parent.patches if parent else {}
        # An item of a map gives up its thread to wait, and is later run again from its trail.
        self.unwinds = False
        self.needs: list[JsonObject] = []
        self.trail: dict[str, Record] | None = parent.trail if parent else None
        self.tasks: list[tuple[str, str]] = []  # (place, name) of those since the last call
        self.rivals: dict[tuple[str, str], WeakSet[Any]] = {}  # see `refuse_ambiguous`
        self.unannounced: tuple[list[tuple[str, str]], int] | None = None

    @property
    def next_place(self) -> str:
        return f"{self.prefix}{self.count}"

    def recorded(self, place: str) -> Record | None:
        if self.trail is None:
            return self.driver.history.take(place)
        if record := self.trail.get(place) or self.driver.history.take(place):
            self.trail[place] = record
        return record

    def passed(self, outcome: Record) -> None:
        """An outcome that was written after a gap shows that the gap ended before it.

        It rules out one gap only, since that gap may have been an earlier copy of this outcome.
        """
        if gaps := self.driver.gaps:
            self.cleared = min(self.cleared + 1, bisect_left(gaps, outcome["seq"]))

    @property
    def is_in_doubt(self) -> bool:
        return self.cleared < len(self.driver.gaps)

    def job(self, fn: Callable[[], Any], *, awaits: bool, inline: bool = False) -> Job:
        """A job that runs the code of this branch."""
        job = Job(partial(_awaited if awaits else _called, fn), awaits=awaits, inline=inline)
        job.context.run(body.set, self)
        job.context.run(running.set, None)
        return job

    def pin(self) -> None:
        """Wait in place from now on: coroutines that this branch began would go on without it."""
        if self.unwinds:
            self.unwinds = False
            self.driver.active.discard(self.prefix)

    def task(self, name: str) -> "Branch":
        place = f"{self.next_place}t{len(self.tasks)}"
        self.tasks.append((place, name))
        self.pin()
        branch = Branch(self.driver, place + ".", self)
        branch.unannounced = self.tasks, len(self.tasks)
        return branch

    def record(self, name: str, input: Json, work: Callable[[], Work[Json]]) -> Work[Json]:
        from perdure.workflows.calls.steps import record

        return record(self, name, input, work)

    def run_agent(self, agent: Any, session: Any, prompt: Any, **options: Any) -> Work[Any]:
        from perdure.workflows.calls.agents import run_agent

        return run_agent(self, agent, session, prompt, options)

    def stop(self, error: Exception) -> NoReturn:
        self.driver.halt(error)
        raise Halt from None


def current_branch() -> Branch | None:
    return body.get()  # type: ignore[return-value]


@contextmanager
def _own_divergence() -> Iterator[None]:
    """What the code itself uses, such as shared state, may find that it cannot be replayed."""
    try:
        yield
    except DivergedError as error:
        if (branch := current_branch()) is None or failures.is_recorded(error):
            raise
        branch.stop(error)


def _called(fn: Callable[[], Any]) -> Any:
    with _own_divergence():
        value = fn()
    return _awaited(lambda: value) if isawaitable(value) else value


async def _awaited(fn: Callable[[], Awaitable[Any]]) -> Any:
    import asyncio

    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _make_task:
        loop.set_task_factory(partial(_make_task, factory))
    if (branch := current_branch()) and (task := asyncio.current_task()):
        branch.driver.adopt(task, branch)
    with _own_divergence():
        return await fn()


def _make_task(
    factory: Any, loop: "AbstractEventLoop", coro: Coroutine[Any, Any, Any], **options: Any
) -> "Future[Any]":
    """Give each task that a workflow's code starts a branch. Other tasks are left as they are."""
    import asyncio

    context = options.get("context")
    parent = body.get() if context is None else context.get(body)
    branch = None
    if isinstance(parent, Branch) and asyncio.current_task(loop):
        branch = parent.task(getattr(coro, "__qualname__", "task").rpartition(".")[2])
        options["context"] = context = copy_context() if context is None else context.copy()
        context.run(body.set, branch)
    task = factory(loop, coro, **options) if factory else asyncio.Task(coro, loop=loop, **options)
    if branch:
        branch.driver.adopt(task, branch)
    return task


def refuse_on_event_loop(name: str, twin: str) -> None:
    """Waiting there would stall the very tasks that could end the wait."""
    if (asyncio := sys.modules.get("asyncio")) and body.get():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return
        if (branch := current_branch()) and asyncio.current_task() in branch.driver.tasks:
            raise PerdureError(
                f"perdure.{name}() would block the event loop. "
                f"In async code, use `await perdure.{twin}(...)`."
            )
