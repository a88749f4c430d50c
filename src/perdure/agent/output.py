"""Typed output. The model gives it by calling a tool, which every provider can do."""

from typing import Any

from perdure.agent.entries import told
from perdure.agent.model import ToolSpec
from perdure.agent.models import describe
from perdure.effects.values import Codec
from perdure.errors import InvalidValueError
from perdure.plain import Json, JsonObject, decode
from perdure.session.messages import calls_of, text_of

TOOL_NAME = "final_result"


class Output:
    def __init__(self, annotation: Any) -> None:
        self.codec = Codec(annotation)
        schema = self.codec.schema()
        self._is_wrapped = "properties" not in schema  # a tool's arguments must be an object
        if self._is_wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            schema = {
                "type": "object",
                "properties": {"value": schema},
                "required": ["value"],
            } | shared
        self.spec = ToolSpec(TOOL_NAME, "Give your final answer. This ends the work.", schema)

    def judge(self, arguments: JsonObject) -> JsonObject:
        """The result of a call of the output tool."""
        try:
            self._from_call(arguments)
        except InvalidValueError as error:
            return told(f"{error} Call {TOOL_NAME} again.") | {"output": "invalid"}
        return told("Accepted.", is_error=False) | {"output": "valid", "terminate": True}

    def values(self, reply: JsonObject) -> list[Any]:
        """The valid outputs in a reply: in its calls or, if it has none, in its text as JSON."""
        found, calls = [], calls_of(reply)
        for call in [each for each in calls if each["name"] == TOOL_NAME] if calls else [None]:
            try:
                found.append(
                    self._from_call(call.get("arguments") or {}) if call else self._from_text(reply)
                )
            except ValueError:
                continue
        return found

    def _from_call(self, arguments: JsonObject) -> Any:
        return self._load(arguments.get("value") if self._is_wrapped else arguments)

    def _from_text(self, reply: JsonObject) -> Any:
        text = text_of(reply["content"])
        return text if self.codec.annotation is str else self._load(decode(text.encode()))

    def _load(self, data: Json) -> Any:
        try:
            return self.codec.load(data, "output")
        except InvalidValueError:
            raise
        except Exception as error:  # a validator of the user's may refuse in any way
            raise InvalidValueError(f"output is not valid: {describe(error)}.") from error
