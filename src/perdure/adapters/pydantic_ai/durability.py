"""Pydantic AI's durable execution, with a workflow's steps as its units."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from pydantic_ai import ModelResponse, RunContext, ToolCallPart
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperationId,
    ExternalEventError,
    ExternalEventWaiter,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
    conversation_id_from_run_id,
)
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import AgentDepsT
from pydantic_core import to_jsonable_python

from perdure import workflows
from perdure.adapters.nested import charge, check_budget, own_key
from perdure.adapters.pydantic_ai.outputs import output_step
from perdure.adapters.steps import NotRepeated, Recover, Tools, model_step, outlined
from perdure.plain import Json, JsonObject
from perdure.workflows.errors import Halt

# A plain result is recorded as itself, so that a person can give one. Any other is under this.
_OUTCOME = "pydantic_ai.outcome"

# A call's arguments as the model sent them. Validation may add defaults that differ in a replay.
_as_sent: ContextVar[JsonObject | None] = ContextVar("perdure_arguments", default=None)


class _TimedOut(Exception):
    """Pydantic AI reports a timeout as a `ModelRetry`, but the tool may have had its effect."""


class PerdureDurability(BaseDurabilityCapability[AgentDepsT]):
    """Makes an agent's model and tool calls steps when a workflow runs it.

    A tool that was cut off never runs again, unless `safe` names it or `recover` has a function
    for it. The other options are those of Pydantic AI's own durability capabilities.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="perdure",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        control_flow_error_types=(Halt,),
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        safe: Collection[str] = (),
        recover: Mapping[str, Recover] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._tools = Tools(safe, recover)

    @property
    def in_durable_context(self) -> bool:
        return workflows.in_workflow()

    def get_durable_operation_backend(self) -> "_Steps":
        return _Steps(self.name, self.default_model_id, self._tools)

    def get_default_run_id(self) -> str | None:
        return str(workflows.uuid()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def durable_sleep(self, seconds: float) -> None:
        await workflows.asleep(seconds)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return _Signals()

    async def wrap_model_request(self, ctx: RunContext[AgentDepsT], **rest: Any) -> ModelResponse:
        if self.in_durable_context:
            return await super().wrap_model_request(ctx, **rest)
        check_budget()
        response = await super().wrap_model_request(ctx, **rest)
        await charge(response.usage.total_tokens)
        return response

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **rest: Any
    ) -> Any:
        token = _as_sent.set(arguments := outlined(call.args_as_dict()))
        try:
            with own_key(call.tool_name, arguments):
                return await super().wrap_tool_execute(ctx, call=call, **rest)
        finally:
            _as_sent.reset(token)

    async def wrap_output_process(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        # How many partial outputs a stream gives depends on timing, so they can have no places.
        if not output_context.has_function or ctx.partial_output:
            return await handler(output)
        spec = self.agent and self.agent.output_type
        return await output_step(self._tools, spec, output_context, lambda: handler(output))


class _Steps(JournalCallableOperationBackend[dict[str, Any]]):
    def __init__(self, agent: str, model_id: str | None, tools: Tools) -> None:
        config = RoleBasedOperationConfig[dict[str, Any]](
            model={}, event={}, capability={}, tool={}
        )
        super().__init__(agent_name=agent, default_model_id=model_id, config=config)
        self._tools = tools

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: dict[str, Any],
    ) -> object:
        match operation_id:
            case ToolsetCallToolId():
                sent = _as_sent.get()
                arguments = outlined(cache_key[1]) if sent is None else sent
                return await self._call_tool(cache_key[0], arguments, body)
            case CapabilityOperationId(capability_id=capability, operation=operation):
                # It may be anything, a shell command included, so it counts as a tool.
                replay = self._tools.replay(f"{capability}.{operation}")
                return await workflows.acall_step(name, None, body, replay=replay)
            case ModelRequestId():
                return await model_step(name, body, _tokens)
        return await workflows.acall_step(name, None, body, replay="safe")

    async def _call_tool(
        self, tool: str, arguments: Json, body: Callable[[], Awaitable[Any]]
    ) -> object:
        async def run() -> Json:
            outcome = await body()
            if outcome["kind"] == "model_retry" and outcome["message"].startswith(
                "Timed out after"
            ):
                raise _TimedOut(outcome)
            is_plain = outcome.keys() == {"kind", "result"} and outcome["kind"] == "tool_return"
            return outcome["result"] if is_plain else {_OUTCOME: outcome}

        try:
            recorded = await self._tools.step(tool, arguments, run, to_jsonable_python)
        except _TimedOut as error:
            return error.args[0]
        except NotRepeated as error:
            recorded = str(error)
        if isinstance(recorded, dict) and recorded.keys() == {_OUTCOME}:
            return recorded[_OUTCOME]
        return {"kind": "tool_return", "result": recorded}


class _Signals(ExternalEventWaiter):
    """A resume token is the name of a signal to the run."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Json]], timeout: timedelta | None
    ) -> Json:
        token = f"{name}:{workflows.uuid()}"

        async def body() -> Json:
            return await ask(token)

        if (answer := await workflows.acall_step(name, None, body)) is not None:
            return answer
        try:
            return await workflows.await_signal(token, timeout=timeout)
        except workflows.TimedOutError as error:
            raise ExternalEventError(str(error)) from error


def _tokens(reply: Json) -> int:
    usage = reply.get("response", reply).get("usage") or {}
    return int(usage.get("input_tokens", 0) + usage.get("output_tokens", 0))
