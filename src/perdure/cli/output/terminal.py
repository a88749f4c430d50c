"""Text, colour, JSON, questions and progress. Results go to stdout, and all else to stderr."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import Any, TextIO

import msgspec

from perdure.errors import PerdureError

PATIENCE_SECONDS = 0.3  # quicker work shows no progress bar

# C1 controls, line separators, marks that reorder text, and halves of surrogate pairs.
_BEYOND_ASCII = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_LINE = re.compile(f"[\0-\x1f{_BEYOND_ASCII}]")
_IN_TEXT = re.compile(f"[\0-\x08\x0b-\x1f{_BEYOND_ASCII}]")
_IN_JSON = re.compile(f"[{_BEYOND_ASCII}]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}


def inert(text: str, *, lines: bool = False) -> str:
    """With whatever a terminal would act on spelled out. `lines` keeps line breaks and tabs."""
    if text.isprintable():
        return text
    if lines:
        return _IN_TEXT.sub(_spelled, text.replace("\r\n", "\n"))
    return _IN_LINE.sub(_spelled, text)


def _spelled(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()


def is_inert(text: str) -> bool:
    return not _IN_LINE.search(text)


def without_passwords(text: str) -> str:
    text = re.sub(r"(://[^:/@\s]*):[^@/]*@", r"\1@", text)
    text = re.sub(r"(?<=[?&])\w*(?:password|secret)=[^&\s]*&?", "", text)
    return text.rstrip("?&") if "://" in text else text


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """One line of any text, inert and in this style."""
    if not (style and text and has_colour(stream or sys.stdout)):
        return inert(text)
    codes = ";".join(str(_STYLES[name]) for name in style.split())
    return f"\x1b[{codes}m{inert(text)}\x1b[0m"


def say(*lines: str) -> None:
    """Print lines that are inert already."""
    sys.stdout.write("".join(f"{line}\n" for line in lines))


def _aside(text: str) -> None:
    with suppress(OSError):  # this may be the message that says so
        sys.stdout.flush()
    print(text, file=sys.stderr, flush=True)


def hint(text: str) -> None:
    _aside(paint(text, "dim", sys.stderr))


def warn(text: str) -> None:
    _aside(f"{paint('warning:', 'bold yellow', sys.stderr)} {inert(text)}")


def complain(text: str) -> None:
    message = inert(without_passwords(text), lines=True)
    _aside(f"{paint('error:', 'bold red', sys.stderr)} {message}")


def done(text: str, as_json: bool, **fields: Any) -> None:
    """Report a change: as a sentence, or as these fields."""
    if as_json:
        print_json(fields)
    else:
        say(f"{paint('✓', 'green')} {inert(text)}" if sys.stdout.isatty() else inert(text))


def json_text(value: Any, indent: int | None = None) -> str:
    """Exact, and inert too."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=_plain)
    return text if text.isascii() else _IN_JSON.sub(lambda c: f"\\u{ord(c[0]):04x}", text)


def _plain(value: Any) -> Any:
    return value.__plain__() if hasattr(value, "__plain__") else msgspec.structs.asdict(value)


def print_json(value: Any, *, one_line: bool = False) -> None:
    """Always as UTF-8, whatever the locale."""
    text = json_text(value, 2 if sys.stdout.isatty() and not one_line else None)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.buffer.flush()


def confirm(question: str, is_agreed: bool) -> None:
    """Return only if the user says yes."""
    if is_agreed:
        return
    sys.stdout.flush()
    print(f"{paint(question, 'bold', sys.stderr)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        _aside("")
    if answer.strip().lower() not in ("y", "yes"):
        raise PerdureError("Nothing was changed. To go ahead without being asked, pass --yes.")


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Gives a function to call with how much is done, and how much there is."""
    from_time, bars = monotonic() + PATIENCE_SECONDS, list[tuple[Any, Any]]()

    def report(completed: int, total: int | None) -> None:
        if not bars and monotonic() > from_time and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            bars.append((stack.enter_context(bar), bar.add_task(label, total=total)))
        for bar, task in bars:
            bar.update(task, completed=completed, total=total)

    with ExitStack() as stack:
        yield report
