"""A record as a line of JSON that ends in its frame. Both back ends store these same bytes.

    {"kind":"fact","seq":14,...,"_log":"14:12+:0123456789abcdef"}

The frame holds the line's number, the number of the first line of its commit, `+` if that
commit goes on or `.` if it ends here, and a checksum of every byte before the checksum.
"""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from os import urandom
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from perdure import plain
from perdure.errors import DamagedError, InvalidValueError, VersionError
from perdure.plain import MAX_RECORD_BYTES, JsonObject

FORMAT = 1
FRAME_BYTES = 64  # no frame is longer

_FRAME = re.compile(rb'"_log":"(\d{1,16}):(\d{1,16})([+.]):([0-9a-f]{16})"}')
_covered = itemgetter(slice(None, -19))
_ending = itemgetter(slice(-19, None))


class Frame(NamedTuple):
    seq: int
    commit: int
    is_last: bool
    checksum: str


def pack(record: JsonObject, seq: int, commit: int, is_last: bool) -> bytes:
    body = plain.encode(record)
    if len(body) > MAX_RECORD_BYTES:
        raise InvalidValueError(
            f"A record of {len(body):,} bytes cannot be stored: the limit is 64 MiB. "
            "Keep the value elsewhere and store a reference to it.",
            code="too_large",
        )
    covered = b'%b,"_log":"%d:%d%b:' % (body[:-1], seq, commit, b"." if is_last else b"+")
    return b'%b%b"}\n' % (covered, xxh3_64_hexdigest(covered).encode())


def pack_commit(records: list[JsonObject], first: int) -> list[bytes]:
    packed, last = [], first + len(records) - 1
    for seq, record in enumerate(records, first):
        packed.append(pack(record, seq, first, seq == last))
    return packed


def pack_stream(header: JsonObject, records: Iterable[JsonObject]) -> Iterator[bytes]:
    """A header and the records that follow it as one creating commit, without holding them."""
    seq, held = 0, header
    for record in records:
        yield pack(held, seq, 0, False)
        seq, held = seq + 1, record
    yield pack(held, seq, 0, True)


def unpack(line: bytes) -> JsonObject:
    record: JsonObject = plain.decode(line)
    del record["_log"]
    return record


def are_intact(lines: list[bytes]) -> bool:
    """Whether each line matches its checksum. The loops run in C: every read passes here."""
    checksums = b"".join(map(xxh3_64_digest, map(_covered, lines))).hex("\n", 8)
    expected = checksums.replace("\n", '"}\n') + '"}\n' if lines else ""
    return b"".join(map(_ending, lines)) == expected.encode()


def are_numbered(lines: list[bytes], first: int) -> bool:
    """Whether these intact lines have consecutive numbers from `first`."""
    numbers = range(first, first + len(lines))
    # While the numbers are equally wide, they stand at the same distance from each line's end.
    start = lines[0].rfind(b'"_log":"') + 7 - len(lines[0])
    found = b"".join(map(itemgetter(slice(start, start + len(str(first)) + 2)), lines))
    if found == b'"%d:' * len(lines) % tuple(numbers):
        return True
    return [frame and frame.seq for frame in map(frame_of, lines)] == list(numbers)


def frame_of(line: bytes) -> Frame | None:
    """The frame at the end of `line`, not checked against the rest."""
    found = _FRAME.match(line, line.rfind(b'"_log":"', -FRAME_BYTES - 8))
    if found is None or line[found.end() :].strip():
        return None
    return Frame(int(found[1]), int(found[2]), found[3] == b".", found[4].decode())


def frame_ends(data: bytes) -> Iterator[int]:
    """Where the first few things that look like frames end. A record may hold some itself."""
    return (found.end() for found in islice(_FRAME.finditer(data), 64))


def checksum_of(line: bytes) -> str:
    return line[-19:-3].decode()


def ends_commit(line: bytes) -> bool:
    return line[-21:-20] == b"."


def stamped(header: JsonObject) -> JsonObject:
    """`header` with our format version and a new generation."""
    return header | {"perdure": {"format": FORMAT, "generation": urandom(8).hex()}}


def read_header(line: bytes, where: str) -> JsonObject:
    """Check the version before the checksum: a newer format may frame its lines another way."""
    try:
        header = plain.decode(line)
    except ValueError:
        header = None
    if not isinstance(header, dict):
        raise damaged(where, 1, "invalid_header", _why_no_header(line))
    ours = header.get("perdure")
    if not isinstance(ours, dict) and "_log" not in header:
        raise VersionError(
            f"{where} was not written by perdure, and was left as it is. If it is a session of "
            "another program, move it out of the store and bring it in with `perdure import`."
        )
    versions = (ours.get("format") if isinstance(ours, dict) else None, header.get("version", 4))
    if any(type(v) is int and v > known for v, known in zip(versions, (FORMAT, 4), strict=True)):
        raise VersionError(
            f"{where} has a newer format than this perdure reads, and was left as it is. "
            "Upgrade perdure."
        )
    if not are_intact([line]):
        raise damaged(where, 1, "checksum_mismatch", "the header does not match its checksum")
    if not isinstance(ours, dict) or not isinstance(ours.get("generation"), str):
        raise damaged(where, 1, "invalid_header", "the header is missing")
    del header["_log"]
    return header


def _why_no_header(line: bytes) -> str:
    if not line:
        return "the file is empty"
    if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{\0")):
        return "the file was saved as UTF-16, and has to be saved as UTF-8"
    if b"}\r{" in line:
        return "the file was saved with CR line ends, and has to be saved with LF or CRLF"
    return "this is not the header of a perdure log"


def damaged(where: str, line: int, code: str, detail: str) -> DamagedError:
    return DamagedError(
        f"{where}, line {line}: {detail} ({code}). `perdure check` lists every problem, and "
        "`perdure repair` saves all that can be saved.",
        stream=where,
        line=line,
        code=code,
    )
