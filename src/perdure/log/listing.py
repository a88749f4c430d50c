"""Summaries, and the choice among them, which are the same for every back end."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from perdure.log.contract import Fold, Query, Summary
from perdure.plain import JsonObject


def summary_of(header: JsonObject, fold: Fold) -> Summary:
    return replace(fold.summary(header), due=fold.due())


def select(summaries: Iterable[Summary], query: Query) -> list[Summary]:
    if query.prefix:
        summaries = (each for each in summaries if each.id.startswith(query.prefix))
    if query.statuses:
        summaries = (each for each in summaries if each.status in query.statuses)
    if query.since:
        summaries = (each for each in summaries if each.updated >= query.since)
    if query.after:
        after = tuple(query.after)
        summaries = (each for each in summaries if (each.updated, each.id) < after)
    if query.metadata:
        summaries = (each for each in summaries if _has(each.metadata, query.metadata))
    by_id = sorted(summaries, key=attrgetter("id"), reverse=True)  # two sorts beat one of pairs
    return sorted(by_id, key=attrgetter("updated"), reverse=True)[: query.limit]


def _has(metadata: JsonObject, wanted: JsonObject) -> bool:
    return all(
        key in metadata
        and metadata[key] == value
        and isinstance(metadata[key], bool) == isinstance(value, bool)  # True == 1 in Python
        for key, value in wanted.items()
    )
