"""Drives one operation: commit what the planner writes, start what it asks for, and wait."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from perdure.agent.driving.asking import Asking, cancel_deferred
from perdure.agent.driving.calling import Calling
from perdure.agent.driving.scene import Scene
from perdure.agent.driving.vetting import vet
from perdure.agent.planning.actions import Action, Ask, BackOff, Fetch, Run, Vet
from perdure.agent.planning.opening import Opening
from perdure.agent.planning.planner import plan
from perdure.agent.result import Result, finished, reply_at
from perdure.errors import BusyError, PerdureError
from perdure.log import Lease, Record
from perdure.session.branch import SessionView
from perdure.session.events import event_of
from perdure.session.handle.family import poll_ms
from perdure.session.messages import Message
from perdure.session.writer import Writer
from perdure.waiting import Wait, Work, pause

T = TypeVar("T")


class Driver:
    """Lives only while its process holds the lane's lease."""

    def __init__(self, scene: Scene, lease: Lease) -> None:
        self._scene, self._session, self._lease = scene, scene.session, lease
        self._rules, self._calling = scene.agent.rules, Calling(scene)
        self._seen = 0  # the last line that the planner knew of

    def drive(self, open: Callable[[Writer], Opening]) -> Work[Result | None]:
        """None means that it closed an earlier operation, and that the prompt is still to run."""
        scene, calling = self._scene, self._calling
        stop_watching = self._session.journal.watch(self._notice)
        try:
            actions = self._commit(partial(self._begin, open))
            if not isinstance(actions, list):
                return self._finished(actions)
            while scene.lane.operations:
                if actions or calling.jobs or calling.failure:
                    yield from self._carry_out(actions)
                elif waiting := self._waiting():
                    return waiting
                actions = self._commit(self._go_on)
            return None if scene.known.closing else self._finished(scene.lane.last_finish or {})
        except BaseException as error:
            self._let_go(error)
            raise
        finally:
            stop_watching()

    def _begin(self, open: Callable[[Writer], Opening], writer: Writer) -> list[Action] | Record:
        opening = open(writer)
        self._scene.known.closing = opening == "close"
        return self._decide(writer) if isinstance(opening, str) else opening

    def _go_on(self, writer: Writer) -> list[Action]:
        """A commit that writes nothing tests no lease, and would take another's end for ours."""
        operations = writer.lane.operations
        if not operations or operations[-1].id != self._scene.lane.operations[-1].id:
            raise BusyError(f"Another process has taken over session {self._session.id!r}.")
        return self._decide(writer)

    def _decide(self, writer: Writer) -> list[Action]:
        for settle in self._scene.outcomes:
            settle(writer)
        return plan(writer, self._rules, self._scene.known)

    def _commit(self, decide: Callable[[Writer], T]) -> T:
        scene = self._scene
        if scene.outer_limits:
            self._rules = replace(self._rules, limits=scene.limits())
        writer, decided = self._session.commit(lambda w: (w, decide(w)), self._lease)
        scene.outcomes, scene.lane, self._seen = [], writer.lane, writer.draft.seq
        lines = writer.draft.records
        scene.transcript.absorb(lines)
        if scene.listener:
            for line in lines:
                scene.listener.tell(event_of(line))
        return decided

    def _carry_out(self, actions: list[Action]) -> Work[None]:
        scene, calling, timeout = self._scene, self._calling, None
        is_alone = len(actions) == 1 and not calling.jobs
        for action in actions:
            if isinstance(action, Run):
                calling.start(action, is_alone=is_alone)
            elif isinstance(action, Ask) or (isinstance(action, Fetch) and not action.cancel):
                yield from Asking(scene, action).carry_out()
            elif isinstance(action, Fetch):
                yield from cancel_deferred(scene, action.handle)
            elif isinstance(action, Vet):
                verdict = yield from vet(scene, call := action.call)
                scene.known.verdicts[call.index, call.decision is not None] = verdict
                timeout = 0.0
            elif isinstance(action, BackOff):
                seconds = min(action.seconds, scene.seconds_left() or action.seconds)
                yield from pause(seconds, scene.abort)
                scene.known.waited_for = action.after
            else:
                calling.interrupt()
                timeout = 0.1
        if calling.jobs:
            yield Wait(list(calling.jobs.values()), timeout, None if timeout else scene.abort)
            yield from calling.collect()
        elif calling.failure:
            raise calling.failure

    def _notice(self, view: SessionView) -> None:
        lane = view.fold.lanes.get(self._session.lane_name)
        if lane and lane.operations and lane.operations[-1].aborting:
            self._scene.abort.ring()

    def _let_go(self, error: BaseException) -> None:
        """Ctrl-C is no crash: keep what has finished, and do not count the rest as a try."""
        scene, cut_off = self._scene, list(self._calling.jobs)
        untouched = self._calling.let_go(error)
        if (cut_off or scene.is_asking or scene.outcomes) and not isinstance(error, GeneratorExit):
            with suppress(PerdureError):
                self._session.commit(partial(self._pause, cut_off, untouched), self._lease)

    def _pause(self, cut_off: list[int], untouched: list[int], writer: Writer) -> None:
        scene, operation = self._scene, writer.lane.operation
        # Ctrl-C may have struck just after these outcomes were committed.
        if operation and (operation.step, writer.lane.leaf) == (
            scene.operation.step,
            scene.lane.leaf,
        ):
            for settle in scene.outcomes:
                settle(writer)
            writer.note("paused", step=scene.is_asking, toolIndexes=cut_off, untouched=untouched)

    def _waiting(self) -> Result | None:
        """None if a decision or an abort has come since the planner found nothing to do."""
        session, operation = self._session, self._scene.operation
        pending = session.pending()
        if self._child_was_woken() or (not pending and session.journal.read().seq > self._seen):
            return None
        return Result(
            status="waiting",
            session_id=session.id,
            operation_id=operation.id,
            message=self._reply(operation.answer_id),
            pending=pending,
            error=operation.outage.message if operation.outage else None,
            poll_ms=poll_ms(session, operation),
            turns=operation.turns,
            usage=session.spent(),
        )

    def _child_was_woken(self) -> bool:
        """A sub-agent's call may have been decided just before we recorded that it waits."""
        visited = self._scene.known.visited
        for call in self._scene.operation.open_calls():
            if call.child_waits and call.child_id and call.index in visited:
                state = self._session.linked(call.child_id).in_flight()
                if state is None or state.status == "interrupted":
                    visited.discard(call.index)
                    return True
        return False

    def _finished(self, finish: Record) -> Result:
        view, output = self._session.journal.view, self._scene.agent.output
        return finished(view, finish, self._reply(finish.get("answerId")), output)

    def _reply(self, id: str | None) -> Message | None:
        if (last := self._scene.last_reply) and last["id"] == id:
            return Message(last["message"])
        return reply_at(self._session.journal.view, id)
