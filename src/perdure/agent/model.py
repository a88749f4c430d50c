"""What a model is asked. A model is any callable from a `Request` to an assistant message."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, overload

import msgspec

from perdure.plain import JsonObject
from perdure.session.messages import Message


class History(Sequence[Message]):
    """The start of a list that only grows, so that a request costs nothing for its history.

    Requests that share `source` share their first messages: a model may cache work on them.
    """

    __slots__ = ("_length", "source")

    def __init__(self, source: list[Message]) -> None:
        self.source, self._length = source, len(source)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return islice(self.source, self._length)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        chosen = range(self._length)[index]
        return self.source[chosen] if isinstance(chosen, int) else [self.source[i] for i in chosen]

    def __plain__(self) -> list[Message]:
        return list(self)

    def __repr__(self) -> str:
        return repr(list(self))


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: JsonObject  # a JSON schema


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """`messages` has only the roles user, assistant and toolResult.

    Each tool call is followed by its result, in call order.
    """

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    instructions: str | None = None
    settings: dict[str, Any] = {}
    thinking_level: str | None = None  # the session's, if it has set one
    # Set when someone is listening: call it with each piece of the reply as it arrives.
    on_delta: Callable[[Literal["text", "thinking"], str], None] | None = None
    # Set when the model answered "later": the handle that it gave, to fetch the answer by.
    deferred: JsonObject | None = None
