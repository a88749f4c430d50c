"""A framework's model and tool calls as steps of the workflow that runs its agent."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from inspect import isawaitable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from perdure.effects.current import current, running
from perdure.effects.policy import Replay, may_have_happened
from perdure.effects.values import fingerprint, outline
from perdure.errors import InvalidValueError, ToolError
from perdure.plain import Json, JsonObject
from perdure.waiting import is_async, offload
from perdure.workflows import Spent, acall_step, await_signal, in_workflow
from perdure.workflows.replay.branch import current_branch

Recover: TypeAlias = Callable[[str], Any]
Body: TypeAlias = Callable[[], Awaitable[Json]]

_KEY = "perdure_key"  # on the exception of a call that may have had its effect


class NotRepeated(ToolError):
    """A person has refused the repeat of a call that may have had its effect."""


class _Doubts:
    """The keys of a run's calls that raised and may have had their effect, by fingerprint."""

    def __init__(self) -> None:
        self.fresh: dict[str, str] = {}
        self.told: dict[str, str] = {}  # a model has been asked since, so it may repeat them

    async def approved(self, name: str, call: str) -> str | None:
        """The key of the call that this one repeats, if any, once a person has allowed that."""
        earlier = self.told.pop(call, None)
        if earlier and await await_signal(f"repeat {name}") is not True:
            self.told[call] = earlier
            raise NotRepeated(f"The call of {name} may have had its effect, and was not repeated.")
        return earlier


_doubts: WeakKeyDictionary[object, _Doubts] = WeakKeyDictionary()


def _doubts_here() -> _Doubts:
    branch = current_branch()
    return _doubts.setdefault(branch.driver, _Doubts()) if branch else _Doubts()


async def model_step(name: str, body: Body, tokens: Callable[[Json], int]) -> Json:
    doubts = _doubts_here()
    doubts.told |= doubts.fresh
    doubts.fresh.clear()
    return await acall_step(
        name, None, body, replay="safe", usage=lambda reply: Spent(tokens(reply))
    )


async def storage_step(name: str, work: Callable[[str | None], Json]) -> Json:
    """Storage work that a workflow must see once. It gets a key that is the same for a repeat."""
    if not in_workflow():
        return await offload(work, None)

    async def body() -> Json:
        return await offload(work, current().key)

    return await acall_step(name, None, body, replay="safe")


class Tools:
    """What the user has declared about an agent's tools, by their names."""

    def __init__(self, safe: Collection[str], recover: Mapping[str, Recover] | None) -> None:
        if isinstance(safe, str):
            raise InvalidValueError(f"`safe` takes a list of tools' names, such as [{safe!r}].")
        self._safe, self._recover = frozenset(safe), dict(recover or {})
        if wrong := [name for name in (*safe, *self._recover) if not isinstance(name, str)]:
            raise InvalidValueError(f"Give each tool by its name, not as {wrong[0]!r:.80}.")

    def replay(self, name: str) -> Replay:
        return "safe" if name in self._safe else "never"

    async def step(
        self,
        name: str,
        arguments: Json,
        body: Body,
        dump: Callable[[Any], Json],
        harmless: tuple[type[Exception], ...] = (),
    ) -> Json:
        """`dump` records a recovered result. After a `harmless` error nothing has happened."""
        if name in self._safe:
            return await acall_step(name, arguments, body, replay="safe")
        doubts, call = _doubts_here(), fingerprint([name, arguments])
        recover = recording(self._recover.get(name), dump)
        earlier = doubts.told.pop(call, None) if recover else await doubts.approved(name, call)

        async def ask(key: str) -> Json:
            return await _called(recover, earlier or key) if recover else None

        async def run() -> Json:
            if earlier:
                running.set(replace(current(), key=earlier))
            try:
                found = await ask(earlier) if earlier else None
                return await body() if found is None else found
            except Exception as error:
                if may_have_happened(error) and not isinstance(error, harmless):
                    setattr(error, _KEY, current().key)
                raise

        try:
            return await acall_step(name, arguments, run, replay="never", recover=recover and ask)
        except Exception as error:
            if key := getattr(error, _KEY, None):
                doubts.fresh[call] = key
            raise

    async def steps(self, name: str, arguments: Json, body: Callable[[], Awaitable[Any]]) -> Any:
        """A tool that is made of steps. If it raises, some of them may have had their effect."""
        if name in self._safe:
            return await body()
        doubts, call = _doubts_here(), fingerprint([name, arguments])
        await doubts.approved(name, call)
        try:
            return await body()
        except Exception:
            doubts.fresh[call] = call  # it has no key, since each of its steps has one
            raise


def outlined(arguments: Mapping[str, Any]) -> JsonObject:
    """What tells one call's arguments from another's. One that is no data counts by its type."""
    shown = {}
    for name, value in arguments.items():
        try:
            shown[name] = outline(value, name)
        except InvalidValueError:
            shown[name] = f"<{type(value).__name__}>"
    return shown


async def _called(fn: Recover, key: str) -> Any:
    found = fn(key) if is_async(fn) else await asyncio.to_thread(fn, key)
    return await found if isawaitable(found) else found


def recording(recover: Recover | None, dump: Callable[[Any], Json]) -> Recover | None:
    """`recover`, giving what it finds in the form in which the call's result is recorded."""
    if recover is None:
        return None

    def blocking(key: str) -> Json:
        return None if (found := recover(key)) is None else dump(found)

    async def awaitable(key: str) -> Json:
        return None if (found := await recover(key)) is None else dump(found)

    return awaitable if is_async(recover) else blocking
