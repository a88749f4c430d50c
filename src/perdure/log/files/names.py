"""File names for ids: safe on every system, and distinct where case or Unicode form is ignored."""

import re

from xxhash import xxh3_128_hexdigest

from perdure.errors import ConflictError
from perdure.log import lines
from perdure.log.files.reader import tidy

SUFFIX = ".jsonl"
GOING = ".going"  # after a log's file name: it is being deleted, and that may not be synced yet

_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9]([a-z0-9._-]{0,118}[a-z0-9])?")


def name_for(id: str) -> str:
    if _PLAIN.fullmatch(id):
        return id
    hint = re.sub(r"[^a-z0-9]+", "-", id[:40].lower()).strip("-")
    return f"{hint or 'id'}~{xxh3_128_hexdigest(id.encode('utf-8', 'surrogatepass'))}"


def id_in(path: str, name: str) -> str:
    """The id that opens this file. A plain name is its own id, so a copy is a new stream."""
    if _PLAIN.fullmatch(name):
        return name
    with open(path, "rb") as file:
        id = lines.read_header(next(filter(None, map(tidy, file)), b""), path).get("id")
    if not isinstance(id, str) or name_for(id) != name:
        raise ConflictError(
            f"No id opens {path}. Rename it, using only small letters, digits and hyphens."
        )
    return id
