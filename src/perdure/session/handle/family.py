"""A session among its sub-agents and its callers. Each has a log of its own, which alone tells."""

from collections.abc import Iterator
from typing import TypeVar

from perdure.ids import now_ms
from perdure.log import Record
from perdure.plain import JsonObject
from perdure.session import keys
from perdure.session.branch import find_lane
from perdure.session.handle.base import Handle, lease_name
from perdure.session.operation import Operation
from perdure.session.writer import Writer

H = TypeVar("H", bound=Handle)


def operation_of(session: Handle) -> Operation | None:
    return find_lane(session.journal.read(), session.lane_name).operation


def open_work(session: H, operation: Operation | None) -> Iterator[tuple[H, Operation]]:
    """This operation and those of its sub-agents at any depth, but for what is being given up."""
    if operation and not operation.aborting:
        yield session, operation
        for call in operation.open_calls():
            if call.child_id and not call.is_resolved:
                child = session.linked(call.child_id)
                yield from open_work(child, operation_of(child))


def awaited_by(session: Handle, operation: Operation) -> str | None:
    """An approval, asked for or given, or a reply that was paid for. Neither may be dropped."""
    for _, each in open_work(session, operation):
        if each.deferred:
            return "a deferred reply"
        if any(call.held and not call.started for call in each.open_calls()):
            return "`approve` or `deny`"
    return None


def poll_ms(session: Handle, operation: Operation) -> int | None:
    """How soon to ask again for a deferred reply, its own or a sub-agent's."""
    deferring = (each for _, each in open_work(session, operation) if each.deferred)
    return min((each.poll_ms() for each in deferring), default=None)


def can_go_on(session: Handle) -> bool:
    """Whether a resume would find anything to do now."""
    operation = operation_of(session)
    if operation is None:
        return True  # a sub-agent that has ended
    if operation.is_waiting():
        children = (call.child_id for call in operation.open_calls())
        return any(can_go_on(session.linked(id)) for id in children if id)
    return (operation.due() or 0) <= now_ms()


def callers_of(session: H) -> Iterator[H]:
    """The session that called this sub-agent, the one that called that, and so on."""
    seen = {session.id}
    while isinstance(link := session.journal.view.header.get("caller"), dict):
        if not link.keys() >= {"sessionId", "lane"} or link["sessionId"] in seen:
            return
        session = session.linked(link["sessionId"], link["lane"])
        if session.lane_name not in session.journal.read().fold.lanes:
            return
        seen.add(session.id)
        yield session


def wake_callers(session: Handle) -> None:
    """Those that wait for this sub-agent have work again. Workers find that out in any case."""

    def wake(writer: Writer) -> None:
        for call in writer.operation.open_calls() if writer.lane.operations else ():
            if call.child_waits and call.child_id == child_id:
                writer.note("child", call, waits=False, woken=True)

    child_id = session.id
    for caller in callers_of(session):
        caller.commit(wake)
        child_id = caller.id


def outcomes_of(session: Handle) -> list[JsonObject]:
    """The last word on each call whose outcome was ever unknown, for the caller to remember."""
    view, found = session.journal.read(), dict[str, JsonObject]()
    for line in view.records() if view.fold.has_unknown else ():
        found |= {each["call"]: each for each in keys.outcomes_in(line)}
    return list(found.values())


def cut_off_elsewhere(session: Handle) -> Iterator[Record]:
    """The starts of the calls that were cut off on other lanes, which nobody has resumed yet."""
    for name, operation in session.journal.view.fold.open_operations().items():
        if name != session.lane_name and not session.journal.stream.is_leased(lease_name(name)):
            yield from _cut_off_in(session, operation)


def _cut_off_in(session: Handle, operation: Operation | None) -> Iterator[Record]:
    for call in operation.open_calls() if operation else ():
        if call.child_id:
            yield from _cut_off_in(child := session.linked(call.child_id), operation_of(child))
        elif call.started and not (call.is_untouched or call.is_resolved):
            yield call.started
