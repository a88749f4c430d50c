"""What the parts of one driver share. It refers to none of them, so all are freed at its end."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from perdure.agent.driving import strays
from perdure.agent.driving.transcript import Transcript
from perdure.agent.options import DriveOptions, Limits
from perdure.agent.planning.actions import Known
from perdure.agent.tools import Tool
from perdure.agent.tracing import Span
from perdure.effects.current import Current
from perdure.effects.policy import effect
from perdure.ids import now_ms
from perdure.plain import JsonObject
from perdure.session.calls import Call
from perdure.session.events import Event
from perdure.session.fold import Lane
from perdure.session.handle import Session
from perdure.session.operation import Operation
from perdure.session.writer import Writer
from perdure.waiting import Bell, Wait, Work, is_async

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

# Writes an outcome into the next commit.
Settle: TypeAlias = Callable[[Writer], object]


class Listener:
    """One that raises hears no more. Its error waits, or it would cut an intent from its work."""

    def __init__(self, on_event: Callable[[Event], object]) -> None:
        self._on_event = on_event
        self.error: Exception | None = None

    def tell(self, event: Event) -> None:
        if self.error is None:
            try:
                self._on_event(event)
            except Exception as error:
                self.error = error


class Scene:
    lane: Lane  # as of the last commit

    def __init__(
        self,
        agent: "Agent",
        session: Session,
        options: DriveOptions,
        transcript: Transcript,
        listener: Listener | None,
        span: Span | None,
    ) -> None:
        self.agent, self.session, self.transcript = agent, session, transcript
        self.listener, self.span = listener, span
        self.deps, self.guard = options.get("deps"), options.get("guard")
        self.settings = agent.model_settings | dict(options.get("model_settings") or {})
        self.outer_limits = options.get("limits")
        self.known = Known(partial(_is_too_long, agent, transcript), strays.exists)
        self.outcomes: list[Settle] = []
        self.is_asking = False  # a request has an attempt in the log, and no outcome yet
        self.last_reply: JsonObject | None = None  # its entry, so that a result need not read it
        self.abort = Bell()

    @property
    def operation(self) -> Operation:
        return self.lane.operations[-1]

    def call(self, index: int) -> Call:
        batch = self.lane.operations[-1].batch
        assert batch
        return batch.calls[index]

    def active_tools(self) -> Mapping[str, Tool[..., Any]]:
        tools, names = self.agent.tools, self.lane.settings.get("activeToolNames")
        return tools if names is None else {name: tools[name] for name in tools if name in names}

    def limits(self) -> Limits:
        """As of now: a sub-agent's shrink as its siblings spend."""
        return self.agent.rules.limits.within(self.outer_limits)

    def seconds_left(self) -> float | None:
        if (limit := self.limits().seconds) is None:
            return None
        # A little more, so that the log's clock agrees that the time is up.
        return max(0, limit - self.operation.elapsed_ms(now_ms()) / 1000) + 0.002

    def current(self, name: str, key: str = "", attempt: int = 1) -> Current:
        return Current(
            key=key, name=name, attempt=attempt, session_id=self.session.id, deps=self.deps
        )

    def consult(
        self, current: Current, hook: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Work[Any]:
        """Call a hook or a predicate. It sees `current()` too, so that it can use `deps`."""
        job = effect(partial(hook, *args, **kwargs), current, awaits=is_async(hook), inline=True)
        yield Wait((job,))
        return job.result()


def _is_too_long(agent: "Agent", transcript: Transcript, writer: Writer) -> bool:
    threshold = agent.compaction.threshold
    if threshold is None:
        window = agent.model_for(writer.lane.settings.get("model")).context_window
        if window is None:
            return False
        threshold = window * 4 // 5
    lines = [line for line in writer.draft.records if line["kind"] == "entry"]
    if any(line["type"] in ("compaction", "context_edit") for line in lines):
        return False  # it is measured again at the next turn
    transcript.sync(writer.draft.view)
    landing = [line["message"] for line in lines if line["type"] == "message"]
    if not transcript.replies and all(each["role"] != "assistant" for each in landing):
        return False  # there is nothing to summarise
    return transcript.tokens(landing) > threshold
