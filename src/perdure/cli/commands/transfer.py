"""`import` and `copy`: bringing streams into a store."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.options import AcceptEdits, AsJson, GuessLinks
from perdure.cli.output import problems
from perdure.cli.output.terminal import complain, done, hint, print_json, progress
from perdure.cli.place import NOUNS, at
from perdure.display import counted
from perdure.store import open as open_store

if TYPE_CHECKING:
    from perdure.formats import ImportReport


def import_sessions(
    ctx: typer.Context,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A session file, or a folder.")],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Its id here. By default its own.")
    ] = None,
    accept_edits: AcceptEdits = False,
    guess_links: GuessLinks = False,
    as_json: AsJson = False,
) -> None:
    """Bring in a session file or a folder of them, with their runs.

    The source is only read, and it is safe to import it again. The exit status is 1 if a file
    was refused, or was damaged and had to be mended.

    $ perdure import session.jsonl --id ticket-7
    $ perdure import ~/.pi/agent/sessions
    """
    from perdure.formats import import_file, import_folder

    if not os.path.isdir(path):
        options: Any = {"id": id, "accept_edits": accept_edits, "guess_links": guess_links}
        with progress("Importing") as report:
            file = import_file(at(ctx).store, path, progress=report, **options)
        print_json(file) if as_json else _show(file)
        raise typer.Exit(file.is_damaged)
    if id is not None or accept_edits or guess_links:
        raise typer.BadParameter("--id, --accept-edits and --guess-links are for one file.", ctx)
    with progress("Importing") as report:
        folder = import_folder(at(ctx).store, path, progress=report)
    if as_json:
        print_json(folder)
    else:
        for file in folder.imported:
            if file.problems:
                _show(file)
        for other in folder.skipped:
            hint(f"Skipped {other.path}, which is not a session.")
        for refusal in folder.refused:
            complain(
                refusal.error
                if refusal.path in refusal.error
                else f"{refusal.path}: {refusal.error}"
            )
        new = sum(file.is_new for file in folder.imported)
        known = f", and had {len(folder.imported) - new:,} already" * (new < len(folder.imported))
        done(f"Imported {counted(new, 'session')}{known}.", False)
    raise typer.Exit(bool(folder.refused) or any(file.is_damaged for file in folder.imported))


def _show(file: "ImportReport") -> None:
    counts = counted(file.messages, "message")
    counts += f", {counted(len(file.runs), 'run')}" * bool(file.runs)
    what = f"Imported {file.path} as" if file.is_new else f"{file.path} was imported before, as"
    done(f"{what} {file.id} ({counts}).", False)
    problems.show(file.problems, remedies=True)


def copy(
    ctx: typer.Context,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A folder or a postgresql:// URL.")
    ],
    as_json: AsJson = False,
) -> None:
    """Copy the store to a folder or to PostgreSQL.

    It only adds to the target, checks what it wrote, and is safe to interrupt and repeat.

    $ perdure copy backup/
    $ perdure copy postgresql://app@db.example.com/app
    """
    from perdure.store.copy import copy

    if not target:
        raise typer.BadParameter("it is empty.", param_hint="TARGET")
    with open_store(target) as other, progress("Copying") as report:
        results = copy(at(ctx).store, other, lambda _, count, total: report(count, total))
    failures = [each for each in results if not each.ok]
    if as_json:
        print_json(results)
    else:
        for each in failures:
            complain(f"{NOUNS[each.kind]} {each.id!r}: {each.detail}")
        counts = Counter(each.outcome for each in results)
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
        done(f"{other.log.location}: {outcomes or 'nothing to copy'}.", False)
    raise typer.Exit(bool(failures))


COMMANDS: dict[str, Any] = {"import": import_sessions, "copy": copy}
