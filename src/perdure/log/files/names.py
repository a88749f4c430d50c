"""File names for ids: safe on every system, and distinct where case or Unicode form is ignored."""

import re

from xxhash import xxh3_128_hexdigest

_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))[a-z0-9]([a-z0-9._-]{0,118}[a-z0-9])?")


def name_for(id: str) -> str:
    if _PLAIN.fullmatch(id):
        return id
    hint = re.sub(r"[^a-z0-9]+", "-", id[:40].lower()).strip("-")
    return f"{hint or 'id'}~{xxh3_128_hexdigest(id.encode('utf-8', 'surrogatepass'))}"
