"""The driver's work on tool calls: vetting them, starting them and taking in what they return."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, TypeAlias

from perdure.agent import entries
from perdure.agent.actions import Run, Verdict
from perdure.agent.batch import arguments_of
from perdure.agent.entries import key_of, returned, storable, told, write_result
from perdure.agent.models import describe
from perdure.agent.output import TOOL_NAME
from perdure.agent.result import Result
from perdure.agent.tools import Tool
from perdure.effects.current import Current
from perdure.effects.policy import Unrecovered, effect, may_have_happened, recovered
from perdure.effects.witness import witnessed
from perdure.errors import InvalidValueError, ToolError
from perdure.ids import now_ms
from perdure.plain import JsonObject, checked, encode
from perdure.session.handle import Session
from perdure.session.messages import Message, ToolCall, blocks
from perdure.session.operation import Call
from perdure.session.shapes import check_message
from perdure.session.totals import Usage
from perdure.session.writer import Writer
from perdure.waiting import Job, Wait, Work, call

if TYPE_CHECKING:
    from perdure.agent.driver import Driver

# Writes an outcome into the next commit.
Settle: TypeAlias = Callable[[Writer], object]


class Calling:
    def __init__(self, driver: "Driver") -> None:
        self._driver, self._agent, self._known = driver, driver.agent, driver.known
        self.jobs: dict[int, Job] = {}
        self._spans: dict[int, Any] = {}
        self._interrupted: set[int] = set()

    def vet(self, pending: Call) -> Work[None]:
        verdict = yield from self._verdict(
            pending.block, arguments_of(pending), pending.decision is not None
        )
        self._known.verdicts[pending.index, pending.decision is not None] = verdict

    def _verdict(
        self, block: JsonObject, arguments: JsonObject, is_approved: bool
    ) -> Work[Verdict]:
        agent, name, tools = self._agent, block["name"], self._driver.active_tools()
        if "malformedArguments" in block and not is_approved:
            return Verdict(told("The arguments were not a valid JSON object, so nothing was run."))
        if agent.output and name == TOOL_NAME:
            return Verdict(agent.output.judge(arguments))
        if name not in tools:
            return Verdict(
                told(f"There is no tool {name!r}. The tools are: {', '.join(tools) or 'none'}.")
            )
        tool = tools[name]
        try:
            bound = tool.signature.bind(arguments)
            if agent.hooks.before_tool:
                yield from self._ask(
                    agent.hooks.before_tool, ToolCall(block | {"arguments": arguments})
                )
            needs_approval = tool.approval
            if callable(tool.approval) and not is_approved:
                needs_approval = yield from self._ask(tool.approval, **_by_name(tool, arguments))
        except Exception as error:  # a guard that fails blocks the call
            is_plain = isinstance(error, ToolError | InvalidValueError)
            return Verdict(told(f"The call was not run. {describe(error, with_type=not is_plain)}"))
        return Verdict(None, bound, bool(needs_approval))

    def _ask(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work[Any]:
        """A guard sees `current()` too, so that it can use `deps`. It has no key yet."""
        job = effect(partial(fn, *args, **kwargs), self._current("", ""), awaits=False, inline=True)
        yield Wait((job,))
        return job.result()

    def _current(self, key: str, name: str, attempt: int = 1) -> Current:
        driver = self._driver
        return Current(
            key=key, name=name, attempt=attempt, session_id=driver.session.id, deps=driver.deps
        )

    def start(self, action: Run, started: Call, *, is_alone: bool) -> None:
        record, tool = started.started or {}, self._agent.tools[started.block["name"]]
        current = self._current(key_of(record), tool.name, max(started.reruns, 0) + 1)
        verdict = self._known.verdicts.get((started.index, started.decision is not None))
        arguments = record["effectiveArgs"]
        run = (verdict and verdict.bound) or (lambda: tool.signature.bind(arguments)())
        run = witnessed(run, tool.policy, current)
        if tool.agent:
            self._known.visited.add(started.index)
            run = partial(self._delegate, tool, record, action.how == "close")
        elif action.how == "recover":
            run = partial(_recover_or_run, tool, current, run)
        job = effect(run, current, awaits=tool.awaits, inline=is_alone)
        if tool.agent or action.how == "recover":
            job.nested, job.awaits, job.inline = (
                True,
                False,
                is_alone and not (tool.agent or tool.awaits),
            )
        if span := self._driver.span:
            self._spans[started.index] = span.tool(tool.name, started.block["id"])
            self._spans[started.index].enter(job.context)
        self.jobs[started.index] = job
        self._known.running.add(started.index)

    def _child(self, record: JsonObject) -> Session:
        parent = self._driver.session
        header = {k: v for k, v in parent.journal.view.header.items() if k in ("cwd", "metadata")}
        caller = {"sessionId": parent.id, "lane": parent.lane_name}
        return parent.linked(record["childSessionId"], header=header | {"caller": caller})

    def _delegate(self, tool: Tool[..., Any], record: JsonObject, closes: bool) -> Work[Result]:
        driver, child, agent = self._driver, self._child(record), tool.agent
        assert agent
        operation, guard = driver.operation, driver.guard
        if closes:
            if not child.info().exists:
                return Result(status="aborted", session_id=child.id)
            child.abort()
        return (
            yield from agent.work(
                child,
                record["effectiveArgs"]["prompt"],
                id=record["resultEntryId"],
                deps=driver.deps,
                limits=driver.rules.limits.left(operation, now_ms()),
                guard=guard and (lambda spent: guard(operation.usage + spent)),
                for_workers=False,
            )
        )

    def interrupt(self) -> None:
        """Sync tools cannot be stopped, so they are waited for and their real results kept."""
        for index, job in self.jobs.items():
            record = self._driver.call(index).started or {}
            if "childSessionId" in record:
                self._child(record).abort()  # each time, since its run may only now have begun
            elif index not in self._interrupted and self._agent.tools[record["toolName"]].awaits:
                self._interrupted.add(index)
                job.cancel()

    def collect(self) -> Work[None]:
        """Turn each finished job into an outcome for the next commit."""
        for index, job in list(self.jobs.items()):
            if job.done:
                finished = self._driver.call(index)
                self._driver.outcomes += yield from self._outcomes(finished, job)
                del self.jobs[index]
                self._known.running.discard(index)

    def _outcomes(self, finished: Call, job: Job) -> Work[list[Settle]]:
        tool, error, known = self._agent.tools[finished.block["name"]], job.error, True
        outcomes: list[Settle] = []
        if tool.agent:
            result = job.result()
            if result.status == "waiting":
                self.end_span(finished.index, None, None)
                return [lambda writer: writer.note("child", finished, waits=True)]
            outcomes.append(partial(_charge, finished, result.usage))
            fields = _report(tool, result)
        elif error is None:
            fields, known = _stored(job.value)
        elif finished.index in self._interrupted and not isinstance(error, Exception):
            fields, known = told(entries.UNKNOWN.format(why="the call was aborted midway")), False
        elif isinstance(error, Unrecovered):
            fields, known = (
                told(entries.UNKNOWN.format(why=describe(error, with_type=False))),
                False,
            )
        elif isinstance(error, Exception):
            known = not may_have_happened(error)
            fields = told(describe(error, with_type=not known))
        else:
            raise error  # Ctrl-C or SystemExit, inside the tool
        if self._agent.hooks.after_tool:
            fields = yield from self._reviewed(finished, fields, self._agent.hooks.after_tool)
        self.end_span(finished.index, fields, error)
        # A repeat that says "nothing happened" speaks for itself, not for the call before it.
        known = known and not (error and "key" in (finished.started or {}))
        return [*outcomes, partial(write_result, call=finished, fields=fields, known=known)]

    def _reviewed(
        self, finished: Call, fields: JsonObject, hook: Callable[..., Any]
    ) -> Work[JsonObject]:
        block = finished.block | {"arguments": arguments_of(finished)}
        names = {"role": "toolResult", "toolCallId": block["id"], "toolName": block["name"]}
        try:
            changed = yield from self._ask(hook, ToolCall(block), Message(names | fields))
            if changed is None:
                return fields
            if isinstance(changed, str):  # details may hold what the hook is taking out
                changed = {k: v for k, v in fields.items() if k != "details"} | {
                    "content": blocks([changed])
                }
            check_message(message := checked(changed, "result") | names)
            return storable(message)
        except Exception as error:  # what could not be reviewed must not be stored
            return told(
                f"The call ran, but its result was withheld: a hook raised {type(error).__name__}."
            )

    def end_span(self, index: int, fields: JsonObject | None, error: BaseException | None) -> None:
        if index in self._spans:
            self._spans.pop(index).end(fields, error)


def _by_name(tool: Tool[..., Any], arguments: JsonObject) -> dict[str, Any]:
    """A predicate sees what the tool would see, its defaults included."""
    bound = tool.signature.bind(arguments)
    parameters = signature(tool.fn).parameters.values()
    return {
        each.name: each.default for each in parameters if each.default is not each.empty
    } | bound.keywords


def _recover_or_run(tool: Tool[..., Any], current: Current, run: Callable[[], Any]) -> Work[Any]:
    found = yield from recovered(tool.policy, current)
    return (yield from call(run)) if found is None else found


def _stored(value: Any) -> tuple[JsonObject, bool]:
    try:
        return returned(value), True
    except Exception as error:
        return told(
            f"The call ran, but its result could not be kept. {describe(error, with_type=False)}"
        ), False


def _report(tool: Tool[..., Any], result: Result) -> JsonObject:
    details = {"details": {"sessionId": result.session_id}}
    if result.status != "completed":
        return told(f"The sub-agent {result.status}. {result.error or ''}".strip()) | details
    output, text = tool.agent and tool.agent.output, result.text
    if output and result.output is not None:
        text = encode(output.codec.dump(result.output)).decode()
    return told(text, is_error=False) | details


def _charge(finished: Call, usage: Usage, writer: Writer) -> None:
    writer.progress("usage", usage=usage.stored(), cause="tool", toolCallId=finished.block["id"])
