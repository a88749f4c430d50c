"""An output function as a step, under the same rule as a tool."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.exceptions import ToolRetryError
from pydantic_ai.output import OutputContext

from perdure.adapters.items import exact_copy
from perdure.adapters.nested import own_key
from perdure.adapters.steps import NotRepeated, Tools, outlined
from perdure.adapters.typed import Types
from perdure.errors import InvalidValueError
from perdure.plain import Json
from perdure.workflows import in_workflow

_RETRY = "pydantic_ai.retry"


async def output_step(
    tools: Tools, spec: Any, context: OutputContext, process: Callable[[], Awaitable[Any]]
) -> Any:
    """`spec` is the agent's `output_type`, whose annotations bring the result back."""
    name = context.function_name or "output"
    arguments = outlined(context.tool_call.args_as_dict()) if context.tool_call else None
    if not in_workflow():
        with own_key(name, arguments):
            return await process()
    declared = {getattr(each, "__name__", "output"): each for each in _members(spec)}
    types = Types(declared | {"its argument": context.output_type})

    def dump(output: Any) -> Json:
        with suppress(ValueError):
            return exact_copy(output)
        if typed := types.dump(output):
            return typed
        raise InvalidValueError(
            f"The output function {name} returned a {type(output).__name__}, which a replay could "
            "not bring back. Annotate its result, and name it in the agent's own `output_type`."
        )

    async def body() -> Json:
        try:
            return dump(await process())
        except (ModelRetry, ValidationError) as error:
            return {_RETRY: str(error)}
        except ToolRetryError as error:  # what a ModelRetry has become, if the output was text
            return {_RETRY: str(error.__cause__ or error)}

    try:
        recorded = await tools.step(name, arguments, body, dump)
    except NotRepeated as error:
        raise ModelRetry(str(error)) from error
    if isinstance(recorded, dict) and recorded.keys() == {_RETRY}:
        raise ModelRetry(recorded[_RETRY])
    return types.load(recorded)


def _members(spec: Any) -> Iterator[Any]:
    """The types and functions that an `output_type` allows."""
    match spec:
        case ToolOutput(output=inner) | TextOutput(output_function=inner):
            yield from _members(inner)
        case NativeOutput(outputs=inner) | PromptedOutput(outputs=inner):
            yield from _members(inner)
        case Sequence():
            for inner in spec:
                yield from _members(inner)
        case _:
            yield spec
