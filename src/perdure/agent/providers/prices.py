"""Tokens and what they cost, from the table that genai-prices ships. It is never fetched."""

from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from genai_prices.types import PriceCalculation
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from perdure.plain import JsonObject


def is_priced(model: Model) -> bool:
    sample = ModelResponse(
        [],
        usage=RequestUsage(input_tokens=1000, output_tokens=1000),
        provider_name=model.system,
        provider_url=model.base_url,
    )
    return _price(sample, model.model_name) is not None


def usage_of(response: ModelResponse, model_id: str) -> JsonObject:
    """Pydantic AI counts cached tokens as input too; a stored message counts each token once."""
    counts = response.usage
    read, written = counts.cache_read_tokens, counts.cache_write_tokens
    usage: JsonObject = {
        "input": counts.input_tokens - read - written,
        "output": counts.output_tokens,
        "cacheRead": read,
        "cacheWrite": written,
        "totalTokens": counts.total_tokens,
    }
    if counts.output_reasoning_tokens:
        usage["reasoning"] = counts.output_reasoning_tokens
    if counts.cache_write_1h_tokens:
        usage["cacheWrite1h"] = counts.cache_write_1h_tokens
    if price := _price(response, response.model_name) or _price(response, model_id):
        usage["cost"] = {name: float(amount) for name, amount in _split(price, counts).items()}
    return usage


def no_usage(is_priced: bool) -> JsonObject:
    nothing = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0)
    return nothing | {"totalTokens": 0} | ({"cost": nothing | {"total": 0}} if is_priced else {})


def _price(response: ModelResponse, model_name: str | None) -> PriceCalculation | None:
    """Zero is unknown too: the table lists some models with no prices."""
    with suppress(LookupError, ValueError):
        price = replace(response, model_name=model_name).cost()
        if price.total_price:
            return price
    return None


def _split(price: PriceCalculation, counts: RequestUsage) -> dict[str, Decimal]:
    """The table gives one sum for all input, at rates that depend on how much there is."""
    total, read, written = counts.input_tokens, counts.cache_read_tokens, counts.cache_write_tokens

    def input_price(cached: int) -> Decimal:
        usage = RequestUsage(input_tokens=total, cache_read_tokens=cached)
        return price.model_price.calc_price(usage)["input_price"]

    fresh, reading = price.input_price, Decimal(0)
    if read or written:
        rate = input_price(0) / total
        fresh = rate * (total - read - written)
        if not written:
            reading = price.input_price - fresh
        elif read:
            reading = input_price(read) - rate * (total - read)
    return {
        "input": fresh,
        "output": price.output_price,
        "cacheRead": reading,
        "cacheWrite": price.input_price - fresh - reading,
        "total": price.total_price,
    }
