"""A step: record the intent, do the work, record the outcome. A safe step needs no intent."""

from collections.abc import Callable
from contextvars import ContextVar
from random import Random
from typing import Any

import msgspec

from perdure.effects.current import Current
from perdure.effects.policy import Policy, Unrecovered, effect, may_have_happened, recovered
from perdure.effects.values import Codec
from perdure.effects.witness import witnessed
from perdure.errors import InvalidValueError, StorageError
from perdure.ids import now_ms
from perdure.plain import Json
from perdure.waiting import Job, Wait, Work
from perdure.workflows import failures
from perdure.workflows.budget import Spent, checked_amount
from perdure.workflows.errors import Halt, Leave, TimedOutError
from perdure.workflows.replay import spend
from perdure.workflows.replay.branch import Branch
from perdure.workflows.replay.call import Call
from perdure.workflows.replay.needs import hold

MAX_BACKOFF_SECONDS = 300
UNTYPED = Codec()

in_step: ContextVar[Call | None] = ContextVar("perdure_step", default=None)
_jitter = Random()  # the shared generator is the user's, who may have seeded it


class Options(msgspec.Struct, frozen=True, kw_only=True):
    policy: Policy | None = None  # None: the workflow's
    retries: int = 0
    backoff: float = 1
    timeout: float | None = None
    usage: Callable[[Any], Spent] | None = None

    def __post_init__(self) -> None:
        if type(self.retries) is not int:
            raise InvalidValueError(f"retries must be a whole number, not {self.retries!r}.")
        checked_amount(self.retries, "retries")
        checked_amount(self.backoff, "backoff")
        checked_amount(self.timeout or 0, "timeout")


def run_step(
    call: Call, options: Options, fn: Callable[[], Any], awaits: bool, codec: Codec
) -> Work[Any]:
    call.recall()
    if call.is_over and "decided" not in call.last:
        return call.outcome(codec)
    return (yield from _Step(call, options, fn, awaits, codec).finish())


def starts_at_once(call: Call, options: Options) -> bool:
    """Whether the step has nothing to read, write or time before its function is called."""
    driver, branch = call.driver, call.branch
    return (
        (options.policy or driver.workflow.policy).replay == "safe"
        and options.timeout is None
        and driver.history.is_new(call.place)
        and not (branch.unannounced or call.place in (branch.trail or ()))
        and not (driver.recorder.pending or driver.recorder.claim or driver.is_resting)
    )


def record(branch: Branch, name: str, input: Json, work: Callable[[], Work[Json]]) -> Work[Json]:
    """A safe step whose body is `Work`."""

    def recorded(call: Call) -> Work[Json]:
        call.recall()
        if call.is_over:
            return call.outcome(UNTYPED)
        step = _Step(call, Options(policy=Policy("safe")), work, False, UNTYPED)
        step.nested = True
        return (yield from step.finish())

    return recorded(Call(branch, "step", name, input))


def is_cancellation(error: BaseException) -> bool:
    return type(error).__name__ == "CancelledError"  # without importing asyncio


class _Step:
    nested = False
    cause: Exception | None = None

    def __init__(
        self, call: Call, options: Options, fn: Callable[[], Any], awaits: bool, codec: Codec
    ) -> None:
        self.call, self.options, self.fn, self.awaits, self.codec = call, options, fn, awaits, codec
        self.driver = call.driver
        self.policy = options.policy or call.driver.workflow.policy
        self.attempt: int = call.last.get("attempt", 1)
        self.limit = call.last.get("first", 1) + options.retries  # a person's retry counts anew

    def finish(self) -> Work[Any]:
        call, driver = self.call, self.driver
        if call.state is None and call.branch.is_in_doubt and self.policy.replay != "safe":
            self._write("started", assumed=True)
        if call.state == "completed":
            self._check_given_result()
        while not call.is_over:
            if call.place in driver.unknown:
                yield from self._block()
            if call.state == "retrying":
                yield from hold(call.branch, [self._need("retry", until=call.last["until"])])
            driver.active.add(call.place)
            try:
                driver.check_limits(spending=self.options.usage is not None)
                if not self._is_open() or (yield from self._settle()):
                    yield from self._try()
            except BaseException as error:
                self._cut_off(error)
                raise
            finally:
                driver.active.discard(call.place)
        return call.outcome(self.codec, self.cause)

    def _check_given_result(self) -> None:
        """A person gave it, maybe with no way to know its type."""
        if self.codec.annotation is type(None):
            self.call.last["result"] = None
        try:
            self.codec.load(self.call.last.get("result"), "the result that was given")
        except InvalidValueError as error:
            self._give_up(str(error).removesuffix("."))

    def _block(self) -> Work[None]:
        """Never returns. A task that is cancelled here must not carry on either."""
        call, driver = self.call, self.driver
        call.branch.passed(call.last)
        try:
            yield from hold(call.branch, [driver.unknown[call.place]])
        except BaseException as error:
            if is_cancellation(error):
                driver.halt(Leave("blocked", list(driver.unknown.values())))
            raise

    def _is_open(self) -> bool:
        return self.call.state in ("started", "unknown") or self.call.last.get("unsure", False)

    def _settle(self) -> Work[bool]:
        """The last attempt may have had its effect. Returns whether the step may run again."""
        why = self.call.last.get("why", "it was cut off")
        if self.policy.after_unknown("never") == "recover":  # a safe step leaves no intent
            try:
                found = yield from recovered(self.policy, self._current())
            except Unrecovered as error:
                why = f"it was cut off, and {error}"
            else:
                if found is not None:
                    self._complete(None if self.codec.annotation is type(None) else found, True)
                return found is None
        self._give_up(why)
        return False

    def _try(self) -> Work[None]:
        call, driver, timeout = self.call, self.driver, self.options.timeout
        if call.state == "retrying":
            self.attempt += 1
        current = self._current()
        fn = self.fn if self.nested else witnessed(self.fn, self.policy, current)
        job = effect(fn, current, awaits=self.awaits, inline=timeout is None)
        job.nested = self.nested
        job.context.run(in_step.set, call)
        try:
            if driver.is_resting:
                driver.wake()
            if self.policy.replay != "safe":
                self._write("started")
            elif driver.recorder.pending:  # such as a random number that this step was given
                driver.recorder.commit()
            self.began = now_ms()
            driver.effects.add(job)
            if driver.stop:
                raise Halt
            yield Wait((job,), timeout)
        except BaseException:
            if job.done and job.error is None:  # interrupted too late to matter
                self._ended(job)
            elif not job.started and self.policy.replay != "safe":
                self._write("pending")
            raise
        finally:
            driver.effects.discard(job)
        if job.done:
            self._ended(job)
            return
        job.cancel()
        why = f"it took longer than its timeout of {timeout:g} s"
        if self.policy.replay == "safe":
            self._failed(TimedOutError(f"Step {call.name!r} was given up: {why}."))
        elif not self.policy.recover:
            self._give_up(why)
        elif (yield from self._settle()):
            self._failed(TimedOutError(f"Step {call.name!r} had no effect: {why}."))

    def _ended(self, job: Job) -> None:
        if job.error is None:
            self._complete(job.value, False)
        elif self.nested and isinstance(job.error, StorageError):
            self.driver.halt(job.error)
            raise Halt
        elif isinstance(job.error, Exception):
            self._failed(job.error)
        elif self.driver.stop:
            raise Halt
        else:
            raise job.error

    def _complete(self, value: Any, was_recovered: bool) -> None:
        fields: dict[str, Any] = {"recovered": True} if was_recovered else {"began": self.began}
        if self.attempt > 1:
            fields["attempt"] = self.attempt
        if self.options.usage is None:
            self.call.complete(self.codec, value, **fields)
            return
        try:
            spent = self.options.usage(value)
            spend.charge(
                self.driver, self.call.place, Spent(int(spent.tokens), float(spent.cost or 0))
            )
        except Exception as error:
            self.call.fail(error, **fields)
        else:
            self.call.complete(self.codec, value, **fields)
            spend.commit_charges(self.driver)

    def _failed(self, error: Exception) -> None:
        self.cause = error
        unsure = may_have_happened(error) and self.policy.replay != "safe"
        if self.attempt >= self.limit or (unsure and not self.policy.recover):
            self.call.fail(error, attempt=self.attempt, began=self.began)
            return
        doublings = min(self.attempt - self.call.last.get("first", 1), 30)
        delay = min(self.options.backoff * 2**doublings, MAX_BACKOFF_SECONDS)
        until = now_ms() + int(delay * _jitter.uniform(1000, 1200))
        self._write("retrying", error=failures.describe(error), until=until, unsure=unsure)

    def _cut_off(self, error: BaseException) -> None:
        """Code that catches an interruption must not go on as if the step had not begun."""
        if isinstance(error, Halt):
            return
        if not is_cancellation(error):
            self.driver.halt(error)
        elif self.call.state == "started" and not self.driver.stop:
            self.driver.halt(Leave("queued"))

    def _give_up(self, why: str) -> None:
        self._write("unknown", why=why)
        self.driver.unknown[self.call.place] = self._need("unknown", why=why, key=self.call.key)

    def _write(self, state: str, **fields: Any) -> None:
        if self.attempt > 1 or state == "retrying":
            fields["attempt"] = self.attempt
        if "first" in self.call.last:
            fields["first"] = self.call.last["first"]
        self.call.write(state, **fields)

    def _need(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"kind": kind, "place": self.call.place, "name": self.call.name, **fields}

    def _current(self) -> Current:
        call = self.call
        return Current(key=call.key, name=call.name, attempt=self.attempt, run_id=self.driver.id)
