"""The `model` key."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from covey._agents.model import Model
from covey._agents.providers.access import COMMON_PROVIDERS, provider_named, usual_spelling
from covey._agents.scripted import ScriptedModel, call
from covey._config.table import Table
from covey._runtime import LanguageModel

_PRICES = ("input_price", "output_price", "cached_input_price")
_SETTINGS = {
    "base_url": str,
    "api_key_env": str,
    "temperature": float,
    "max_tokens": int,
    "input_price": float,
    "output_price": float,
    "cached_input_price": float,
    "settings": dict,
}


@dataclasses.dataclass(frozen=True)
class Override:
    """A model for every agent, whatever the file says."""

    model: str | None = None
    base_url: str | None = None
    # For tests: one model for all agents, or one for each of some, by name.
    stand_ins: LanguageModel | Mapping[str, LanguageModel] | None = None

    def stand_in_for(self, agent: str) -> LanguageModel | None:
        return self.stand_ins.get(agent) if isinstance(self.stand_ins, Mapping) else self.stand_ins


def model_table(owner: Table, value: Any, default: Table | None) -> Table | None:
    """One form for "provider:name" and for a table, with what it leaves out from `default`."""
    if value is None:
        return default
    if not isinstance(value, str | dict):
        raise owner.error(f'a model is "provider:name" or a table, not {value!r:.80}.')
    table = owner.inside({"model": value} if isinstance(value, str) else value, "model")
    if "api_key" in table:
        raise table.error('keep keys out of this file. Name a variable: api_key_env = "MY_KEY".')
    table.allow(["provider", "model", "replies", "delay", *_SETTINGS])
    data = dict(table.data)
    provider, colon, name = table.get("model", str, "").partition(":")
    if "provider" not in data and colon and _names_a_provider(provider, default):
        data.update(provider=provider, model=name)
    if "provider" in data:
        given = Table(data, table.file, table.place).text("provider")
        data["provider"] = usual_spelling(given)
    inherits = default is not None and data.get("provider") in (None, default.data.get("provider"))
    return Table(
        {**default.data, **data} if default and inherits else data, table.file, table.place
    )


def _names_a_provider(prefix: str, default: Table | None) -> bool:
    """Under a default model at a server of one's own, "mistral:7b" is that server's name for it."""
    if default is None or usual_spelling(prefix) in COMMON_PROVIDERS:
        return True
    is_own_server = default.data.get("provider") == "ollama" or "base_url" in default
    return not is_own_server and provider_named(prefix) is not None


def make_model(table: Table, agent: str) -> LanguageModel:
    if table.data.get("provider") == "scripted":
        return _scripted(table, agent)
    if "replies" in table:
        raise table.error('replies go with provider = "scripted". Set that, or remove them.')
    table.allow(["provider", "model", *_SETTINGS])
    name = table.text("model")
    settings: dict[str, Any] = {
        key: table.get(key, kind, None) for key, kind in _SETTINGS.items() if key in table
    }
    with table.locating_errors():
        return Model(
            f"{table.data['provider']}:{name}" if "provider" in table else name, **settings
        )


def overridden(model: LanguageModel | None, override: Override) -> LanguageModel | None:
    """The address and the key stay as they were if the provider does."""
    if override.model is not None:
        wanted = Model(override.model)
        provider = wanted.name.partition(":")[0]
        if isinstance(model, Model) and model.name.startswith(f"{provider}:"):
            prices = {} if wanted.name == model.name else dict.fromkeys(_PRICES)
            wanted = dataclasses.replace(model, name=wanted.name, **prices)  # type: ignore[arg-type]
        model = wanted
    if override.base_url is not None and isinstance(model, Model):
        return dataclasses.replace(model, base_url=override.base_url)
    return model


def _scripted(table: Table, agent: str) -> ScriptedModel:
    table.allow(["provider", "replies", "delay"])
    by_agent = isinstance(table.data.get("replies"), dict)
    replies = (
        table.table("replies").get(agent, list, []) if by_agent else table.get("replies", list, [])
    )
    if not replies:
        raise table.error(f'a scripted model needs replies for "{agent}".')

    def reply(given: Any) -> Any:
        if isinstance(given, list):
            return [reply(part) for part in given]
        if isinstance(given, dict) and "tool" in given:
            request = table.inside(given, "replies")
            request.allow(["tool", "arguments"])
            return call(request.text("tool"), **request.get("arguments", dict, {}))
        return given

    with table.locating_errors():
        return ScriptedModel(list(map(reply, replies)), delay=table.get("delay", float, 0))
