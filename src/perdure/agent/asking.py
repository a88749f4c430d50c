"""The driver's work on model requests: replies, deferred replies and summaries."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from perdure.agent.actions import Ask, Fetch
from perdure.agent.entries import NO_USAGE, write_ending
from perdure.agent.model import Request
from perdure.agent.models import Model, failure_of
from perdure.agent.summaries import Summariser, cut_point, left_behind
from perdure.effects.body import body
from perdure.errors import InvalidValueError, ModelError
from perdure.plain import JsonObject
from perdure.session.context import compaction_of, context
from perdure.session.events import Event
from perdure.session.messages import Message, calls_of, text_of
from perdure.session.operation import Call
from perdure.session.writer import Writer
from perdure.waiting import Job, Work, call

if TYPE_CHECKING:
    from perdure.agent.driver import Driver


class Asking:
    """One request, from its start to its outcome."""

    def __init__(self, driver: "Driver", action: Ask | Fetch) -> None:
        self._driver, self._agent, self._action = driver, driver.agent, action
        self._model: Model = driver.model()
        self._summariser = Summariser(
            self._model, driver.settings, self._agent.compaction.summarise
        )
        self._is_reply = isinstance(action, Fetch) or action.kind == "assistant"
        self._has_streamed = self._is_over = False
        self._span: Any = None
        self.job = Job(object)  # until `start` has made the request

    def start(self) -> Work[None]:
        driver = self._driver
        if driver.guard:
            driver.guard(driver.operation.usage)
        if isinstance(self._action, Ask) and not self._is_reply:
            self.job = Job(partial(self._summary, self._action), nested=True)
        else:
            request = self._request()
            if hook := self._agent.hooks.before_model:
                request = (yield from call(hook, request)) or request
                if not isinstance(request, Request):
                    raise InvalidValueError("before_model must return a Request or None.")
            self.job = Job(partial(self._model.fn, request), awaits=self._model.awaits)
        self.job.context.run(body.set, None)
        if driver.span:
            self._span = driver.span.model(self._model.provider, self._model.id)
            self._span.enter(self.job.context)

    def _request(self) -> Request:
        driver, transcript = self._driver, self._driver.transcript()
        instructions = driver.operation.intent.get("systemPromptOverride", self._agent.instructions)
        if system := transcript.system_text():
            instructions = f"{instructions}\n\n{system}" if instructions else system
        specs = [tool.spec for tool in driver.active_tools().values()]
        return Request(
            messages=transcript.history(),
            tools=[*specs, self._agent.output.spec] if self._agent.output else specs,
            instructions=instructions,
            settings=driver.settings,
            thinking_level=driver.lane.settings.get("thinkingLevel"),
            on_delta=self._delta if driver.on_event else None,
            deferred=self._action.handle if isinstance(self._action, Fetch) else None,
        )

    def _delta(self, kind: str, text: str) -> None:
        self._has_streamed = True
        if self._driver.on_event and not self._is_over:
            self._driver.on_event(Event(f"{kind}_delta", text=text))

    def _summary(self, action: Ask) -> Work[JsonObject]:
        driver, lane, operation = self._driver, self._driver.lane, self._driver.operation
        view, projectors = driver.session.journal.view, driver.session.projectors
        summarise = partial(
            self._summariser.summarise, instructions=operation.intent.get("customInstructions")
        )
        if action.kind == "branch_summary":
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

    def cancel(self, error: BaseException) -> None:
        self.job.cancel()
        self.end(None, error)

    def abandon(self, why: str) -> None:
        """Stop waiting. A model that is a plain function runs on, and its reply is dropped."""
        self.job.cancel()
        self._failed(ModelError(why, retry=True))

    def collect(self) -> Work[None]:
        error = self.job.error
        if isinstance(error, Exception):
            return self._failed(error)
        made, action, outcomes = self.job.result(), self._action, self._driver.outcomes
        if isinstance(action, Ask) and not self._is_reply:
            self.end(None, None)
            return outcomes.append(partial(self._write_summary, action, made))
        try:
            reply = self._model.reply(made)
            if (hook := self._agent.hooks.after_model) and (
                changed := (yield from call(hook, Message(reply)))
            ):
                reply = self._model.reply(changed) | {"usage": reply["usage"]}
        except ModelError as unusable:
            return self._failed(unusable)
        if self._driver.on_event and not self._has_streamed and (text := text_of(reply["content"])):
            self._delta("text", text)
        self.end(reply, None)
        known = self._driver.known
        known.verdicts.clear()
        known.visited.clear()
        known.fetched = reply["stopReason"] == "deferred"
        outcomes.append(partial(self._write_reply, reply))
        # Vetted now, so that the reply and the intents of its calls share one commit.
        for pair in enumerate(calls_of(reply)) if reply["stopReason"] != "length" else ():
            yield from self._driver.calling.vet(Call(*pair))
        return None

    def end(self, reply: JsonObject | None, error: BaseException | None) -> None:
        if self._span and not self._is_over:
            self._span.end(reply, error)
        self._is_over = True

    def _failed(self, error: Exception) -> None:
        self.end(None, error)
        self._driver.known.fetched = isinstance(self._action, Fetch)
        self._driver.outcomes.append(partial(self._write_failure, failure_of(error)))

    def _write_usage(self, writer: Writer, usage: JsonObject, entry_id: str, **fields: Any) -> None:
        action = self._action
        cause = (
            {"cause": action.kind, "attempt": action.attempt}
            if isinstance(action, Ask)
            else {"cause": "deferred_fetch"}
        )
        fields = {"provider": self._model.provider, "model": self._model.id} | cause | fields
        writer.progress("usage", entryId=entry_id, usage=usage, **fields)

    def _write_reply(self, reply: JsonObject, writer: Writer) -> None:
        action, stop = self._action, reply["stopReason"]
        id = action.result_id if isinstance(action, Ask) else writer.new_id()
        self._write_usage(
            writer, reply["usage"], id, provider=reply["provider"], model=reply["model"]
        )
        if isinstance(action, Fetch) and stop == "deferred":  # not ready yet
            return
        entry, output = {"type": "message", "id": id, "message": reply}, self._agent.output
        if output and not calls_of(reply) and output.values(reply):
            entry["output"] = "valid"
        writer.entry(entry)

    def _write_failure(self, failure: JsonObject, writer: Writer) -> None:
        action = self._action
        id = action.result_id if isinstance(action, Ask) else writer.new_id()
        usage = NO_USAGE if self._is_reply else self._summariser.usage.stored()
        self._write_usage(writer, usage, id, stopReason="error", failure=failure)
        if isinstance(action, Fetch) and not failure.get("retry"):  # never a second request
            write_ending(writer, id, "error", failure["message"])

    def _write_summary(self, action: Ask, summary: JsonObject, writer: Writer) -> None:
        usage = self._summariser.usage.stored()
        self._write_usage(writer, usage, action.result_id)
        if writer.operation.aborting:
            return
        if action.kind == "branch_summary":
            writer.move(writer.name, writer.operation.intent.get("targetId"))
        writer.entry({"id": action.result_id, **summary, "usage": usage})


def cancel_deferred(model: Model, handle: JsonObject) -> Work[None]:
    """Only a courtesy to the provider, so a failure does not hold up the abort."""
    if cancel := getattr(model.fn, "cancel", None):
        with suppress(Exception):
            yield from call(cancel, handle)
