"""An agent as a step. Its session holds its progress, so it always resumes where it stopped."""

from typing import Any

import msgspec

from perdure.agent.agent import Agent
from perdure.agent.options import Owner
from perdure.agent.result import Result
from perdure.effects.values import outline
from perdure.errors import BusyError, DamagedError, InvalidValueError, StorageError, VersionError
from perdure.ids import now_ms
from perdure.plain import JsonObject, to_plain
from perdure.session.handle import Session
from perdure.session.handle.deciding import PendingCall
from perdure.session.handle.family import awaited_by, can_go_on, operation_of
from perdure.session.messages import Message
from perdure.session.operation import DEFAULT_POLL_MS, Operation
from perdure.session.totals import Usage
from perdure.waiting import Work
from perdure.workflows.budget import Spent
from perdure.workflows.calls.steps import UNTYPED, is_cancellation
from perdure.workflows.errors import AgentFailedError, Halt
from perdure.workflows.owners import begun, owner_of, undriven_owner, will_resume
from perdure.workflows.replay import spend
from perdure.workflows.replay.branch import Branch
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.needs import hold
from perdure.workflows.sessions import (
    abort_agent,
    awaited_decisions,
    came_to_nothing,
    linked_session,
    pending_ids,
    prompt_id,
)

BUSY_PAUSE_MS = (32, 4096)
WORKER_PATIENCE_MS = 3000


def run_agent(
    branch: Branch, agent: Agent, session: Session | None, prompt: Any, options: dict[str, Any]
) -> Work[Result]:
    if not isinstance(session, Session | None):
        raise InvalidValueError(f"An agent takes a session or None, not {session!r:.80}.")
    if prompt is None:
        raise InvalidValueError("In a workflow, an agent needs a prompt.")
    input = {"prompt": outline(prompt, "prompt")}
    if isinstance(input["prompt"], dict):
        input["prompt"].pop("timestamp", None)
    if session:
        input["session"] = session.id
    call = Call(branch, "agent", agent.name or "agent", input)
    return _AgentCall(call, agent, session, prompt, options).finish()


class _AgentCall:
    def __init__(
        self, call: Call, agent: Agent, session: Session | None, prompt: Any, options: Any
    ) -> None:
        self.call, self.agent, self.prompt, self.options = call, agent, prompt, options
        self.driver, self.given = call.driver, session
        self.first_seen: Usage | None = None
        self.stranded_since: int | None = None

    def finish(self) -> Work[Result]:
        call, cause = self.call, None
        call.recall()
        if not call.is_over:
            self._begin()
            self.driver.given_up.discard(self.id)
            try:
                result = yield from self._until_ended()
            except (StorageError, DamagedError, VersionError) as error:
                self.driver.halt(error)
                raise Halt from None
            except Exception as error:
                call.fail(cause := error, attempt=self.attempt, **self.links)
            except Halt:
                self._withdraw_if_cancelled()
                raise
            except BaseException as interruption:
                self._give_up(interruption)
                raise
            else:
                self._record(result)
        return self._rebuilt(call.outcome(UNTYPED, cause))

    def _begin(self) -> None:
        call, log = self.call, self.driver.journal.log
        self.session = self.given or linked_session(log, call.name, call.key, self.driver.id)
        self.attempt = call.last.get("attempt", 1)
        first_id = self.options.get("id") or call.key
        with self.driver.own_faults():
            self.id = self._prompt_id(first_id)
        self.suffix = self.id.removeprefix(first_id)
        self.links: JsonObject = {"session": self.session.id, "lane": self.session.lane_name}
        self.start = {"attempt": self.attempt, "id": self.id, "linked": self.given is None}
        if call.state != "started" or "given_up" in call.last:
            call.write("started", **self.start, **self.links)

    def _give_up(self, interruption: BaseException) -> None:
        """Code that cancels this step's task goes on without it, so others need not wait for it."""
        self.driver.given_up.add(self.id)
        if is_cancellation(interruption) and not self.driver.stop:
            self.call.write_later("started", **self.start, **self.links, given_up=True)

    def _prompt_id(self, first_id: str) -> str:
        """A retry goes on with its earlier prompt, or sends it again if that came to nothing."""
        call = self.call
        if call.state != "pending":
            return str(call.last.get("id", first_id))
        earlier = begun(self.driver.journal.view, "agent").get(call.place, {}).get("id")
        if earlier and not came_to_nothing(self.session, earlier):
            return str(earlier)
        return f"{first_id}-{self.attempt}"

    def _until_ended(self) -> Work[Result]:
        call, driver = self.call, self.driver
        options = self.options | {"id": self.id, "guard": self._guard, "for_workers": False}
        options["owner"] = Owner(driver.id, self._waits_for)
        while True:
            need = {"kind": "retry", "place": call.place, "name": call.name}
            driver.active.add(call.place)
            try:
                driver.check_limits()
                result = yield from self.agent.work(self.session, self.prompt, **options)
            except BusyError:
                yield from self.agent.wind_up_work(
                    self.session, self._is_abandoned, self.options.get("deps")
                )
                result = Result(status="queued", session_id=self.session.id)
            finally:
                driver.active.discard(call.place)
            if result.status == "queued":
                self._require_a_turn_to_come()
                wait = self._turn()
            else:
                self._charge(result.usage)
                if spend.is_limited(driver):
                    spend.commit_charges(driver)
                if result.status != "waiting":
                    return result
                wait = self._awaited_by(result)
            yield from hold(call.branch, [need | wait])

    def _withdraw_if_cancelled(self) -> None:
        """The cancel may have looked at the session just before the prompt got there."""
        journal = self.driver.journal
        with self.driver.own_faults():
            if journal.read().fold.status == "aborted":
                abort_agent(journal.log, self.call.last)

    def _waits_for(self, operation: Operation) -> bool:
        """Closing another step's operation would make that step fail, and its retry repeat it."""
        driver = self.driver
        if prompt_id(operation.intent) in driver.given_up and not driver.stop:
            return False
        return will_resume(driver.journal.log, operation)

    def _is_abandoned(self, operation: Operation) -> bool:
        """No prompt may close it, since it has an approval or a reply to take, and no step will."""
        return bool(
            owner_of(operation)
            and awaited_by(self.session, operation)
            and can_go_on(self.session)
            and not self._waits_for(operation)
        )

    def _require_a_turn_to_come(self) -> None:
        """With no worker, nobody may ever resume the run that holds the session."""
        operation, log = operation_of(self.session), self.driver.journal.log
        if next(spend.lineage(self.driver)).parks or operation is None:
            return
        run = undriven_owner(log, operation) if can_go_on(self.session) else None
        self.stranded_since = (self.stranded_since or now_ms()) if run else None
        if self.stranded_since and now_ms() - self.stranded_since >= WORKER_PATIENCE_MS:
            self.driver.halt(
                BusyError(
                    f"Run {run!r} was cut off in the middle of session {self.session.id!r}, and "
                    "nothing is driving it. Resume it or cancel it, then run this one again."
                )
            )
            raise Halt

    def _turn(self) -> JsonObject:
        """When to try a busy session again: after a person's decision, or else after a pause."""
        if pending := awaited_decisions(self.session):
            return self._decision(pending)
        # From the record, so that the pause goes on growing across replays until the run parks.
        now, (shortest, longest) = now_ms(), BUSY_PAUSE_MS
        waited = min(max(now - self.call.last["at"], shortest), longest)
        # On a grid, so that many waiting steps wake together and leave a gap to park in.
        pause = 1 << (waited.bit_length() - 1)
        return {"until": now - now % pause + pause}

    def _decision(self, pending: list[PendingCall]) -> JsonObject:
        return {"kind": "approval", "calls": pending_ids(pending), **self.links}

    def _awaited_by(self, result: Result) -> JsonObject:
        """A person's decision, the time to ask again for a deferred reply, or the first of both."""
        later = {"until": now_ms() + (result.poll_ms or DEFAULT_POLL_MS)}
        if not result.pending:
            return later
        decision = self._decision(result.pending)
        return decision | later if result.poll_ms else decision

    def _guard(self, usage: Usage) -> None:
        """Asked before each model call."""
        driver = self.driver
        if usage != (first := self.first_seen or usage):
            driver.progressed()
        self.first_seen = first
        if spend.is_limited(driver):  # otherwise the end of the call is soon enough
            self._charge(usage)
            spend.commit_charges(driver)
        driver.check_limits(spending=True, is_priced=usage.cost is not None)
        if own := self.options.get("guard"):
            own(usage)

    def _charge(self, usage: Usage) -> None:
        spend.charge(
            self.driver, self.call.place + self.suffix, Spent(int(usage.tokens), usage.known_cost)
        )

    def _record(self, result: Result) -> None:
        if result.status == "completed":
            kept = {
                "session": result.session_id,
                "operation": result.operation_id,
                "message": to_plain(result.message),
                "turns": result.turns,
                "usage": to_plain(result.usage),
            }
            self.call.complete(UNTYPED, kept, attempt=self.attempt, **self.links)
            return
        what = "failed" if result.status == "failed" else "was aborted"
        why = f": {result.error}" if result.error else "."
        message = f"Agent {self.call.name!r} {what} in session {result.session_id!r}{why}"
        error = AgentFailedError(message, session_id=result.session_id, code=result.error_code)
        self.call.fail(error, attempt=self.attempt, **self.links)

    def _rebuilt(self, kept: JsonObject) -> Result:
        """From the run's own record, so that a replay does not need the session."""
        message, output = kept["message"], self.agent.output
        values = output.values(message) if output and message else []
        return Result(
            status="completed",
            session_id=kept["session"],
            operation_id=kept["operation"],
            message=message and Message(message),
            output=values[-1] if values else None,
            turns=kept["turns"],
            usage=msgspec.convert(kept["usage"], Usage),
        )
