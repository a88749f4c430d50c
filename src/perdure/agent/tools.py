"""Functions that a model may call."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeAlias, TypeVar, overload

import msgspec

from perdure.agent.model import ToolSpec
from perdure.effects.policy import Policy, Replay
from perdure.effects.values import Signature
from perdure.errors import InvalidValueError
from perdure.plain import Json, JsonObject
from perdure.waiting import is_async

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

P = ParamSpec("P")
R = TypeVar("R")

# True, or a function of the tool's arguments, which it is given by name.
Approval: TypeAlias = bool | Callable[..., Any]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts


class ToolResult(msgspec.Struct, frozen=True):
    """Return this from a tool to say more than its content.

    `details` are stored and never shown to the model. If every result of a reply has
    `terminate`, the run ends without another turn.
    """

    content: Any
    details: Json = None
    terminate: bool = False


class Tool(Generic[P, R]):
    """Still callable as the function that it wraps.

    `parameters` is a JSON schema to show the model in place of the one from the signature.
    """

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: JsonObject | None = None,
        replay: Replay = "never",
        recover: Callable[[str], Any] | None = None,
        approval: Approval = False,
        agent: "Agent | None" = None,
    ) -> None:
        if not callable(fn):
            raise InvalidValueError(f"A tool must be a function, not {type(fn).__name__}.")
        update_wrapper(self, fn, updated=())
        self.fn, self.signature, self.awaits = fn, Signature(fn), is_async(fn)
        self.name = self.signature.name = name or self.signature.name
        if not _NAME.fullmatch(self.name):
            raise InvalidValueError(
                f"{self.name!r} cannot name a tool. Give `name=` up to 64 letters, digits, _ or -."
            )
        self.policy, self.approval, self.agent = Policy(replay, recover), approval, agent
        self._description, self._parameters = description, parameters

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> "Tool[..., R]":
        """A method that is a tool is bound like any other."""
        if instance is None:
            return self
        return Tool(
            self.fn.__get__(instance, owner),
            name=self.name,
            description=self._description,
            parameters=self._parameters,
            replay=self.policy.replay,
            recover=self.policy.recover,
            approval=self.approval,
        )

    @cached_property
    def spec(self) -> ToolSpec:
        description = self._description or self.signature.description
        return ToolSpec(self.name, description, self._parameters or self.signature.schema())

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, replay={self.policy.replay!r})"


@overload
def tool(fn: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    replay: Replay = "never",
    recover: Callable[[str], Any] | None = None,
    approval: Approval = False,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a tool. By default it never runs twice for one call.

    `replay="safe"` lets it run again after a crash. `recover(key)` asks the outside world what
    became of a call. `approval` makes a call wait for a person.
    """
    return Tool(fn, **options) if fn is not None else lambda fn: Tool(fn, **options)


def by_name(tools: Iterable[Callable[..., Any]], reserved: list[str]) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for each in tools:
        tool = each if isinstance(each, Tool) else Tool(each)
        if tool.name in named or tool.name in reserved:
            raise InvalidValueError(
                f"The name {tool.name!r} is taken. Give one tool another `name=`."
            )
        named[tool.name] = tool
    return named


def delegating_to(
    agent: "Agent", name: str, description: str | None, approval: Approval
) -> Tool[[str], str]:
    def delegate(prompt: str) -> str:
        raise InvalidValueError("A sub-agent runs only as an agent's tool. Use its `run`.")

    description = description or f"Hand a task to {name}, who sees only the prompt that you give."
    return Tool(
        delegate, name=name, description=description, replay="safe", approval=approval, agent=agent
    )
