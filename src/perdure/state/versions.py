"""A state's past: old documents, and what each version changed."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from perdure.errors import NotFoundError
from perdure.log import Journal, Record, View, lines
from perdure.plain import Json, to_plain
from perdure.state.fold import StateFold
from perdure.state.layout import path_text
from perdure.state.patch import MISSING, Path, changed_paths, same
from perdure.state.snapshot import History, Snapshot
from perdure.state.source import Source


class Change(msgspec.Struct, frozen=True):
    """One commit. The path "" means that anything may have changed."""

    version: int
    paths: tuple[str, ...]
    at: int  # milliseconds since 1970
    command: str | None = None  # the id given to `execute`


class Difference(msgspec.Struct, frozen=True):
    """What a version did at one path. For `appended`, `after` holds only the new items."""

    path: str
    kind: Literal["added", "removed", "changed", "appended"]
    before: Json = None
    after: Json = None


def records_of(view: View[StateFold], kinds: tuple[str, ...], first: int = 1) -> Iterator[Record]:
    """The records of these types. Entries, the bulk of a log, are passed over unparsed."""
    for page in view.pages(first):
        for line in page:
            if not line.startswith(b'{"type":"entries"'):
                record = lines.unpack(line)
                if record["type"] in kinds:
                    yield record


def last_seq_of(view: View[StateFold], version: int) -> int:
    """The number of the last record that belongs to this version or an earlier one."""

    def version_at(seq: int) -> int:
        for following in range(seq, view.seq + 1):  # a lost record goes with the next one
            if "version" in (record := view.record(following)):
                return record["version"]  # type: ignore[no-any-return]
        return view.fold.version

    if version >= view.fold.version:
        return view.seq
    return bisect_right(range(1, view.seq + 1), version, key=version_at)


def source_at(journal: Journal[StateFold], view: View[StateFold], version: int) -> Source:
    now = view.fold
    if version == now.version:
        return Source(journal, view)
    if type(version) is not int or not now.oldest <= version < now.version:
        was_pruned = type(version) is int and 0 <= version < now.oldest
        raise NotFoundError(
            f"{view.stream.where} has no version {version!r}{', which was pruned' * was_pruned}. "
            f"It has versions {now.oldest} to {now.version}.",
            code="pruned" if was_pruned else "not_found",
        )
    last, (seq, fold) = last_seq_of(view, version), now.loaded.past or (0, None)
    if fold is None or seq > last:
        seq, fold = 0, StateFold(loaded=now.loaded)
    fold = fold.copy()
    for record in records_of(view, ("base", "change", "receipt", "lost", "accept"), seq + 1):
        if record["seq"] > last:
            break
        fold.apply(record)
    if fold.version != version:
        raise NotFoundError(f"Version {version} of {view.stream.where} was lost in a repair.")
    now.loaded.past = (last, fold)
    return Source(journal, view, fold)


def changes_from(view: View[StateFold], seq: int) -> Iterator[Change]:
    for record in records_of(view, ("change",), seq):
        paths = tuple(map(path_text, changed_paths(record["patch"])))
        yield Change(record["version"], paths, record["at"], record.get("command"))


def differences(
    journal: Journal[StateFold], view: View[StateFold], version: int
) -> list[Difference]:
    paths: list[Path]
    before: Mapping[str, Any]
    if version == view.fold.oldest:  # nothing is known of the time before
        before, after = {}, Snapshot(source_at(journal, view, version))
        paths = [(key,) for key in after]
    else:
        if not view.fold.oldest < version <= view.fold.version:
            source_at(journal, view, version)  # says why not
        before = Snapshot(source_at(journal, view, version - 1))
        after = Snapshot(source_at(journal, view, version))
        found = next(records_of(view, ("change",), last_seq_of(view, version - 1) + 1), None)
        paths = list(changed_paths(found["patch"])) if found and found["version"] == version else []
    return [_difference(path_text(path), _at(before, path), _at(after, path)) for path in paths]


def _at(value: Any, path: Path) -> Any:
    for step in path:
        if type(step) is str and step not in value:
            return MISSING
        value = value[step]
    return value


def _difference(path: str, before: Any, after: Any) -> Difference:
    if before is MISSING:
        return Difference(path, "added", None, None if after is MISSING else to_plain(after))
    if after is MISSING:
        return Difference(path, "removed", to_plain(before))
    if isinstance(before, History) and isinstance(after, History) and before._ref == after._ref:
        return Difference(path, "appended", None, to_plain(after[len(before) :]))
    before, after = to_plain(before), to_plain(after)
    are_lists = type(before) is list and type(after) is list
    if are_lists and len(after) > len(before) and same(before, after[: len(before)]):
        return Difference(path, "appended", None, after[len(before) :])
    return Difference(path, "changed", before, after)
