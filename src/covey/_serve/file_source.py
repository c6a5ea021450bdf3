"""A followed file: each finished line is an item.

The file is known by what it holds, not by its inode, so that an editor's save repeats nothing.
"""

import asyncio
import hashlib
import logging
import os
from typing import BinaryIO

import msgspec

from covey._config.sources import FileFeed
from covey._errors import UsageError
from covey._serve.inbox import Inbox, Item

_log = logging.getLogger("covey")

_MAX_LINE_BYTES = 1_000_000
_MARK_BYTES = 512
_UNFINISHED_POLLS = 20


class _Cursor(msgspec.Struct, frozen=True):
    """`generation` counts the times that the file was rotated or cut."""

    generation: int
    offset: int
    mark: str


def _cursor_at(file: BinaryIO, generation: int, offset: int) -> _Cursor:
    size = min(offset, _MARK_BYTES)
    ends = os.pread(file.fileno(), size, 0) + os.pread(file.fileno(), size, offset - size)
    return _Cursor(generation, offset, hashlib.blake2b(ends, digest_size=8).hexdigest())


async def read_file(feed: FileFeed, inbox: Inbox) -> None:
    if inbox.cursor is None and not feed.path.exists():
        await inbox.advance(_Cursor(0, 0, ""))  # all that it will hold is new, even with from_end
    if not feed.path.exists():
        _log.warning("%s: waiting for %s to exist.", inbox.source.name, feed.path)
    unfinished, polls = None, 0
    while True:
        if not feed.path.exists():
            await asyncio.sleep(feed.poll_interval)
            continue
        if not feed.path.is_file():  # opening a pipe would block the whole server
            raise UsageError(f"{feed.path} is not a regular file")
        with feed.path.open("rb") as file:
            await _catch_up(file, feed, inbox)
            await asyncio.sleep(feed.poll_interval)
            # If it was moved away meanwhile, its last lines are still to be had here.
            before, unfinished = unfinished, await _catch_up(file, feed, inbox)
        polls = polls + 1 if unfinished and unfinished == before else 0
        if polls == _UNFINISHED_POLLS:
            _log.warning("%s: its last line waits for a line break.", feed.path)


async def _catch_up(file: BinaryIO, feed: FileFeed, inbox: Inbox) -> range | None:
    """Gives the bytes that are left for want of a line break."""
    if (saved := inbox.cursor) is None:
        cursor = _cursor_at(file, 0, file.seek(0, os.SEEK_END) if feed.from_end else 0)
        await inbox.advance(cursor)
    else:
        cursor = msgspec.convert(saved, _Cursor)
    if _cursor_at(file, cursor.generation, cursor.offset) != cursor:
        if not file.seek(0, os.SEEK_END):  # it may be in the middle of being saved
            return None
        if cursor.offset:
            _log.warning("%s: was rotated or rewritten, so it is read from the top.", feed.path)
        await inbox.advance(cursor := _cursor_at(file, cursor.generation + 1, 0))
    file.seek(0, os.SEEK_END)  # drops what was buffered before a rewrite
    file.seek(cursor.offset)
    while True:
        start, line = cursor.offset, file.readline(_MAX_LINE_BYTES)
        whole = line.endswith(b"\n")
        while line and not line.endswith(b"\n"):
            line = file.readline(_MAX_LINE_BYTES)
            whole = False
        if not line:
            return range(start, file.tell())
        cursor = _cursor_at(file, cursor.generation, file.tell())
        text = line.decode("utf-8-sig", errors="surrogateescape").strip()
        readable = "\0" not in text and text.encode(errors="replace").decode() == text
        if text and whole and readable:
            await inbox.put(Item(f"{cursor.generation}:{start}", text, cursor))
            continue
        if text or not whole:
            why = "is not UTF-8. Save the file as UTF-8" if whole else "is longer than 1 MB"
            _log.warning("%s: the line at byte %d is left out: it %s.", feed.path, start, why)
        await inbox.advance(cursor)
