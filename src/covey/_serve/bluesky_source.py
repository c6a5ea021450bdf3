"""Bluesky's Jetstream: JSON events over a WebSocket, resumed from a time in microseconds."""

import fnmatch
import logging
import re
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from covey._config.sources import BlueskyFeed
from covey._runtime import as_text
from covey._serve.inbox import Inbox, Item

_log = logging.getLogger("covey")

# Jetstream advises going back a little, so as to miss nothing. What comes twice is recognised.
_REWIND_US = 5_000_000
_SAVE_EVERY_US = 1_000_000
# More would make the address too long, so they are then filtered here alone.
_DIDS_IN_ADDRESS = 100
# A letter or digit, but not of the East Asian scripts in which words run together.
_LETTER = (
    r"[^\W_\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_WORD_EDGE = rf"(?!(?<={_LETTER}){_LETTER})"


class _Commit(msgspec.Struct):
    operation: str
    collection: str
    rkey: str
    record: dict[str, Any] = {}


class _Event(msgspec.Struct):
    did: str
    time_us: int
    commit: _Commit | None = None


class _Post(msgspec.Struct):
    text: str = ""
    langs: list[str] = []
    facets: list[dict[str, Any]] = []
    reply: dict[str, dict[str, Any] | str] = {}


_decode = msgspec.json.Decoder(_Event).decode


def _any_of(words: list[str]) -> re.Pattern[str] | None:
    """Whole words, but in scripts that are written without spaces, anywhere."""
    spelled = "|".join(re.escape(word.casefold()) for word in words)
    return re.compile(f"{_WORD_EDGE}(?:{spelled}){_WORD_EDGE}") if words else None


class _Filter:
    """Every filter that is given must let an event through; within one, any entry will do."""

    def __init__(self, feed: BlueskyFeed) -> None:
        self._feed = feed
        self._dids, self._excluded = set(feed.dids), set(feed.exclude_dids)
        self._wanted, self._unwanted = _any_of(feed.keywords), _any_of(feed.exclude_keywords)
        handles = [m.removeprefix("@") for m in feed.mentions if not m.startswith("did:")]
        spelled = "|".join(re.escape(handle.casefold()) for handle in handles)
        self._handles = re.compile(rf"@(?:{spelled})(?![\w-]|\.\w)") if handles else None
        self._languages = {language.casefold() for language in feed.languages}

    def item(self, event: _Event) -> Item | None:
        commit, did = event.commit, event.did
        if commit is None or commit.operation != "create":
            return None
        if did in self._excluded or (self._dids and did not in self._dids):
            return None
        if not any(fnmatch.fnmatchcase(commit.collection, nsid) for nsid in self._feed.nsids):
            return None
        post = msgspec.convert(commit.record, _Post)
        if not self._passes(post):
            return None
        uri = f"at://{did}/{commit.collection}/{commit.rkey}"
        text = f"{post.text or as_text(commit.record)}\n\n({uri})"
        return Item(uri, text, event.time_us, {"uri": uri, "did": did})

    def _passes(self, post: _Post) -> bool:
        text = post.text.casefold()
        if self._unwanted and self._unwanted.search(text):
            return False
        if self._wanted and not self._wanted.search(text):
            return False
        tags = {part.casefold() for tag in post.langs for part in (tag, tag.partition("-")[0])}
        if self._languages and not tags & self._languages:
            return False
        if not self._feed.mentions or (self._handles and self._handles.search(text)):
            return True
        named = re.findall(r"did:[\w:.%-]+", as_text([post.facets, post.reply.get("parent")]))
        return any(did in self._feed.mentions for did in named)


def _address(feed: BlueskyFeed, cursor: int | None) -> str:
    query = [("wantedCollections", nsid) for nsid in feed.nsids]
    if len(feed.dids) <= _DIDS_IN_ADDRESS:
        query += [("wantedDids", did) for did in feed.dids]
    if cursor:
        query.append(("cursor", str(max(0, cursor - _REWIND_US))))
    parts = urlsplit(feed.endpoint)
    joined = "&".join(filter(None, [parts.query, urlencode(query)]))
    return parts._replace(path=parts.path.rstrip("/") or "/subscribe", query=joined).geturl()


async def read_bluesky(feed: BlueskyFeed, inbox: Inbox) -> None:
    from websockets.asyncio.client import connect

    wanted, saved = _Filter(feed), inbox.cursor or 0
    async with connect(_address(feed, saved), close_timeout=1) as socket:
        async for frame in socket:
            try:
                event = _decode(frame)
                item = wanted.item(event)
            except (ValueError, RecursionError) as error:
                _log.debug("%s: an event cannot be read: %s", inbox.source.name, error)
                continue
            # The cursor never goes back, or each new connection would rewind further.
            if item is not None:
                saved = max(saved, event.time_us)
                await inbox.put(msgspec.structs.replace(item, cursor=saved))
            elif event.time_us >= saved + _SAVE_EVERY_US:
                await inbox.advance(saved := event.time_us)
    raise ConnectionError("the server closed the connection")
