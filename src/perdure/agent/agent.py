"""`Agent`: a model, its tools, and the ways to set them to work on a session."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from perdure.agent import opening
from perdure.agent.actions import Rules
from perdure.agent.driver import Driver
from perdure.agent.models import Model
from perdure.agent.opening import IfBusy, Opening, Prompt
from perdure.agent.options import Compaction, Hooks, Limits
from perdure.agent.output import TOOL_NAME, Output
from perdure.agent.result import Result, finished, reply_at
from perdure.agent.streaming import AsyncStream, Stream
from perdure.agent.tools import Approval, Tool
from perdure.agent.tracing import tracer
from perdure.agent.transcript import Transcript
from perdure.effects.body import body
from perdure.errors import BusyError, InvalidValueError, NotFoundError
from perdure.log import Lease
from perdure.plain import JsonObject
from perdure.session.events import Event
from perdure.session.handle import Session
from perdure.session.handle.base import lease_name
from perdure.session.handle.control import provision
from perdure.session.totals import Usage
from perdure.waiting import Work, block, pause, wait

WARM_TRANSCRIPTS = 16


class DriveOptions(TypedDict, total=False):
    """None of these is stored, so give them again on resume."""

    deps: Any  # reaches tools as `perdure.current().deps`
    model_settings: Mapping[str, Any] | None
    on_event: Callable[[Event], object] | None
    limits: Limits  # on top of the agent's own
    guard: Callable[[Usage], object] | None  # may raise before a model call; the run stays open


class RunOptions(DriveOptions, total=False):
    id: str | None  # the prompt's: sent again, it resumes its run or returns the result
    instructions: str | None  # in place of the agent's, and recorded for resume
    if_busy: IfBusy
    for_workers: bool  # False keeps workers from resuming a named agent's run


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
        self.tools = _by_name(tools, reserved=[TOOL_NAME] if self.output else [])
        self.compaction, self.hooks = compaction or Compaction(), hooks or Hooks()
        self.rules = Rules(
            tools=self.tools,
            limits=Limits(max_turns, max_tokens, max_cost, max_seconds).checked(),
            max_attempts=max_attempts,
            retry_delay=retry_delay,
            max_parallel_tools=max_parallel_tools,
            output_retries=output_retries if self.output else None,
        )
        self._given_models, self._settings = [model, *models], dict(model_settings or {})
        self._max_result_chars = max_result_chars
        self._transcripts: dict[object, Transcript] = {}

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
        return block(self.resume_work(session, **options))

    async def aresume(self, session: Session, **options: Unpack[DriveOptions]) -> Result:
        return await wait(self.resume_work(session, **options))

    def stream(self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]) -> Stream:
        """Start `run` in the background, and return its events as they happen."""
        return Stream(partial(self._streamed, session, prompt, options))

    def astream(
        self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> AsyncStream:
        return AsyncStream(partial(self._streamed, session, prompt, options))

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

        def delegate(prompt: str) -> str:
            raise InvalidValueError("A sub-agent runs only as an agent's tool. Use its `run`.")

        name = name or self.name or "agent"
        description = (
            description or f"Hand a task to {name}, who sees only the prompt that you give."
        )
        return Tool(
            delegate,
            name=name,
            description=description,
            replay="safe",
            approval=approval,
            agent=self,
        )

    # The same as `Work`, which sync and async callers share

    def work(
        self, session: Session, prompt: Any = None, **options: Unpack[RunOptions]
    ) -> Work[Result]:
        if unknown := options.keys() - RunOptions.__annotations__:
            raise TypeError(f"run() got an unexpected keyword argument {min(unknown)!r}")
        id, if_busy = options.get("id"), options.get("if_busy", "raise")
        if if_busy not in ("raise", *opening.QUEUES):
            raise InvalidValueError(
                f'if_busy must be "raise", "queue" or "steer", not {if_busy!r}.'
            )
        if prompt is None and id is not None:
            raise InvalidValueError(
                "An id names a prompt, so give the prompt too, or use `resume`."
            )
        intent = self._intent(
            options.get("for_workers", True), systemPromptOverride=options.get("instructions")
        )
        target = None if prompt is None else provision(prompt, id)
        return self._operate(session, Prompt(target, id is not None, if_busy, intent).open, options)

    def resume_work(self, session: Session, **options: Unpack[DriveOptions]) -> Work[Result]:
        if unknown := options.keys() - DriveOptions.__annotations__:
            raise TypeError(f"resume() got an unexpected keyword argument {min(unknown)!r}")
        if _checked(session).journal.read().position is None:
            raise NotFoundError(f"There is no session {session.id!r} to resume. Use `run`.")
        return (yield from self._operate(session, opening.open_resume, options))

    def _step_or_work(
        self, session: Session | None, prompt: Any, options: RunOptions
    ) -> Work[Result]:
        if workflow := body.get():
            return workflow.run_agent(self, session, prompt, **options)
        return self.work(_checked(session), prompt, **options)

    def _streamed(
        self,
        session: Session,
        prompt: Any,
        options: RunOptions,
        on_event: Callable[[Event], object],
    ) -> Work[Result]:
        options["on_event"] = on_event
        return self._step_or_work(session, prompt, options)

    def _submit(self, session: Session, prompt: Any, id: str | None) -> Work[Result]:
        if not self.name:
            raise InvalidValueError("Workers find an agent by its name, so give it `name=`.")
        request = Prompt(provision(prompt, id), id is not None, "queue", self._intent(True))
        while (answer := _checked(session).commit(request.submit)) == "again":
            # An abort or a compaction is open and takes no messages, so see it to its end.
            with suppress(BusyError):
                yield from self.resume_work(session)
            yield from pause(0.01)
        return self._answer(session, answer)

    def _compact(self, session: Session, instructions: str | None) -> Work[Result]:
        intent = self._intent(True, customInstructions=instructions)
        return self._operate(session, partial(opening.open_compaction, intent), {})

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
        return self._operate(
            session, partial(opening.open_navigation, intent | {"targetId": target}), {}
        )

    def _intent(self, for_workers: bool, **fields: Any) -> JsonObject:
        fields["resumeData"] = {"agent": self.name} if self.name and for_workers else None
        return {name: value for name, value in fields.items() if value is not None}

    def _operate(
        self, session: Session, open: Callable[..., Opening], options: DriveOptions
    ) -> Work[Result]:
        rules, stream = self._rules_within(options.get("limits")), _checked(session).journal.stream
        while True:
            if lease := stream.lease(lease_name(session.lane_name)):
                with lease:
                    return (
                        yield from self._drive(
                            session, lease, partial(open, may_drive=True), rules, options
                        )
                    )
            answer = session.commit(partial(open, may_drive=False))
            if answer != "again":
                return self._answer(session, answer)
            yield from pause(0.005)  # the holder is just starting or ending its run

    def _drive(
        self,
        session: Session,
        lease: Lease,
        open: Callable[..., Opening],
        rules: Rules,
        options: DriveOptions,
    ) -> Work[Result]:
        traces = tracer()
        span = traces.run(self.name, session.id) if traces else None
        transcript = self._transcripts.pop(_place(session), None) or Transcript(
            session.lane_name, session.projectors, self._max_result_chars
        )
        result, error = None, None
        try:
            while result is None:
                driver = Driver(
                    self,
                    session,
                    lease,
                    transcript,
                    rules=rules,
                    deps=options.get("deps"),
                    settings=self._settings | dict(options.get("model_settings") or {}),
                    guard=options.get("guard"),
                    on_event=options.get("on_event"),
                    span=span,
                )
                result = yield from driver.drive(open)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if span:
                span.end({"isError": result is not None and result.status == "failed"}, error)
        self._transcripts[_place(session)] = transcript  # so that a chat's next run reads nothing
        for stale in list(self._transcripts)[:-WARM_TRANSCRIPTS]:
            self._transcripts.pop(stale, None)
        return result

    def _answer(self, session: Session, answer: Opening) -> Result:
        view = session.journal.view
        if isinstance(answer, str):
            return Result(status="queued", session_id=session.id)
        return finished(view, answer, reply_at(view, answer.get("answerId")), self.output)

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

    def _rules_within(self, outer: Limits | None) -> Rules:
        """Also finds all that is wrong with the set-up, before anything is written."""
        rules = replace(self.rules, limits=self.rules.limits.within(outer)) if outer else self.rules
        for model in self._models:
            if rules.limits.cost is not None and not model.is_priced:
                raise InvalidValueError(
                    f"No price is known for {model.provider}:{model.id}, so a limit on cost "
                    "cannot be kept. Limit its tokens instead."
                )
        for tool in self.tools.values():
            _ = tool.spec
        return rules


def _by_name(tools: Iterable[Callable[..., Any]], reserved: list[str]) -> dict[str, Tool[..., Any]]:
    named: dict[str, Tool[..., Any]] = {}
    for each in tools:
        tool = each if isinstance(each, Tool) else Tool(each)
        if tool.name in named or tool.name in reserved:
            raise InvalidValueError(
                f"The name {tool.name!r} is taken. Give one tool another `name=`."
            )
        named[tool.name] = tool
    return named


def _checked(session: Session | None) -> Session:
    if not isinstance(session, Session):
        raise InvalidValueError(
            "Outside a workflow an agent needs a session, from `store.session(id)`, "
            f"not {session!r:.80}."
        )
    return session


def _place(session: Session) -> object:
    at = session.journal.read().position
    return at and at.generation, session.lane_name, tuple(session.projectors.items())
