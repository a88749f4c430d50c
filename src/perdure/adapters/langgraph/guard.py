"""The rule for side effects in a graph: each guarded call is a run of one step.

The thread records which run a call belongs to. A task that runs again finds its calls there, and
a later task that repeats a call whose outcome never reached the graph takes over that run.
"""

import inspect
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from time import monotonic
from typing import Any, NamedTuple, get_type_hints

from langchain_core.tools import InjectedToolArg
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import ExecutionInfo, get_runtime

from perdure.adapters.langgraph.packing import packed, unpacked
from perdure.adapters.langgraph.thread import GUARD, Thread, Threads
from perdure.adapters.langgraph.values import is_open
from perdure.adapters.steps import outlined, recording
from perdure.effects.policy import Policy, may_have_happened
from perdure.effects.values import fingerprint
from perdure.errors import ConflictError, InvalidValueError, NotFoundError, ToolError
from perdure.ids import new_id
from perdure.plain import Json, JsonObject
from perdure.session.writer import Writer
from perdure.waiting import Work, block, is_async, pause, wait
from perdure.workflows import Run, acall_step, call_step, workflow
from perdure.workflows.fold import RUNS

CHECKPOINT_PATIENCE_SECONDS = 10
COUNTED_TASKS = 10_000

_SUPPLIED = ("config", "runtime", "store", "writer", "self")


class _Raised(BaseException):
    """Leaves the step open, as a crash does: what raised may still have had its effect."""


class _Call(NamedTuple):
    """What the run's step does. It is not stored, so only the graph can drive the run."""

    body: Callable[[], Any]
    options: dict[str, Any]


_call: ContextVar[_Call | None] = ContextVar("perdure_guarded", default=None)


def _this_call() -> _Call:
    if (call := _call.get()) is None:
        raise ConflictError("This run is a graph's guarded call. Invoke the graph to go on.")
    return call


@workflow(name="langgraph.guard")
def _blocking(thread: str, name: str, arguments: Any) -> Any:
    return call_step(name, arguments, _this_call().body, **_this_call().options)


@workflow(name="langgraph.guard")
async def _awaited(thread: str, name: str, arguments: Any) -> Any:
    return await acall_step(name, arguments, _this_call().body, **_this_call().options)


class Guard:
    def __init__(self, threads: Threads, serde: SerializerProtocol) -> None:
        self._threads, self._serde, self._store = threads, serde, threads.sessions.store
        self._counts: OrderedDict[int, tuple[ExecutionInfo, Counter[str]]] = OrderedDict()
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
                with _sorting_errors(raised):
                    return dump(fn(*args, **kwargs))

            if (task := _task()) is None:
                return fn(*args, **kwargs)
            id, input = block(self._claim(task, fn, args, kwargs))
            with _calling(_Call(body, options)) as raised:
                return unpacked(self._store.run(_blocking, *input, id=id), self._serde)

        @wraps(fn)
        async def awaitable(*args: Any, **kwargs: Any) -> Any:
            async def body() -> Json:
                with _sorting_errors(raised):
                    return dump(await fn(*args, **kwargs))

            if (task := _task()) is None:
                return await fn(*args, **kwargs)
            id, input = await wait(self._claim(task, fn, args, kwargs))
            with _calling(_Call(body, options)) as raised:
                return unpacked(await self._store.arun(_awaited, *input, id=id), self._serde)

        return awaitable if is_async(fn) else blocking

    def _claim(
        self, task: ExecutionInfo, fn: Callable[..., Any], args: Any, kwargs: Any
    ) -> Work[tuple[str, tuple[str, str, Json]]]:
        """The id and the input of this call's run, which is ready to be driven."""
        config, name = get_config(), fn.__name__
        thread_id, checkpoints = str(task.thread_id), config["configurable"]["checkpoint_map"]
        arguments = outlined(_own_arguments(fn, args, kwargs))
        call = fingerprint([name, arguments])
        # A task fixes its state, parts of which are not stored and differ when it runs again.
        is_node = config["metadata"].get("langgraph_node") == name
        arguments = {} if is_node else {k: v for k, v in arguments.items() if k != "state"}
        site = fingerprint([task.checkpoint_ns, task.task_id, name, arguments])
        record = {
            "site": f"{site}:{self._ordinal(task, site)}",
            "call": call,
            "root": checkpoints.get("", task.checkpoint_id),
            "checkpoint": task.checkpoint_id,
            "task": task.task_id,
        }

        def write(thread: Thread, writer: Writer) -> str | None:
            if not all(id in thread.namespaces for id in checkpoints.values()):
                return None
            if record["site"] in thread.sites:
                return str(thread.sites[record["site"]]["run"])
            run = self._unsettled(thread, record) or f"{_prefix(thread_id)}{new_id()}"
            writer.record("extension", name=GUARD, data=record | {"run": run})
            return run

        # Were the task's checkpoint lost in a crash, its repeat would come under another id.
        deadline = monotonic() + CHECKPOINT_PATIENCE_SECONDS
        while (id := self._threads.commit(thread_id, write)) is None:
            if monotonic() > deadline:
                raise ConflictError(
                    f"{name} did not run: this saver has no checkpoint of its task. Compile "
                    'the graph with the saver that guards it, and do not use durability="exit".'
                )
            yield from pause(0.002)
        with suppress(NotFoundError):
            error = (run := Run[Any](self._store.log, id)).info().error
            if error and error["type"] != "perdure.errors.InvalidValueError":  # a result too large
                run.retry()
        return id, (thread_id, name, arguments if is_open(self._serde) else None)

    def _ordinal(self, task: ExecutionInfo, site: str) -> int:
        """How many such calls this execution of the task has made before."""
        with self._mutex:
            counts = self._counts.setdefault(id(task), (task, Counter()))[1]
            self._counts.move_to_end(id(task))
            if len(self._counts) > COUNTED_TASKS:
                self._counts.popitem(last=False)
            counts[site] += 1
            return counts[site] - 1

    def _unsettled(self, thread: Thread, record: JsonObject) -> str | None:
        """The run of the same call, when it was last made, if the graph never got its result."""
        taken, last = set(), None
        for earlier in reversed(thread.calls.get(record["call"], ())):
            if earlier["root"] == record["root"]:
                taken.add(earlier["run"])
            elif earlier["root"] != (last := last or earlier["root"]):
                break
            elif earlier["run"] not in taken:
                with suppress(NotFoundError):
                    status = Run[Any](self._store.log, earlier["run"]).status
                    if status not in ("completed", "failed", "aborted") or (
                        status == "completed" and not _has_finished(thread, earlier)
                    ):
                        return str(earlier["run"])
        return None

    def forget(self, thread_id: str) -> None:
        """A deleted thread takes the runs of its calls with it."""
        for listed in self._store.runs(prefix=_prefix(thread_id)):
            journal = self._store.log.journal(RUNS, listed.id)
            if stamp := journal.stream.stamp():
                journal.delete(stamp)


def _prefix(thread_id: str) -> str:
    return f"guard-{fingerprint(thread_id)[:16]}-"


def _has_finished(thread: Thread, record: JsonObject) -> bool:
    namespace = thread.namespaces.get(record["checkpoint"])
    if namespace is None:  # pruned, so the graph has long gone on
        return True
    own = (w for w in thread.writes(namespace, record["checkpoint"]) if w["task"] == record["task"])
    return any(index >= 0 for batch in own for index, _, _ in batch["writes"])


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


def _own_arguments(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """Without those that LangGraph supplies."""
    hints: dict[str, Any] = {}
    with suppress(NameError):
        hints = get_type_hints(fn, include_extras=True)

    def is_injected(name: str) -> bool:
        marks = getattr(hints.get(name), "__metadata__", ())
        return any(
            issubclass(m if isinstance(m, type) else type(m), InjectedToolArg) for m in marks
        )

    given = inspect.signature(fn).bind(*args, **kwargs).arguments
    return {k: v for k, v in given.items() if k not in _SUPPLIED and not is_injected(k)}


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
def _calling(call: _Call) -> Iterator[list[Exception]]:
    """Around the run: the graph gets the very exception that the function raised."""
    raised: list[Exception] = []
    token = _call.set(call)
    try:
        yield raised
    except (_Raised, ToolError):
        if not raised:
            raise
    finally:
        _call.reset(token)
    if raised:
        raise raised[0]
