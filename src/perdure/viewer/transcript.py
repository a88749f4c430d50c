"""An entry or a message, arranged for the template that shows it."""

import re
from base64 import b64decode
from typing import NamedTuple

from perdure.plain import Json, JsonObject, decode
from perdure.session.readable import Readable, readable
from perdure.session.totals import Usage

_PICTURE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # SVG can hold a script
_ENDINGS = {"aborted": "aborted", "error": "failed", "length": "cut off", "deferred": "deferred"}
_BASE64 = re.compile("[A-Za-z0-9+/]+={0,2}")


class Picture(NamedTuple):
    type: str
    base64: str

    def content(self) -> bytes:
        return b64decode(self.base64 + "==")


class Piece(NamedTuple):
    """A `Part`, with a call's arguments parsed and an image's data attached."""

    kind: str
    name: str
    value: Json
    number: int = 0  # of an image, among those of its entry


class Turn(NamedTuple):
    entry_id: str
    at: int | None
    shown: Readable
    pieces: list[Piece]
    usage: Usage | None
    ending: str | None  # why a reply is not whole
    run_id: str | None  # of the workflow run that it tells of


def turn_of(item: JsonObject, entry_id: str | None = None) -> Turn:
    """Of an entry, or of a message that the entry with this id gave to the context."""
    entry: JsonObject = item
    if entry_id is not None:
        entry = {"type": "message", "id": entry_id, "message": item}
    shown, pieces, images = readable(entry), [], enumerate(pictures_in(entry))
    for kind, text, name in shown.parts:
        if kind == "image":
            number, picture = next(images, (0, None))
            pieces.append(Piece(kind, name, picture, number))
        else:
            is_json = kind == "call" and shown.role != "bashExecution"
            value = decode(text.encode(errors="backslashreplace")) if is_json else text
            pieces.append(Piece(kind, name, value))
    at = item.get("timestamp")
    stop = entry["message"].get("stopReason") if entry["type"] == "message" else None
    ending = _ENDINGS.get(str(stop))
    return Turn(
        entry["id"],
        at if type(at) is int else None,
        shown,
        pieces,
        _usage(entry),
        ending,
        _run_id(entry),
    )


def pictures_in(entry: JsonObject) -> list[Picture | None]:
    """One for each image block: None if it is not a picture that is safe to show."""
    holder = entry.get("message" if entry["type"] == "message" else "replacement")
    content = holder.get("content") if isinstance(holder, dict) else None
    blocks = content if isinstance(content, list) else []
    return [_picture(b) for b in blocks if isinstance(b, dict) and b.get("type") == "image"]


def _picture(block: JsonObject) -> Picture | None:
    type, data = block.get("mimeType"), block.get("data")
    if type not in _PICTURE_TYPES or not isinstance(data, str):
        return None
    data = "".join(data.split())
    is_base64 = _BASE64.fullmatch(data) and len(data.rstrip("=")) % 4 != 1
    return Picture(type, data) if is_base64 else None


def _usage(entry: JsonObject) -> Usage | None:
    match entry:
        case {"message": {"usage": {"totalTokens": int(tokens), "cost": {"total": float(cost)}}}}:
            return Usage(tokens=tokens, known_cost=cost)
        case {"message": {"usage": {"totalTokens": int(tokens)}}}:
            return Usage(tokens=tokens, unpriced=1)
    return None


def _run_id(entry: JsonObject) -> str | None:
    match entry:
        case {"customType": "perdure.run", "data": {"runId": str(id)}}:
            return id
    return None
