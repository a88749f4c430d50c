"""The driver's work on model requests: replies, deferred replies and summaries."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from perdure.agent.driving.scene import Scene, Settle
from perdure.agent.driving.summaries import Summariser, cut_point, left_behind
from perdure.agent.driving.vetting import vet
from perdure.agent.entries import NO_USAGE, write_ending
from perdure.agent.model import Request
from perdure.agent.models import failure_of
from perdure.agent.planning.actions import Ask, Fetch
from perdure.agent.tracing import Span
from perdure.effects.body import body
from perdure.errors import InvalidValueError, ModelError
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.branch import SessionView
from perdure.session.calls import Call
from perdure.session.context import compaction_of, context
from perdure.session.events import Event
from perdure.session.messages import Message, calls_of, text_of
from perdure.session.writer import Writer
from perdure.waiting import Job, Wait, Work, call


class Asking:
    """One request, from its start to its outcome."""

    def __init__(self, scene: Scene, action: Ask | Fetch) -> None:
        self._scene, self._agent, self._action = scene, scene.agent, action
        self._model = self._agent.model_for(scene.lane.settings.get("model"))
        self._is_reply = isinstance(action, Fetch) or action.kind == "assistant"
        self._has_streamed = self._is_over = False
        self._usage = NO_USAGE  # of a reply that came, even if it is not kept
        self._span: Span | None = None

    @cached_property
    def _summariser(self) -> Summariser:
        custom = self._agent.compaction.summarise
        return Summariser(self._model, self._scene.settings, custom, self._reviewed)

    def carry_out(self) -> Work[None]:
        scene, job = self._scene, None
        scene.is_asking = is_timed = isinstance(self._action, Ask)
        try:
            if scene.guard:
                scene.guard(scene.operation.usage)
            if isinstance(self._action, Fetch) and self._model.check_handle:
                self._model.check_handle(self._action.handle)
            request = self._request() if self._is_reply else None
            if request and self._agent.hooks.before_model:
                request = yield from self._reviewed(request)
            job = self._job(request)
            yield Wait((job,), scene.seconds_left() if is_timed else None, scene.abort)
            if job.done:
                yield from self._collect(job)
            else:  # a model that is a plain function runs on, and its reply is dropped
                job.cancel()
                why = "The run was aborted." if scene.abort.rung else "The run's time is up."
                self._failed(ModelError(why, retry=True))
        except BaseException as error:
            if job:
                job.cancel()
            if scene.is_asking and self._usage is not NO_USAGE:
                scene.outcomes.append(partial(self._write_usage, self._usage, {}))
            self._end(None, error)
            raise

    def _job(self, request: Request | None) -> Job:
        scene = self._scene
        if request:
            job = Job(partial(self._model.fn, request), self._model.awaits)
        else:
            job = Job(self._summary, nested=True)
        job.context.run(body.set, None)
        if scene.span:
            self._span = scene.span.model(self._model.provider, self._model.id)
            self._span.enter(job.context)
        return job

    def _reviewed(self, request: Request) -> Work[Request]:
        if hook := self._agent.hooks.before_model:
            request = (yield from self._consult(hook, request)) or request
            if not isinstance(request, Request):
                raise InvalidValueError("before_model must return a Request or None.")
        return request

    def _consult(self, hook: Callable[..., Any], subject: Request | Message) -> Work[Any]:
        return self._scene.consult(self._scene.current(self._agent.name or "agent"), hook, subject)

    def _request(self) -> Request:
        scene, transcript = self._scene, self._scene.transcript
        transcript.sync(scene.session.journal.view)
        instructions = scene.operation.intent.get("systemPromptOverride", self._agent.instructions)
        if system := transcript.system_text():
            instructions = f"{instructions}\n\n{system}" if instructions else system
        specs = [tool.spec for tool in scene.active_tools().values()]
        return Request(
            messages=transcript.history(),
            tools=[*specs, self._agent.output.spec] if self._agent.output else specs,
            instructions=instructions,
            settings=scene.settings,
            thinking_level=scene.lane.settings.get("thinkingLevel"),
            on_delta=self._delta if scene.listener else None,
            deferred=self._action.handle if isinstance(self._action, Fetch) else None,
        )

    def _delta(self, kind: str, text: str) -> None:
        self._has_streamed = True
        if self._scene.listener and not self._is_over:
            self._scene.listener.tell(Event(f"{kind}_delta", text=text))

    def _summary(self) -> Work[JsonObject]:
        scene, lane, operation = self._scene, self._scene.lane, self._scene.operation
        view, projectors = scene.session.journal.view, scene.session.projectors
        summarise = partial(
            self._summariser.summarise, instructions=operation.intent.get("customInstructions")
        )
        if isinstance(self._action, Ask) and self._action.kind == "branch_summary":
            items = left_behind(
                view, operation.source_leaf, operation.intent.get("targetId"), projectors
            )
            text = (yield from summarise(items)) if items else ""
            return {
                "type": "branch_summary",
                "fromId": operation.source_leaf or "root",
                "summary": text,
            }
        items = context(view, lane.leaf, lane.leaf_by, projectors)
        cut = cut_point(items, self._agent.compaction.keep)
        if not cut:
            raise ModelError(
                "There is nothing to summarise: the context holds no more than the prompt."
            )
        text = yield from summarise(items[:cut])
        return compaction_of(items, text, items[cut].entry_id if cut < len(items) else None)

    def _collect(self, job: Job) -> Work[None]:
        if isinstance(job.error, Exception):
            self._failed(job.error)
        elif not self._is_reply and isinstance(self._action, Ask):
            self._settle(partial(self._write_summary, self._action, job.result()))
            self._end(None, None)
        else:
            try:
                reply = self._model.reply(job.result())
                self._usage = reply["usage"]
                if (hook := self._agent.hooks.after_model) and reply["stopReason"] != "deferred":
                    if (changed := (yield from self._consult(hook, Message(reply)))) is not None:
                        reply = self._model.reply(changed) | {"usage": self._usage}
            except ModelError as unusable:
                self._failed(unusable)
            else:
                yield from self._accept(reply)

    def _accept(self, reply: JsonObject) -> Work[None]:
        scene, known = self._scene, self._scene.known
        if scene.listener and not self._has_streamed and (text := text_of(reply["content"])):
            self._delta("text", text)
        self._end(reply, None)
        view, calls = scene.session.journal.view, calls_of(reply)
        if view.fold.has_decisions:
            _rename_decided(view, calls)
        known.verdicts.clear()
        known.visited.clear()
        known.fetched = reply["stopReason"] == "deferred"
        self._settle(partial(self._write_reply, reply))
        if reply["stopReason"] != "length":
            # Vetted now, so that the reply and the intents of its calls share one commit.
            for index, block in enumerate(calls):
                known.verdicts[index, False] = yield from vet(scene, Call(index, block))

    def _failed(self, error: Exception) -> None:
        self._end(None, error)
        self._scene.known.fetched = isinstance(self._action, Fetch)
        self._settle(partial(self._write_failure, failure_of(error)))

    def _settle(self, outcome: Settle) -> None:
        self._scene.outcomes.append(outcome)
        self._scene.is_asking = False

    def _end(self, reply: JsonObject | None, error: BaseException | None) -> None:
        if self._span and not self._is_over:
            self._span.end(reply, error)
        self._is_over = True

    def _write_usage(self, usage: JsonObject, more: JsonObject, writer: Writer) -> None:
        fields = {"usage": usage, "provider": self._model.provider, "model": self._model.id, **more}
        if isinstance(action := self._action, Ask):
            fields["cause"], fields["attempt"] = action.kind, action.attempt
            fields["entryId"] = action.result_id
        else:
            fields["cause"] = "deferred_fetch"
        writer.progress("usage", fields)

    def _write_reply(self, reply: JsonObject, writer: Writer) -> None:
        action, stop = self._action, reply["stopReason"]
        id = action.result_id if isinstance(action, Ask) else writer.new_id()
        source = {"provider": reply["provider"], "model": reply["model"], "entryId": id}
        self._write_usage(reply["usage"], source, writer)
        if isinstance(action, Fetch) and stop == "deferred":  # not ready yet
            return
        entry, output = {"type": "message", "id": id, "message": reply}, self._agent.output
        if output and not calls_of(reply) and output.values(reply):
            entry["output"] = "valid"
        writer.entry(entry)
        self._scene.last_reply = entry

    def _write_failure(self, failure: JsonObject, writer: Writer) -> None:
        action = self._action
        id = action.result_id if isinstance(action, Ask) else writer.new_id()
        usage = self._usage if self._is_reply else self._summariser.usage.stored()
        self._write_usage(usage, {"entryId": id, "stopReason": "error", "failure": failure}, writer)
        if isinstance(action, Fetch) and not failure.get("retry"):  # never a second request
            write_ending(writer, id, "error", failure["message"])

    def _write_summary(self, action: Ask, summary: JsonObject, writer: Writer) -> None:
        usage = self._summariser.usage.stored()
        self._write_usage(usage, {}, writer)
        if writer.operation.aborting:
            return
        if action.kind == "branch_summary":
            writer.move(writer.name, writer.operation.intent.get("targetId"))
        writer.entry({"id": action.result_id, **summary, "usage": usage})


def _rename_decided(view: SessionView, calls: list[JsonObject]) -> None:
    """Some models use one id in every turn, and an approval sent twice must not pass a new call."""
    for block in calls:
        if view.find(keys.DECIDED + block["id"]):
            block["id"] += f"_{view.seq}"


def cancel_deferred(scene: Scene, handle: JsonObject) -> Work[None]:
    """Only a courtesy to the provider, so a failure does not hold up the abort."""
    model = scene.agent.model_for(scene.lane.settings.get("model"))
    scene.known.cancelled_deferred = True
    if cancel := getattr(model.fn, "cancel", None):
        with suppress(Exception):
            yield from call(cancel, handle)
