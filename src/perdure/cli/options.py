"""The arguments and options that several commands share, and how their text is read."""

import re
import sys
from typing import Annotated, Any, get_args

import typer

from perdure import plain
from perdure.cli.output.terminal import is_inert
from perdure.cli.place import Place
from perdure.display import typed_value
from perdure.errors import PerdureError
from perdure.ids import now_ms
from perdure.log import Kind, Query
from perdure.session.fold import SESSIONS
from perdure.state.fold import STATES
from perdure.workflows.fold import RUNS

SCREENFUL = 30

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _id_argument(kind: Kind[Any], name: str, help: str) -> Any:
    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        try:
            log = Place(ctx.find_root().params.get("store")).store.log
            found = log.summaries(kind, Query(prefix=incomplete, limit=200))
        except PerdureError:
            return []
        return [each.id for each in found if is_inert(each.id)]

    return typer.Argument(metavar=name, help=help, autocompletion=complete)


def status_option(choices: Any) -> Any:
    return typer.Option(
        "--status", metavar="STATUS", help=f"One of {', '.join(get_args(choices))}."
    )


def age(text: str) -> float:
    """In seconds."""
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text)):
        raise typer.BadParameter(f"{text!r} is not an age such as 90s, 15m, 12h, 30d or 2w.")
    return float(found[1]) * _SECONDS[found[2]]


def _time_ago(text: str) -> int:
    return max(0, int(now_ms() - 1000 * age(text)))


def json_value(text: str) -> plain.Json:
    try:
        return typed_value(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r:.80} is not valid JSON: {error}.") from None


def rows_wanted(limit: int | None, as_json: bool) -> int | None:
    """A person gets a screenful. A program gets everything, unless it asks for less."""
    if limit is None and sys.stdout.isatty() and not as_json:
        return SCREENFUL
    return min(limit, 2**53) if limit else None


SessionId = Annotated[str, _id_argument(SESSIONS, "ID", "The session's id, or a start of it.")]
RunId = Annotated[str, _id_argument(RUNS, "ID", "The run's id, or a start of it.")]
StateName = Annotated[str, _id_argument(STATES, "NAME", "The state's name, or a start of it.")]

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")]
Full = Annotated[bool, typer.Option("--full", help="Do not fold long results and thinking.")]
Lane = Annotated[str, typer.Option("--lane", metavar="NAME", help="The session's lane.")]
Prefix = Annotated[str, typer.Option(metavar="TEXT", help="Only ids that begin with this.")]
Limit = Annotated[
    int | None,
    typer.Option(
        "--limit",
        "-n",
        min=0,
        metavar="N",
        help=f"At most this many, or 0 for all. A terminal gets {SCREENFUL}.",
    ),
]
Since = Annotated[
    int | None,
    typer.Option(
        parser=_time_ago, metavar="AGE", help="Only what changed within 15m, 12h, 30d ..."
    ),
]
Output = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
]
Module = Annotated[
    str,
    typer.Option(
        "--module",
        "-m",
        metavar="MODULE",
        help="The code to go on with: a module's name, or a .py file.",
    ),
]
AcceptEdits = Annotated[
    bool, typer.Option("--accept-edits", help="Keep lines that were edited by hand.")
]
GuessLinks = Annotated[
    bool, typer.Option("--guess-links", help="Join a lost entry to the one before it, unproven.")
]
