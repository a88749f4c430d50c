"""A copy of an agent, and of all that it hands off to, whose calls are steps."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from agents import (
    Agent,
    AgentOutputSchema,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    LocalShellTool,
    ModelBehaviorError,
    ModelProvider,
    MultiProvider,
    RunContextWrapper,
    ShellTool,
    Tool,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
)
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from perdure import plain
from perdure.adapters.items import exact_copy
from perdure.adapters.nested import own_key
from perdure.adapters.openai_agents.model import (
    RecordedModel,
    require_async_workflow,
    step_invokers,
)
from perdure.adapters.steps import Recover, Tools
from perdure.adapters.typed import Types
from perdure.errors import InvalidValueError
from perdure.plain import Json
from perdure.workflows import in_workflow

T = TypeVar("T")

_UNWRAPPABLE = (ApplyPatchTool, ComputerTool, CustomTool, LocalShellTool, ShellTool)
_RICH = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


def durable(
    agent: Agent[T],
    *,
    safe: Collection[str] = (),
    recover: Mapping[str, Recover] | None = None,
    model_provider: ModelProvider | None = None,
) -> Agent[T]:
    """An agent whose model and tool calls are steps when a workflow runs it.

    A tool that was cut off never runs again, unless `safe` names it or `recover` has a function
    for it. `model_provider` looks up the models that are given by name.
    """
    return _Copier(Tools(safe, recover), model_provider or MultiProvider()).agent(agent)


class _Copier:
    def __init__(self, tools: Tools, provider: ModelProvider) -> None:
        self._tools, self._provider = tools, provider
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # handoffs may go in circles

    def agent(self, original: Agent[T]) -> Agent[T]:
        if id(original) in self._copies:
            return self._copies[id(original)][1]
        model = original.model
        if not isinstance(model, RecordedModel):
            model = RecordedModel(original.name, model, self._provider)
        agent = original.clone(
            model=model,
            model_settings=original.model_settings,
            tools=[self._tool(tool) for tool in original.tools],
        )
        self._copies[id(original)] = original, agent
        agent.handoffs = [
            self.agent(each) if isinstance(each, Agent) else self._handoff(each)
            for each in original.handoffs
        ]

        async def get_mcp_tools(run_context: RunContextWrapper[T]) -> list[Tool]:
            return [self._tool(tool) for tool in await original.get_mcp_tools(run_context)]

        if original.mcp_servers:
            agent.get_mcp_tools = get_mcp_tools  # type: ignore[method-assign]
        return agent

    def _handoff(self, original: Handoff[T, Any]) -> Handoff[T, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await original.on_invoke_handoff(context, arguments))

        handoff = copy(original)
        handoff.on_invoke_handoff = invoke
        # `RunState.from_json` finds its agents by this reference, which has no public name.
        if original._agent_ref and isinstance(target := original._agent_ref(), Agent):
            handoff._agent_ref = ref(self.agent(target))
        return handoff

    def _tool(self, original: Tool) -> Tool:
        if isinstance(original, _UNWRAPPABLE):
            raise InvalidValueError(
                f"A {type(original).__name__} cannot be made a step, so a replay would run it "
                "again. Give the agent a function tool in its place."
            )
        if not isinstance(original, FunctionTool):
            return original  # it runs at the provider, within the model's step
        if original.on_invoke_tool in step_invokers:
            return original
        is_agent = _is_durable_agent(original)
        # The SDK would turn an exception into a result, and the step has to know of it.
        raising = set_function_tool_failure_error_function(copy(original), None)

        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            name, parsed = original.qualified_name, _parsed(arguments)
            if not in_workflow():
                with own_key(name, parsed):
                    return await original.on_invoke_tool(context, arguments)
            run = partial(raising.on_invoke_tool, context, arguments)
            types = _types_of(original, context.agent)
            dump = partial(_recorded, tool=original, types=types)

            async def body() -> Json:
                return dump(await run())

            require_async_workflow()  # an approved call comes before any call of the model
            try:
                if is_agent:
                    return await self._tools.steps(name, parsed, run)
                harmless = (ModelBehaviorError,)
                return types.load(await self._tools.step(name, parsed, body, dump, harmless))
            except Exception as error:
                told = await maybe_invoke_function_tool_failure_error_function(
                    function_tool=original, context=context, error=error
                )
                if told is None or raising.on_invoke_tool is original.on_invoke_tool:
                    raise
                return told

        tool = copy(original)
        tool.on_invoke_tool = invoke
        step_invokers.add(invoke)
        return tool


def _is_durable_agent(tool: FunctionTool) -> bool:
    """`as_tool` keeps its agent in a closure, where no copy can take its place."""
    agent = tool._agent_instance
    if agent is not None and not isinstance(agent.model, RecordedModel):
        raise InvalidValueError(
            f"The tool {tool.name} runs the agent {agent.name}, whose calls are not steps. "
            "Make the tool with `durable(agent).as_tool(...)`."
        )
    return agent is not None


def _parsed(arguments: str) -> Json:
    with suppress(ValueError):
        return plain.checked(plain.decode(arguments.encode()))
    return arguments


def _types_of(tool: FunctionTool, agent: object) -> Types:
    """A tool's output may become the run's, which is then of the agent's `output_type`."""
    final = getattr(agent, "output_type", None)
    if isinstance(final, AgentOutputSchema):
        final = final.output_type
    return Types({"tool": getattr(tool, "__wrapped__", None), "agent": final})


def _recorded(output: Any, tool: FunctionTool, types: Types) -> Json:
    """The output in a form that gives the model just what the output itself would."""
    with suppress(ValueError):
        return exact_copy(output)
    parts = output if isinstance(output, list | tuple) else [output]
    is_rich = parts and all(isinstance(part, _RICH) for part in parts)
    if not is_rich and (typed := types.dump(output)):
        return typed
    if is_rich or tool.output_json_schema:
        return to_jsonable_python(output, exclude_none=not tool.output_json_schema)
    return str(output)
