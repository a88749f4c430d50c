"""Drives one operation: commit what the planner writes, start what it asks for, and wait."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from perdure.agent.actions import Action, Ask, BackOff, Fetch, Interrupt, Known, Rules, Run, Vet
from perdure.agent.asking import Asking, cancel_deferred
from perdure.agent.calling import Calling, Settle
from perdure.agent.models import Model
from perdure.agent.opening import Opening
from perdure.agent.planner import plan
from perdure.agent.result import Result, finished, reply_at
from perdure.agent.tools import Tool
from perdure.agent.tracing import Span
from perdure.agent.transcript import Transcript
from perdure.errors import PerdureError
from perdure.ids import now_ms
from perdure.log import Lease, Record
from perdure.plain import JsonObject
from perdure.session.branch import SessionView
from perdure.session.events import Event, event_of
from perdure.session.fold import Lane
from perdure.session.handle import Session
from perdure.session.messages import Message
from perdure.session.operation import Call, Operation
from perdure.session.totals import Usage
from perdure.session.writer import Writer
from perdure.waiting import Bell, Wait, Work, pause

if TYPE_CHECKING:
    from perdure.agent.agent import Agent


class Driver:
    """Lives only while its process holds the lane's lease."""

    lane: Lane  # as of the last commit

    def __init__(
        self,
        agent: "Agent",
        session: Session,
        lease: Lease,
        transcript: Transcript,
        *,
        rules: Rules,
        deps: Any,
        settings: JsonObject,
        guard: Callable[[Usage], object] | None,
        on_event: Callable[[Event], object] | None,
        span: Span | None,
    ) -> None:
        self.agent, self.session, self.rules, self.deps = agent, session, rules, deps
        self.settings, self.guard, self.on_event, self.span = settings, guard, on_event, span
        self.known = Known(self._is_too_long)
        self.calling = Calling(self)
        self.outcomes: list[Settle] = []
        self._lease, self._transcript = lease, transcript
        self._asking: Asking | None = None
        self._last_reply: Record | None = None
        self._abort = Bell()

    @property
    def operation(self) -> Operation:
        return self.lane.operations[-1]

    def call(self, index: int) -> Call:
        batch = self.operation.batch
        assert batch
        return batch.calls[index]

    def model(self) -> Model:
        return self.agent.model_for(self.lane.settings.get("model"))

    def active_tools(self) -> Mapping[str, Tool[..., Any]]:
        tools, names = self.agent.tools, self.lane.settings.get("activeToolNames")
        return tools if names is None else {name: tools[name] for name in tools if name in names}

    def transcript(self) -> Transcript:
        self._transcript.sync(self.session.journal.view)
        return self._transcript

    def drive(self, open: Callable[[Writer], Opening]) -> Work[Result | None]:
        """None means that it closed an earlier operation, and that the prompt is still to run."""

        def begin(writer: Writer) -> tuple[Opening, Writer, list[Action]]:
            opening = open(writer)
            self.known.closing = opening == "close"
            return opening, *(self._decide(writer) if isinstance(opening, str) else (writer, []))

        stop_watching = self.session.journal.watch(self._notice)
        try:
            opening, writer, actions = self.session.commit(begin, self._lease)
            if not isinstance(opening, str):
                return self._finished(opening)
            while True:
                self._committed(writer)
                if not (actions or self._asking or self.calling.jobs or self._child_was_woken()):
                    return None if self.known.closing else self._result()
                yield from self._carry_out(actions)
                writer, actions = self.session.commit(self._decide, self._lease)
        except BaseException as error:
            self._let_go(error)
            raise
        finally:
            stop_watching()

    def _decide(self, writer: Writer) -> tuple[Writer, list[Action]]:
        for settle in self.outcomes:
            settle(writer)
        return writer, plan(writer, self.rules, self.known)

    def _committed(self, writer: Writer) -> None:
        self.outcomes, self.lane = [], writer.lane
        lines = writer.draft.records
        self._transcript.absorb(lines)
        for line in lines:
            if line.get("type") == "message" and line["message"]["role"] == "assistant":
                self._last_reply = line
            if self.on_event:
                self.on_event(event_of(line))

    def _carry_out(self, actions: list[Action]) -> Work[None]:
        known, calling, timeout = self.known, self.calling, None
        is_alone = len(actions) == 1 and not calling.jobs
        for action in actions:
            match action:
                case Run():
                    calling.start(action, self.call(action.index), is_alone=is_alone)
                case Fetch(cancel=True):
                    yield from cancel_deferred(self.model(), action.handle)
                    known.cancelled_deferred = True
                case Ask() | Fetch():
                    self._asking, known.asking = Asking(self, action), True
                    yield from self._asking.start()
                case Vet():
                    yield from calling.vet(action.call)
                    timeout = 0.0
                case BackOff():
                    yield from pause(
                        min(action.seconds, self._seconds_left() or action.seconds), self._abort
                    )
                    known.waited_for = action.after
                case Interrupt():
                    calling.interrupt()
                    timeout = 0.1
        if self._asking:
            yield from self._await_model(self._asking)
        elif calling.jobs:
            yield Wait(list(calling.jobs.values()), timeout, None if timeout else self._abort)
            yield from calling.collect()

    def _await_model(self, asking: Asking) -> Work[None]:
        yield Wait((asking.job,), self._seconds_left(), self._abort)
        if asking.job.done:
            yield from asking.collect()
        else:
            asking.abandon("The run was aborted." if self._abort.rung else "The run's time is up.")
        self._asking, self.known.asking = None, False

    def _seconds_left(self) -> float | None:
        limit = self.rules.limits.seconds
        return (
            None
            if limit is None
            else max(0.001, limit - self.operation.elapsed_ms(now_ms()) / 1000)
        )

    def _notice(self, view: SessionView) -> None:
        lane = view.fold.lanes.get(self.session.lane_name)
        if lane and lane.operations and lane.operations[-1].aborting:
            self._abort.ring()

    def _is_too_long(self, writer: Writer) -> bool:
        threshold = self.agent.compaction.threshold
        if threshold is None:
            window = self.agent.model_for(writer.lane.settings.get("model")).context_window
            if window is None:
                return False
            threshold = window * 4 // 5
        lines = [line for line in writer.draft.records if line["kind"] == "entry"]
        if any(line["type"] in ("compaction", "context_edit") for line in lines):
            return False  # it is measured again at the next turn
        self._transcript.sync(writer.draft.view)
        landing = [line["message"] for line in lines if line["type"] == "message"]
        has_history = self._transcript.replies or any(
            each["role"] == "assistant" for each in landing
        )
        return bool(has_history) and self._transcript.tokens(landing) > threshold

    def _child_was_woken(self) -> bool:
        """A sub-agent's call may have been decided just before we recorded that it waits."""
        for call in self.operation.open_calls() if self.lane.operations else ():
            if call.child_waits and call.started:
                state = self.session.linked(call.started["childSessionId"]).in_flight()
                if state is None or state.status == "interrupted":
                    self.known.visited.discard(call.index)
                    return True
        return False

    def _let_go(self, error: BaseException) -> None:
        """Ctrl-C is no crash: keep what has finished, and do not count the rest as a try."""
        cut_off = list(self.calling.jobs)
        for index, job in self.calling.jobs.items():
            job.cancel()
            self.calling.end_span(index, None, error)
        if self._asking:
            self._asking.cancel(error)
        was_asking = self._asking is not None and not self.outcomes
        if (cut_off or was_asking or self.outcomes) and not isinstance(error, GeneratorExit):
            with suppress(PerdureError):
                self.session.commit(partial(self._pause, was_asking, cut_off), self._lease)

    def _pause(self, was_asking: bool, cut_off: list[int], writer: Writer) -> None:
        if writer.lane.operations and writer.operation.step == self.operation.step:
            # Ctrl-C may have struck just after these outcomes were committed.
            if writer.lane.leaf == self.lane.leaf:
                for settle in self.outcomes:
                    settle(writer)
                writer.note("paused", step=was_asking, toolIndexes=cut_off)

    def _result(self) -> Result:
        if not self.lane.operations:
            return self._finished(self.lane.last_finish or {})
        operation = self.operation
        return Result(
            status="waiting",
            session_id=self.session.id,
            operation_id=operation.id,
            message=self._reply(operation.answer_id),
            pending=self.session.pending(),
            turns=operation.turns,
            usage=operation.usage,
        )

    def _finished(self, finish: Record) -> Result:
        view = self.session.journal.view
        return finished(view, finish, self._reply(finish.get("answerId")), self.agent.output)

    def _reply(self, id: str | None) -> Message | None:
        if self._last_reply and self._last_reply["id"] == id:
            return Message(self._last_reply["message"])
        return reply_at(self.session.journal.view, id)
