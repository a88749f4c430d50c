"""Takes a lane and drives it, or else leaves the request with whoever holds it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from perdure.agent.driving.driver import Driver
from perdure.agent.driving.scene import Listener, Scene
from perdure.agent.driving.transcript import Transcript
from perdure.agent.options import DriveOptions
from perdure.agent.planning.opening import Opening, Prompt, open_resume
from perdure.agent.result import Result, finished, reply_at
from perdure.agent.tracing import tracer
from perdure.errors import BusyError
from perdure.log import Lease, holding
from perdure.session.handle import Session
from perdure.session.handle.base import lease_name
from perdure.session.writer import Writer
from perdure.waiting import Work, pause

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

WARM_TRANSCRIPTS = 16


class Lanes:
    """An agent's way to the lanes that it works on."""

    def __init__(self, max_result_chars: int) -> None:
        self._max_result_chars = max_result_chars
        self._warm: dict[object, Transcript] = {}  # so that a chat's next run reads nothing

    def operate(
        self, agent: "Agent", session: Session, open: Callable[..., Opening], options: DriveOptions
    ) -> Work[Result]:
        agent.check(options.get("limits"))

        def attempt(lease: Lease | None) -> Work[Result | None]:
            opening = partial(open, may_drive=lease is not None)
            if lease:
                return (yield from self._drive(agent, session, lease, opening, options))
            answer = session.commit(opening)
            return None if answer == "again" else _result(agent, session, answer)

        name = lease_name(session.lane_name)
        while not (result := (yield from holding(session.journal, name, attempt))):
            yield from pause(0.005)  # the holder is just starting or ending its run
        return result

    def submit(self, agent: "Agent", session: Session, prompt: Prompt) -> Work[Result]:
        while (answer := session.commit(prompt.submit)) == "again":
            # An abort or a compaction is open and takes no messages, so see it to its end.
            with suppress(BusyError):
                yield from self.operate(agent, session, open_resume, {})
            yield from pause(0.01)
        return _result(agent, session, answer)

    def _drive(
        self,
        agent: "Agent",
        session: Session,
        lease: Lease,
        open: Callable[[Writer], Opening],
        options: DriveOptions,
    ) -> Work[Result]:
        traces, on_event = tracer(), options.get("on_event")
        span = traces.run(agent.name, session.id) if traces else None
        listener = Listener(on_event) if on_event else None
        transcript, result = self._take_transcript(session), None
        try:
            while result is None:
                scene = Scene(agent, session, options, transcript, listener, span)
                result = yield from Driver(scene, lease).drive(open)
        except BaseException as error:
            if span:
                span.end(None, error)
            raise
        if span:
            span.end({"isError": result.status == "failed"})
        self._keep_transcript(session, transcript)
        if listener and listener.error:
            raise listener.error
        return result

    def _take_transcript(self, session: Session) -> Transcript:
        warm = self._warm.pop(_place(session), None)
        return warm or Transcript(session.lane_name, session.projectors, self._max_result_chars)

    def _keep_transcript(self, session: Session, transcript: Transcript) -> None:
        self._warm[_place(session)] = transcript
        for stale in list(self._warm)[:-WARM_TRANSCRIPTS]:
            self._warm.pop(stale, None)


def _result(agent: "Agent", session: Session, answer: Opening) -> Result:
    if isinstance(answer, str):
        return Result(status="queued", session_id=session.id)
    view = session.journal.view
    return finished(view, answer, reply_at(view, answer.get("answerId")), agent.output)


def _place(session: Session) -> object:
    at = session.journal.read().position
    return at and at.generation, session.lane_name, tuple(session.projectors.items())
