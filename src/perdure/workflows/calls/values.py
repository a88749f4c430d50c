"""Small things that a run records in passing. None waits for a commit of its own."""

import random as randomness
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from perdure.errors import InvalidValueError
from perdure.ids import checked_id, new_id
from perdure.plain import Json
from perdure.waiting import threads
from perdure.workflows.calls.steps import in_step
from perdure.workflows.errors import Halt
from perdure.workflows.replay.branch import current_branch
from perdure.workflows.replay.call import Call

if TYPE_CHECKING:
    from uuid import UUID

    from perdure.workflows.replay.driver import Driver

LEVELS = ("debug", "info", "warning", "error")
MAX_NOTE = 100_000


def _recorded(name: str, fresh: Callable[[], Json]) -> Any:
    branch = current_branch()
    if branch is None:
        return fresh()
    call = Call(branch, "value", name)
    call.recall()
    if not call.is_over:
        call.write_later("completed", result=fresh())
    return call.last["result"]


def now() -> datetime:
    """The time in UTC when the run first got here."""
    return datetime.fromisoformat(_recorded("now", lambda: datetime.now(UTC).isoformat()))


def random() -> float:
    """A number from 0 up to 1, the same in each replay."""
    return float(_recorded("random", randomness.SystemRandom().random))


def uuid() -> "UUID":
    """A new id, the same in each replay."""
    from uuid import UUID

    return UUID(_recorded("uuid", new_id))


def patched(name: str) -> bool:
    """False in a run that got past this point before the change called `name` was made."""
    branch = current_branch()
    if branch is None:
        return True
    if checked_id(name, "name") not in branch.patches:
        here, history = branch.next_place, branch.driver.history
        call = Call(branch, "patch", name, place=f"{here}p:{name}")
        call.recall()
        if not call.is_over:
            ahead = (here, f"{here}t{len(branch.tasks)}")
            is_old = any(place in (branch.trail or ()) or history.peek(place) for place in ahead)
            call.write_later("completed", result=not is_old and not branch.is_in_doubt)
        branch.patches = branch.patches | {name: call.last["result"]}
    return branch.patches[name]


def note(message: object, level: str = "info") -> None:
    """Add a line to the log of the run, from its code or from a step. A replay adds none."""
    if level not in LEVELS:
        raise InvalidValueError(f"level must be one of {', '.join(LEVELS)}, not {level!r}.")
    record = {"type": "log", "level": level, "message": str(message)[:MAX_NOTE]}
    if branch := current_branch():
        driver, place = branch.driver, f"{branch.next_place}n{branch.notes}"
        branch.notes += 1
        if driver.stop or branch.needs:
            return
        if branch.recorded(place):
            driver.claim_if_caught_up()
            return
        record["place"] = place
        if branch.trail is not None:
            branch.trail[place] = record
    elif call := in_step.get():
        driver, record["step"] = call.driver, call.place
    else:
        return
    driver.recorder.pending.append(record)
    if len(driver.recorder.pending) == 1:
        threads.storage.submit(lambda: _flush(driver))


def _flush(driver: "Driver") -> None:
    with suppress(Halt):
        driver.recorder.commit()
