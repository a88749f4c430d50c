"""What the conversions need to know about the model on the other side."""

from typing import Self

import msgspec
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

# Wire protocols, as stored messages name them. By class name, since each class imports its SDK.
ANTHROPIC = "anthropic-messages"
CHAT = "openai-completions"
RESPONSES = "openai-responses"
GOOGLE = "google-generative-ai"
OTHER = "pydantic-ai"
_APIS = {
    "AnthropicModel": ANTHROPIC,
    "OpenAIChatModel": CHAT,
    "OpenAIResponsesModel": RESPONSES,
    "GoogleModel": GOOGLE,
    "BedrockConverseModel": "bedrock-converse-stream",
}

# The field of each block type that holds its signature.
SIGNATURES = {
    "text": "textSignature",
    "thinking": "thinkingSignature",
    "toolCall": "thoughtSignature",
}
# On a block or a message: whatever else Pydantic AI needs to send it back as it came.
EXTRAS = "providerData"

_USUAL_IMAGES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})


class Target(msgspec.Struct, frozen=True):
    api: str
    provider: str
    model_id: str
    image_types: frozenset[str]
    call_id_length: int | None  # set if only ids of exactly this many letters and digits will do

    @classmethod
    def of(cls, model: Model) -> Self:
        members = served_by(model)
        profiles = [member.profile for member in members]
        apis = {_api(member) for member in members}
        images = [
            profile.get("supported_image_media_types", _USUAL_IMAGES)
            if profile.get("supports_image_input", True)
            else frozenset()
            for profile in profiles
        ]
        return cls(
            api=apis.pop() if len(apis) == 1 else OTHER,
            provider=model.system,
            model_id=model.model_name,
            image_types=frozenset.intersection(*images),
            call_id_length=max(p.get("tool_call_id_length") or 0 for p in profiles) or None,
        )


def served_by(model: Model) -> list[Model]:
    """The models that may really answer, behind wrappers and fallbacks."""
    if isinstance(model, WrapperModel):
        return served_by(model.wrapped)
    if isinstance(model, FallbackModel):
        return [member for choice in model.models for member in served_by(choice)]
    return [model]


def _api(model: Model) -> str:
    names = (base.__name__ for base in type(model).__mro__)
    return next((_APIS[name] for name in names if name in _APIS), OTHER)
