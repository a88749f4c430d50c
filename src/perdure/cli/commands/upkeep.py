"""`check`, `repair` and `prune`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from msgspec.structs import asdict

from perdure.cli.options import AcceptEdits, AsJson, DryRun, GuessLinks, Yes, age
from perdure.cli.output import problems
from perdure.cli.output.terminal import confirm, done, inert, paint, print_json, progress, say
from perdure.cli.place import NOUNS, Place, at
from perdure.display import counted
from perdure.store.kinds import KINDS

if TYPE_CHECKING:
    from perdure.store.repair import StreamReport

Kind = Annotated[
    Literal["session", "run", "state"] | None, typer.Option(help="Which, if they share an id.")
]
_ID_HELP = "A session, run or state, or a start of its id."


def _chosen(place: Place, id: str | None, noun: str | None) -> Any:
    kinds = [kind for kind in KINDS if noun in (None, NOUNS[kind.name])]
    return {"id": id if id is None else place.find(id, *kinds), "kind": noun and kinds[0].name}


def _show(stream: "StreamReport", *, remedies: bool) -> None:
    say(f"{NOUNS[stream.kind]} {paint(stream.id, 'bold')}  {paint(stream.where, 'dim')}")
    problems.show(stream.problems, remedies=remedies)


def check(
    ctx: typer.Context,
    id: Annotated[str | None, typer.Argument(metavar="ID", help=_ID_HELP)] = None,
    kind: Kind = None,
    as_json: AsJson = False,
) -> None:
    """Read every byte, and name each problem with its line.

    The exit status is 1 if there is damage.

    $ perdure check
    $ perdure check ticket-7 --json
    """
    from perdure.store.repair import check

    place = at(ctx)
    with progress("Checking") as report:
        found = check(place.store, **_chosen(place, id, kind), progress=report)
    if as_json:
        print_json(asdict(found) | {"is_damaged": found.is_damaged})
        raise typer.Exit(found.is_damaged)
    for stream in found.findings:
        _show(stream, remedies=False)
        if stream.is_damaged:
            say(f"  {paint(place.command('repair', stream.id, kind=NOUNS[stream.kind]), 'cyan')}")
        say("")
    read = f"{counted(found.lines, 'line')} of {counted(found.streams, 'log')}"
    if damaged := sum(stream.is_damaged for stream in found.findings):
        say(paint(f"Checked {read}: {damaged:,} damaged.", "bold red"))
        raise typer.Exit(1)
    done(f"Checked {read}: no damage.", False)


def repair(
    ctx: typer.Context,
    id: Annotated[str, typer.Argument(metavar="ID", help=_ID_HELP)],
    kind: Kind = None,
    accept_edits: AcceptEdits = False,
    guess_links: GuessLinks = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Save all that can be saved of a damaged log, and keep the original.

    It shows what it would do, and asks first.

    $ perdure repair ticket-7
    $ perdure repair ticket-7 --accept-edits --yes
    """
    from perdure.store.repair import plan_repair, repair

    place = at(ctx)
    options = _chosen(place, id, kind) | {"accept_edits": accept_edits, "guess_links": guess_links}
    with progress("Reading") as report:
        stream = plan_repair(place.store, **options, progress=report)
    if stream.problems and not as_json:
        _show(stream, remedies=True)
    if stream.is_damaged and not dry_run:
        confirm(f"Repair {NOUNS[stream.kind]} {stream.id}? The original is kept.", yes)
        with progress("Repairing") as report:
            stream = repair(place.store, **options, progress=report)
    if as_json:
        print_json(stream)
    elif stream.is_repaired:
        done(f"Repaired {stream.id}. The original is kept in the store.", False)
    elif not stream.is_damaged:
        done(f"{stream.id} is not damaged, and was left as it is.", False)
    raise typer.Exit(stream.is_damaged and not stream.is_repaired)


def prune(
    ctx: typer.Context,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Spare the newest finished runs.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(parser=age, metavar="AGE", help="Only runs that ended 12h, 30d ... ago."),
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete old finished runs, with their children and their agents.

    Unfinished runs stay, with all that they refer to.

    $ perdure prune --older-than 30d --dry-run
    $ perdure prune --keep 1000 --yes
    """
    if keep is None and older_than is None:
        raise typer.BadParameter("say what to prune, with --keep, --older-than or both.", ctx)
    store = at(ctx).store
    ids = store.prune(keep=keep, older_than=older_than, dry_run=True)
    if ids and not dry_run:
        confirm(f"Delete {counted(len(ids), 'run')} for good?", yes)
        ids = store.prune(keep=keep, older_than=older_than)
    if dry_run and not as_json:
        say(*map(inert, ids))
    note = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(ids), 'run')}."
    done(note, as_json, runs=ids, dry_run=dry_run)


COMMANDS: dict[str, Any] = {"check": check, "repair": repair, "prune": prune}
