"""The `data_sources` key: where items come from, and whom they go to."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey._config.table import Table
from covey._errors import require_choice, require_number, require_seconds
from covey._importing import import_object

_COMMON = ("type", "name", "target", "conversation", "queue_size", "when_full", "concurrency")
_FILTERS = (
    "nsids",
    "dids",
    "keywords",
    "languages",
    "mentions",
    "exclude_keywords",
    "exclude_dids",
)
_MOST_NSIDS = 100
_PUBLIC_JETSTREAM = "wss://jetstream2.us-east.bsky.network/subscribe"


@dataclasses.dataclass(frozen=True)
class BlueskyFeed:
    endpoint: str
    nsids: list[str]
    dids: list[str]
    keywords: list[str]
    languages: list[str]
    mentions: list[str]
    exclude_keywords: list[str]
    exclude_dids: list[str]


@dataclasses.dataclass(frozen=True)
class FileFeed:
    path: Path
    from_end: bool
    poll_interval: float


@dataclasses.dataclass(frozen=True)
class PythonFeed:
    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class WebhookFeed:
    id_header: str


Feed = BlueskyFeed | FileFeed | PythonFeed | WebhookFeed


@dataclasses.dataclass(frozen=True)
class Source:
    """`name` starts with that of the group or agent under which it stands."""

    name: str
    target: str
    feed: Feed
    conversation: str | None
    queue_size: int
    when_full: str
    concurrency: int
    table: Table


def _bluesky(table: Table) -> BlueskyFeed:
    table.allow([*_COMMON, *_FILTERS, "endpoint", "jetstream_endpoint"])
    endpoint = table.get("endpoint", str, table.get("jetstream_endpoint", str, _PUBLIC_JETSTREAM))
    if not re.match(r"wss?://\S+\Z", endpoint):
        raise table.error(f'endpoint must start with ws:// or wss://, but is "{endpoint}".')
    filters = {key: [entry.strip() for entry in table.texts(key)] for key in _FILTERS}
    for did in (*filters["dids"], *filters["exclude_dids"]):
        if not did.startswith("did:"):
            raise table.error(f'"{did}" is no DID. The feed knows accounts only as "did:plc:...".')
    for key, entries in filters.items():
        if not all(entries):
            raise table.error(f"{key} has an empty entry. Remove it.")
    for nsid in filters["nsids"]:
        if not re.fullmatch(r"([A-Za-z0-9-]+\.){2,}([A-Za-z0-9]+|\*)", nsid):
            raise table.error(f'nsids are like "app.bsky.feed.post" or "app.bsky.*", not "{nsid}".')
    if len(filters["nsids"]) > _MOST_NSIDS:
        raise table.error(f'Jetstream takes {_MOST_NSIDS} nsids. Use a prefix, as "app.bsky.*".')
    filters["nsids"] = filters["nsids"] or ["app.bsky.feed.post"]
    return BlueskyFeed(endpoint, **filters)


def _file(table: Table) -> FileFeed:
    table.allow([*_COMMON, "path", "from_end", "poll_interval"])
    require_seconds("poll_interval", interval := table.get("poll_interval", float, 0.25))
    return FileFeed(table.path("path"), table.get("from_end", bool, False), interval)


def _python(table: Table) -> PythonFeed:
    table.allow([*_COMMON, "function"])
    function = import_object(table.text("function"), table.file.parent)
    if not inspect.isasyncgenfunction(function):
        raise table.error("function must be an async generator: `async def` with a `yield`.")
    for name, taken in inspect.signature(function).parameters.items():
        gathers = taken.kind in (taken.VAR_POSITIONAL, taken.VAR_KEYWORD)
        if name != "cursor" and taken.default is taken.empty and not gathers:
            raise table.error(f'function can be given only "cursor", but needs "{name}".')
    return PythonFeed(function)


def _webhook(table: Table) -> WebhookFeed:
    table.allow([*_COMMON, "id_header"])
    header = table.get("id_header", str, "Idempotency-Key")
    if not re.fullmatch(r"[\w-]+", header, re.ASCII):
        raise table.error(f'id_header is the name of an HTTP header, not "{header}".')
    return WebhookFeed(header)


_FEEDS: dict[str, Callable[[Table], Feed]] = {
    "bluesky": _bluesky,
    "file": _file,
    "python": _python,
    "webhook": _webhook,
}


def make_sources(owner: Table, name: str) -> list[Source]:
    listed = owner.table("data_sources")
    return [_source(name, key, listed.table(key)) for key in listed.data]


def _source(owner: str, key: str, table: Table) -> Source:
    with table.locating_errors():
        require_choice("type", kind := table.get("type", str, key).casefold(), _FEEDS)
        when_full = table.get("when_full", str, "wait")
        require_choice("when_full", when_full, ("wait", "drop_oldest", "drop_newest"))
        require_number("queue_size", size := table.get("queue_size", int, 1000), least=1)
        require_number("concurrency", concurrency := table.get("concurrency", int, 1), least=1)
        return Source(
            f"{owner}.{table.get('name', str, key)}",
            table.get("target", str, owner),
            _FEEDS[kind](table),
            table.get("conversation", str, "").strip() or None,
            *(size, when_full, concurrency, table),
        )
