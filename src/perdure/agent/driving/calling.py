"""The driver's work on tool calls: starting them, and taking in what they return."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from perdure.agent.driving import strays
from perdure.agent.driving.delegating import GONE, Delegation, report
from perdure.agent.driving.scene import Scene, Settle
from perdure.agent.driving.vetting import reviewed
from perdure.agent.entries import key_of, returned, told, told_unknown, write_result
from perdure.agent.models import describe
from perdure.agent.planning.actions import Run
from perdure.agent.tools import Tool
from perdure.agent.tracing import Span
from perdure.effects.policy import Unrecovered, effect, may_have_happened, recovered
from perdure.effects.witness import witnessed
from perdure.plain import JsonObject
from perdure.session.calls import Call
from perdure.session.handle.family import outcomes_of
from perdure.session.totals import Usage
from perdure.session.writer import Writer
from perdure.waiting import Job, Work

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

_EXITS = (KeyboardInterrupt, SystemExit)  # unlike a sub-agent's other errors, they wait for nothing


class Calling:
    """Each of its collections is by the call's index in its reply."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._tools = scene, scene.agent.tools
        self.jobs: dict[int, Job] = {}
        self.failure: BaseException | None = None  # a sub-agent's, to raise when no call is running
        self._runs: dict[int, Run] = {}
        self._spans: dict[int, Span] = {}
        self._interrupted: set[int] = set()

    def start(self, run: Run, *, is_alone: bool) -> None:
        scene, index = self._scene, run.index
        call = scene.call(index)
        job = self._delegation(run, call) if call.child_id else self._job(run, call, is_alone)
        if scene.span:
            if index not in self._spans:
                self._spans[index] = scene.span.tool(call.block["name"], call.block["id"])
            self._spans[index].enter(job.context)
        self.jobs[index], self._runs[index] = job, run
        scene.known.running.add(index)

    def _delegation(self, run: Run, call: Call) -> Job:
        scene, started = self._scene, call.started or {}
        scene.known.visited.add(call.index)
        delegation = Delegation(scene, self._agent_for(call), call)
        work = delegation.close if run.how == "close" else delegation.run
        current = scene.current(call.block["name"], key_of(started))
        job = effect(work, current, awaits=False, inline=False)
        job.nested = True
        return job

    def _agent_for(self, call: Call) -> "Agent":
        """A sub-agent that this agent lacks can only be closed, which any agent can do."""
        tool = self._tools.get(call.block["name"])
        return (tool and tool.agent) or self._scene.agent

    def _job(self, run: Run, call: Call, is_alone: bool) -> Job:
        scene, started, tool = self._scene, call.started or {}, self._tools[call.block["name"]]
        current = scene.current(tool.name, key_of(started), max(call.reruns, 0) + 1)
        if run.how == "rejoin":
            return Job(partial(strays.result, started["resultEntryId"]))
        if run.how == "recover":
            return Job(partial(recovered, tool.policy, current), nested=True, inline=is_alone)
        verdict = scene.known.verdicts.get((call.index, call.decision is not None))
        bound = (verdict and verdict.bound) or _bound(tool, started["effectiveArgs"])
        bound = witnessed(bound, tool.policy, current)
        return effect(bound, current, awaits=tool.awaits, inline=is_alone)

    def interrupt(self) -> None:
        """Sync tools cannot be stopped, so they are waited for and their real results kept."""
        for index, job in self.jobs.items():
            if child_id := self._scene.call(index).child_id:
                self._scene.session.linked(child_id).abort()  # each time: it may only now begin
            elif index not in self._interrupted:
                self._interrupted.add(index)
                job.cancel()

    def let_go(self, error: BaseException) -> list[int]:
        """Stop what can be stopped. Returns the calls that are sure never to have begun."""
        untouched = []
        for index, job in self.jobs.items():
            job.cancel()
            self._end_span(index, None, error)
            if not job.started:
                untouched += [index] if self._runs[index].is_first else []
            elif _will_have_outcome(job):
                strays.leave(_result_id(self._scene.call(index)), job)
        return untouched

    def collect(self) -> Work[None]:
        """Turn each finished job into an outcome for the next commit."""
        scene = self._scene
        for index, job in list(self.jobs.items()):
            if not job.done:
                continue
            call, how = scene.call(index), self._runs[index].how
            if job.error and call.child_id and not isinstance(job.error, _EXITS):
                self.failure = self.failure or job.error
                self._end_span(index, None, job.error)
                del self.jobs[index]  # the planner still takes it to be running
            elif how == "recover" and job.error is None and job.value is None:
                self._run_after_all(call, job)
            else:
                scene.outcomes += yield from self._outcomes(call, job)
                if how == "rejoin":
                    strays.forget(_result_id(call))
                del self.jobs[index]
                scene.known.running.discard(index)

    def _run_after_all(self, call: Call, asked: Job) -> None:
        """`recover` said that nothing happened."""
        if call.index in self._interrupted or self._scene.abort.rung:
            asked.error = Unrecovered("the call was aborted midway")
        else:
            self.start(Run(call.index, "run"), is_alone=asked.inline)

    def _outcomes(self, call: Call, job: Job) -> Work[list[Settle]]:
        outcomes: list[Settle] = []
        of_child: list[JsonObject] = []
        if not call.child_id:
            fields, known = _outcome(job, call.index in self._interrupted)
        elif (result := job.result()).status == "waiting":
            self._end_span(call.index, None, None)
            polls = result.poll_ms is not None
            return [lambda writer: writer.note("child", call, waits=True, polls=polls)]
        else:
            of_child = outcomes_of(self._scene.session.linked(result.session_id))
            fields = report(self._agent_for(call), call, result, of_child)
            known = result.error_code != GONE or call.is_resolved
            outcomes.append(partial(_charge, call, result.usage))
        if hook := self._scene.agent.hooks.after_tool:
            fields = yield from reviewed(self._scene, call, fields, hook)
        self._end_span(call.index, fields, job.error)
        if job.error and "key" in (call.started or {}):
            known = False  # a repeat's "nothing happened" does not speak for the call before it
        return [*outcomes, lambda writer: write_result(writer, call, fields, known, of_child)]

    def _end_span(self, index: int, fields: JsonObject | None, error: BaseException | None) -> None:
        if index in self._spans:
            self._spans.pop(index).end(fields, error)


def _bound(tool: Tool[..., Any], arguments: JsonObject) -> Callable[[], Any]:
    try:
        return tool.signature.bind(arguments)
    except Exception:  # the tool has changed: raised in the job, this becomes the call's result
        return lambda: tool.signature.bind(arguments)()


def _outcome(job: Job, was_interrupted: bool) -> tuple[JsonObject, bool]:
    """The fields of a tool's result, and whether it is known what happened."""
    error = job.error
    if error is None:
        try:
            return returned(job.value), True
        except Exception as unfit:
            why = describe(unfit, with_type=False)
            return told(f"The call ran, but its result could not be kept. {why}"), False
    if isinstance(error, Unrecovered):
        return told_unknown(describe(error, with_type=False)), False
    if isinstance(error, Exception):
        known = not may_have_happened(error)
        return told(describe(error, with_type=not known)), known
    if was_interrupted:
        return told_unknown("the call was aborted midway"), False
    raise error  # Ctrl-C or SystemExit, inside the tool


def _will_have_outcome(job: Job) -> bool:
    if job.nested:
        return False
    if job.done:
        return job.error is None or isinstance(job.error, Exception)
    return job.is_on_thread


def _result_id(call: Call) -> str:
    return str((call.started or {})["resultEntryId"])


def _charge(call: Call, usage: Usage, writer: Writer) -> None:
    writer.progress("usage", usage=usage.stored(), cause="tool", toolCallId=call.block["id"])
