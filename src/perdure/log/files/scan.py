"""Reads whole commits to the end of a file, and tells a torn last commit from damage."""

import os
import re
from collections.abc import Callable, Iterator

from perdure import plain
from perdure.log import lines
from perdure.log.contract import Position
from perdure.log.files.reader import Reader, intact_part, tidy

# Neither JSON nor an editor writes these. Blocks that never reached the disk are full of them.
_HOLE = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]+")


def scan(
    reader: Reader, after: Position | None, end: int, take: Callable[[list[bytes]], None]
) -> Position:
    """Hand over each whole commit from `after` to the byte `end`."""
    creating = False
    if after is None:
        header, offset = reader.header(end)
        generation = lines.read_header(header, reader.where)["perdure"]["generation"]
        after = Position(generation, 0, lines.checksum_of(header), offset)
        creating = not lines.ends_commit(header)
        take([header])
    seq, checksum, offset = after.seq, after.checksum, after.offset
    held: list[bytes] = []  # lines of a commit whose end is still to come
    reached = offset
    for page, reached in _intact(reader, offset, end):
        held += page
        ends = lines.ends_commit(page[-1])
        if ends or creating:  # a creating commit is published whole, so it is never torn
            take(held)
            seq, checksum, offset = seq + len(held), lines.checksum_of(held[-1]), reached
            held, creating = [], creating and not ends
    if held and not lines.are_numbered(held, seq + 1):
        raise reader.first_damage(Position("", 0, "", reached))
    torn = reached < end and _is_torn(reader, reached, end, None if creating else seq + 1)
    if creating:
        detail = "the file ends inside the commit that created it"
        raise reader.damaged(reached, "incomplete_commit", detail)
    return Position(after.generation, seq, checksum, offset, torn or bool(held))


def _intact(reader: Reader, offset: int, end: int) -> Iterator[tuple[list[bytes], int]]:
    """Runs of lines, and where each ends, up to the first bad line.

    No run goes on past the end of a commit, unless it also closes with one.
    """
    for raws in reader.raw_pages(offset, end):
        if lines.are_intact(raws):
            cut = len(raws)
            while cut and not lines.ends_commit(raws[cut - 1]):
                cut -= 1
            for run in filter(None, (raws[:cut], raws[cut:])):
                offset += sum(map(len, run))
                yield run, offset
            continue
        for raw in raws:
            if not tidy(raw):
                offset += len(raw)
                continue
            good = intact_part(raw)
            if good:
                offset += len(good)
                yield [tidy(good)], offset
            if good != raw:
                return


def _is_torn(reader: Reader, offset: int, end: int, commit: int | None) -> bool:
    """Whether bad lines follow `offset`. Raises unless a crash in `commit` explains them."""
    first_bad, is_after_hole = None, False
    for raw in reader.raw_lines(offset, end):
        if line := tidy(raw):
            first_bad = first_bad or (offset, line)
            pieces = _HOLE.split(raw)
            is_after_hole = is_after_hole or len(pieces) > 1
            frames = [frame for piece in pieces if (frame := lines.frame_of(piece.rstrip()))]
            is_later = any(frame.commit != commit for frame in frames)
            # A crash cuts lines short and makes holes. It never leaves a whole one that is wrong.
            is_whole = _is_object(line) or (frames and not is_after_hole)
            if commit is None or is_later or (is_whole and not lines.are_intact([line])):
                raise reader.bad_line(*first_bad)
        offset += len(raw)
    return first_bad is not None


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(plain.decode(line), dict)
    except ValueError:
        return False


def line_of(reader: Reader, seq: int) -> int:
    """Where an editor shows line `seq`: it counts from 1, and counts blank lines."""
    number = 0
    for number, raw in enumerate(reader.raw_lines(0, os.fstat(reader.fd).st_size), 1):
        if tidy(raw) and (seq := seq - 1) < 0:
            return number
    return number + 1
