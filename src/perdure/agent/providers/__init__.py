"""Every model provider, through Pydantic AI's direct API. Imported only when one is used."""

from perdure.errors import MissingExtraError

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise MissingExtraError(
        "A provider's model needs an extra. Install perdure[anthropic] or perdure[openai], "
        "or perdure[models] for the other providers."
    ) from error

from perdure.agent.providers.client import ProviderModel

__all__ = ["ProviderModel"]
