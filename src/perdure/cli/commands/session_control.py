"""The commands that change sessions."""

from typing import Annotated, Any

import typer

from perdure.agent.agent import Agent
from perdure.cli import modules
from perdure.cli.options import AsJson, Lane, Module, SessionId, Yes, json_value
from perdure.cli.output import tables, transcript
from perdure.cli.output.terminal import confirm, done, hint, inert, print_json, say
from perdure.cli.place import at, require_whole, unique_prefix
from perdure.errors import ConflictError, NotFoundError
from perdure.session.handle import Session
from perdure.store.attention import failed_run

CallId = Annotated[
    str | None, typer.Argument(metavar="CALL", help="The call's id, unless only one waits.")
]


def fork(
    ctx: typer.Context,
    id: SessionId,
    new_id: Annotated[str | None, typer.Argument(metavar="NEW", help="The fork's id.")] = None,
    at_entry: Annotated[
        str | None, typer.Option("--at", metavar="ENTRY", help="End with this message.")
    ] = None,
    before: Annotated[
        str | None, typer.Option(metavar="ENTRY", help="End just before this message.")
    ] = None,
    tree: Annotated[bool, typer.Option("--tree", help="Copy every branch and lane.")] = False,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Copy a session's branch into a new session, and print its id.

    $ perdure session fork ticket-7 ticket-7b --at 4f2a91c0
    """
    if (at_entry is not None) + (before is not None) + tree > 1:
        raise typer.BadParameter("give at most one of --at, --before and --tree.")
    session = at(ctx).session(id, lane)
    end, before = (
        None if each is None else _entry_id(session, each) for each in (at_entry, before)
    )
    other = session.fork(new_id, at=end, before=before, tree=tree)
    print_json({"id": other.id, "parent_id": session.id}) if as_json else say(inert(other.id))


def _entry_id(session: Session, start: str) -> str:
    try:
        return session.entry(start).id
    except NotFoundError:
        return unique_prefix(start, [entry.id for entry in session.entries()])


def steer(
    ctx: typer.Context,
    id: SessionId,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to tell the model.")],
    follow_up: Annotated[
        bool, typer.Option("--follow-up", help="Wait until the agent would have finished.")
    ] = False,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Send a message that the agent reads at its next turn.

    $ perdure session steer ticket-7 "Use euros."
    $ perdure session steer ticket-7 "Then mail me." --follow-up
    """
    if not text.strip():  # most likely a variable that is not set
        raise typer.BadParameter("it is empty.", param_hint="TEXT")
    session = at(ctx).session(id, lane)
    queued = session.follow_up(text) if follow_up else session.steer(text)
    when = {"steer": "at its next turn", "followUp": "when it has finished"}
    note = f"The agent of {session.id} reads it {when.get(queued.queue, 'when it next runs')}."
    done(note, as_json, id=session.id, entry_id=queued.id, queue=queued.queue)


def abort(ctx: typer.Context, id: SessionId, lane: Lane = "main", as_json: AsJson = False) -> None:
    """Stop the agent that is at work in a session.

    $ perdure session abort ticket-7
    """
    session = at(ctx).session(id, lane)
    is_open, withdrawn = session.in_flight() is not None, session.abort()
    note = f"Asked {session.id} to stop." if is_open else f"Nothing is running in {session.id}."
    done(note, as_json, id=session.id, aborted=is_open, withdrawn=withdrawn)
    for queued in () if as_json else withdrawn:
        hint(f"Withdrawn: {tables.cut(queued.message.text if queued.message else queued.id, 200)}")


def approve(
    ctx: typer.Context,
    id: SessionId,
    call: CallId = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Run it with these arguments instead.")
    ] = None,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Let a call that waits for approval run.

    $ perdure session approve ticket-7
    $ perdure session approve ticket-7 call_9f2 --arguments '{"dollars": 20}'
    """
    changed = None if arguments is None else json_value(arguments)
    if arguments is not None and not isinstance(changed, dict):
        raise typer.BadParameter("it must be a JSON object.", param_hint="--arguments")
    session = at(ctx).session(id, lane)
    session.approve(call := _call_id(session, call), arguments=changed)
    _decided(session, call, "approve", "Approved", as_json)


def deny(
    ctx: typer.Context,
    id: SessionId,
    call: CallId = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What the model is told.")] = "",
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Refuse a call that waits for approval.

    $ perdure session deny ticket-7 --reason "Too much."
    """
    session = at(ctx).session(id, lane)
    session.deny(call := _call_id(session, call), reason)
    _decided(session, call, "deny", "Denied", as_json)


def resolve(
    ctx: typer.Context,
    id: SessionId,
    call: Annotated[str, typer.Argument(metavar="CALL", help="The call's id.")],
    result: Annotated[str, typer.Argument(metavar="RESULT", help="What the model is told.")],
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Give the real result of a call that was cut off. It does not run.

    $ perdure session resolve ticket-7 call_9f2 "Paid, receipt 118."
    """
    session = at(ctx).session(id, lane)
    session.resolve(call := _call_id(session, call), result)
    _decided(session, call, "resolve", "Resolved", as_json)


def _call_id(session: Session, start: str | None) -> str:
    waiting, flight = [call.id for call in session.pending()], session.in_flight()
    if start is not None:
        return unique_prefix(
            start, waiting + [call.id for call in (flight.calls if flight else ())]
        )
    if not waiting:
        raise NotFoundError(f"No call waits for a decision in session {session.id!r}.")
    if len(waiting) > 1:
        raise ConflictError(f"Several calls wait. Name one: {', '.join(map(repr, waiting))}.")
    return waiting[0]


def _decided(session: Session, call: str, verdict: str, past: str, as_json: bool) -> None:
    done(f"{past} {call} in {session.id}.", as_json, id=session.id, call_id=call, verdict=verdict)
    if not as_json and (flight := session.in_flight()) and flight.status == "interrupted":
        hint("The agent goes on when a worker, your script or `session resume` takes it up.")


def resume(
    ctx: typer.Context, id: SessionId, module: Module, lane: Lane = "main", as_json: AsJson = False
) -> None:
    """Go on with a session's agent in this process. One that failed tries again.

    The module must have the agent that began the work: the one with its name, or only one.

    $ perdure session resume ticket-7 --module support.py
    """
    session = at(ctx).session(id, lane)
    if flight := session.in_flight():
        result = _agent(module, flight.agent).resume(session)
    elif failed := failed_run(session):
        instructions = failed.intent.get("systemPromptOverride")
        result = _agent(module, failed.agent).run(session, instructions=instructions)
    else:
        raise ConflictError(f"Session {session.id!r} has no work to resume.")
    if as_json:
        fields = {"text": result.text, "pending": result.pending, "error": result.error}
        print_json({"id": session.id, "status": result.status} | fields)
    else:
        if result.message:
            transcript.show(result.message, full=True)
        say(tables.heading(session.id, result.status, result.error))
    raise typer.Exit(result.status == "failed")


def _agent(module: str, name: str | None) -> Agent:
    members = vars(modules.load(module)).values()
    agents = {each for each in members if isinstance(each, Agent) and each.name == name}
    if len(agents) != 1:
        wanted = f"named {name!r}" if name else "without a name"
        raise NotFoundError(f"{module} must have one agent {wanted}, and has {len(agents)}.")
    return agents.pop()


def erase(
    ctx: typer.Context,
    id: SessionId,
    entry: Annotated[str, typer.Argument(metavar="ENTRY", help="The entry's id.")],
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Remove one entry's content for good.

    Forks, exports and other messages that quote it are not changed.

    $ perdure session erase ticket-7 4f2a91c0
    """
    session = at(ctx).session(id)
    require_whole(id, session.id, yes)
    require_whole(entry, entry := _entry_id(session, entry), yes)
    confirm(f"Erase entry {entry} of session {session.id} for good?", yes)
    session.erase(entry)
    done(f"Erased {entry} from {session.id}.", as_json, id=session.id, erased=entry)


def delete(ctx: typer.Context, id: SessionId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a session for good.

    $ perdure session delete ticket-7
    """
    session = at(ctx).session(id)
    require_whole(id, session.id, yes)
    confirm(f"Delete session {session.id} for good?", yes)
    session.delete()
    done(f"Deleted session {session.id}.", as_json, id=session.id, deleted=True)


COMMANDS: dict[str, Any] = {
    each.__name__: each
    for each in (steer, approve, deny, resolve, resume, abort, fork, erase, delete)
}
