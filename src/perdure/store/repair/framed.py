"""Reads one of perdure's own logs to its end, whatever happened to it."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from perdure.errors import DamagedError, VersionError
from perdure.log import Record, lines
from perdure.plain import JsonObject
from perdure.store.repair.damage import (
    LINE_START,
    Gap,
    Item,
    Lookahead,
    Problem,
    Unreadable,
    parsed,
    parsed_or_none,
)

_EDITED = "The line was edited: it is valid JSON, but does not match its checksum"


class Piece(NamedTuple):
    """A line, or a part of lines that ran together."""

    line: int
    data: bytes
    frame: lines.Frame | None
    is_intact: bool


class FramedLog:
    """Call `header`, then `items`.

    `damaged_at` is the first line that the back end refuses: None if it refuses none, and 0 if
    there is none to ask. It settles whether a broken end is a torn commit, so that a check agrees
    with every other reader.
    """

    def __init__(
        self,
        raws: Iterable[bytes],
        where: str,
        problems: list[Problem],
        *,
        accept_edits: bool,
        damaged_at: int | None,
    ) -> None:
        self._where, self._problems, self._damaged_at = where, problems, damaged_at
        self._accept_edits = accept_edits
        self._pieces = Lookahead(self._split(raws))
        self._seq = 0  # of the last line accounted for
        self._unplaced: list[Gap] = []  # bad lines since then
        self._is_creating = True
        self.line_count = 0

    def header(self) -> JsonObject | None:
        """None if it is lost. Raises if this is no log, or one of a newer format."""
        first = next(self._pieces.upcoming(), Piece(1, b"", None, False))
        if first.frame and first.is_intact and first.frame.seq:
            self._report(first.line, "invalid_header", "The header is missing", "A new one is made")
            return None
        try:
            header = lines.read_header(first.data, self._where)
        except (DamagedError, VersionError) as error:
            is_ours = any(piece.is_intact for piece in self._pieces.upcoming())
            is_edited = getattr(error, "code", "") == "checksum_mismatch"
            is_newer = isinstance(error, VersionError) and b'"perdure"' in first.data
            if isinstance(error, VersionError) and (is_newer or not is_ours):
                raise
            if not (is_ours or is_edited):
                cause = str(error).partition(" `perdure check`")[0]
                message = f"{cause} No line of it can be read, so none can be saved."
                raise DamagedError(
                    message, stream=self._where, line=1, code="invalid_header"
                ) from None
            self._pieces.take(first)
            return self._unsound(first, "A new header is made; what only this one held is lost")
        self._pieces.take(first)
        self._is_creating = not lines.ends_commit(first.data)
        return header

    def items(self) -> Iterator[Item]:
        """The lines in order, with a `Gap` for those that are lost."""
        held: list[Piece] = []  # the last commit so far, which may prove to be torn
        commit, is_open = 1, self._is_creating
        for piece in self._in_order():
            frame = piece.frame if piece.is_intact else None
            if frame:
                self._is_creating = self._is_creating and not frame.commit
                if frame.commit != commit or self._is_creating:
                    yield from self._place_all(held)
                    commit = frame.commit
            held.append(piece)
            is_open = frame is not None and not frame.is_last
            # A crash leaves no whole line wrong.
            if frame is None and parsed_or_none(piece.data) is not None:
                yield from self._place_all(held)
            elif frame and frame.is_last:
                if self._is_creating or all(each.is_intact for each in held):
                    yield from self._place_all(held)
                    commit, self._is_creating = frame.seq + 1, False
        yield from self._end(held, is_open)

    def _end(self, held: list[Piece], is_open: bool) -> Iterator[Item]:
        if held and not self._is_creating and self._is_torn(held):
            detail = "The last commit was cut short, so it was never acknowledged"
            self._report(held[0].line, "torn_tail", detail, "It is left out", is_damage=False)
            yield Gap(held[0].line, is_torn=True)
            return
        yield from self._place_all(held)
        if self._unplaced:
            yield from self._unplaced
        elif is_open or (self._damaged_at and not self._problems):
            line, detail = self.line_count + 1, "The log ends too soon: lines are missing"
            self._report(line, "incomplete_commit", detail, "What they held is lost")
            yield Gap(line)

    def _is_torn(self, held: list[Piece]) -> bool:
        if self._damaged_at is None:
            return True
        is_ended = any(each.frame and each.frame.is_last for each in held)
        return self._damaged_at < held[0].line and not is_ended

    def _place_all(self, held: list[Piece]) -> Iterator[Item]:
        for piece in held:
            if piece.is_intact and piece.frame:
                if piece.frame.seq != self._seq + 1 or self._unplaced:
                    if piece.frame.seq <= self._seq:
                        detail = f"Record {piece.frame.seq} comes again, or too late"
                        self._report(piece.line, "non_consecutive_seq", detail, "It is left out")
                        continue
                    yield from self._gaps(piece.line, piece.frame.seq)
                self._seq += 1
                yield piece.line, lines.unpack(piece.data)
            elif (record := self._unsound(piece, "The line is given up")) is None:
                self._unplaced.append(Gap.of_bytes(piece.line, piece.data))
            else:
                seq = record.get("seq")
                if type(seq) is int and 0 < seq - self._seq <= len(self._unplaced) + 1:
                    yield from self._gaps(piece.line, seq)
                    self._seq += 1  # otherwise it was added, and stands for no line of ours
                yield piece.line, record
        held.clear()

    def _gaps(self, line: int, seq: int) -> Iterator[Gap]:
        """The numbers tell how many lines are lost, however many bad lines stand for them."""
        count, bad = seq - self._seq - 1, self._unplaced
        self._seq, self._unplaced = seq - 1, []
        if count == len(bad):
            yield from bad
        elif count == 1 and bad:
            yield bad[0]
        elif count:
            if count > len(bad):
                detail = f"Records {seq - count} to {seq - 1} are missing before this line"
                if count == 1:
                    detail = f"Record {seq - 1} is missing before this line"
                self._report(line, "non_consecutive_seq", detail, "What was there is lost")
            yield Gap(bad[0].line if bad else line, count)

    def _unsound(self, piece: Piece, otherwise: str) -> Record | None:
        """Report a line that fails its checksum. Gives its record if it is an accepted edit."""
        try:
            record = parsed(piece.data)
        except Unreadable as error:
            self._report(piece.line, error.code, error.detail, otherwise)
            return None
        if not self._accept_edits:
            self._report(piece.line, "edited", _EDITED, f"{otherwise}, unless edits are accepted")
            return None
        self._report(piece.line, "edited", _EDITED, "The edit is accepted")
        record.pop("_log", None)
        return record

    def _in_order(self) -> Iterator[Piece]:
        """Puts back a line that was moved a little way down."""
        due = 1
        for piece in self._pieces:
            if piece.frame and piece.is_intact:
                while piece.frame.seq > due and (late := self._upcoming(due)):
                    detail = f"Record {due} is out of order"
                    self._report(late.line, "non_consecutive_seq", detail, "It is put back")
                    self._pieces.take(late)
                    due += 1
                    yield late
                due = max(due, piece.frame.seq + 1)
            yield piece

    def _upcoming(self, seq: int) -> Piece | None:
        for piece in islice(self._pieces.upcoming(), 32):
            if piece.is_intact and piece.frame and piece.frame.seq == seq:
                return piece
        return None

    def _split(self, raws: Iterable[bytes]) -> Iterator[Piece]:
        for self.line_count, raw in enumerate(raws, 1):
            if not (data := raw.removeprefix(BOM_UTF8).rstrip()):
                continue
            piece = _piece(self.line_count, data)
            parts = [] if piece.is_intact else list(_parts(self.line_count, data))
            if not any(part.is_intact for part in parts):
                yield piece
                continue
            if all(part.is_intact for part in parts):
                detail = "The line has lost its ending, or has something before it"
                self._report(self.line_count, "invalid_json", detail, "All that it holds is kept")
            yield from parts

    def _report(
        self, line: int, code: str, detail: str, remedy: str, *, is_damage: bool = True
    ) -> None:
        self._problems.append(Problem(line, code, detail, remedy, is_damage))


def _piece(line: int, data: bytes) -> Piece:
    data += b"\n"
    frame = lines.frame_of(data)
    return Piece(line, data, frame, frame is not None and lines.are_intact([data]))


def _parts(line: int, data: bytes) -> Iterator[Piece]:
    """A destroyed newline joins a good line to its neighbour. Its checksum finds it again."""
    done = 0
    for end in lines.frame_ends(data):
        for start in islice(LINE_START.finditer(data, done, end), 64):
            if (piece := _piece(line, data[start.start() : end])).is_intact:
                if before := data[done : start.start()].strip():
                    yield _piece(line, before)
                yield piece
                done = end
                break
    if done < len(data):
        yield _piece(line, data[done:])
