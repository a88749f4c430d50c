"""What a back end provides for one stream. `Log` has the part that concerns a whole store.

A stream is a header (line 0) and consecutively numbered lines, framed by `lines.pack`. Every
line that a back end returns has passed its checksum and ends in a newline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

import msgspec

from perdure import plain
from perdure.errors import ConflictError
from perdure.plain import JsonObject

T = TypeVar("T")
Record: TypeAlias = JsonObject
Key: TypeAlias = tuple[str, int]  # a key, and the number of a record that has it


class Moved(ConflictError):
    """The stream is not where the caller last saw it. Read it again and decide again."""


class Position(msgspec.Struct, frozen=True, gc=False):
    """The end of a commit."""

    generation: str
    seq: int
    checksum: str
    offset: int = 0  # in a file: the byte after this line
    torn: bool = False  # in a file: an unfinished commit follows


class Summary(msgspec.Struct, frozen=True, gc=False):
    """What a listing knows of a stream. One that cannot be read has the status `damaged`."""

    id: str
    status: str
    created: int
    updated: int
    due: int | None = None
    metadata: JsonObject = {}
    details: JsonObject = {}


class Query(msgspec.Struct, frozen=True, kw_only=True):
    """Which streams to list. They come by (updated, id), highest first."""

    prefix: str = ""
    statuses: Sequence[str] = ()
    metadata: JsonObject = {}  # each of these keys has an equal value
    since: int = 0  # updated at or after
    after: tuple[int, str] | None = None  # (updated, id) of the last one on the page before
    limit: int | None = None


class Fold(msgspec.Struct):
    """The small state that a stream's records add up to. No I/O, no clock.

    Once a journal has published a fold, nothing changes it: writers apply records to a copy.
    """

    # Checkpoints are dropped when a field changes. Raise this when only a field's meaning does.
    REVISION: ClassVar[int] = 1

    def apply(self, record: Record) -> None:
        """Raise VersionError for a record that is unknown, ValueError for one that is wrong."""
        raise NotImplementedError

    def copy(self) -> Self:
        """A fold that `apply` can change without changing this one. Made for every commit."""
        raise NotImplementedError

    def summary(self, header: JsonObject) -> Summary:
        raise NotImplementedError

    def due(self) -> int | None:
        """The time from which a worker should look at this stream, or None for never."""
        return None

    def after_tear(self, now: int) -> list[Record]:
        """Records saying that a torn commit came next, and may have held an intent."""
        return []

    def dump(self) -> bytes:
        return plain.encode(self)

    @classmethod
    def load(cls, checkpoint: bytes) -> Self:
        return msgspec.convert(plain.decode(checkpoint), cls)


F = TypeVar("F", bound=Fold)


class Kind(Generic[F]):
    """A family of streams: its folder's name, its fold, and the keys that find its records."""

    def __init__(self, name: str, fold: type[F], keys: Callable[[Record], Iterable[str]]) -> None:
        self.name, self.fold, self.keys = name, fold, keys


class Commit(msgspec.Struct):
    """Lines to store together. `keys` and `fold` are final once `lines` has been consumed."""

    header: JsonObject
    lines: Iterable[bytes]
    keys: list[Key]
    fold: Fold


class Lease(ABC):
    """The sole right to drive something. It ends with its holder's process."""

    @abstractmethod
    def release(self) -> None:
        """Never raises, and is harmless to repeat."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Stream(ABC):
    """One named stream, which may not exist yet. Safe to share between threads.

    Writes are all or nothing and durable on return. They raise `Moved` if their condition does
    not hold, BusyError if `lease` was lost, and StorageError if storage failed.
    """

    kind: Kind[Any]
    id: str
    where: str  # names it in messages, and holds no password

    @abstractmethod
    def catch_up(
        self, after: Position | None, take: Callable[[list[bytes]], None]
    ) -> Position | None:
        """Hand `take` the committed lines that follow `after`, page by page; return the end.

        With None, begin with the header, and return None if there is no such stream. Raise
        `Moved` if `after` is not a position in the stream as it now is.
        """

    @abstractmethod
    def page(self, at: Position, seq: int, size: int, *, backwards: bool = False) -> list[bytes]:
        """About `size` bytes of lines, oldest first, that start (or end) with line `seq`.

        There is at least one, and none is beyond `at`. Raise `Moved` if the stream was replaced.
        """

    @abstractmethod
    def find(self, at: Position, key: str) -> list[int]:
        """In order, the numbers up to `at` of all records with this key, and maybe a few more."""

    @abstractmethod
    def append(self, at: Position, commit: Commit, lease: Lease | None) -> Position:
        """Add one commit if the stream still ends at `at`."""

    @abstractmethod
    def create(self, commit: Commit, lease: Lease | None) -> Position:
        """Publish a whole stream, header first, if there is none."""

    @abstractmethod
    def replace(self, stamp: str, commit: Commit | None, *, keep: bool = False) -> None:
        """Swap in a whole new stream, or delete this one, if `self.stamp()` is still `stamp`.

        With `keep` the original stays beside it. Without, no copy of its bytes stays anywhere
        in the store: not in caches, torn tails or the originals kept earlier.
        """

    @abstractmethod
    def stamp(self) -> str | None:
        """Changes with every write, even to a damaged stream. None if there is no stream."""

    @abstractmethod
    def raw_lines(self) -> Iterator[bytes]:
        """Every stored line as it is, damaged or torn, for check and repair."""

    def line_of(self, seq: int) -> int:
        """The number by which messages name line `seq`. The header is line 1."""
        return seq + 1

    @abstractmethod
    def in_turn(self, action: Callable[[], T]) -> T:
        """Keep other writers out during `action`, so that one who lost a race cannot starve.

        It is no context manager, since Ctrl-C can strike before the first line of an `__exit__`.
        """

    @abstractmethod
    def load_checkpoint(self) -> tuple[Position, bytes] | None:
        """The last state saved, intact, or None. `catch_up` tells whether it fits the stream."""

    @abstractmethod
    def save_checkpoint(self, at: Position, state: bytes) -> None:
        """Only a cache, so a failure is not an error."""

    @abstractmethod
    def lease(self, name: str) -> Lease | None:
        """Take the named lease, or return None at once if it is held, even by this thread."""

    @abstractmethod
    def check_lease(self, lease: Lease) -> None:
        """Raise BusyError if it was lost, as a write would."""

    @abstractmethod
    def is_leased(self, name: str) -> bool: ...
