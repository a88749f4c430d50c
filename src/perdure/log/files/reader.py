"""An open log file, and how to find a line in it with no index. It never writes."""

import errno
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import BytesIO
from itertools import chain

from perdure import plain
from perdure.errors import DamagedError
from perdure.log import lines
from perdure.log.contract import Position
from perdure.log.files.disk import Disk
from perdure.log.files.system import pread, skip_access_times
from perdure.plain import MAX_RECORD_BYTES

SCAN_BYTES = 256 << 10
PROBE_BYTES = 4 << 10
LONGEST_LINE = MAX_RECORD_BYTES + PROBE_BYTES
REMEMBERED_STARTS = 256


def tidy(raw: bytes) -> bytes:
    """A line as we wrote it, whatever an editor or git did to its ends. Empty if it is blank."""
    line = raw.removeprefix(BOM_UTF8).rstrip()
    return line + b"\n" if line else b""


def intact_part(raw: bytes) -> bytes:
    """`raw` if it is a good line, or its good beginning if a tear took the newline, or nothing."""
    if lines.are_intact([tidy(raw)]):
        return raw
    for end in lines.frame_ends(raw):
        if lines.are_intact([tidy(raw[:end])]):
            rest = raw[end:].lstrip()
            were_joined = any(lines.are_intact([rest[:n] + b"\n"]) for n in lines.frame_ends(rest))
            return b"" if were_joined else raw[:end]
    return b""


class Reader:
    fd = -1

    def __init__(self, disk: Disk, where: str) -> None:
        self.where = where
        try:
            self.fd, self.is_writable = disk.open(where, os.O_RDWR), True
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            self.fd, self.is_writable = disk.open(where, os.O_RDONLY), False
        skip_access_times(self.fd)
        self.inode = os.fstat(self.fd).st_ino
        self._starts = {0: 0}  # where some lines begin, so that reading on needs no search
        self._generation_offset = 0

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close  # for a store that is dropped without being closed

    def forwards(self, offset: int, end: int, size: int) -> list[bytes]:
        """The whole lines among `size` bytes from `offset`, or else the one that is longer."""
        while True:
            wanted = min(max(size, 1024), end - offset)
            data = pread(self.fd, wanted, offset)
            raws = BytesIO(data).readlines()
            if len(data) < wanted or wanted == end - offset or raws[-1].endswith(b"\n"):
                return raws
            if len(raws) > 1 or wanted >= LONGEST_LINE:
                return raws[:-1] or raws
            size = min(4 * wanted, LONGEST_LINE)

    def backwards(self, end: int, size: int) -> list[bytes]:
        while True:
            start = max(0, end - max(size, 1024))
            raws = BytesIO(pread(self.fd, end - start, start)).readlines()
            if start == 0:
                return raws
            if len(raws) > 1 or end - start >= LONGEST_LINE:
                return raws[1:] or raws
            size = min(4 * (end - start), LONGEST_LINE)

    def raw_pages(self, offset: int, end: int) -> Iterator[list[bytes]]:
        while offset < end and (raws := self.forwards(offset, end, SCAN_BYTES)):
            yield raws
            offset += sum(map(len, raws))

    def raw_lines(self, offset: int, end: int) -> Iterator[bytes]:
        return chain.from_iterable(self.raw_pages(offset, end))

    def header(self, end: int) -> tuple[bytes, int]:
        """The first line that is not blank, and where it ends."""
        offset = 0
        while offset < end and (raws := self.forwards(offset, end, 0)):
            for raw in raws:
                if tidy(raw):
                    raw = intact_part(raw) or raw
                    return tidy(raw), offset + len(raw)
                offset += len(raw)
        return b"", offset

    def holds(self, at: Position) -> bool:
        return self.ending(at) is not None

    def ending(self, at: Position) -> bytes | None:
        """The last byte before this position, or None if the file has no such position.

        Sizes, times and inodes can all repeat, so only the bytes themselves can tell.
        """
        fd, generation = self.fd, at.generation.encode()
        if pread(fd, 16, self._generation_offset) != generation:
            header = pread(fd, self.header(at.offset)[1], 0)
            found = header.rfind(b'"generation":"%b"' % generation)
            if found < 0:
                return None
            self._generation_offset, self._starts = found + 14, {0: 0}
        if pread(fd, 19, at.offset - 19) == b'%b"}\n' % at.checksum.encode():
            return b"\n"
        if os.fstat(fd).st_size < at.offset:
            return None
        raw = self.backwards(at.offset, 0)[-1]
        return raw[-1:] if tidy(raw)[-19:-3] == at.checksum.encode() else None

    def first_byte(self, offset: int) -> bytes:
        return pread(self.fd, 1, offset)

    def last_commit(self, at: Position) -> int:
        """The number of the first line of the commit that ends at `at`."""
        start = max(0, at.offset - PROBE_BYTES)
        frame = lines.frame_of(pread(self.fd, at.offset - start, start).rstrip())
        return frame.commit if frame else 0

    def page(self, at: Position, seq: int, size: int, backwards: bool) -> list[bytes]:
        if seq == 0:
            return [self.header(at.offset)[0]]
        offset = self.start_of(seq + backwards, at)
        page: list[bytes] = []
        while not page:
            if backwards:
                raws = self.backwards(offset, size)[0 if size else -1 :]
            else:
                raws = self.forwards(offset, at.offset, size)[: None if size else 1]
            if not raws:
                raise self.first_damage(at)
            offset += sum(map(len, raws)) * (-1 if backwards else 1)
            page = raws
            if not lines.are_intact(page):
                page = list(filter(None, map(tidy, raws)))
                if not lines.are_intact(page):
                    raise self.first_damage(at)
        first = seq - len(page) + 1 if backwards else seq
        if not lines.are_numbered(page, first):
            raise self.first_damage(at)
        self._remember(first if backwards else first + len(page), offset)
        return page

    def start_of(self, seq: int, at: Position) -> int:
        """Every line ends in its number, so a search needs no index."""
        if seq > at.seq:
            return at.offset
        if seq in self._starts:
            return self._starts[seq]
        # Line `low_seq` begins at `low`, and the line before `seq` ends before `high`.
        low, low_seq, high, high_seq, is_guess = 0, 0, at.offset, at.seq + 1, True
        while low_seq != seq:
            if high - low < 1:
                raise self.first_damage(at)
            # Lines are often of like size. Halving after a poor guess bounds the worst case.
            share = (seq - low_seq) / max(1, high_seq - low_seq) if is_guess else 0.5
            span = high - low
            middle = low + max(0, int(span * min(share, 1)) - PROBE_BYTES // 2)
            found, after = self._probe(middle, high, seq)
            if found is None or found > seq:
                high, high_seq = middle, (found or high_seq + 1) - 1
            else:
                low, low_seq = after, found
            is_guess = not is_guess or 2 * (high - low) <= span
        self._remember(seq, low)
        return low

    def _probe(self, offset: int, end: int, seq: int) -> tuple[int | None, int]:
        """The number and start of a line after a newline in [offset, end), as near `seq` as may be.

        If that is beyond `seq`, it is the first such line.
        """
        size = PROBE_BYTES
        while offset < end:
            start, stop = max(0, offset - PROBE_BYTES // 16), min(end, offset + size)
            data = pread(self.fd, stop - start, start)
            newline = data.find(b"\n", offset - start)
            if newline < 0:
                offset, size = stop, min(2 * size, SCAN_BYTES)
                continue
            offset = start + newline + 1
            frame = lines.frame_of(data[data.rfind(b"\n", 0, newline) + 1 : newline].rstrip())
            if frame is None:
                continue
            rest = data[newline + 1 :].split(b"\n", max(0, seq - frame.seq - 1))[:-1]
            if rest and (later := lines.frame_of(rest[-1].rstrip())):
                frame, offset = later, offset + sum(map(len, rest)) + len(rest)
            return frame.seq + 1, offset
        return None, end

    def _remember(self, seq: int, offset: int) -> None:
        if len(self._starts) > REMEMBERED_STARTS:
            self._starts = {0: 0}
        self._starts[seq] = offset

    def first_damage(self, at: Position) -> DamagedError:
        """Something before `at` is wrong. Read from the top to say exactly what."""
        lines.read_header(self.header(at.offset)[0], self.where)
        offset = seq = 0
        for raw in self.raw_lines(0, at.offset):
            if line := tidy(raw):
                if not lines.are_intact([line]):
                    return self.bad_line(offset, line)
                if not lines.are_numbered([line], seq):
                    break
                seq += 1
            offset += len(raw)
        return self.damaged(offset, "non_consecutive_seq", f"record {seq} should stand here")

    def bad_line(self, offset: int, line: bytes) -> DamagedError:
        try:
            plain.decode(line)
        except ValueError:
            return self.damaged(offset, "invalid_json", "the line is not valid JSON")
        return self.damaged(offset, "checksum_mismatch", "the line was changed or added by hand")

    def damaged(self, offset: int, code: str, detail: str) -> DamagedError:
        before = sum(raw.endswith(b"\n") for raw in self.raw_lines(0, offset))
        return lines.damaged(self.where, before + 1, code, detail)
