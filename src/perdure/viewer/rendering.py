"""The templates, which the pages and the export share. Everything in them is escaped."""

import shlex
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from perdure.display import counted, dollars, iso, visible
from perdure.viewer import links, text


def _time(ms: int | None) -> Markup:
    """In UTC. The script turns it into local time, so a page does not change as the clock runs."""
    if not ms or ms < 0:
        return Markup()
    moment = iso(ms)
    return Markup(f'<time datetime="{moment}">{moment[:10]} {moment[11:16]} UTC</time>')


def _command(location: str, words: str, id: str) -> str:
    if not id.isprintable():  # it could not be copied from a page; `status` knows how to spell it
        return shlex.join(["perdure", "--store", location, "status"])
    guard = ["--"] if id.startswith("-") else []
    return shlex.join(["perdure", "--store", location, *words.split(), *guard, id])


_environment = Environment(
    loader=PackageLoader("perdure.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {"link": links.link, "anchor": links.anchor, "command": _command}
_environment.filters |= {
    "time": _time,
    "markdown": text.markdown,
    "clip": text.clip,
    "json": text.json_text,
    "pretty": text.pretty,
    "dollars": dollars,
    "count": counted,
    "duration": text.duration,
}


def chunks(template: str, /, **context: Any) -> Iterator[bytes]:
    pieces = _environment.get_template(template).generate(context)
    while some := list(islice(pieces, 200)):
        yield visible("".join(some)).encode()


def render(template: str, /, **context: Any) -> bytes:
    return b"".join(chunks(template, **context))
