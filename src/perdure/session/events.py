"""What happens in a session, for those who watch it."""

import msgspec

from perdure.log import Record
from perdure.plain import JsonObject, to_plain
from perdure.session.messages import Message


class Event(msgspec.Struct, frozen=True):
    """`type` is that of a committed line, or else `text_delta` or `thinking_delta`.

    A message that is a tool's result has the type `tool_finished`, and an extension record has
    its name. `position` is the line's number; deltas are never stored and have none.
    """

    type: str
    position: int | None = None
    text: str = ""
    data: JsonObject = {}

    @property
    def message(self) -> Message | None:
        return Message(self.data["message"]) if self.type in ("message", "tool_finished") else None


def event_of(line: Record) -> Event:
    event_type, text = line.get("type") or line["kind"], ""
    if event_type == "message":
        message = Message(line["message"])
        event_type, text = (
            "tool_finished" if message.role == "toolResult" else "message",
            message.text,
        )
    elif event_type == "extension":
        event_type = line["name"]
    return Event(event_type, line["seq"], text, to_plain(line))
