"""A session file that another program wrote: its lines, and which format they are in."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from perdure.errors import InvalidValueError, VersionError
from perdure.log import Record, lines
from perdure.store.repair.damage import (
    LINE_START,
    Gap,
    Item,
    Problem,
    Progress,
    Unreadable,
    parsed,
    parsed_or_none,
)

PAGE_BYTES = 256 << 10
_V3_TYPES = ("message", "model_change", "thinking_level_change", "compaction", "custom")


def raw_lines(file: BinaryIO, size: int | None, progress: Progress | None) -> Iterator[bytes]:
    def pages() -> Iterator[list[bytes]]:
        done = 0
        while page := file.readlines(PAGE_BYTES):
            yield page
            if progress:
                done += sum(map(len, page))
                progress(done, size and max(size, done))

    return chain.from_iterable(pages())


def format_of(raws: Iterable[bytes], where: str) -> tuple[str, bool]:
    """The format that the first lines are in, and whether its header is among them."""
    first = list(islice(filter(None, (raw.removeprefix(BOM_UTF8).strip() for raw in raws)), 3))
    records = list(map(parsed_or_none, first))
    header = next(filter(None, records), None)  # a title or a fence may stand above it
    if any(lines.frame_of(raw) for raw in first) or "perdure" in (header or ()):
        return "perdure", True
    if header and header.get("kind") == "header":
        if "storageVersion" in header or "v" in header:
            raise VersionError(
                f"{where} is in the format of pi-agent-core 0.85 to 0.99, which perdure does not "
                "read. It reads the files of the pi coding agent, and of pi-agent-core 0.84."
            )
        return _version(header, (4,), where), True
    if header and header.get("type") == "session":
        return _version({"version": 1} | header, (1, 2, 3), where), True
    for record in filter(None, records):  # the header is lost, but the rest may be a session
        if record.get("kind") in ("entry", "record") and "seq" in record:
            return "v4", False
        if record.get("type") in _V3_TYPES and isinstance(record.get("timestamp"), str):
            return "v3" if "id" in record else "v1", False
    if why := _why_unreadable(first):
        raise InvalidValueError(f"{where} cannot be imported: {why}.", code="unreadable")
    raise InvalidValueError(
        f"{where} does not begin with the header of a pi or perdure session.", code="not_a_session"
    )


def _version(header: Record, known: tuple[int, ...], where: str) -> str:
    version = header.get("version")
    if type(version) is not int:
        raise VersionError(f"The version of {where} must be a whole number, not {version!r:.40}.")
    if version not in known:
        raise VersionError(
            f"{where} is a session of version {version!s:.40}, which this perdure does not read."
        )
    return f"v{version}"


def _why_unreadable(first: list[bytes]) -> str | None:
    line = first[0] if first else b""
    if not line:
        return "it is empty"
    if line.startswith((BOM_UTF16_LE, BOM_UTF16_BE, b"\0\0\xfe\xff", b"{\0", b"\0{", b"\0\0\0{")):
        return "it was saved as UTF-16 or UTF-32. Save it as UTF-8"
    if line.startswith((b"\x1f\x8b", b"PK")):
        return "it is compressed. Unpack it first"
    if b"}\r" in line:
        return "it was saved with CR line ends. Save it with LF or CRLF"
    if line == b"{" or line.startswith(b"["):
        return "it is not JSON Lines. Save it with one whole object on each line"
    return None


def items(raws: Iterable[bytes], problems: list[Problem]) -> Iterator[Item]:
    """Each line that is not blank. Only the last may be cut short without that being damage."""
    held: tuple[Gap, Unreadable] | None = None
    for number, raw in enumerate(raws, 1):
        try:
            found: tuple[Record | bytes, ...] = (parsed(raw),)
        except Unreadable:
            found = _parts(raw.removeprefix(BOM_UTF8).strip())
        for part in found:
            if held:
                gap, error = held
                problems.append(Problem(gap.line, error.code, error.detail, "The line is given up"))
                held = None
                yield gap
            try:
                yield number, parsed(part) if isinstance(part, bytes) else part
            except Unreadable as error:
                held = Gap.of_bytes(number, part), error  # type: ignore[arg-type]
    if held:
        gap, why = held
        if why.code == "invalid_json" or (why.code == "invalid_encoding" and b"\n" not in raw):
            gap.is_torn, detail = True, "The last line is cut short, or is not JSON"
            problems.append(Problem(gap.line, "torn_tail", detail, "It is left out", False))
        else:
            problems.append(Problem(gap.line, why.code, why.detail, "The line is given up"))
        yield gap


def _parts(data: bytes) -> tuple[Record | bytes, ...]:
    """After a crash, pi goes on writing on the line that was cut short."""
    for start in islice(LINE_START.finditer(data, 1), 64):
        last = parsed_or_none(data[start.start() :])
        if last and ("timestamp" in last or "seq" in last):
            return data[: start.start()], last
    return (data,) if data else ()
