"""What is done to a whole state on request. Call each with the turn taken."""

from collections.abc import Iterator
from itertools import islice

from perdure.errors import InvalidValueError
from perdure.log import Draft, Journal, Record
from perdure.state.fold import StateFold
from perdure.state.layout import references
from perdure.state.patch import flat
from perdure.state.source import Source
from perdure.state.transaction import base_records
from perdure.state.versions import last_seq_of, records_of, source_at


def delete(journal: Journal[StateFold]) -> None:
    if stamp := journal.stream.stamp():
        journal.delete(stamp)


def accept_losses(journal: Journal[StateFold]) -> int:
    def accept(draft: Draft[StateFold]) -> int:
        if lost := draft.fold.lost:
            draft.add({"type": "accept", "version": draft.fold.version})
        return lost

    return journal.commit(accept)


def prune(journal: Journal[StateFold], keep: int, dry_run: bool) -> int:
    """Every line is checked as it is copied, and damage leaves the log as it was."""
    if type(keep) is not int or keep < 1:
        raise InvalidValueError(f"keep must be a whole number from 1 up, not {keep!r}.")
    stamp, view = journal.stream.stamp(), journal.read()
    dropped = max(0, view.fold.version + 1 - keep - view.fold.oldest)
    if stamp and dropped and not dry_run:
        first = source_at(journal, view, view.fold.oldest + dropped)
        journal.replace(stamp, view.header | {"layout": first.layout}, _from_version(first))
    return dropped


def _from_version(first: Source) -> Iterator[Record]:
    view, fold = first.view, first.fold
    last = last_seq_of(view, fold.version)
    # A later version can refer to nothing older than these, since references only ever move.
    in_use = {reference["ref"] for reference in references(fold.document, first.shape)}
    for receipt in records_of(view, ("receipt",)):
        in_use.update(reference["ref"] for _, reference in receipt.get("histories", ()))
    for record in islice(view.records(), last):
        kind = record["type"]
        if record["ref"] in in_use if kind == "entries" else kind not in ("base", "change"):
            yield record
    yield from base_records(flat(fold.document), fold.version, fold.updated)
    yield from view.records(last + 1)
