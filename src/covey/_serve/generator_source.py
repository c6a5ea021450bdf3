"""A user's async generator as a source."""

import asyncio
import contextlib
import inspect
import logging

import msgspec

from covey._config.sources import PythonFeed
from covey._errors import UsageError
from covey._serve.inbox import Inbox, Item

_log = logging.getLogger("covey")


async def read_generator(feed: PythonFeed, inbox: Inbox) -> None:
    """If the function takes `cursor`, it is given that of the last item that is safe."""
    resumes = "cursor" in inspect.signature(feed.function).parameters
    items = feed.function(cursor=inbox.cursor) if resumes else feed.function()
    told = False
    async with contextlib.aclosing(items):
        async for given in items:
            try:
                item = (
                    Item(given, given) if isinstance(given, str) else msgspec.convert(given, Item)
                )
            except msgspec.ValidationError as error:
                raise UsageError(
                    f'it must yield text, or {{"id": ..., "text": ...}}, but: {error}'
                ) from None
            if item.conversation is not None and not item.conversation.strip():
                raise UsageError(f"the item {item.id!r} has an empty conversation.")
            if not item.text.strip():
                await inbox.advance(item.cursor)
                await asyncio.sleep(0)
            elif await inbox.put(item) == "duplicate" and isinstance(given, str) and not told:
                told = True
                _log.warning(
                    "%s: %.60r came before, and starts no run. "
                    'To repeat a text, yield {"id": ..., "text": ...}.',
                    *(inbox.source.name, given),
                )
