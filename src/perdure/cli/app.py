"""The tree of commands, as help shows it."""

import sys
from collections.abc import Callable
from inspect import cleandoc
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from perdure.cli.commands import (
    overview,
    processes,
    runs,
    session_control,
    session_reading,
    states,
    transfer,
    upkeep,
)
from perdure.cli.output.terminal import say
from perdure.cli.place import Place

BROKEN_PIPE = 141  # what a shell reports for SIGPIPE


class BareFlags:
    """Help would show `<bool>` after each flag, as if it took a value."""

    def format_help(self: Any, ctx: Any, formatter: Any) -> None:
        for parameter in self.get_params(ctx):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        super().format_help(ctx, formatter)  # type: ignore[misc]


class Command(BareFlags, TyperCommand):
    pass


class Group(BareFlags, TyperGroup):
    pass


class Root(Group):
    def invoke(self, ctx: Any) -> Any:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            raise typer.Exit(BROKEN_PIPE) from None

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands, key=lambda name: name not in ("status", *_GROUPS))


def _add(group: typer.Typer, panel: str | None, commands: dict[str, Callable[..., None]]) -> None:
    """The lines of a docstring that begin with `$` are its examples."""
    for name, command in commands.items():
        text, _, examples = cleandoc(command.__doc__ or "").partition("\n\n$ ")
        paragraphs = (paragraph.replace("\n", " ") for paragraph in text.split("\n\n"))
        group.command(
            name,
            cls=Command,
            help="\n\n".join(paragraphs),
            epilog=_examples(examples),
            rich_help_panel=panel,
            context_settings={"ignore_unknown_options": name == "search"},  # `rm -rf` is text
        )(command)


def _examples(text: str) -> str:
    return "[bold]Examples[/]\n" + "\n".join(f"[dim]$[/] {line}" for line in text.split("\n$ "))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"perdure {version('perdure')}")
        raise typer.Exit


app = typer.Typer(
    cls=Root,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples("perdure demo\n$ perdure status\n$ perdure session show ticket-7"),
)


@app.callback()
def _root(
    ctx: typer.Context,
    store: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|URL",
            help="A folder or a postgresql:// URL. By default $PERDURE_STORE, else ./.perdure.",
        ),
    ] = None,
    escaped: Annotated[
        bool, typer.Option("--escaped", help=r"Read escapes such as \x1b in all arguments.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Crash-proof state for AI agents: see what happened, and settle it."""
    ctx.obj = Place(store)
    ctx.call_on_close(ctx.obj.close)


_GROUPS = {
    "session": (
        "Read and steer conversations.",
        session_reading.COMMANDS | session_control.COMMANDS,
    ),
    "run": ("Follow and settle the runs of workflows.", runs.COMMANDS),
    "state": ("Read, import and export shared state.", states.COMMANDS),
}
for _name, (_help, _commands) in _GROUPS.items():
    _add(_group := typer.Typer(cls=Group, no_args_is_help=True, help=_help), None, _commands)
    app.add_typer(_group, name=_name, rich_help_panel="See and settle")
_add(app, "See and settle", overview.COMMANDS)
_add(app, "Start", processes.COMMANDS)
_add(app, "Look after a store", transfer.COMMANDS | upkeep.COMMANDS)
