"""The commands that read sessions."""

import sys
from collections import defaultdict
from typing import Annotated, Any, Literal

import typer
from msgspec.structs import asdict, replace

from perdure.cli.options import (
    AsJson,
    Full,
    Lane,
    Limit,
    Output,
    Prefix,
    SessionId,
    Since,
    json_value,
    rows_wanted,
    status_option,
)
from perdure.cli.output import advice, tables, transcript, units
from perdure.cli.output.files import destination
from perdure.cli.output.tables import COST, ID, STATUS, TOKENS, UPDATED, Column, number
from perdure.cli.output.terminal import done, paint, print_json, progress, say, warn
from perdure.cli.output.tree import tree_lines
from perdure.cli.place import at
from perdure.display import counted
from perdure.session.events import Event, event_of
from perdure.session.messages import Entry
from perdure.store.attention import of_session
from perdure.store.sessions import Status

Last = Annotated[
    int, typer.Option("--last", "-n", min=0, metavar="N", help="How many entries of the end.")
]


def list_sessions(
    ctx: typer.Context,
    status: Annotated[Status | None, status_option(Status)] = None,
    prefix: Prefix = "",
    metadata: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only those with this metadata.")
    ] = None,
    since: Since = None,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """List sessions, the last changed first.

    $ perdure session list --status waiting
    $ perdure session list --metadata user=ada --since 2d --json
    """
    if not all("=" in pair for pair in metadata or ()):
        raise typer.BadParameter("write it as KEY=VALUE.", param_hint="--metadata")
    pairs, limit = (pair.split("=", 1) for pair in metadata or ()), rows_wanted(limit, as_json)
    found = at(ctx).store.sessions(
        status=status,
        prefix=prefix,
        metadata={key: json_value(value) for key, value in pairs},
        since=since or 0,
        limit=limit,
    )
    if as_json:
        print_json(found)
    elif not found:
        at(ctx).found_none("No sessions were found.")
    else:
        tables.table(
            (ID, STATUS, UPDATED, number("MSGS"), TOKENS, COST, Column("TITLE", least=14)),
            (
                (s.id, s.status, s.updated, s.messages, s.tokens, s.cost, " ".join(title.split()))
                for s in found
                for title in [s.name or s.title or s.error or ""]
            ),
        )
        tables.mention_more(found, limit)


def show(
    ctx: typer.Context,
    id: SessionId,
    last: Last = 50,
    every: Annotated[bool, typer.Option("--all", help="The whole branch.")] = False,
    full: Full = False,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Show the end of a session's transcript, and what it waits for.

    $ perdure session show ticket-7
    $ perdure session show ticket-7 --all | less
    """
    place = at(ctx)
    session = place.session(id, lane)
    info, view = session.info(), session.journal.view
    entries = session.branch(newest_first=True, limit=None if every else last)[::-1]
    listed = view.fold.summary(view.header)
    summary = place.store.describe_session(listed)
    has_earlier = (entries[0].parent_id if entries else info.lanes[lane]) is not None
    if as_json:
        work = {"in_flight": session.in_flight(), "pending": session.pending()}
        ending = {"queued": session.queued(), "has_earlier": has_earlier, "entries": entries}
        print_json(asdict(info) | asdict(summary) | work | ending)
        return
    facts = counted(summary.messages, "message"), units.spent(summary.tokens, summary.cost)
    say(tables.heading(session.id, summary.status, info.name, *facts), "")
    if has_earlier:
        say(paint("… earlier entries with --last N or --all", "dim"), "")
    for entry in entries:
        transcript.show(entry, full=full)
    for queued in session.queued():
        text = tables.cut(queued.message.text if queued.message else queued.id, 200)
        say(f"{paint('Queued', 'bold yellow')}  {paint(queued.queue, 'dim')}", f"  {text}", "")
    for item in of_session(place.store, listed):
        advice.show(place, replace(item, actions=()) if item.actions == ("show",) else item)


def context(
    ctx: typer.Context,
    id: SessionId,
    full: Full = False,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Show what the model sees next: compaction and edits applied.

    $ perdure session context ticket-7 --json
    """
    messages = at(ctx).session(id, lane).context()
    if as_json:
        print_json(messages)
    for message in () if as_json else messages:
        transcript.show(message, full=full)


def tail(
    ctx: typer.Context,
    id: SessionId,
    last: Last = 10,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Stop after this much quiet.")
    ] = None,
    full: Full = False,
    lane: Lane = "main",
    as_json: AsJson = False,
) -> None:
    """Follow a session as its agent works, until Ctrl-C.

    With --json, each event is one line.

    $ perdure session tail ticket-7
    $ perdure session tail ticket-7 --last 0 --json
    """
    session = at(ctx).session(id, lane)
    info = session.info()
    leaf = info.lanes[lane]
    earlier = session.branch(leaf, newest_first=True, limit=last) if leaf else []
    for entry in reversed(earlier):
        _show_event(event_of(entry.__plain__() | {"kind": "entry"}), full, as_json)
    for event in session.follow(info.position, timeout=timeout):
        if event.data.get("lane", lane) == lane:
            _show_event(event, full, as_json)


def _show_event(event: Event, full: bool, as_json: bool) -> None:
    line = event.data
    if as_json:
        print_json(event, one_line=True)
    elif line["kind"] == "entry":
        transcript.show(Entry(line), full=full)
    elif note := _note(event.type, line.get("data", line)):
        say(paint(f"· {note}", "yellow"), "")
    sys.stdout.flush()


def _note(event_type: str, data: dict[str, Any]) -> str | None:
    match event_type:
        case "held":
            return f"call {data['toolCallId']} waits for a person"
        case "decision":
            return f"{data.get('by')} chose to {data['verdict']} call {data['toolCallId']}"
        case "abort_requested":
            return "someone asked it to stop"
        case "operation_finished":
            cause = (data.get("error") or {}).get("message")
            return f"{data['outcome']}: {cause}" if cause else str(data["outcome"])
    return None


def tree(
    ctx: typer.Context,
    id: SessionId,
    every: Annotated[bool, typer.Option("--all", help="Every entry.")] = False,
    as_json: AsJson = False,
) -> None:
    """Draw a session's branches, with its lanes and labels.

    $ perdure session tree ticket-7
    """
    session = at(ctx).session(id)
    info = session.info()
    if as_json:
        print_json({"lanes": info.lanes, "labels": info.labels, "entries": session.entries()})
        return
    names = defaultdict(list)
    for entry_id, name in (*((leaf, n) for n, leaf in info.lanes.items()), *info.labels.items()):
        names[entry_id or ""].append(name)
    marks = {entry_id: ", ".join(own) for entry_id, own in names.items()}
    say(*tree_lines(session.tree(), marks, every=every))


def stats(ctx: typer.Context, id: SessionId, as_json: AsJson = False) -> None:
    """Show a session's tokens and cost, for each model.

    $ perdure session stats ticket-7
    """
    found = at(ctx).session(id).stats()
    if as_json:
        models = {name: asdict(u) | {"cost": u.cost} for name, u in found.by_model.items()}
        total = asdict(found.usage) | {"cost": found.usage.cost}
        print_json(asdict(found) | {"usage": total, "by_model": models})
        return
    counts = (TOKENS._replace(title=title) for title in ("INPUT", "OUTPUT", "CACHED", "TOKENS"))
    tables.table(
        (Column("MODEL", "bold", least=12), *counts, COST),
        (
            (name, u.input, u.output, u.cache_read + u.cache_write, u.tokens, u.cost)
            for name, u in (*found.by_model.items(), ("total", found.usage))
        ),
    )


def export(
    ctx: typer.Context,
    id: SessionId,
    format: Annotated[
        Literal["pi", "v4", "markdown", "html"],
        typer.Option("--format", "-f", help="What to write."),
    ] = "markdown",
    output: Output = None,
    branch_only: Annotated[bool, typer.Option("--branch-only", help="No other branches.")] = False,
    lane: Lane = "main",
    as_json: Annotated[bool, typer.Option("--json", help="With -o, report as JSON.")] = False,
) -> None:
    """Write a session as a pi file, a v4 log, Markdown or one HTML page.

    $ perdure session export ticket-7 --format html -o ticket-7.html
    $ perdure session export ticket-7 --format pi > ticket-7.jsonl
    """
    from perdure.formats import export_session

    session, notes = at(ctx).session(id, lane), []
    with destination(output, at(ctx).store.log.location) as out, progress("Exporting") as report:
        if format == "html":
            from perdure.viewer import export_html

            export_html(session, out, branch_only=branch_only)
        else:
            notes = export_session(
                session, format, out, branch_only=branch_only, progress=report
            ).notes
    for note in notes:
        warn(note)
    if output not in (None, "-"):
        done(f"Wrote {output}.", as_json, id=session.id, format=format, path=output, notes=notes)


COMMANDS: dict[str, Any] = {
    "list": list_sessions,
    "show": show,
    "context": context,
    "tail": tail,
    "tree": tree,
    "stats": stats,
    "export": export,
}
