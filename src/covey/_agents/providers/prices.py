"""What a reply cost."""

import functools
import logging
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from genai_prices.data_snapshot import DataSnapshot, get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, calc_unit_price
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from covey._runtime import Usage

_log = logging.getLogger("covey")

# Served on the user's own machines, whatever the model costs elsewhere.
_FREE_PROVIDERS = ("ollama", "vllm", "test", "function")
_TEXT_COUNTS = {
    *("input_tokens", "cache_read_tokens", "cache_write_tokens"),
    *("output_tokens", "output_reasoning_tokens", "details"),
}
_OTHER_TEXT_PRICES = ("output_reasoning_mtok", "requests_kcount")


class OwnPrices(NamedTuple):
    """What the user gave, in US dollars for a million tokens."""

    input: float
    output: float
    cached_input: float | None


def usage_of(response: ModelResponse, asked_for: str, own: OwnPrices | None) -> Usage:
    """The user's prices come first, then a cost that the provider reports, then the list's."""
    provider = response.pricing_provider or response.provider_name or ""
    names = provider, response.model_name or "", asked_for
    return priced_usage(response.usage, names, response.provider_details or {}, own)


def priced_usage(
    used: RequestUsage, names: tuple[str, str, str], details: dict[str, Any], own: OwnPrices | None
) -> Usage:
    """`names` are those of the provider, of the model that answered and of the one asked for."""
    reported = used.cost if used.cost is not None else details.get("cost")
    if own is None and reported is not None:
        cost = float(reported)
    else:
        listed = _look_up(*names, id(get_snapshot()))
        if own is not None:
            cost = _at_own_prices(used, own, listed)
        else:
            cost = _at_listed_prices(used, listed, details) if listed else 0.0
    return Usage(0, 1, used.input_tokens, used.output_tokens, cost)


@functools.lru_cache(maxsize=256)
def _look_up(
    provider: str, answered: str, asked_for: str, _edition: int
) -> tuple[Provider, ModelInfo] | None:
    """A miss goes through the whole list, so misses are remembered too."""
    prices: DataSnapshot = get_snapshot()
    for name in () if provider in _FREE_PROVIDERS else (answered, asked_for):
        try:
            return prices.find_provider_model(name, None, provider, None)
        except LookupError:
            continue
    _log.debug("%s:%s has no known price, so max_cost does not count it", provider, asked_for)
    return None


def _at_listed_prices(
    used: RequestUsage, listed: tuple[Provider, ModelInfo], context: dict[str, Any]
) -> float:
    provider, model = listed
    names = {name for each in model.price_variants or () for name in each.when}
    variant = {name: value for name, value in context.items() if name in names}
    cost = _for_text_alone(used, model.get_prices(datetime.now(UTC), variant))
    if cost is not None:
        return cost
    try:
        return float(model.calc_price(used, provider, price_context=context).total_price)
    except ValueError:  # counts that do not add up, such as more cached tokens than tokens
        plain = RequestUsage(input_tokens=used.input_tokens, output_tokens=used.output_tokens)
        return float(model.calc_price(plain, provider).total_price)


def _for_text_alone(used: RequestUsage, prices: ModelPrice) -> float | None:
    """The usual case, which the library's general sum would make a sixth of a model step."""
    rates = vars(prices)
    counted = {name for name, count in vars(used).items() if count}
    read, written = used.cache_read_tokens, used.cache_write_tokens
    fresh = used.input_tokens - read - written
    if fresh < 0 or not counted <= _TEXT_COUNTS or any(map(rates.get, _OTHER_TEXT_PRICES)):
        return None
    total = Decimal(0)
    for name, count in (
        ("input_mtok", fresh),
        ("cache_read_mtok", read),
        ("cache_write_mtok", written),
        ("output_mtok", used.output_tokens),
    ):
        if count:
            is_as_input = rates.get(name) is None and name != "output_mtok"
            price = rates.get("input_mtok" if is_as_input else name)
            total += calc_unit_price(price, count, used.input_tokens, 1_000_000)
    return float(total)


def _at_own_prices(
    used: RequestUsage, own: OwnPrices, listed: tuple[Provider, ModelInfo] | None
) -> float:
    """Cached tokens cost the same share of the user's price as they do of the listed one."""
    read, written = used.cache_read_tokens, used.cache_write_tokens
    read_price = write_price = own.input
    if listed is not None and (read or written):
        prices = listed[1].get_prices(datetime.now(UTC))
        if fresh := _base(prices.input_mtok):
            read_price *= (_base(prices.cache_read_mtok) or fresh) / fresh
            write_price *= (_base(prices.cache_write_mtok) or fresh) / fresh
    if own.cached_input is not None:
        read_price = own.cached_input
    uncached = max(0, used.input_tokens - read - written)
    inputs = uncached * own.input + read * read_price + written * write_price
    return (inputs + used.output_tokens * own.output) / 1e6


def _base(price: Any) -> float:
    return float(getattr(price, "base", price) or 0)
