"""A model whose replies are recorded."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext
from functools import cached_property
from typing import Any, get_args
from weakref import WeakSet

from agents import FunctionTool, Model, ModelProvider, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from perdure.adapters.nested import charge, check_budget
from perdure.adapters.steps import model_step
from perdure.errors import InvalidValueError, PerdureError
from perdure.plain import Json
from perdure.workflows import in_workflow
from perdure.workflows.replay.branch import current_branch

_USAGE = TypeAdapter(Usage)
_PLAIN_FIELDS = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")
_EVENTS = {
    get_args(cls.model_fields["type"].annotation)[0]: cls
    for cls in get_args(get_args(ResponseStreamEvent)[0])
}
# A replay streams whole items, and not the pieces that they came in.
_REPLAYED = (
    "response.output_item.done",
    "response.completed",
    "response.incomplete",
    "response.failed",
    "error",
)

step_invokers: WeakSet[Any] = WeakSet()  # the `on_invoke_tool` of each tool that is a step


class RecordedModel(Model):
    def __init__(self, agent: str, model: Model | str | None, provider: ModelProvider) -> None:
        self._step, self._given, self._provider = f"{agent}: model", model, provider

    @cached_property
    def _model(self) -> Model:
        """Looked up late, as the runner does, so that defining an agent needs no API key."""
        given = self._given
        return given if isinstance(given, Model) else self._provider.get_model(given)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        async def body() -> Json:
            reply = await self._model.get_response(*args, **kwargs)
            return {name: getattr(reply, name) for name in _PLAIN_FIELDS} | {
                "output": list(map(_dumped, reply.output)),
                "usage": _USAGE.dump_python(reply.usage, mode="json"),
            }

        if not in_workflow():
            check_budget()
            response = await self._model.get_response(*args, **kwargs)
            await charge(response.usage.total_tokens)
            return response
        _require_steps(*args, **kwargs)
        reply = await model_step(self._step, body, lambda reply: reply["usage"]["total_tokens"])
        reply["output"] = Response.model_construct(output=reply["output"]).output
        return ModelResponse(**reply | {"usage": _USAGE.validate_python(reply["usage"])})

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        stream = self._recorded_stream if in_workflow() else self._charged_stream
        return stream(*args, **kwargs)

    async def _charged_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        check_budget()
        events = self._model.stream_response(*args, **kwargs)
        async with aclosing(events) if isinstance(events, AsyncGenerator) else nullcontext():
            async for event in events:
                if event.type in _REPLAYED[1:]:
                    await charge(_tokens_streamed([_dumped(event)]))
                yield event

    async def _recorded_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        _require_steps(*args, **kwargs)
        live: asyncio.Queue[Any] = asyncio.Queue()

        async def body() -> Json:
            kept = []
            async for event in self._model.stream_response(*args, **kwargs):
                live.put_nowait(event)
                if event.type in _REPLAYED:
                    kept.append(_dumped(event))
            return kept

        step = asyncio.create_task(model_step(self._step, body, _tokens_streamed))
        step.add_done_callback(lambda _: live.put_nowait(None))
        try:
            was_live = False
            while (event := await live.get()) is not None:
                was_live = True
                if event.type in _REPLAYED[1:]:
                    await step  # nobody acts on a reply that is not yet recorded
                yield event
            kept = await step
            for event in () if was_live else kept:
                yield _EVENTS[event["type"]].model_construct(**event)
        finally:
            step.cancel()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._model.get_retry_advice(request)

    async def close(self) -> None:
        await self._model.close()


def require_async_workflow() -> None:
    """The runner makes calls from tasks, which have places only on the workflow's own loop."""
    if (branch := current_branch()) and asyncio.current_task() not in branch.driver.tasks:
        branch.stop(
            PerdureError(
                f"Run {branch.driver.id!r} runs an agent on an event loop of its own, where a "
                "replay could not tell its calls apart. Make the workflow `async def`, and use "
                "`await Runner.run(...)` in place of `Runner.run_sync` or `asyncio.run`."
            )
        )


def _require_steps(
    system_instructions: Any, input: Any, model_settings: Any, tools: Any, *_: Any, **__: Any
) -> None:
    """A recorded reply would make a replay call any other tool again."""
    if tools:
        require_async_workflow()
    for tool in tools:
        if isinstance(tool, FunctionTool) and tool.on_invoke_tool not in step_invokers:
            raise InvalidValueError(
                f"The tool {tool.name} is not a step, so a replay would run it again. "
                "Pass the agent to `durable` after changing or cloning it."
            )


def _dumped(value: BaseModel) -> Json:
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _tokens_streamed(events: Json) -> int:
    usages = (event.get("response", {}).get("usage") or {} for event in events)
    return sum(usage.get("total_tokens") or 0 for usage in usages)
