"""`@step` and `@workflow`. Outside a run, each leaves a plain function."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, overload

from perdure.effects.policy import Policy, Replay
from perdure.effects.values import Codec, Signature, outline
from perdure.errors import InvalidValueError
from perdure.ids import checked_id
from perdure.plain import JsonObject
from perdure.waiting import Work, block, is_async
from perdure.workflows import failures
from perdure.workflows.budget import Budget, Spent
from perdure.workflows.calls.children import run_child
from perdure.workflows.calls.steps import UNTYPED, Options, run_step, starts_at_once
from perdure.workflows.replay.branch import Branch, current_branch
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.strays import refuse_stray
from perdure.workflows.schedules import Schedule

P = ParamSpec("P")
T = TypeVar("T")
Fn = TypeVar("Fn", bound=Callable[..., Any])

Begin = Callable[[Branch, tuple[Any, ...], dict[str, Any]], tuple[Call, Work[Any]]]

# Every workflow that this process has declared, by name and then by module.
declared: dict[str, dict[str, "Workflow"]] = {}


class Workflow:
    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        policy: Policy,
        budget: Budget | None,
        schedule: Schedule | None,
    ) -> None:
        self.name, self.policy, self.budget, self.schedule = name, policy, budget, schedule
        self.signature, self.awaits = Signature(fn), is_async(fn)


def workflow_of(fn: object) -> Workflow:
    found = getattr(fn, "__workflow__", None)
    if isinstance(found, Workflow):
        return found
    name = getattr(fn, "__name__", None) or repr(fn)
    raise InvalidValueError(f"{name} is not a workflow. Decorate it with @perdure.workflow.")


def find_declared(header: JsonObject) -> Workflow | None:
    """The workflow that a run's header names, among those that the process has declared."""
    found = declared.get(header.get("workflow", ""), {})
    return next(iter(found.values())) if len(found) == 1 else found.get(header.get("module", ""))


def _name_of(fn: Callable[..., Any], name: str | None) -> str:
    if not callable(fn):
        raise InvalidValueError(f"Only a function can be decorated, not {fn!r}. Name each option.")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise InvalidValueError(f"{fn.__name__} is a generator, which has no result to record.")
    return checked_id(getattr(fn, "__name__", None) if name is None else name, "name")


def _branch_for(name: str) -> Branch | None:
    branch = current_branch()
    if branch is None:
        refuse_stray(name)
    return branch


def _finish(work: Work[Any]) -> Any:
    try:
        return block(work)
    except RuntimeError as error:  # which is what a generator makes of a step's StopIteration
        cause = error.__cause__
        if isinstance(cause, StopIteration) and failures.is_recorded(cause):
            raise cause from None
        raise


def _wrapped(fn: Callable[..., Any], name: str, begin: Begin, options: Options | None) -> Any:
    @wraps(fn)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        branch = _branch_for(name)
        return fn(*args, **kwargs) if branch is None else _finish(begin(branch, args, kwargs)[1])

    @wraps(fn)
    async def awaitable(*args: Any, **kwargs: Any) -> Any:
        branch = _branch_for(name)
        if branch is None:
            return await fn(*args, **kwargs)
        call, work = begin(branch, args, kwargs)
        at_once = options is not None and starts_at_once(call, options)
        return await call.awaited(work, starts_at_once=at_once)

    if name != getattr(fn, "__name__", None):
        awaitable.__qualname__ = name  # a task is recorded under the name of its coroutine
    return awaitable if is_async(fn) else blocking


def _policy(replay: Replay | None, recover: Callable[[str], Any] | None) -> Policy | None:
    return None if replay is None and recover is None else Policy(replay or "never", recover)


@overload
def step(fn: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def step(
    *,
    name: str | None = None,
    replay: Replay | None = None,
    recover: Callable[[str], Any] | None = None,
    retries: int = 0,
    backoff: float = 1,
    timeout: float | None = None,
    usage: Callable[[Any], Spent] | None = None,
) -> Callable[[Fn], Fn]: ...
def step(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    replay: Replay | None = None,
    recover: Callable[[str], Any] | None = None,
    **options: Any,
) -> Any:
    """Record a function's outcome when a workflow calls it, and replay that after a restart.

    By default a step that was cut off never runs again. `replay="safe"` says that it may, and
    `recover(key)` asks the outside world for its result. `retries` apply where the same holds,
    or after a ToolError, `backoff` seconds apart and doubling. `usage(result)` counts the step
    against the run's budget.
    """
    settings = Options(policy=_policy(replay, recover), **options)

    def decorate(fn: Callable[..., Any]) -> Any:
        title, signature, awaits = _name_of(fn, name), Signature(fn), is_async(fn)

        def begin(branch: Branch, args: Any, kwargs: Any) -> tuple[Call, Work[Any]]:
            call = Call(branch, "step", title, signature.outline(args, kwargs))
            bound = partial(fn, *args, **kwargs)
            return call, run_step(call, settings, bound, awaits, signature.returns)

        return _wrapped(fn, title, begin, settings)

    return decorate if fn is None else decorate(fn)


def _dynamic(
    branch: Branch, name: str, input: Any, fn: Callable[[], Any], returns: Any, options: Any
) -> tuple[Call, Work[Any]]:
    policy = _policy(options.pop("replay", None), options.pop("recover", None))
    settings = Options(policy=policy, **options)
    codec = UNTYPED if returns is Any else Codec(returns)
    call = Call(branch, "step", checked_id(name, "name"), outline(input, "input"))
    return call, run_step(call, settings, fn, is_async(fn), codec)


def call_step(
    name: str, input: Any, fn: Callable[[], T], /, *, returns: Any = Any, **options: Any
) -> T:
    """Call `fn` as a step that is made up on the spot. It takes the options of `step`.

    `input` is what a replay checks, and `returns` the type of the result.
    """
    branch = _branch_for(name)
    if branch is None:
        return fn()
    return _finish(_dynamic(branch, name, input, fn, returns, options)[1])  # type: ignore[no-any-return]


async def acall_step(
    name: str, input: Any, fn: Callable[[], Awaitable[T]], /, *, returns: Any = Any, **options: Any
) -> T:
    branch = _branch_for(name)
    if branch is None:
        return await fn()
    call, work = _dynamic(branch, name, input, fn, returns, options)
    return await call.awaited(work)  # type: ignore[no-any-return]


def in_workflow() -> bool:
    """Whether the caller is a running workflow's own code, and not one of its steps."""
    return current_branch() is not None


@overload
def workflow(fn: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    replay: Replay = "never",
    budget: Budget | None = None,
    cron: str | None = None,
    timezone: str = "UTC",
) -> Callable[[Fn], Fn]: ...
def workflow(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    replay: Replay = "never",
    budget: Budget | None = None,
    cron: str | None = None,
    timezone: str = "UTC",
) -> Any:
    """Make a function a workflow, for `store.run`, `store.submit` or another workflow to call.

    `replay` is the default for its steps. With `cron`, workers start a run at those times.
    """
    policy, schedule = Policy(replay), None if cron is None else Schedule(cron, timezone)

    def decorate(fn: Callable[..., Any]) -> Any:
        definition = Workflow(fn, _name_of(fn, name), policy, budget, schedule)
        if schedule:
            schedule.check(fn)
        declared.setdefault(definition.name, {})[fn.__module__] = definition
        return _as_child(definition, budget)

    return decorate if fn is None else decorate(fn)


def with_budget(fn: Fn, budget: Budget) -> Fn:
    """The workflow `fn` as a child with a budget of its own, within that of its parent."""
    return _as_child(workflow_of(fn), budget)  # type: ignore[no-any-return]


def _as_child(definition: Workflow, budget: Budget | None) -> Any:
    def begin(branch: Branch, args: Any, kwargs: Any) -> tuple[Call, Work[Any]]:
        call = Call(branch, "child", definition.name, definition.signature.dump(args, kwargs))
        return call, run_child(call, definition, budget)

    wrapper = _wrapped(definition.signature.fn, definition.name, begin, None)
    wrapper.__workflow__ = definition
    return wrapper
