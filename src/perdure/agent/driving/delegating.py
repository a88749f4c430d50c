"""A call of a sub-agent: a run in a linked session, on what is left of its parent's limits."""

from typing import TYPE_CHECKING

from perdure.agent.driving.scene import Scene
from perdure.agent.entries import told, told_unknown
from perdure.agent.models import describe
from perdure.agent.options import Limits
from perdure.agent.result import Result, finished, reply_at
from perdure.errors import BusyError
from perdure.ids import now_ms
from perdure.log import Record
from perdure.plain import JsonObject, encode
from perdure.session import keys
from perdure.session.calls import Call
from perdure.session.handle.family import operation_of
from perdure.session.totals import Usage
from perdure.session.writer import Writer
from perdure.waiting import Work, pause

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

BUSY_SECONDS = 0.05  # while another driver has it, perhaps one that is letting go
GONE = "session_gone"
_IN_DOUBT = "One of its calls may or may not have taken effect. Find out before you try it again."


class Delegation:
    def __init__(self, scene: Scene, agent: "Agent", call: Call) -> None:
        started = call.started or {}
        parent, header = scene.session, scene.session.journal.view.header
        inherited = {name: header[name] for name in ("cwd", "metadata") if name in header}
        caller = {"sessionId": parent.id, "lane": parent.lane_name}
        self.child = parent.linked(started["childSessionId"], header=inherited | {"caller": caller})
        self._scene, self._agent, self._started = scene, agent, started
        self._operation, self._has_begun = scene.operation, call.child_began

    def run(self) -> Work[Result]:
        scene = self._scene
        if self._has_begun and not self.child.info().exists:
            return self._absent()
        while True:
            result = yield from self._agent.work(
                self.child,
                self._started["effectiveArgs"].get("prompt"),
                id=self._started["resultEntryId"],
                if_busy="queue",
                deps=scene.deps,
                limits=self._limits,
                guard=self._guard,
                for_workers=False,
            )
            if result.status != "queued":
                return result
            yield from pause(BUSY_SECONDS)

    def close(self) -> Work[Result]:
        if not self.child.info().exists:
            return self._absent()
        while not self._finish() and operation_of(self.child):
            self.child.abort()
            try:
                yield from self._agent.resume_work(self.child, deps=self._scene.deps)
            except BusyError:
                yield from pause(BUSY_SECONDS)
        view, finish = self.child.journal.view, self._finish()
        if finish is None:
            return self._absent()
        return finished(view, finish, reply_at(view, finish.get("answerId")), self._agent.output)

    def _finish(self) -> Record | None:
        """Of this call's own run: someone may have gone on with its session since."""
        view = self.child.journal.read()
        carrier = view.find(keys.PROVISIONED + self._started["resultEntryId"])
        taker = keys.taker_of(carrier) if carrier else None
        return view.find(keys.FINISHED + taker) if taker else None

    def _absent(self) -> Result:
        """One that had begun may have had effects, which a fresh start could repeat."""
        code = GONE if self._has_begun else None
        return Result(status="aborted", session_id=self.child.id, error_code=code)

    def _limits(self) -> Limits:
        """Its turns are its own. All else counts against the parent, as its siblings' work does."""
        limits, now = self._scene.limits(), now_ms()
        spent = Usage() if limits.tokens is None and limits.cost is None else self._by_others()
        own = self.child.journal.view.fold.lanes["main"].operation
        before_ms = self._operation.elapsed_ms(now) - (own.elapsed_ms(now) if own else 0)
        return limits.less(spent, max(0, before_ms) / 1000)

    def _guard(self, spent: Usage) -> None:
        """Before each of its requests, and so after its session is made and before any effect."""
        if not self._has_begun:
            self._scene.session.commit(self._note_beginning)
            self._has_begun = True
        if self._scene.guard:
            self._scene.guard(self._by_others() + spent)

    def _note_beginning(self, writer: Writer) -> None:
        for call in writer.operation.open_calls() if writer.lane.operations else ():
            if call.child_id == self.child.id and not call.child_began:
                writer.note("child", call, waits=False)

    def _by_others(self) -> Usage:
        return self._scene.session.spent(without=self.child.id)


def report(agent: "Agent", call: Call, result: Result, outcomes: list[JsonObject]) -> JsonObject:
    """A sub-agent's result, as the fields of its call's."""
    details = {"details": {"sessionId": result.session_id}}
    if call.decision and call.is_resolved:
        return told(call.decision["result"], is_error=False) | details
    if result.error_code == GONE:
        return told_unknown("the sub-agent's session is gone")
    if result.status != "completed":
        doubt = "" if all(each["known"] for each in outcomes) else _IN_DOUBT
        words = (f"The sub-agent {result.status}.", result.error, doubt)
        return told(" ".join(filter(None, words))) | details
    text, output = result.text, agent.output
    if output and result.message and (values := output.values(result.message.__plain__())):
        try:  # the model reads it as text, so it need not be able to come back as its type
            text = encode(output.codec.dumped(values[-1], "output")).decode()
        except Exception as error:
            return told(f"The sub-agent's output cannot be shown. {describe(error)}") | details
    return told(text, is_error=False) | details
