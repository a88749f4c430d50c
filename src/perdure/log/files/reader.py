"""Reads a log file, and tells a torn last commit from damage. It never writes."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import chain

from perdure import plain
from perdure.errors import DamagedError
from perdure.log import lines
from perdure.log.contract import Position
from perdure.log.files.system import pread

SCAN_BYTES = 256 << 10
PROBE_BYTES = 4 << 10


def tidy(raw: bytes) -> bytes:
    """A line as we wrote it, whatever an editor or git did to its ends. Empty if it is blank."""
    line = raw.removeprefix(BOM_UTF8).rstrip()
    return line + b"\n" if line else b""


def was_edited(line: bytes) -> bool:
    """A crash leaves lines that are cut short or have holes, never a whole one that is wrong."""
    if b"\0" in line:
        return False
    try:
        return isinstance(plain.decode(line), dict)
    except ValueError:
        return lines.frame_of(line) is not None and line.endswith(b"}\n")


class Reader:
    def __init__(self, fd: int, where: str) -> None:
        self.fd, self.where = fd, where
        self._starts = {0: 0}  # where some lines begin, so that reading on needs no search
        self._generation = (0, b"")  # where the header was seen to have it

    def forwards(self, offset: int, end: int, size: int) -> list[bytes]:
        """The whole lines among `size` bytes from `offset`, or else the one that is longer."""
        while True:
            wanted = min(max(size, 512), end - offset)
            data = pread(self.fd, wanted, offset)
            raws = BytesIO(data).readlines()
            if len(data) < wanted or wanted == end - offset or raws[-1].endswith(b"\n"):
                return raws
            if len(raws) > 1:
                return raws[:-1]
            size = 4 * wanted

    def backwards(self, end: int, size: int) -> list[bytes]:
        while True:
            start = max(0, end - max(size, 512))
            raws = BytesIO(pread(self.fd, end - start, start)).readlines()
            if start == 0:
                return raws
            if len(raws) > 1:
                return raws[1:]
            size = 4 * (end - start)

    def raw_pages(self, offset: int, end: int) -> Iterator[list[bytes]]:
        while offset < end and (raws := self.forwards(offset, end, SCAN_BYTES)):
            yield raws
            offset += sum(map(len, raws))

    def ending(self, at: Position) -> bytes | None:
        """The line ending at this position, or None if the file has no such position."""
        data = pread(self.fd, min(32, at.offset), max(0, at.offset - 32))
        _, found, ending = data.rpartition(b'%b"}' % at.checksum.encode())
        return ending if found else None

    def holds(self, at: Position) -> bool:
        """Sizes and times can repeat, so only the bytes themselves can tell."""
        start, generation = self._generation
        if generation != at.generation.encode() or pread(self.fd, 16, start) != generation:
            header, end = self.header(at.offset)
            generation = at.generation.encode()
            start = pread(self.fd, end, 0).rfind(generation)
            self._generation, self._starts = (max(0, start), generation), {0: 0}
            if generation not in header:
                return False
        return self.ending(at) is not None

    def ends_creation(self, at: Position) -> bool:
        frame = lines.frame_of(
            pread(self.fd, lines.FRAME_BYTES, max(0, at.offset - lines.FRAME_BYTES))
        )
        return frame is None or frame.commit == 0

    def header(self, end: int) -> tuple[bytes, int]:
        """The first line that is not blank, and where it ends."""
        offset = 0
        while offset < end and (raws := self.forwards(offset, end, 0)):
            offset += len(raws[0])
            if line := tidy(raws[0]):
                return line, offset
        return b"", offset

    def scan(
        self, after: Position | None, end: int, take: Callable[[list[bytes]], None]
    ) -> Position:
        """Hand over each whole commit from `after` to the byte `end`."""
        if after:
            generation, seq, checksum, offset = (
                after.generation,
                after.seq,
                after.checksum,
                after.offset,
            )
            creating = False
        else:
            header, offset = self.header(end)
            generation = lines.read_header(header, self.where)["perdure"]["generation"]
            seq, checksum, creating = 0, lines.checksum_of(header), not lines.ends_commit(header)
            take([header])
        held: list[bytes] = []  # lines of a commit whose end is still to come
        reached = offset
        for page, reached in self._intact(offset, end):
            held += page
            ends = lines.ends_commit(page[-1])
            if ends or creating:  # a creating commit is published whole, so it is never torn
                take(held)
                seq, checksum, offset = seq + len(held), lines.checksum_of(held[-1]), reached
                held, creating = [], creating and not ends
        torn = self._is_torn(reached, end, seq + 1, creating) or bool(held)
        if creating:
            detail = "the file ends inside the commit that created it"
            raise self._damaged(reached, "incomplete_commit", detail)
        if any((frame := lines.frame_of(line)) and frame.commit != seq + 1 for line in held):
            raise self._damaged(offset, "non_consecutive_seq", "lines are missing or out of order")
        return Position(generation, seq, checksum, offset, torn)

    def _intact(self, offset: int, end: int) -> Iterator[tuple[list[bytes], int]]:
        """Runs of lines, and where each ends, up to the first bad line.

        No run goes on past the end of a commit, unless it also closes with one.
        """
        for raws in self.raw_pages(offset, end):
            if lines.are_intact(raws):
                cut = len(raws)
                while cut and not lines.ends_commit(raws[cut - 1]):
                    cut -= 1
                for run in filter(None, (raws[:cut], raws[cut:])):
                    offset += sum(map(len, run))
                    yield run, offset
                continue
            for raw in raws:
                before, hole, _ = raw.partition(b"\0")  # a hole can begin at the newline
                line = tidy(before)
                if line and not lines.are_intact([line]):
                    return
                offset += len(before)
                if line:
                    yield [line], offset
                if hole:
                    return

    def _is_torn(self, offset: int, end: int, commit: int, creating: bool) -> bool:
        """Whether bad lines follow `offset`. Raises unless a crash in `commit` explains them."""
        first_bad = None
        for raw in chain.from_iterable(self.raw_pages(offset, end)):
            if line := tidy(raw):
                first_bad = first_bad or (offset, line)
                frame = lines.frame_of(line)
                later = frame is not None and frame.commit != commit
                if creating or later or (not lines.are_intact([line]) and was_edited(line)):
                    raise self._bad_line(*first_bad)
            offset += len(raw)
        return first_bad is not None

    def page(self, at: Position, seq: int, size: int, backwards: bool) -> list[bytes]:
        if seq == 0:
            return [self.header(at.offset)[0]]
        offset = self._start_of(seq + backwards, at)
        page: list[bytes] = []
        while not page and (offset > 0 if backwards else offset < at.offset):
            raws = (
                self.backwards(offset, size)
                if backwards
                else self.forwards(offset, at.offset, size)
            )
            if not raws:
                break
            offset += sum(map(len, raws)) * (-1 if backwards else 1)
            page = (
                raws if (intact := lines.are_intact(raws)) else list(filter(None, map(tidy, raws)))
            )
        first = seq - len(page) + 1 if backwards else seq
        if not (page and (intact or lines.are_intact(page)) and _spans(page, first)):
            raise self._first_damage(at)
        if len(self._starts) > 64:
            self._starts = {0: 0}
        self._starts[first if backwards else first + len(page)] = offset
        return page

    def _start_of(self, seq: int, at: Position) -> int:
        """Every line ends in its number, so a binary search needs no index."""
        if seq > at.seq:
            return at.offset
        if seq in self._starts:
            return self._starts[seq]
        low, high = self.header(at.offset)[1], at.offset
        low_seq, high_seq, guess = 0, at.seq, True
        while low_seq != seq - 1:
            if high - low < 2:
                raise self._first_damage(at)
            # Lines are often of like size. Halving on every other probe bounds the worst case.
            share = (seq - 1.5 - low_seq) / max(1, high_seq - low_seq) if guess else 0.5
            middle, guess = low + max(1, int((high - low) * min(share, 0.999))), not guess
            found, after = self._next_frame(middle, high)
            if found is None or found >= seq:
                high, high_seq = middle, found or high_seq
            else:
                low, low_seq = after, found
        return low

    def _next_frame(self, offset: int, end: int) -> tuple[int | None, int]:
        """The number and the end of the first line whose newline lies in [offset, end)."""
        size = PROBE_BYTES
        while offset < end:
            start = max(0, offset - 2 * lines.FRAME_BYTES)
            stop = min(end, offset + size)
            data = pread(self.fd, stop - start, start)
            newline = data.find(b"\n", offset - start)
            if newline < 0:
                offset, size = stop, min(2 * size, SCAN_BYTES)
                continue
            offset = start + newline + 1
            if frame := lines.frame_of(data[data.rfind(b"\n", 0, newline) + 1 : newline]):
                return frame.seq, offset
        return None, end

    def _first_damage(self, at: Position) -> DamagedError:
        """Something before `at` is wrong. Read from the top to say exactly what."""
        offset = seq = 0
        for raw in chain.from_iterable(self.raw_pages(0, at.offset)):
            if line := tidy(raw):
                if not lines.are_intact([line]):
                    return self._bad_line(offset, line)
                if not _spans([line], seq):
                    break
                seq += 1
            offset += len(raw)
        return self._damaged(offset, "non_consecutive_seq", f"record {seq} should stand here")

    def _bad_line(self, offset: int, line: bytes) -> DamagedError:
        if lines.are_intact([line]):
            return self._damaged(offset, "non_consecutive_seq", "lines are missing before this one")
        try:
            plain.decode(line)
        except ValueError:
            return self._damaged(offset, "invalid_json", "the line is not valid JSON")
        return self._damaged(offset, "checksum_mismatch", "the line was changed or added by hand")

    def _damaged(self, offset: int, code: str, detail: str) -> DamagedError:
        before = sum(raw.endswith(b"\n") for page in self.raw_pages(0, offset) for raw in page)
        return lines.damaged(self.where, before + 1, code, detail)


def _spans(page: list[bytes], first: int) -> bool:
    ends = lines.frame_of(page[0]), lines.frame_of(page[-1])
    return [frame and frame.seq for frame in ends] == [first, first + len(page) - 1]
