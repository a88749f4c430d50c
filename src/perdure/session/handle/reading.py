"""Reading a session. None of this ever writes to its log."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

import msgspec

from perdure.errors import InvalidValueError, NotFoundError
from perdure.ids import checked_id
from perdure.log import Record, lines
from perdure.plain import JsonObject, to_plain
from perdure.session import keys
from perdure.session.branch import entries_of, find_entry, lines_of_type, places, read_at, walk
from perdure.session.context import context
from perdure.session.handle.base import Handle, checked_count
from perdure.session.messages import Entry, Fields, Message
from perdure.session.reducer import DEFAULTS, reduce
from perdure.session.shapes import ENTRIES
from perdure.session.totals import Usage
from perdure.waiting import twin


class Info(msgspec.Struct, frozen=True):
    id: str
    exists: bool
    name: str | None
    metadata: JsonObject
    cwd: str | None
    parent_id: str | None  # the session that it was forked from
    created: int | None
    position: int  # the number of its last line
    lanes: dict[str, str | None]  # each lane's leaf
    labels: dict[str, str]
    settings: JsonObject  # this lane's model, thinkingLevel and activeToolNames


class Stats(msgspec.Struct, frozen=True):
    """Over all branches and lanes. `by_model` is keyed by "provider:model"."""

    messages: int
    entries: int
    usage: Usage
    by_model: dict[str, Usage]


class Reading(Handle):
    def messages(self, last: int | None = None) -> list[Message]:
        """The lane's whole branch, or its last messages, oldest first."""
        view, lane = self._read()
        nodes = walk(view, lane.leaf, lane.leaf_by)
        found = (node.message for node, _ in nodes if node.type == "message")
        messages = list(map(Message, islice(found, _count(last, "last"))))
        messages.reverse()
        return messages

    def context(self) -> list[Message]:
        """What the model sees next: the branch with its compaction and its edits applied."""
        view, lane = self._read()
        return [
            Message(item.message)
            for item in context(view, lane.leaf, lane.leaf_by, self.projectors)
        ]

    def info(self) -> Info:
        view, lane = self._read()
        header, fold = view.header or self._header, view.fold
        return Info(
            self.id,
            view.position is not None,
            fold.name,
            to_plain(header.get("metadata") or {}),
            header.get("cwd"),
            header.get("parentSessionId"),
            header.get("createdAt"),
            view.seq,
            {name: each.leaf for name, each in fold.lanes.whole().items()},
            fold.labels.whole(),
            to_plain(DEFAULTS | lane.settings),
        )

    def entry(self, id: str) -> Entry:
        return Entry(find_entry(self.journal.read(), id))

    def branch(
        self,
        leaf: str | None = None,
        *,
        newest_first: bool = False,
        until: str | None = None,
        until_type: str | None = None,
        limit: int | None = None,
    ) -> list[Entry]:
        """The entries between the root and `leaf`, by default the lane's, in the order asked for.

        The walk ends after the entry with the id `until` or the type `until_type`, or at `limit`.
        """
        view, lane = self._read()
        if until is not None:
            find_entry(view, until)
        if until_type not in (None, *ENTRIES):
            raise InvalidValueError(
                f"`until_type` must be one of {', '.join(ENTRIES)}, not {until_type!r:.80}."
            )
        end = (lane.leaf, lane.leaf_by) if leaf is None else (leaf, 0)
        if newest_first:
            found: Iterator[Record] = (lines.unpack(line) for _, line in walk(view, *end))
        else:
            found = read_at(view, places(view, *end))
        entries = []
        for entry in islice(found, _count(limit, "limit")):
            entries.append(Entry(entry))
            if entry["id"] == until or entry["type"] == until_type:
                return entries
        if until is not None and len(entries) != limit:
            raise NotFoundError(f"Entry {until!r} is not on this branch.", code="entry_not_found")
        return entries

    def entries(self) -> list[Entry]:
        """Every entry of every branch, in the order written. Parents come before children."""
        return list(map(Entry, entries_of(self.journal.read())))

    def tree(self) -> dict[str | None, list[Entry]]:
        """The children of each entry, by its id. The roots are under None."""
        children: dict[str | None, list[Entry]] = {None: []}
        for entry in self.entries():
            children[entry.parent_id].append(entry)
            children[entry.id] = []
        return children

    def records(self, operation: str | None = None) -> list[Fields]:
        """The lane's records of progress, or those of one operation."""
        view, _ = self._read()
        if operation is None:
            lane = self.lane_name
            return [
                Fields(r) for r in view.records() if r["kind"] == "record" and r["lane"] == lane
            ]
        started = view.find(keys.ID + checked_id(operation, "operation's id"))
        if started is None or started["type"] != "operation_started":
            raise NotFoundError(f"Session {self.id!r} has no operation {operation!r}.")
        return [Fields(record) for record in _records_of(operation, view.records(started["seq"]))]

    def stats(self) -> Stats:
        view = self.journal.read()
        by_model: dict[str, Usage] = defaultdict(Usage)
        unnamed: dict[str, list[JsonObject]] = defaultdict(list)  # usage that its entry will name
        for line in lines_of_type(view, "usage", "usage_record"):
            if model := _model_of(line):
                by_model[model] = by_model[model].plus(line["usage"])
            else:
                unnamed[line.get("entryId") or ""].append(line["usage"])
        for entry_id, usages in unnamed.items():
            entry = view.find(keys.ID + entry_id) or {}
            model = (entry.get("type") == "message" and _model_of(entry["message"])) or "unknown"
            for usage in usages:
                by_model[model] = by_model[model].plus(usage)
        return Stats(
            view.fold.message_count, view.fold.entry_count, view.fold.usage, dict(by_model)
        )

    def reduction(self, defaults: JsonObject = DEFAULTS) -> JsonObject:
        """The lane's whole state, as the session format's reducer defines it."""
        if not isinstance(defaults, Mapping):
            raise InvalidValueError(f"`defaults` must be a mapping, not {defaults!r:.80}.")
        return reduce(self._read()[0].fold, self.lane_name, dict(defaults))

    amessages = twin(messages)
    acontext = twin(context)
    ainfo = twin(info)
    aentry = twin(entry)
    abranch = twin(branch)
    aentries = twin(entries)
    atree = twin(tree)
    arecords = twin(records)
    astats = twin(stats)
    areduction = twin(reduction)


def _count(count: int | None, name: str) -> int | None:
    return None if count is None else checked_count(count, name)


def _model_of(fields: JsonObject) -> str | None:
    return f"{fields.get('provider')}:{fields['model']}" if fields.get("model") else None


def _records_of(operation: str, later: Iterator[Record]) -> Iterator[Record]:
    for line in later:
        if line["kind"] == "record" and operation in (line["id"], line.get("runId")):
            yield line
            if line["type"] == "operation_finished":
                return
