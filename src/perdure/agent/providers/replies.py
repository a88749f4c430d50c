"""A provider's response, as the assistant message that is stored."""

from dataclasses import replace
from time import time_ns

from pydantic_ai import messages as ai
from pydantic_core import to_jsonable_python

from perdure.agent.providers.history import PARTS
from perdure.agent.providers.prices import no_usage, usage_of
from perdure.agent.providers.target import EXTRAS, GOOGLE, SIGNATURES, Target
from perdure.errors import ModelError
from perdure.plain import JsonObject, checked, decode, encode
from perdure.session.messages import Message

_STOP_REASONS: dict[str | None, str] = {
    "length": "length",
    "content_filter": "error",
    "error": "error",
}
_NOT_SENT_BACK = {"finish_reason", "timestamp", "logprobs", "service_tier"}


def finished(response: ai.ModelResponse, target: Target) -> Message:
    details = response.provider_details or {}
    reason = "toolUse" if response.tool_calls else "stop"
    message = _assistant(target, _STOP_REASONS.get(response.finish_reason, reason))
    if message["stopReason"] == "error":  # a message, not an exception, since it was paid for
        why = details.get("refusal") or details.get("finish_reason") or response.finish_reason
        message["errorMessage"] = f"{target.provider}:{target.model_id} gave no answer: {why}"
    message["content"] = [_block(part, response, target) for part in response.parts]
    message["usage"] = usage_of(response, target.model_id)
    extras = _present(
        provider_name=_unless(response.provider_name, target.provider),
        canonical_system=_unless(response.canonical_system, response.provider_name),
        provider_details={name: details[name] for name in details if name not in _NOT_SENT_BACK},
        metadata=response.metadata,
    )
    optional = _present(
        responseId=response.provider_response_id,
        responseModel=_unless(response.model_name, target.model_id),
        rawStopReason=details.get("finish_reason"),
        **{EXTRAS: to_jsonable_python(extras, bytes_mode="base64")},
    )
    return Message(message | optional)


def deferred(
    response: ai.ModelResponse, target: Target, delay: float | None, is_priced: bool
) -> Message:
    """It has used nothing yet: the finished reply will count all of it."""
    [state] = ai.ModelMessagesTypeAdapter.dump_python([response], mode="json", exclude_none=True)
    handle = {
        "provider": target.provider,
        "modelId": target.model_id,
        "api": target.api,
        "id": response.provider_response_id or "",
        "pollAfterMs": round((delay or 0) * 1000),
        "data": state,
    }
    return Message(
        _assistant(target, "deferred") | {"deferred": handle, "usage": no_usage(is_priced)}
    )


def require_own(handle: JsonObject, target: Target) -> None:
    owner = handle.get("provider"), handle.get("modelId")
    if owner != (target.provider, target.model_id):
        raise ModelError(
            f"The deferred reply belongs to {owner[0]}:{owner[1]}, not to {target.provider}:"
            f"{target.model_id}. Resume with that model, or abort the run."
        )


def suspended(handle: JsonObject, target: Target) -> ai.ModelResponse:
    """The response that `deferred` made this handle from."""
    require_own(handle, target)
    state = handle.get("data")
    if not (isinstance(state, dict) and state.get("kind") == "response"):  # an imported handle
        state = {"kind": "response", "parts": [], "state": "suspended"}
        state |= {"provider_name": target.provider, "provider_response_id": handle["id"]}
        state |= {"provider_details": {"background": True}}
    [response] = ai.ModelMessagesTypeAdapter.validate_python([state])
    assert isinstance(response, ai.ModelResponse)
    return response


def continued(earlier: ai.ModelResponse, later: ai.ModelResponse) -> ai.ModelResponse:
    """A background job is fetched whole each time; a paused turn comes in pieces."""
    if earlier.provider_response_id == later.provider_response_id:
        return later
    return replace(later, parts=[*earlier.parts, *later.parts], usage=earlier.usage + later.usage)


def _assistant(target: Target, stop_reason: str) -> JsonObject:
    return {
        "role": "assistant",
        "content": [],
        "api": target.api,
        "provider": target.provider,
        "model": target.model_id,
        "stopReason": stop_reason,
        "timestamp": time_ns() // 1_000_000,
    }


def _block(part: ai.ModelResponsePart, response: ai.ModelResponse, target: Target) -> JsonObject:
    block: JsonObject
    signature = None
    if isinstance(part, ai.TextPart):
        block = {"type": "text", "text": part.content}
    elif isinstance(part, ai.ThinkingPart):
        block, signature = {"type": "thinking", "thinking": part.content}, part.signature
    elif isinstance(part, ai.ToolCallPart):
        block = {"type": "toolCall", "id": part.tool_call_id, "name": part.tool_name}
        block |= _arguments(part.args)
    else:  # such as a search that the provider ran itself
        return {"type": "providerPart", "part": PARTS.dump_python(part, mode="json")}
    details = dict(part.provider_details or {})
    if target.api == GOOGLE:
        signature = details.pop("thought_signature", signature)
    is_redacted = part.id == "redacted_thinking"
    extras = _present(
        id=None if is_redacted else part.id,
        provider_name=_unless(part.provider_name, response.provider_name),
        provider_details=to_jsonable_python(details, bytes_mode="base64"),
    )
    fields = {SIGNATURES[block["type"]]: signature, "redacted": is_redacted, EXTRAS: extras}
    return block | _present(**fields)


def _arguments(given: object) -> JsonObject:
    """Anything but an object that can be stored is kept as text, for the agent to refuse."""
    text = given if isinstance(given, str) else encode(given or {}).decode()
    try:
        arguments = decode(text.strip().encode() or b"{}")
        checked({"message": {"content": [{"arguments": arguments}]}})  # as deep as it will lie
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return {"arguments": arguments}
    return {"arguments": {}, "malformedArguments": text}


def _unless(value: str | None, usual: str | None) -> str | None:
    return None if value == usual else value


def _present(**fields: object) -> JsonObject:
    return {name: value for name, value in fields.items() if value}
