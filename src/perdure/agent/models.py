"""An agent's models: finding the one to call, and making its reply fit to store."""

from collections.abc import Callable
from typing import Any

from perdure.agent.entries import storable
from perdure.errors import InvalidValueError, ModelError
from perdure.ids import now_ms
from perdure.plain import JsonObject, checked
from perdure.session.messages import calls_of
from perdure.session.shapes import check_message, check_usage
from perdure.waiting import is_async

STOP_REASONS = ("stop", "length", "toolUse", "error", "aborted", "deferred")
MAX_RETRY_AFTER = 86_400
_UNPRICED = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0}


class Model:
    """A callable may have the attributes `provider`, `model_id`, `context_window` and `cancel`."""

    def __init__(self, model: Any) -> None:
        if isinstance(model, str) or not callable(model):
            from perdure.agent.providers import ProviderModel

            model = ProviderModel(model)
        self.fn: Callable[..., Any] = model
        self.check_handle = getattr(model, "check_handle", None)
        self.awaits = is_async(model)
        self.provider: str = getattr(model, "provider", "custom")
        self.id: str = getattr(model, "model_id", None) or getattr(model, "__name__", "model")
        self.context_window: int | None = getattr(model, "context_window", None)
        self.is_priced: bool = getattr(model, "is_priced", True)

    def reply(self, value: Any) -> JsonObject:
        """What the model returned as a whole assistant message, or ModelError."""
        try:
            message = checked(
                {"role": "assistant", "content": value} if type(value) is str else value, "reply"
            )
            check_message(message)
            return storable(self._completed(message))
        except InvalidValueError as error:
            raise ModelError(f"The model's reply cannot be used: {error}") from error

    def _completed(self, message: JsonObject) -> JsonObject:
        if message["role"] != "assistant":
            raise InvalidValueError(f"its role is {message['role']!r}, not 'assistant'.")
        if type(content := message.get("content") or []) is str:
            content = [{"type": "text", "text": content}]
        message["content"] = content
        calls, seen = calls_of(message), set()
        for index, call in enumerate(calls):
            if call["id"] in seen:  # results are paired with calls by id
                call["id"] += f"_{index}"
            seen.add(call["id"])
        stop = message.setdefault("stopReason", "toolUse" if calls else "stop")
        if stop not in STOP_REASONS or (
            stop == "deferred" and type(message.get("deferred")) is not dict
        ):
            raise InvalidValueError(f"it is not whole: its stopReason is {stop!r}.")
        if stop in ("error", "aborted", "deferred") and calls:  # they may be cut short
            message["content"] = [block for block in content if block.get("type") != "toolCall"]
        if message.get("usage") is None:
            message["usage"] = _UNPRICED
        else:
            check_usage(usage := message["usage"])
            parts = ("input", "output", "cacheRead", "cacheWrite")
            usage.setdefault("totalTokens", sum(usage.get(part) or 0 for part in parts))
        return {
            "api": "custom",
            "provider": self.provider,
            "model": self.id,
            "timestamp": now_ms(),
        } | message


def failure_of(error: BaseException) -> JsonObject:
    """How a failed request is recorded. An error that says nothing else is worth another try."""
    if not isinstance(error, ModelError):
        return {"message": describe(error), "retry": True}
    asked = error.retry_after
    after = min(asked, MAX_RETRY_AFTER) if isinstance(asked, int | float) and asked > 0 else None
    flags = {"retry": bool(error.retry), "after": after, "overflow": bool(error.overflow)}
    return {"message": describe(error, with_type=False)} | {k: v for k, v in flags.items() if v}


def describe(error: BaseException, *, with_type: bool = True) -> str:
    """Short and well-formed, so that it can always be stored."""
    try:
        text = str(error)[:20_000].encode("utf-8", "replace").decode()
    except Exception:  # its own `__str__` is at fault, and the outcome must still be recorded
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ") if with_type else text
