"""`status` and `search`: the two looks at a whole store."""

import re
import sys
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import asdict

from perdure.cli.options import AsJson, Limit, Since, rows_wanted
from perdure.cli.output import advice, tables
from perdure.cli.output.tables import Column, cells, cut, width
from perdure.cli.output.terminal import hint, inert, paint, print_json, progress, say, warn
from perdure.cli.place import at
from perdure.display import counted
from perdure.log import Query
from perdure.store.kinds import KINDS

if TYPE_CHECKING:
    from perdure.store.search import Hit


def status(
    ctx: typer.Context, since: Since = None, limit: Limit = None, as_json: AsJson = False
) -> None:
    """List all that needs a person, with the commands that settle it.

    That is approvals, unknown outcomes, work that was interrupted or has failed, and damage.
    The exit status is 1 if there is damage.

    $ perdure status
    $ perdure status --since 12h --json
    """
    place = at(ctx)
    items = [item for item in place.store.attention() if item.updated >= (since or 0)]
    shown = items[: rows_wanted(limit, as_json)]
    if as_json:
        print_json([asdict(item) | {"commands": advice.commands(place, item)} for item in shown])
    elif not items:
        log = place.store.log
        if any(log.summaries(kind, Query(limit=1)) for kind in KINDS):
            say("Nothing needs attention.")
        else:  # it may be the wrong folder, so this is no all-clear
            place.found_none(f"Nothing is stored in {log.location}.")
    else:
        for item in shown:
            advice.show(place, item)
        total = f"{counted(len(items), 'thing needs', 'things need')} attention."
        if hidden := len(items) - len(shown):
            total += f" See the other {hidden:,} with --limit 0."
        say(paint(total, "bold"))
        if place.hides_password:
            hint("These commands leave out the store's password: set PGPASSWORD for them.")
    raise typer.Exit(any(item.reason == "damaged" for item in items))


def search(
    ctx: typer.Context,
    text: Annotated[list[str], typer.Argument(metavar="TEXT", help="The words to find.")],
    limit: Annotated[
        int,
        typer.Option("--limit", "-n", min=0, metavar="N", help="At most this many, or 0 for all."),
    ] = 50,
    as_json: AsJson = False,
) -> None:
    """Find text in all sessions and runs.

    A message must have every word, whatever its case or accents. A word also finds longer ones
    that begin with it. Double quotes make a phrase.

    $ perdure search refund teapot
    $ perdure search '"order 7"' --json
    """
    from perdure.store.search import search

    place, errors = at(ctx), list[Exception]()
    with progress("Indexing") as report:
        query = " ".join(text)
        hits = search(place.store, query, limit or None, progress=report, on_damage=errors.append)
    if as_json:
        print_json(hits)
    elif sys.stdout.isatty():
        for (kind, id), own in groupby(hits, lambda hit: (hit.kind, hit.id)):
            say(f"{kind} {paint(id, 'bold')}", *map(_line, own), "")
    else:
        rows = ((h.kind, h.id, h.entry_id or h.seq, h.role, _flat(h.snippet)) for h in hits)
        tables.table([Column("")] * 5, rows)
    if not (hits or as_json):
        place.found_none("Nothing was found.")
    elif len(hits) == limit and not as_json:
        hint(f"These are the first {limit:,}. See all with --limit 0.")
    for error in errors:
        warn(f"Not searched: {error}")
    raise typer.Exit(bool(errors))


def _flat(text: str) -> str:
    return inert(re.sub(r"[ \t\r\n]+", " ", text))


def _line(hit: "Hit") -> str:
    text, room = hit.snippet, width() - 14
    before, match, after = map(
        _flat, (text[: hit.start], text[hit.start : hit.end], text[hit.end :])
    )
    lead = max(room // 3, room - cells(match + after))
    before, match = cut(before[::-1], lead)[::-1], cut(match, room // 2)
    after = cut(after, room - cells(before + match))
    role = paint(cut(hit.role, 10).ljust(10), "dim")
    return f"  {role}  {before}{paint(match, 'bold yellow')}{after}"


COMMANDS: dict[str, Any] = {"status": status, "search": search}
