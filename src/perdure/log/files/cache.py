"""A stream's checkpoint and key index. All of it can be deleted, and none is trusted unchecked.

The index maps a 32-bit hash of each key to the number of its record, as sorted 64-bit integers.
The newest are in the checkpoint file; older ones are in segments that the checkpoint names by
their checksums. So a lost or damaged part is always noticed, and never reads as "not found".
"""

import os
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh32_intdigest

from perdure.log import lines
from perdure.log.contract import Key, Position
from perdure.log.files.reader import SCAN_BYTES

if TYPE_CHECKING:
    from perdure.log.files.stream import FileStream

SEGMENT_KEYS = 1024
SEQ_MASK = (1 << 32) - 1


class Checkpoint(msgspec.Struct, frozen=True):
    position: Position
    state: bytes
    segments: list[tuple[str, int]]  # checksum and number of keys, largest first
    recent: bytes


_decode = msgspec.msgpack.Decoder(Checkpoint).decode


def _hashed(key: str) -> int:
    return xxh32_intdigest(key.encode("utf-8", "surrogatepass")) << 32


def _packed(keys: Sequence[Key]) -> list[int]:
    return [_hashed(key) | seq for key, seq in keys]


class Cache:
    """`_seq` is raised last and `_generation` cleared first, so Ctrl-C cannot make it overclaim."""

    def __init__(self, stream: "FileStream", folder: str) -> None:
        self._stream, self._disk, self.folder = stream, stream.log.disk, folder
        self._loaded: dict[str, Sequence[int]] = {}
        self.reset(None)

    def reset(self, saved: Checkpoint | None) -> None:
        """Know just what `saved` knows."""
        self._generation = ""
        self._segments = saved.segments if saved else []
        self._recent = array("Q", saved.recent if saved else b"")
        self._unsorted: list[Key] = []  # not yet in `_recent`: most are never looked for
        self._saved = saved.position if saved else None
        self._seq = saved.position.seq if saved else 0  # indexed up to here
        self._loaded = {n: self._loaded[n] for n, _ in self._segments if n in self._loaded}
        self._generation = saved.position.generation if saved else ""

    def created(self, end: Position, keys: Sequence[Key]) -> None:
        self.reset(None)
        self._add(_packed(keys), end.seq)
        self._generation = end.generation

    def appended(self, at: Position, keys: Sequence[Key], last: int) -> None:
        if self._seq != at.seq or self._generation != at.generation:
            self.doubt_beyond(at)
        else:
            self._unsorted += keys
            self._seq = last

    def _sort_in(self) -> None:
        if self._unsorted:
            self._add(_packed(self._unsorted), self._seq)
            self._unsorted = []

    def doubt_beyond(self, at: Position | None) -> None:
        """New lines follow `at`. If the file was rolled back, they are not the ones indexed."""
        if at is None or (self._seq > at.seq and not self._is_current(self._saved)):
            self.reset(None)

    def restore(self) -> tuple[Position, bytes] | None:
        saved = self._load()
        self.reset(saved)
        return (saved.position, saved.state) if saved else None

    def find(self, at: Position, key: str) -> list[int]:
        low = _hashed(key)
        found: set[int] = set()
        for run in self._runs(at):
            start = bisect_left(run, low)
            if start < len(run) and run[start] <= low + SEQ_MASK:
                found.update(run[start : bisect_left(run, low + at.seq + 1, start)])
        return sorted(packed & SEQ_MASK for packed in found) if found else []

    def save(self, at: Position, state: bytes) -> None:
        """Call with the stream locked."""
        self._sort_in()
        saved = self._load()
        if saved is None or saved.segments != self._segments or saved.position != self._saved:
            self._build_on(saved)
        self._index_up_to(at)
        if self._seq > at.seq:
            return
        spills = len(self._recent) >= SEGMENT_KEYS
        if spills:
            self._runs(at)
            self._spill()
        body = msgspec.msgpack.encode(Checkpoint(at, state, self._segments, self._recent.tobytes()))
        # Written in place: ext4 flushes a file that is renamed over another.
        fd = self._disk.open_cache(os.path.join(self.folder, "checkpoint"))
        try:
            self._disk.write(fd, xxh3_64_digest(body) + len(body).to_bytes(8) + body, 0)
            self._disk.truncate(fd, 16 + len(body))
        finally:
            os.close(fd)
        self._saved = at
        if spills:
            self._disk.clear_folder(self.folder, keep=["checkpoint", *self._loaded])

    def _build_on(self, saved: Checkpoint | None) -> None:
        """Another process has saved since, or the cache was removed: ours may be gone."""
        if saved and self._generation == saved.position.generation:
            indexed = self._saved.seq if self._saved else 0
            if indexed <= saved.position.seq:
                seq = max(self._seq, saved.position.seq)
                newer = [x for x in self._recent if x & SEQ_MASK > saved.position.seq]
                self.reset(saved)
                self._add(newer, seq)
                return
        if saved or self._segments:
            self.reset(saved)

    def _runs(self, at: Position) -> list[Sequence[int]]:
        """The whole index, up to `at` at least. Whatever is missing is read from the log."""
        self._sort_in()
        if self._seq < at.seq or self._generation != at.generation:
            self._index_up_to(at)
        if len(self._loaded) != len(self._segments) and not self._load_segments():
            self.reset(self._load())  # another process may have merged them
            if not self._load_segments():
                self.reset(None)
                with suppress(OSError):
                    self._disk.clear_folder(self.folder)
            self._index_up_to(at)
        return [*self._loaded.values(), self._recent]

    def _index_up_to(self, at: Position) -> None:
        if self._generation != at.generation:
            self.reset(None)
            self._generation = at.generation
        stream, seq, packed = self._stream, self._seq, array("Q")
        while seq < at.seq:
            for line in stream.page(at, seq + 1, SCAN_BYTES):
                seq += 1
                packed.extend(_hashed(key) | seq for key in stream.kind.keys(lines.unpack(line)))
        self._add(packed, seq)

    def _add(self, added: Sequence[int], seq: int) -> None:
        if len(added) > 64:
            self._recent = array("Q", sorted([*self._recent, *added]))
        else:
            for each in added:
                insort(self._recent, each)
        self._seq = seq

    def _spill(self) -> None:
        """Merge with segments of like size, which keeps their number logarithmic."""
        segments, loaded, merged = list(self._segments), dict(self._loaded), list(self._recent)
        while segments and segments[-1][1] <= 2 * len(merged):
            merged += loaded.pop(segments.pop()[0])
        run = array("Q", sorted(merged))
        name = xxh3_64_hexdigest(data := run.tobytes())
        self._disk.make_folders(self.folder, sync=False)
        self._disk.write_file(os.path.join(self.folder, name), [data], sync=False)
        spilt = [*segments, (name, len(run))], loaded | {name: run}, array("Q")
        self._segments, self._loaded, self._recent = spilt

    def _load(self) -> Checkpoint | None:
        """The saved checkpoint, if it is intact and fits the file as it is now."""
        data = self._read("checkpoint")
        body = memoryview(data)[16 : 16 + int.from_bytes(data[8:16])]
        if xxh3_64_digest(body) == data[:8]:
            with suppress(msgspec.DecodeError):
                saved = _decode(body)
                return saved if self._is_current(saved.position) else None
        return None

    def _load_segments(self) -> bool:
        for name, _ in self._segments:
            if name not in self._loaded:
                data = self._read(name)
                if xxh3_64_hexdigest(data) != name:
                    return False
                self._loaded[name] = memoryview(data).cast("Q")
        return True

    def _is_current(self, at: Position | None) -> bool:
        return at is not None and self._stream.holds(at)

    def _read(self, name: str) -> bytes:
        try:
            with open(f"{self.folder}{os.sep}{name}", "rb", buffering=0) as file:
                return file.readall()
        except OSError:
            return b""
