"""Stored text and values, made fit to read and unable to act."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

MARKDOWN_CHARS = 20_000  # longer text is shown as it is, since hostile Markdown parses slowly
NESTING = 20  # so is text that nests this deep, since the parser drops what lies below


def markdown(text: str) -> Markup:
    tokens = _parser.parse(text) if len(text) <= MARKDOWN_CHARS else []
    if not tokens or max(token.level for token in tokens) >= NESTING - 1:
        return Markup('<p class="verbatim">%s</p>') % text
    return Markup(_parser.renderer.render(tokens, _parser.options, {}))


def _link_close(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    while tokens[index].type != "link_open":
        index -= 1
    return f"</span> {_address(tokens[index], 'href')}"


def _image(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    token = tokens[index]
    return f'<span class="chip">image: {escape(token.content)}</span> {_address(token, "src")}'


def _address(token: Token, attribute: str) -> str:
    shown = f"{token.attrs[attribute]} {token.attrs.get('title', '')}".strip()
    return f'<span class="address">({escape(shown)})</span>'


def _cell(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    """The policy forbids the `style` that would align it."""
    side = str(tokens[index].attrs.get("style", "left")).rpartition(":")[2]
    return f'<{tokens[index].tag} class="{side}">'


# Raw HTML stays text. So do link definitions, which would vanish though a model reads them.
_parser = MarkdownIt("commonmark", {"html": False, "breaks": True, "maxNesting": NESTING})
_parser.enable(["table", "strikethrough"]).disable(["reference", "autolink"])
_parser.add_render_rule("link_open", lambda *_: '<span class="link">')
_parser.add_render_rule("link_close", _link_close)
_parser.add_render_rule("image", _image)
_parser.add_render_rule("th_open", _cell)
_parser.add_render_rule("td_open", _cell)


def clip(text: str, limit: int | None) -> str:
    return text if limit is None or len(text) <= limit else text[:limit] + "…"


def json_text(value: Any, limit: int | None = None, indent: int | None = None) -> str:
    """With a `limit`, it reads little more of a snapshot than it shows."""

    def opened(face: Any) -> Any:
        if isinstance(face, Mapping):
            return dict(islice(face.items(), limit))
        return face[:limit]

    text = ""
    for chunk in json.JSONEncoder(ensure_ascii=False, indent=indent, default=opened).iterencode(
        value
    ):
        text += chunk
        if limit is not None and len(text) > limit:
            break
    return clip(text, limit)


def pretty(value: Any, limit: int | None = None) -> str:
    """Text as it is, and anything else as JSON."""
    return clip(value, limit) if isinstance(value, str) else json_text(value, limit, 2)


def duration(ms: float) -> str:
    for size, unit in ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"), (1000, "s")):
        if ms >= size:
            return f"{ms / size:.1f} {unit}"
    return f"{max(ms, 0):.0f} ms"
