"""What all of a session's methods stand on."""

import os
from collections.abc import Callable
from typing import Any, Self, TypeVar

from perdure.ids import checked_id, now_ms
from perdure.log import Journal, Lease
from perdure.plain import JsonObject, checked
from perdure.session.branch import SessionView, find_lane
from perdure.session.context import Projectors
from perdure.session.fold import SESSIONS, Lane, SessionFold
from perdure.session.messages import Block, blocks
from perdure.session.writer import Writer

T = TypeVar("T")


class Handle:
    def __init__(
        self,
        journal: Journal[SessionFold],
        lane: str = "main",
        *,
        header: JsonObject | None = None,
        projectors: Projectors | None = None,
    ) -> None:
        self.journal, self.id, self.lane_name = journal, journal.stream.id, lane
        self.projectors = projectors or {}
        self._header: JsonObject = {"version": 4, "cwd": os.getcwd()} | (header or {})

    def lane(self, name: str) -> Self:
        """The same session, seen from another lane."""
        lane = checked_id(name, "lane's name")
        return type(self)(self.journal, lane, header=self._header, projectors=self.projectors)

    def linked(self, id: str, lane: str = "main", header: JsonObject | None = None) -> Self:
        """Another session of the same store."""
        return type(self)(self.journal.log.journal(SESSIONS, id), lane, header=header)

    def commit(self, decide: Callable[[Writer], T], lease: Lease | None = None) -> T:
        """Store what `decide` writes as one commit. It may be called more than once."""
        lane = self.lane_name
        return self.journal.commit(
            lambda draft: decide(Writer(draft, lane)), lease=lease, header=self._header
        )

    def _read(self) -> tuple[SessionView, Lane]:
        view = self.journal.read()
        return view, find_lane(view, self.lane_name)

    def __repr__(self) -> str:
        lane = "" if self.lane_name == "main" else f", lane={self.lane_name!r}"
        return f"Session({self.id!r}{lane})"


def lease_name(lane: str) -> str:
    """The lease that a process holds while it drives this lane."""
    return f"lane:{lane}"


def as_message(value: Any) -> JsonObject:
    """A private copy of a message. Text, a block or a list of them is a user's message."""
    if isinstance(value, str):
        message: Any = {"role": "user", "content": value}
    elif isinstance(value, Block | list | tuple):
        message = {
            "role": "user",
            "content": blocks([value] if isinstance(value, Block) else value),
        }
    else:
        message = value
    copy: JsonObject = checked(message, "message")
    if type(copy) is dict and "timestamp" not in copy:
        copy["timestamp"] = now_ms()
    return copy
