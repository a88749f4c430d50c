"""`Agent`: a model, its tools, and the ways to set them to work on a session."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Unpack

from perdure.agent.driving.lanes import Lanes
from perdure.agent.models import Model
from perdure.agent.options import (
    Compaction,
    DriveOptions,
    Hooks,
    Limits,
    OuterLimits,
    RunOptions,
    check_options,
)
from perdure.agent.output import TOOL_NAME, Output
from perdure.agent.planning.actions import Rules
from perdure.agent.planning.opening import (
    Prompt,
    open_compaction,
    open_navigation,
    open_resume,
    open_resume_if,
)
from perdure.agent.result import Result
from perdure.agent.streaming import AsyncStream, Start, Stream
from perdure.agent.tools import Approval, Tool, by_name, delegating_to
from perdure.effects.body import body
from perdure.errors import InvalidValueError, NotFoundError
from perdure.plain import JsonObject
from perdure.session.events import Event
from perdure.session.handle import Session
from perdure.session.handle.control import provision
from perdure.session.handle.family import awaited_by
from perdure.session.operation import Operation
from perdure.waiting import Work, block, wait


class Agent:
    """`model` is a provider string, a Pydantic AI model, or a callable from request to reply.

    A session switches to one of `models` with `set_model`. Workers find an agent by `name`.
    """

    def __init__(
        self,
        model: Any,
        *,
        tools: Iterable[Callable[..., Any]] = (),
        instructions: str | None = None,
        name: str | None = None,
        output: Any = None,
        output_retries: int = 2,
        models: Iterable[Any] = (),
        model_settings: Mapping[str, Any] | None = None,
        max_turns: int | None = 1000,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_seconds: float | None = None,
        max_attempts: int = 5,
        retry_delay: float = 0.5,
        max_parallel_tools: int = 8,
        max_result_chars: int = 100_000,
        compaction: Compaction | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        counts = {
            "max_attempts": max_attempts,
            "max_parallel_tools": max_parallel_tools,
            "max_result_chars": max_result_chars,
        }
        for option, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise InvalidValueError(f"{option} must be a whole number above 0, not {count!r}.")
        self.name, self.instructions = name, instructions
        self.output = None if output is None else Output(output)
        self.tools = by_name(tools, reserved=[TOOL_NAME] if self.output else [])
        self.compaction, self.hooks = compaction or Compaction(), hooks or Hooks()
        self.rules = Rules(
            tools=self.tools,
            limits=Limits(max_turns, max_tokens, max_cost, max_seconds).checked(),
            max_attempts=max_attempts,
            retry_delay=retry_delay,
            max_parallel_tools=max_parallel_tools,
            output_retries=output_retries if self.output else None,
        )
        self._given_models, self.model_settings = [model, *models], dict(model_settings or {})
        self._lanes = Lanes(max_result_chars)

    # Running

    def run(
        self, session: Session | None, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Result:
        """Work on a prompt until the run ends or has to wait. In a workflow, this is a step."""
        return block(self._step_or_work(session, prompt, options))

    def arun(
        self, session: Session | None, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Coroutine[Any, Any, Result]:
        # Not `async def`: in a workflow, the call itself fixes the step's place.
        return wait(self._step_or_work(session, prompt, options))

    def resume(self, session: Session, **options: Unpack[DriveOptions]) -> Result:
        """Go on with the lane's open operation. If there is none, return the last result."""
        return block(self._resume(session, options))

    async def aresume(self, session: Session, **options: Unpack[DriveOptions]) -> Result:
        return await wait(self._resume(session, options))

    def stream(self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]) -> Stream:
        """Start `run` in the background, and return its events as they happen."""
        return Stream(self._streamed(session, prompt, options))

    def astream(
        self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> AsyncStream:
        return AsyncStream(self._streamed(session, prompt, options))

    def submit(self, session: Session, prompt: Any, *, id: str | None = None) -> Result:
        """Leave a prompt for a worker that knows this agent. To an open run it is a follow-up."""
        return block(self._submit(session, prompt, id))

    async def asubmit(self, session: Session, prompt: Any, *, id: str | None = None) -> Result:
        return await wait(self._submit(session, prompt, id))

    def compact(self, session: Session, *, instructions: str | None = None) -> Result:
        """Summarise all but the end of the context. `instructions` guide the summary."""
        return block(self._compact(session, instructions))

    async def acompact(self, session: Session, *, instructions: str | None = None) -> Result:
        return await wait(self._compact(session, instructions))

    def navigate(
        self,
        session: Session,
        entry_id: str | None,
        *,
        summarise: bool = True,
        instructions: str | None = None,
        label: str | None = None,
    ) -> Result:
        """Move the lane to an entry, with a summary of the branch that it leaves behind."""
        return block(self._navigate(session, entry_id, summarise, instructions, label))

    async def anavigate(
        self,
        session: Session,
        entry_id: str | None,
        *,
        summarise: bool = True,
        instructions: str | None = None,
        label: str | None = None,
    ) -> Result:
        return await wait(self._navigate(session, entry_id, summarise, instructions, label))

    def as_tool(
        self, name: str | None = None, description: str | None = None, *, approval: Approval = False
    ) -> Tool[[str], str]:
        """This agent as another's tool. Each call has a linked session of its own."""
        return delegating_to(self, name or self.name or "agent", description, approval)

    # The same as `Work`, which sync and async callers share

    def work(
        self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Work[Result]:
        check_options(options, RunOptions, "run")
        id, instructions = options.get("id"), options.get("instructions")
        if prompt is None and id is not None:
            raise InvalidValueError(
                "An id names a prompt, so give the prompt too, or use `resume`."
            )
        intent = self._intent(options.get("for_workers", True), systemPromptOverride=instructions)
        if owner := options.get("owner"):
            intent["resumeData"] = {"run": owner.run}
        target = None if prompt is None else provision(prompt, id)
        if_busy, awaited = options.get("if_busy", "raise"), partial(awaited_by, session)
        request = Prompt(target, id is not None, if_busy, intent, awaited, owner)
        return (yield from self._lanes.operate(self, _checked(session), request.open, options))

    def resume_work(self, session: Session, **options: Unpack[DriveOptions]) -> Work[Result]:
        check_options(options, DriveOptions, "resume")
        if _checked(session).journal.read().position is None:
            raise NotFoundError(f"There is no session {session.id!r} to resume. Use `run`.")
        return (yield from self._lanes.operate(self, session, open_resume, options))

    def wind_up_work(
        self, session: Session, is_abandoned: Callable[[Operation], bool], deps: Any
    ) -> Work[Result]:
        """Carry out what an abandoned operation waited for, and end it before any model call."""
        open = partial(open_resume_if, is_abandoned)
        return self._lanes.operate(self, session, open, {"deps": deps, "limits": Limits(tokens=0)})

    def _step_or_work(
        self, session: Session | None, prompt: Any, options: RunOptions
    ) -> Work[Result]:
        if workflow := body.get():
            return workflow.run_agent(self, session, prompt, **options)
        return self.work(_checked(session), prompt, **options)

    def _resume(self, session: Session, options: DriveOptions) -> Work[Result]:
        return self.resume_work(_unrecorded("resume", session), **options)

    def _streamed(self, session: Session, prompt: Any, options: RunOptions) -> Start:
        check_options(options, RunOptions, "stream")
        session, also = _unrecorded("stream", session), options.get("on_event")

        def start(put: Callable[[Event], object]) -> Work[Result]:
            options["on_event"] = (lambda event: (put(event), also(event))) if also else put
            return self.work(session, prompt, **options)

        return start

    def _submit(self, session: Session, prompt: Any, id: str | None) -> Work[Result]:
        if not self.name:
            raise InvalidValueError("Workers find an agent by its name, so give it `name=`.")
        target, awaited = provision(prompt, id), partial(awaited_by, session)
        request = Prompt(target, id is not None, "queue", self._intent(True), awaited)
        return self._lanes.submit(self, _unrecorded("submit", session), request)

    def _compact(self, session: Session, instructions: str | None) -> Work[Result]:
        open = partial(open_compaction, self._intent(True, customInstructions=instructions))
        return self._lanes.operate(self, _unrecorded("compact", session), open, {})

    def _navigate(
        self,
        session: Session,
        target: str | None,
        summarise: bool,
        instructions: str | None,
        label: str | None,
    ) -> Work[Result]:
        intent = self._intent(
            True, summarize=summarise, customInstructions=instructions, label=label
        )
        open = partial(open_navigation, intent | {"targetId": target})
        return self._lanes.operate(self, _unrecorded("navigate", session), open, {})

    def _intent(self, for_workers: bool, **fields: Any) -> JsonObject:
        fields["resumeData"] = {"agent": self.name} if self.name and for_workers else None
        return {name: value for name, value in fields.items() if value is not None}

    # Models

    @cached_property
    def _models(self) -> list[Model]:
        """Made at first use, so that defining an agent needs no key and imports no provider."""
        return [Model(model) for model in self._given_models]

    def model_for(self, setting: JsonObject | None) -> Model:
        """What a session records can choose among the agent's models, and never adds to them."""
        models = self._models
        if setting and len(models) > 1:
            for model in models:
                if (model.provider, model.id) == (setting["provider"], setting["modelId"]):
                    return model
        return models[0]

    def check(self, outer: OuterLimits = None) -> None:
        """Find all that is wrong with the set-up, sub-agents' too, before anything is written."""
        limits = self.rules.limits.within(outer)
        for model in self._models:
            if limits.cost is not None and not model.is_priced:
                raise InvalidValueError(
                    f"No price is known for {model.provider}:{model.id}, so a limit on cost "
                    "cannot be kept. Limit its tokens instead."
                )
        for tool in self.tools.values():
            _ = tool.spec
            if tool.agent:
                tool.agent.check(limits)


def _checked(session: Session | None) -> Session:
    if not isinstance(session, Session):
        raise InvalidValueError(
            "Outside a workflow an agent needs a session, from `store.session(id)`, "
            f"not {session!r:.80}."
        )
    return session


def _unrecorded(method: str, session: Session) -> Session:
    if body.get():
        raise InvalidValueError(
            f"A workflow does not record `agent.{method}`, so each replay would do it again. "
            "Call it inside a step, or use `agent.run`."
        )
    return _checked(session)
