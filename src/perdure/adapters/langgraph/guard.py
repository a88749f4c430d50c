"""The rule for side effects in a graph: each guarded call is a run of one step.

The thread records which run a call belongs to. A task that runs again finds its calls there, and
a later task that repeats a call whose outcome never reached the graph takes over that run.
"""

import asyncio
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from itertools import count
from time import monotonic
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import ExecutionInfo, get_runtime

from perdure.adapters.langgraph.identity import Identity, identify
from perdure.adapters.langgraph.matching import closest, undelivered
from perdure.adapters.langgraph.packing import packed, unpacked
from perdure.adapters.langgraph.progress import Progress, prefix, run_in
from perdure.adapters.langgraph.thread import GUARD, Thread, Threads
from perdure.adapters.langgraph.turns import in_turn
from perdure.adapters.langgraph.values import is_open
from perdure.adapters.steps import recording
from perdure.effects.policy import Policy, may_have_happened
from perdure.effects.values import fingerprint
from perdure.errors import ConflictError, InvalidValueError, NotFoundError, ToolError
from perdure.ids import new_id
from perdure.plain import Json, JsonObject
from perdure.session.writer import Writer
from perdure.waiting import Work, block, is_async, pause, wait
from perdure.workflows import Run, acall_step, call_step, workflow
from perdure.workflows.control.trace import RunInfo
from perdure.workflows.fold import FINISHED, RUNS

CHECKPOINT_PATIENCE_SECONDS = 10
COUNTED_TASKS = 10_000


class _Raised(BaseException):
    """Leaves the step open, as a crash does: what raised may still have had its effect."""


class _Call:
    """What the run's step does. It is not stored, so only the graph can drive the run."""

    def __init__(self, progress: Progress, body: Callable[[], Any], options: Any) -> None:
        self.progress, self.body, self.options = progress, body, options
        self.raised: list[Exception] = []

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self.progress.begin()
        try:
            yield
        except ToolError:
            self.progress.note({"begun": None})
            raise


_call: ContextVar[_Call | None] = ContextVar("perdure_guarded", default=None)


def _this_call() -> _Call:
    if (call := _call.get()) is None:
        raise ConflictError("This run is a graph's guarded call. Invoke the graph to go on.")
    return call


@workflow(name="langgraph.guard")
def _blocking(thread: str, name: str, arguments: Any) -> Any:
    with (call := _this_call()).stepping():
        result = call_step(name, arguments, call.body, **call.options)
    call.progress.note({"result": result})
    return result


@workflow(name="langgraph.guard")
async def _awaited(thread: str, name: str, arguments: Any) -> Any:
    with (call := _this_call()).stepping():
        result = await acall_step(name, arguments, call.body, **call.options)
    call.progress.note({"result": result})
    return result


class Guard:
    def __init__(self, threads: Threads, serde: SerializerProtocol) -> None:
        self._threads, self._serde, self._store = threads, serde, threads.sessions.store
        self._made: OrderedDict[int, tuple[ExecutionInfo, set[str]]] = OrderedDict()
        self._mutex = threading.Lock()

    def wrap(self, fn: Callable[..., Any], policy: Policy) -> Any:
        if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
            raise InvalidValueError(
                f"`guard` takes a function, not a {type(fn).__name__}. Put it below @tool."
            )
        dump = partial(packed, serde=self._serde)
        options = {"replay": policy.replay, "recover": recording(policy.recover, dump)}

        @wraps(fn)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            def body() -> Json:
                with _sorting_errors(call.raised), progress.running():
                    return dump(fn(*args, **kwargs))

            if (task := _task()) is None:
                return fn(*args, **kwargs)
            progress, input = block(self._claim(task, identify(fn, args, kwargs)))
            with _calling(call := _Call(progress, body, options)):
                if input:
                    self._store.run(_blocking, id=progress.run_id, **input)
            return unpacked(progress.noted["result"], self._serde)

        @wraps(fn)
        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            async def body() -> Json:
                # That is, once the function first waits.
                asyncio.get_running_loop().call_soon(lambda: None if call.raised else pass_on())
                with _sorting_errors(call.raised), progress.running():
                    return dump(await fn(*args, **kwargs))

            if (task := _task()) is None:
                return await fn(*args, **kwargs)
            async with in_turn(task) as pass_on:
                progress, input = await wait(self._claim(task, identify(fn, args, kwargs)))
                with _calling(call := _Call(progress, body, options)):
                    if input:
                        await self._store.arun(_awaited, id=progress.run_id, **input)
                return unpacked(progress.noted["result"], self._serde)

        return awaitable if is_async(fn) else blocking

    def _claim(
        self, task: ExecutionInfo, call: Identity
    ) -> Work[tuple[Progress, JsonObject | None]]:
        """With the input of the call's run, unless the thread has the result already."""
        thread_id, checkpoints = str(task.thread_id), get_config()["configurable"]["checkpoint_map"]
        site = fingerprint([task.checkpoint_ns, task.task_id, call.name, call.arguments])
        made = self._sites_of(task)

        def write(thread: Thread, writer: Writer) -> JsonObject | None:
            if not all(id in thread.namespaces for id in checkpoints.values()):
                return None
            own = {task.checkpoint_id, *checkpoints.values()} & thread.namespaces.keys()
            record: JsonObject = {
                "call": call.call,
                "step": call.step,
                "labels": call.labels,
                "root": checkpoints.get("", task.checkpoint_id),
                "path": {thread.origin(id): id for id in own},
                "checkpoint": task.checkpoint_id,
                "task": task.task_id,
            }
            length = next(n for n in count() if f"{site}:{n}" not in thread.sites)
            left = (thread.sites[key] for n in range(length) if (key := f"{site}:{n}") not in made)
            if found := closest(call.name, record, left):
                return found
            earlier = (
                e for e in undelivered(thread, record) if self._is_owed(thread_id, thread, e)
            )
            found = closest(call.name, record, earlier)
            run = found["run"] if found else f"{prefix(thread_id)}{new_id()}"
            record |= {"site": f"{site}:{length}", "run": run}
            writer.record("extension", name=GUARD, data=record)
            return record

        def claim(_: Thread) -> JsonObject | None:
            if record := self._threads.commit(thread_id, write):
                made.add(record["site"])
            return record

        # Were the task's checkpoint lost in a crash, its repeat would come under another id.
        deadline = monotonic() + CHECKPOINT_PATIENCE_SECONDS
        # Reading holds the thread's mutex, so that calls side by side get a site each.
        while (record := self._threads.read(thread_id, claim)) is None:
            if monotonic() > deadline:
                raise ConflictError(
                    f"{call.name} did not run: this saver has no checkpoint of its task. Compile "
                    'the graph with the saver that guards it, and do not use durability="exit".'
                )
            yield from pause(0.002)
        progress = Progress(self._threads, self._serde, thread_id, record["run"])
        with suppress(NotFoundError):
            info = (run := Run[Any](self._store.log, progress.run_id)).info()
            if info.status == "completed":
                progress.note({"result": info.result})
                return progress, None
            if _can_retry(info):
                run.retry()
            if info.status != "aborted" or "result" not in progress.noted:
                return progress, info.input
        if "result" in progress.noted:
            return progress, None
        arguments = call.arguments if is_open(self._serde) else None
        return progress, {"thread": thread_id, "name": call.name, "arguments": arguments}

    def _sites_of(self, task: ExecutionInfo) -> set[str]:
        """Where this execution of the task has made its calls so far."""
        with self._mutex:
            sites = self._made.setdefault(id(task), (task, set()))[1]
            self._made.move_to_end(id(task))
            if len(self._made) > COUNTED_TASKS:
                self._made.popitem(last=False)
            return sites

    def _is_owed(self, thread_id: str, thread: Thread, claim: JsonObject) -> bool:
        """Whether the call may have had its effect, and the graph never got its result."""
        noted = thread.progress(claim["run"])
        if "result" in noted:
            return not thread.has_finished(claim)
        with suppress(NotFoundError):
            info = (run := Run[Any](self._store.log, run_in(thread_id, claim["run"]))).info()
            if info.status == "completed":
                return not thread.has_finished(claim)
            has_begun = noted.get("begun") == run.journal.view.header.get("key")
            return info.status not in FINISHED or (has_begun and _can_retry(info))
        return False

    def copy(self, source: str, target: str) -> None:
        """A copied thread gets the runs whose outcome it lacks, to settle on its own."""

        def unsettled(thread: Thread) -> list[str]:
            notes = {run: thread.progress(run) for run in thread.claims}
            return [run for run, n in notes.items() if "result" not in n and n.get("begun", True)]

        for run in self._threads.read(target, unsettled):
            view = self._store.log.journal(RUNS, run_in(source, run)).read()
            if view.position:
                header = {name: view.header[name] for name in ("workflow", "module", "key")}
                header["input"] = view.header["input"] | {"thread": target}
                self._store.log.journal(RUNS, run_in(target, run)).create(header, view.records())

    def forget(self, thread_id: str) -> None:
        """A deleted thread takes the runs of its calls with it."""
        for listed in self._store.runs(prefix=prefix(thread_id)):
            journal = self._store.log.journal(RUNS, listed.id)
            if stamp := journal.stream.stamp():
                journal.delete(stamp)


def _can_retry(run: RunInfo) -> bool:
    """Not after a result that was too large."""
    return bool(run.error and run.error["type"] != "perdure.errors.InvalidValueError")


def _task() -> ExecutionInfo | None:
    """None outside a graph, where a guarded function is a plain one."""
    try:
        runtime: Any = get_runtime()
    except (RuntimeError, KeyError):
        return None
    task: ExecutionInfo | None = runtime and runtime.execution_info
    if task and task.thread_id is None:
        raise InvalidValueError(
            "A guarded function needs a graph with a checkpointer and a thread."
        )
    return task


@contextmanager
def _sorting_errors(raised: list[Exception]) -> Iterator[None]:
    """Within the step: a failure is recorded only if nothing happened."""
    try:
        yield
    except Exception as error:
        raised.append(error)
        if may_have_happened(error) and not isinstance(error, GraphBubbleUp):
            raise _Raised from None
        raise ToolError(f"{type(error).__name__}: nothing happened.") from None


@contextmanager
def _calling(call: _Call) -> Iterator[None]:
    """Around the run: the graph gets the very exception that the function raised."""
    token = _call.set(call)
    try:
        yield
    except (_Raised, ToolError):
        if not call.raised:
            raise
    finally:
        _call.reset(token)
        call.progress.catch_up()
    if call.raised:
        raise call.raised[0]
