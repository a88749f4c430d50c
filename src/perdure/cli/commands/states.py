"""The commands for shared state."""

from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from perdure.cli.options import (
    AsJson,
    DryRun,
    Limit,
    Output,
    Prefix,
    StateName,
    Yes,
    rows_wanted,
)
from perdure.cli.output import tables, units
from perdure.cli.output.files import destination
from perdure.cli.output.tables import ID, STATUS, UPDATED, Column, number
from perdure.cli.output.terminal import confirm, done, json_text, paint, print_json, say
from perdure.cli.place import at, require_whole
from perdure.display import counted
from perdure.errors import NotFoundError
from perdure.plain import to_plain
from perdure.state.versions import Difference

Version = Annotated[
    int | None, typer.Option("--version", min=0, metavar="N", help="As it was at this version.")
]


def list_states(
    ctx: typer.Context, prefix: Prefix = "", limit: Limit = None, as_json: AsJson = False
) -> None:
    """List the states, the last changed first.

    $ perdure state list
    """
    found = at(ctx).store.states(prefix=prefix, limit=(limit := rows_wanted(limit, as_json)))
    if as_json:
        fields = ("id", "status", "created", "updated")
        print_json([{name: getattr(s, name) for name in fields} | s.details for s in found])
    elif not found:
        at(ctx).found_none("No states were found.")
    else:
        tables.table(
            (ID._replace(title="NAME"), STATUS, UPDATED, number("VERSION"), number("COMMANDS")),
            (
                (
                    s.id,
                    s.status,
                    s.updated,
                    s.details.get("version", 0),
                    s.details.get("commands", 0),
                )
                for s in found
            ),
        )
        tables.mention_more(found, limit)


def show(
    ctx: typer.Context,
    name: StateName,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A part, such as jobs/j1.")] = "",
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """Print a state's document, or a part of it.

    $ perdure state show board jobs/j1
    $ perdure state show board --version 12 --json
    """
    value: Any = at(ctx).state(name).read(version)
    for step in path.split("/") if path else ():
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            if isinstance(value, str):
                raise TypeError
            value = value[key if hasattr(value, "keys") else int(key)]
        except (LookupError, TypeError, ValueError):
            raise NotFoundError(f"State {name!r} has nothing at {path!r}.") from None
    print_json(to_plain(value)) if as_json else say(json_text(to_plain(value), 2))


def history(
    ctx: typer.Context,
    name: StateName,
    diff: Annotated[bool, typer.Option("--diff", help="With the values that changed.")] = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """List a state's versions, the newest first, and what each changed.

    $ perdure state history board --diff --limit 5
    """
    state, limit = at(ctx).state(name), rows_wanted(limit, as_json)
    changes = state.changes(max(0, state.versions()[-1] - limit) if limit else 0, limit)
    # Oldest first: a version is rebuilt from an earlier one, or else from the start of the log.
    diffs = {change.version: state.diff(change.version) for change in changes if diff}
    changes.reverse()
    if as_json:
        print_json([asdict(c) | {"diff": diffs[c.version]} if diff else c for c in changes])
        return
    for change in changes if diff else ():
        title = f"version {change.version}"
        say(tables.heading(title, units.clock(change.at), change.command))
        say(*(line for each in diffs[change.version] for line in _lines(each)), "")
    if not diff:
        texts = Column("COMMAND", least=12), Column("CHANGED", least=20)
        tables.table(
            (number("VERSION"), UPDATED._replace(title="WHEN"), *texts),
            ((c.version, c.at, c.command or "", ", ".join(c.paths) or "all") for c in changes),
        )
    tables.mention_more(changes, limit)


def _lines(difference: Difference) -> list[str]:
    path = difference.path + "[]" * (difference.kind == "appended")
    sides = [
        ("-", difference.before, "red", difference.kind in ("removed", "changed")),
        ("+", difference.after, "green", difference.kind != "removed"),
    ]
    return [
        paint(tables.cut(f"  {sign} {path}: {json_text(value)}", tables.width()), style)
        for sign, value, style, is_shown in sides
        if is_shown
    ]


def import_state(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new state's name.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="A JSON object. It is only read.")],
    history: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="A list that only grows.")
    ] = None,
    cold: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="A value to load only on demand.")
    ] = None,
    receipts: Annotated[
        str, typer.Option(metavar="KEY", help="The key with the receipts of earlier commands.")
    ] = "$receipts",
    as_json: AsJson = False,
) -> None:
    """Create a state from a JSON file, whole or not at all.

    $ perdure state import board board.json --history 'jobs/*/history'
    """
    store = at(ctx).store
    state = store.import_state(
        name, file, histories=history or (), cold=cold or (), receipts=receipts
    )
    done(f"Imported {file} as {name}.", as_json, id=name, version=state.versions()[-1])


def export(
    ctx: typer.Context,
    name: StateName,
    output: Output = None,
    version: Version = None,
    receipts: Annotated[bool, typer.Option("--receipts", help="With those of commands.")] = False,
    salvage: Annotated[bool, typer.Option("--salvage", help="Pass over what is damaged.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With -o, report as JSON.")] = False,
) -> None:
    """Write a state's whole document as JSON, while writers go on.

    $ perdure state export board --receipts -o board.json
    """
    state = at(ctx).state(name)
    with destination(output, at(ctx).store.log.location) as out:
        state.export_to(out, version=version, receipts=receipts, salvage=salvage)
    if output not in (None, "-"):
        done(f"Wrote {output}.", as_json, id=state.name, path=output)


def prune(
    ctx: typer.Context,
    name: StateName,
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="How many versions stay.")],
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Drop a state's old versions. Histories and receipts stay.

    $ perdure state prune board --keep 100
    """
    state = at(ctx).state(name)
    require_whole(name, state.name, yes)
    if (count := state.prune(keep, dry_run=True)) and not dry_run:
        confirm(f"Drop {counted(count, 'version')} of {state.name} for good?", yes)
        count = state.prune(keep)
    note = f"{'Would drop' if dry_run else 'Dropped'} {counted(count, 'version')}."
    done(note, as_json, id=state.name, versions=count, dry_run=dry_run)


def accept_losses(
    ctx: typer.Context, name: StateName, yes: Yes = False, as_json: AsJson = False
) -> None:
    """After a repair that lost records, go on with what was saved.

    $ perdure state accept-losses board
    """
    state = at(ctx).state(name)
    confirm(f"Go on with {state.name} as it is? A lost command may run a second time.", yes)
    count = state.accept_losses()
    done(f"Accepted {counted(count, 'lost record')}.", as_json, id=state.name, lost=count)


def delete(ctx: typer.Context, name: StateName, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a state for good, with its past and its receipts.

    $ perdure state delete board
    """
    state = at(ctx).state(name)
    require_whole(name, state.name, yes)
    confirm(f"Delete state {state.name} for good?", yes)
    state.delete()
    done(f"Deleted state {state.name}.", as_json, id=state.name, deleted=True)


COMMANDS: dict[str, Any] = {
    "list": list_states,
    "show": show,
    "history": history,
    "import": import_state,
    "export": export,
    "prune": prune,
    "accept-losses": accept_losses,
    "delete": delete,
}
