"""What all of a session's methods stand on."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self, TypeVar

from perdure.errors import InvalidValueError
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
        self._given_header = header

    @cached_property
    def _header(self) -> JsonObject:
        """Made at the first write, so that getting a handle on an event loop calls no system."""
        return {"version": 4, "cwd": _working_folder()} | (self._given_header or {})

    def lane(self, name: str) -> Self:
        """The same session, seen from another lane."""
        lane = checked_id(name, "lane's name")
        return type(self)(self.journal, lane, header=self._given_header, projectors=self.projectors)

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


def checked_metadata(metadata: object) -> JsonObject:
    if not isinstance(metadata, Mapping):
        raise InvalidValueError(f"`metadata` must be a mapping, not {metadata!r:.80}.")
    copy: JsonObject = checked(metadata, "metadata")
    return copy


def checked_count(count: object, name: str) -> int:
    if type(count) is not int or count < 0:
        raise InvalidValueError(
            f"`{name}` must be a whole number of at least 0, not {count!r:.80}."
        )
    return min(count, 2**53)


def as_content(value: Any) -> str | list[JsonObject]:
    """A private copy of text, a block, or a list of both."""
    if isinstance(value, str):
        return str.__str__(value)
    content = blocks(value if isinstance(value, list | tuple) else [value])
    for block in content:
        if type(block) is not dict or "role" in block:
            raise InvalidValueError(
                'Content is text, or blocks such as {"type": "text", "text": "Hi"}, not '
                f"{block!r:.80}. To add several messages, use `extend`."
            )
    return content


def as_message(value: Any) -> JsonObject:
    """A private copy of a message. Text, a block or a list of them is a user's message."""
    if type(value) is not dict and isinstance(value, str | Block | list | tuple):
        value = {"role": "user", "content": as_content(value)}
    copy: JsonObject = checked(value, "message")
    if type(copy) is dict and "timestamp" not in copy:
        copy["timestamp"] = now_ms()
    return copy


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it was removed under this process
        return ""
