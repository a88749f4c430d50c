"""A provider string or a Pydantic AI model, as a perdure model."""

import asyncio
import os
import pkgutil
from collections.abc import Callable, Coroutine
from typing import Any, Literal, TypeVar, cast

from pydantic_ai import messages as ai
from pydantic_ai import models
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import UserError
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from perdure.agent.model import Request
from perdure.agent.providers import prices, replies
from perdure.agent.providers.failures import FAILURES, model_error
from perdure.agent.providers.history import converted, sendable
from perdure.agent.providers.target import CHAT, OTHER, Target, served_by
from perdure.errors import InvalidValueError, MissingExtraError, ModelError
from perdure.plain import JsonObject, well_formed
from perdure.session.messages import Message
from perdure.waiting.threads import background_loop

T = TypeVar("T")
OnDelta = Callable[[Literal["text", "thinking"], str], None]

# A setting of one provider starts with the name of its module, as in `anthropic_thinking`.
_SETTING_PREFIXES = (
    *(f"{found.name}_" for found in pkgutil.iter_modules(models.__path__)),
    "gemini_",
)


class ProviderModel:
    """Every request runs on perdure's background loop, whichever loop awaits it.

    An HTTP client's connections belong to one loop, and a program may have several in turn.
    It also keeps the SDK's work on a long history from stalling the caller's loop.
    """

    def __init__(self, model: str | models.Model) -> None:
        self._given = model
        self._connect()
        self._target = Target.of(self._model)
        members = served_by(self._model)
        self.provider: str = self._target.provider
        self.model_id: str = self._target.model_id
        self.context_window: int | None = self._model.context_window
        self.is_priced: bool = all(map(prices.is_priced, members))
        # The agent retries, by a count that survives restarts. The SDK must not retry as well.
        can_stop_retries = not any("max_retries" in m.unsupported_settings for m in members)
        self._defaults: dict[str, Any] = {"max_retries": 0} if can_stop_retries else {}
        self._name = f"{self.provider}:{self.model_id}"

    def __repr__(self) -> str:
        return f"ProviderModel({self._name!r})"

    async def __call__(self, request: Request) -> Message:
        return await self._in_background(self._answer(request))

    def check_handle(self, handle: JsonObject) -> None:
        """Raise if a deferred reply is another model's, before a failed fetch gives it up."""
        replies.require_own(handle, self._target)

    async def cancel(self, handle: JsonObject) -> None:
        """Stop the provider's work on a deferred reply."""
        response = replies.suspended(handle, self._target)
        await self._in_background(self._own_model().cancel_suspended_response(response))

    async def _in_background(self, work: Coroutine[Any, Any, T]) -> T:
        loop = background_loop()
        try:
            if asyncio.get_running_loop() is loop:
                return await work
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
        except FAILURES as error:
            raise model_error(error, self._name) from error

    def _connect(self) -> None:
        self._pid, self._model, self._turnstile = (
            os.getpid(),
            _resolved(self._given),
            asyncio.Lock(),
        )

    def _own_model(self) -> models.Model:
        if self._pid != os.getpid():  # a forked child must not read its parent's connections
            self._connect()
        return self._model

    async def _answer(self, request: Request) -> Message:
        model, target = self._own_model(), self._target
        # A crowd of requests that all started in one turn of the loop would hold it for so long
        # that the first ones timed out while connecting.
        async with self._turnstile:
            await asyncio.sleep(0)
        history = converted(request.messages, target)
        earlier = replies.suspended(request.deferred, target) if request.deferred else None
        settings, parameters = self._settings(request), _parameters(request)
        # Streaming a background reply would keep its handle from being stored until the end.
        is_later = earlier or {**(model.settings or {}), **settings}.get("openai_background")
        if request.on_delta and not is_later:
            response = await self._streamed(history, settings, parameters, request.on_delta)
        else:
            response = await model_request(
                model,
                [*history, earlier] if earlier else history,
                model_settings=settings,
                model_request_parameters=parameters,
            )
            if request.on_delta and response.state == "complete":
                for part in response.parts:
                    _tell(part, request.on_delta)
        if earlier:
            response = replies.continued(earlier, response)
        if response.state == "suspended":
            delay = model.continuation_delay(response)
            return replies.deferred(response, target, delay, self.is_priced)
        if response.state != "complete":
            raise self._cut()
        return replies.finished(response, target)

    async def _streamed(
        self,
        history: list[ai.ModelMessage],
        settings: ModelSettings,
        parameters: models.ModelRequestParameters,
        on_delta: OnDelta,
    ) -> ai.ModelResponse:
        async with model_request_stream(
            self._model, history, model_settings=settings, model_request_parameters=parameters
        ) as stream:
            async for event in stream:
                if isinstance(event, ai.PartStartEvent):
                    _tell(event.part, on_delta)
                elif isinstance(event, ai.PartDeltaEvent):
                    _tell(event.delta, on_delta)
        response = stream.get()
        # A remote stream is whole only if it said why it ended. For a chat stream that did not,
        # Pydantic AI fills in "stop".
        reason = (response.provider_details or {}).get("finish_reason")
        is_guess = self._target.api in (CHAT, OTHER) and response.finish_reason == "stop"
        is_silent = not reason and (is_guess or response.finish_reason is None)
        if is_silent and response.provider_url and response.state == "complete":
            raise self._cut()
        return response

    def _cut(self) -> ModelError:
        return ModelError(f"The reply of {self._name} was cut off before its end.", retry=True)

    def _settings(self, request: Request) -> ModelSettings:
        for name in request.settings:
            is_known = name in ModelSettings.__annotations__ or name.startswith(_SETTING_PREFIXES)
            if not is_known and self._target.api != OTHER:
                raise ModelError(
                    f"{name!r} is not a model setting, and {self._name} would never see it. "
                    f"The settings are {', '.join(sorted(ModelSettings.__annotations__))}."
                )
        level = request.thinking_level
        thinking = {"thinking": level != "off" and level} if level else {}
        return cast(ModelSettings, self._defaults | thinking | request.settings)


def _resolved(model: str | models.Model) -> models.Model:
    if not isinstance(model, str | models.Model):
        raise InvalidValueError(
            'A model is a string such as "anthropic:MODEL", a Pydantic AI model or a callable, '
            f"not {type(model).__name__}."
        )
    try:
        return models.infer_model(model)
    except ImportError as error:
        extra = getattr(error.__cause__, "name", None)
        if extra in ("anthropic", "openai"):
            raise MissingExtraError.naming(extra, f"The model {model!r}") from error
        raise MissingExtraError(f"The model {model!r} needs a package. {error}") from error
    except (UserError, ValueError) as error:
        reason = str(error).partition(" To try Pydantic AI")[0].rstrip(".")
        if reason.startswith("Unknown"):
            reason = (
                reason.rstrip("?")
                + '. Write it as "PROVIDER:MODEL", with a provider such as anthropic or openai'
            )
        raise InvalidValueError(f"The model {model!r} cannot be used. {reason}.") from error


def _parameters(request: Request) -> models.ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=tool.name,
            description=well_formed(tool.description),
            parameters_json_schema=sendable(tool.parameters),
        )
        for tool in request.tools
    ]
    text = well_formed(request.instructions or "")
    instructions = [ai.InstructionPart(text)] if text.strip() else []
    return models.ModelRequestParameters(function_tools=tools, instruction_parts=instructions)


def _tell(piece: object, on_delta: OnDelta) -> None:
    match piece:
        case ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text) if text:
            on_delta("text", text)
        case ai.ThinkingPart(content=idea) | ai.ThinkingPartDelta(content_delta=idea) if idea:
            on_delta("thinking", idea)
