"""The commands that keep running: `worker`, `ui` and `demo`."""

from typing import Annotated, Any

import typer

from perdure.cli import modules
from perdure.cli.output.terminal import hint, inert, say
from perdure.cli.place import at


def demo() -> None:
    """Kill a working agent, resume it, and see its refund paid once.

    It needs no key, and leaves nothing behind.

    $ perdure demo
    """
    from perdure.cli.demo import show_demo

    show_demo()


def worker(
    ctx: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="MODULE", help="A module's name, or a .py file.")
    ],
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Runs at a time.")] = 16,
    grace: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For steps to finish on a stop.")
    ] = 30,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Stop once nothing is due.")
    ] = False,
) -> None:
    """Run a module's workflows and named agents as they come due.

    Any number of workers may share a store. On SIGTERM or Ctrl-C, the steps in progress finish
    and the rest stays queued.

    $ perdure worker jobs
    $ perdure worker app/jobs.py --concurrency 4 --until-idle
    """
    import logging

    class Inert(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return inert(super().format(record), lines=True)

    store, sources = at(ctx).store, [modules.load(name) for name in names]
    if not (logger := logging.getLogger("perdure")).hasHandlers():  # the module may have its own
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(Inert("%(asctime)s %(levelname)s %(message)s"))
    crew = store.worker(*sources, concurrency=concurrency, grace=grace)
    hint(f"Working on {', '.join([*crew.workflows, *crew.agents])} in {store.log.location}.")
    crew.run(until_idle=until_idle)


def ui(
    ctx: typer.Context,
    port: Annotated[
        int, typer.Option(min=0, max=65_535, metavar="N", help="By default, any that is free.")
    ] = 0,
    opens: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
) -> None:
    """Serve the viewer to this machine, and print its address.

    The address has a secret token. Whoever knows it can read and steer the store.

    $ perdure ui --open
    """
    from perdure.viewer import serve

    def announce(url: str) -> None:
        say(url)
        hint("Stop with Ctrl-C.")
        if opens:
            typer.launch(url)

    serve(at(ctx).store, port=port, on_ready=announce)


COMMANDS: dict[str, Any] = {"worker": worker, "ui": ui, "demo": demo}
