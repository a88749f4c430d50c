"""A stream's checkpoint and key index. All of it can be deleted, and none is trusted unchecked.

The index maps a 32-bit hash of each key to the number of its record, as sorted 64-bit integers.
The newest are in the checkpoint file; older ones are in segments that the checkpoint names by
their checksums. So a lost or damaged part is always noticed, and never reads as "not found".
"""

import os
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_hexdigest, xxh32_intdigest

from perdure.log.contract import Key, Position
from perdure.log.files.disk import Disk

SEGMENT_KEYS = 1024
SEQ_MASK = (1 << 32) - 1


class BrokenCache(Exception):
    pass


class Checkpoint(msgspec.Struct, frozen=True):
    position: Position
    state: bytes
    segments: list[tuple[str, int]]  # checksum and number of keys, largest first
    recent: bytes


_decode = msgspec.msgpack.Decoder(Checkpoint).decode


def _hashed(key: str) -> int:
    return xxh32_intdigest(key.encode("utf-8", "surrogatepass")) << 32


class Cache:
    def __init__(self, disk: Disk, folder: str) -> None:
        self._disk, self.folder = disk, folder
        self._loaded: dict[str, Sequence[int]] = {}
        self.reset(None)

    def reset(self, saved: Checkpoint | None) -> None:
        """Know just what `saved` knows."""
        self.seq = self.saved_seq = saved.position.seq if saved else 0  # indexed up to here
        self.generation = saved.position.generation if saved else ""
        self._segments = saved.segments if saved else []
        self._recent = array("Q", saved.recent if saved else b"")

    def adopt(self, saved: Checkpoint) -> None:
        """Build on a later checkpoint by another process, whose segments have replaced ours."""
        seq, newer = self.seq, [x for x in self._recent if x & SEQ_MASK > saved.position.seq]
        self.reset(saved)
        self._recent = array("Q", sorted([*self._recent, *newer]))
        self.seq = max(seq, self.seq)

    def add(self, keys: Sequence[Key], seq: int) -> None:
        if len(keys) < 64:
            for key, number in keys:
                insort(self._recent, _hashed(key) | number)
        else:
            packed = [_hashed(key) | number for key, number in keys]
            self._recent = array("Q", sorted([*self._recent, *packed]))
        self.seq = seq

    def find(self, key: str) -> list[int]:
        low = _hashed(key)
        found: set[int] = set()
        for run in (*(self._segment(name) for name, _ in self._segments), self._recent):
            start = bisect_left(run, low)
            if start < len(run) and run[start] <= low + SEQ_MASK:
                found.update(run[start : bisect_left(run, low + SEQ_MASK, start)])
        return sorted(packed & SEQ_MASK for packed in found)

    def load(self) -> Checkpoint | None:
        try:
            data = self._read("checkpoint")
            size = int.from_bytes(data[8:16])
            body = memoryview(data)[16 : 16 + size]
            return _decode(body) if xxh3_64_digest(body) == data[:8] else None
        except (BrokenCache, msgspec.DecodeError):
            return None

    def save(self, at: Position, state: bytes) -> None:
        """Call with the stream locked and the index exactly at `at`."""
        if not self.saved_seq:
            self._disk.make_folders(self.folder, sync=False)
        spills = len(self._recent) >= SEGMENT_KEYS
        if spills:
            self._spill()
        saved = Checkpoint(at, state, self._segments, self._recent.tobytes())
        body = msgspec.msgpack.encode(saved)
        # Written in place: ext4 flushes a file that is renamed over another.
        fd = self._disk.open(os.path.join(self.folder, "checkpoint"), os.O_WRONLY | os.O_CREAT)
        try:
            self._disk.write(fd, xxh3_64_digest(body) + len(body).to_bytes(8) + body, 0)
            self._disk.truncate(fd, 16 + len(body))
        finally:
            os.close(fd)
        self.saved_seq = at.seq
        if spills:
            names = [name for name, _ in self._segments]
            self._loaded = {name: run for name, run in self._loaded.items() if name in names}
            self._disk.clear_folder(self.folder, keep=["checkpoint", *names])

    def _spill(self) -> None:
        """Merge with segments of like size, which keeps their number logarithmic."""
        segments, merged = list(self._segments), list(self._recent)
        while segments and segments[-1][1] <= 2 * len(merged):
            merged += self._segment(segments.pop()[0])
        data = array("Q", sorted(merged)).tobytes()
        name = xxh3_64_hexdigest(data)
        self._disk.write_file(os.path.join(self.folder, name), [data], sync=False)
        self._segments, self._recent = [*segments, (name, len(merged))], array("Q")

    def _segment(self, name: str) -> Sequence[int]:
        if name not in self._loaded:
            data = self._read(name)
            if xxh3_64_hexdigest(data) != name:
                raise BrokenCache(name)
            self._loaded[name] = memoryview(data).cast("Q")
        return self._loaded[name]

    def _read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.folder, name), "rb", buffering=0) as file:
                return file.readall()
        except OSError as error:
            raise BrokenCache(name) from error
