"""Assistant messages for scripted models."""

from collections.abc import Callable
from os import urandom

from perdure.agent.model import Request
from perdure.plain import Json, checked
from perdure.session.messages import Message


def say(text: str) -> Message:
    return Message.assistant(text, stopReason="stop")


def call(tool: str, /, **arguments: Json) -> Message:
    block = {
        "type": "toolCall",
        "id": f"call_{urandom(6).hex()}",
        "name": tool,
        "arguments": checked(arguments, "arguments"),
    }
    return Message({"role": "assistant", "content": [block], "stopReason": "toolUse"})


def script(*replies: Message) -> Callable[[Request], Message]:
    """A model that gives these replies in order, and then repeats the last.

    It finds its place by counting the replies in the request, so it survives a restart.
    """

    def model(request: Request) -> Message:
        given = sum(message.role == "assistant" for message in request.messages)
        return replies[min(given, len(replies) - 1)]

    return model
