"""The text of a record that a search looks at."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from perdure.log import Record
from perdure.plain import Json
from perdure.session.readable import readable

_ESCAPE = re.compile(r'\\([nrt"\\])')


class Passage(NamedTuple):
    role: str
    text: str


def of_session(line: Record) -> Passage | None:
    if line["kind"] == "fact":
        return Passage(line["fact"], line.get("name") or line.get("label") or "")
    if line["kind"] != "entry":
        return None
    shown, texts = readable(line), []
    for kind, text, name in shown.parts:
        if kind == "call" and shown.role != "bashExecution":
            text = f"{name} {_unescaped(text)}"
        texts.append(_unescaped(text) if kind == "data" else text)
    return Passage(shown.role, "\n".join(texts))


def _unescaped(json: str) -> str:
    """Or the n of a line break would become part of the next word."""
    return _ESCAPE.sub(lambda found: found[1].strip("nrt") or " ", json)


def of_run(record: Record) -> Passage:
    role, get = record.get("type", "input"), record.get
    error = get("error") or {}
    values = [get(name) for name in ("input", "preview", "result", "value", "message")]
    values += error.get("type"), error.get("message")
    if role != "step" or "input" in record or "preview" in record:
        values.insert(0, get("workflow") or get("name"))
    return Passage(role, " ".join(_texts(values)))


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield f"{name}:"
            yield from _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
