"""Where runs meet sessions: the one that a run belongs to, and those of its agents."""

from collections.abc import Iterable
from contextlib import suppress

from perdure.errors import DamagedError, NotFoundError, VersionError
from perdure.log import Journal, Log, Moved, Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.fold import SESSIONS
from perdure.session.handle import Session
from perdure.session.handle.deciding import PendingCall
from perdure.session.handle.family import can_go_on, operation_of, poll_ms
from perdure.workflows.fold import RunFold

ENTRY_TYPE = "perdure.run"


def session_of(log: Log, links: JsonObject) -> Session:
    """The session that a header, a record or a need names."""
    return Session(log.journal(SESSIONS, links["session"]), links.get("lane", "main"))


def tell_session(journal: Journal[RunFold], status: str) -> None:
    """Harmless to repeat, so it comes before the run's own record of an end."""
    header, fold = journal.view.header, journal.view.fold
    if "session" in header:
        data = {"runId": header["id"], "workflow": header["workflow"], "status": status}
        id = f"run-{header['key']}-{status}-{0 if status == 'started' else fold.retries}"
        session_of(journal.log, header).append_custom(ENTRY_TYPE, data, id=id)


def linked_session(log: Log, name: str, key: str, run_id: str) -> Session:
    journal = log.journal(SESSIONS, f"{name[:100]}-{key}")
    return Session(journal, header={"metadata": {"run": run_id}})


def pending_ids(pending: Iterable[PendingCall]) -> list[str]:
    return [f"{call.session_id}/{call.id}/{call.reason}" for call in pending]


def awaited_decisions(session: Session) -> list[PendingCall]:
    """The pending calls, if nothing can happen in the session until one of them is decided."""
    pending, operation = session.pending(), operation_of(session)
    if not pending or not operation or can_go_on(session) or poll_ms(session, operation):
        return []
    return pending


def is_decided(log: Log, need: JsonObject) -> bool:
    return pending_ids(session_of(log, need).pending()) != list(need["calls"])


def prompt_id(intent: JsonObject) -> str | None:
    return next((each["id"] for each in reversed(intent.get("initialMessages", ()))), None)


def came_to_nothing(session: Session, id: str) -> bool:
    """Whether the prompt with this id was withdrawn, or its operation will never complete."""
    view = session.journal.read()
    if (carrier := view.find(keys.PROVISIONED + id)) is None:
        return False
    if view.find(keys.CANCELLED + id):
        return True
    taker = keys.taker_of(carrier)
    if taker and (finish := view.find(keys.FINISHED + taker)):
        return bool(finish["outcome"] != "completed")
    operation = operation_of(session)
    return operation is not None and operation.aborting


def abort_agent(log: Log, started: Record) -> None:
    """Stop what the agent step with this record began, and nothing else in its session."""
    session = session_of(log, started)
    lane = session.journal.read().fold.lanes.get(session.lane_name)
    if lane is None or (id := started.get("id")) is None:
        return
    if lane.operation and prompt_id(lane.operation.intent) == id:
        _abort_with_sub_agents(session)
    elif lane.operation:
        with suppress(NotFoundError):
            session.cancel_queued(id)


def _abort_with_sub_agents(session: Session) -> None:
    """A driver would pass the abort on, but a run that was cancelled has none."""
    if operation_of(session):
        session.abort()
    if operation := operation_of(session):
        for call in operation.open_calls():
            if call.child_id:
                _abort_with_sub_agents(session.linked(call.child_id))


def delete_linked(log: Log, id: str, prompt_ids: set[str]) -> None:
    """With its sub-agents'. Spare one that someone has carried on with: it is theirs too."""
    journal = log.journal(SESSIONS, id)
    with suppress(Moved, DamagedError, VersionError):
        stamp, view = journal.stream.stamp(), journal.read()
        starts = (r for r in view.records() if r.get("type") == "operation_started")
        calls = (r for r in view.records() if r.get("type") == "tool_started")
        if stamp and all(prompt_id(start["intent"]) in prompt_ids for start in starts):
            delegations = [call for call in calls if call.get("childSessionId")]
            journal.delete(stamp)
            for call in delegations:
                delete_linked(log, call["childSessionId"], {call["resultEntryId"]})
