"""The part of `Store` that concerns sessions."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Literal, get_args

import msgspec

from perdure.errors import NotFoundError
from perdure.ids import new_id
from perdure.log import Log, Query, Summary
from perdure.plain import JsonObject, to_plain
from perdure.session.context import Projectors
from perdure.session.fold import SESSIONS
from perdure.session.handle import Session
from perdure.session.handle.base import checked_count, checked_metadata, lease_name
from perdure.store.arguments import checked_limit, checked_prefix, require
from perdure.waiting import twin

Status = Literal["idle", "running", "interrupted", "waiting", "failed", "damaged"]
STATUSES: tuple[Status, ...] = get_args(Status)


class SessionSummary(msgspec.Struct, frozen=True, gc=False):
    """`cost` is None when a model's price is unknown. `error` says why one is damaged."""

    id: str
    status: str
    created: int
    updated: int
    metadata: JsonObject
    name: str | None
    title: str | None
    messages: int
    tokens: int
    cost: float | None
    parent_id: str | None
    error: str | None


class Sessions:
    log: Log

    def session(
        self,
        id: str | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        create: bool = True,
        projectors: Projectors | None = None,
    ) -> Session:
        """The session with this id, or with a new one. Its first write creates it.

        `metadata` and `cwd` are stored then, and never change. With `create=False` it must exist.
        """
        journal = self.log.journal(SESSIONS, new_id() if id is None else id)
        header: JsonObject = {}
        if metadata is not None:
            header["metadata"] = checked_metadata(metadata)
        if cwd is not None:
            require(isinstance(cwd, str | os.PathLike), "cwd", "a path", cwd)
            header["cwd"] = os.fsdecode(cwd)
        if projectors is not None:
            are_functions = isinstance(projectors, Mapping) and all(
                map(callable, projectors.values())
            )
            require(are_functions, "projectors", "a mapping of functions", projectors)
        if not create and journal.read().position is None:
            raise NotFoundError(f"There is no session {id!r} in {self.log.location}.")
        return Session(journal, header=header, projectors=projectors)

    def sessions(
        self,
        *,
        prefix: str = "",
        status: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        since: int = 0,
        after: SessionSummary | None = None,
        limit: int | None = None,
    ) -> list[SessionSummary]:
        """The most recently changed first. For the next page, pass the last one as `after`."""
        require(status in (None, *STATUSES), "status", f"one of {', '.join(STATUSES)}", status)
        require(isinstance(after, SessionSummary | None), "after", "a listed session", after)
        limit = checked_limit(limit)
        # Only a lease tells these two apart, so storage cannot count them for us.
        is_open = status in ("running", "interrupted")
        query = Query(
            prefix=checked_prefix(prefix),
            statuses=["running"] if is_open else [status] if status else [],
            metadata={} if metadata is None else checked_metadata(metadata),
            since=checked_count(since, "since"),
            after=(after.updated, after.id) if after else None,
            limit=None if is_open else limit,
        )
        found: Iterator[SessionSummary] = map(
            self.describe_session, self.log.summaries(SESSIONS, query)
        )
        return list(islice((each for each in found if status in (None, each.status)), limit))

    def describe_session(self, summary: Summary) -> SessionSummary:
        """What the log lists of a session, and whether a live process is driving it."""
        status, get = summary.status, summary.details.get
        if status == "running":
            stream = self.log.stream(SESSIONS, summary.id)
            if not all(stream.is_leased(lease_name(lane)) for lane in summary.details["lanes"]):
                status = "interrupted"
        return SessionSummary(
            summary.id,
            status,
            summary.created,
            summary.updated,
            to_plain(summary.metadata) if summary.metadata else {},  # the listing keeps its own
            get("name"),
            get("title"),
            get("messages", 0),
            get("tokens", 0),
            get("cost"),
            get("parent"),
            get("error"),
        )

    asession = twin(session)
    asessions = twin(sessions)
