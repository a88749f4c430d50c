"""The command line. Whatever goes wrong ends here, as one message and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from io import TextIOWrapper

import typer

from perdure.cli.app import app
from perdure.cli.output.terminal import complain, warn
from perdure.cli.place import normalised
from perdure.errors import PerdureError


def main(arguments: Sequence[str] | None = None) -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # the shell closed it
            setattr(sys, name, open(os.devnull, "w", errors="ignore"))  # noqa: SIM115
        elif isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        status = _run(sys.argv[1:] if arguments is None else arguments)
    try:
        sys.stdout.flush()
    except OSError:  # or Python would try again as it exits, and print a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _run(arguments: Sequence[str]) -> int:
    try:
        command = typer.main.get_command(app)
        return int(command.main(normalised(arguments), "perdure", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("PERDURE_DEBUG"):
            raise
        with suppress(OSError):
            if message := _explained(error):
                complain(message)
        return getattr(error, "exit_code", 1) if isinstance(error, typer.TyperException) else 1


def _explained(error: Exception) -> str:
    if isinstance(error, typer.TyperException):
        context, message = getattr(error, "ctx", None), error.format_message()
        return (
            f"{message}\nSee `{context.command_path} --help`." if context and message else message
        )
    if isinstance(error, PerdureError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or 'Input or output failed'}: {error.strerror or error}."
    return f"{type(error).__name__}: {error}\nSet PERDURE_DEBUG=1 to see where this came from."
