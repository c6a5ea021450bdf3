"""Telling, on resume, which recorded request a graph or a hook is making again.

Order will not do, since parallel branches arrive in any. Nor will the words alone, since code that
is run again may put the time or a fresh id in them. So each request is listed in the journal with
its place and a few digests, and on resume each entry goes to the request that is most like it.
"""

import asyncio
import contextlib
import contextvars
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from covey._errors import Failure
from covey._runtime import Context, Message, as_text, digest

# How long an entry is kept for a request that fits it better, before a looser one may have it.
# The loosest waits twice as long.
_SECONDS_FOR_A_BETTER_MATCH = 0.5
# UUIDs and other long numbers, dates, and times of day.
_TIMES_AND_IDS = re.compile(
    r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*(?:\.\d+)?|\d+[-/.]\d\d?[-/.]\d+|\d+:\d\d[:\d]*(?:\.\d+)?"
)


class Place(NamedTuple):
    """Where in an agent a request is made.

    Attributes:
        name: The same on every resume.
        branch: Tells parallel visits apart, unless they were started in another order.
    """

    name: str
    branch: str = ""


class Request(NamedTuple):
    """An entry of the list. Stored runs hold these, so the digests' recipes must never change.

    Attributes:
        likeness: Three digests: of its words, of those without times and ids, and of the least
            that another request must share with it.
        arguments: Those of a tool call.
    """

    place: str
    branch: str
    likeness: Sequence[str]
    arguments: Mapping[str, Any] | None = None


def model_request(place: Place, instructions: str, messages: Sequence[Message]) -> Request:
    # Replies and results come from the journal, so only the other texts need the slow search.
    written = "\n".join([instructions, *(m.text for m in messages if m.role == "user")])
    rest = (m.text + "".join(c.arguments for c in m.calls) for m in messages if m.role != "user")
    recorded = _digest("\n".join(rest))
    texts = recorded + written, recorded + _TIMES_AND_IDS.sub("", written), place.branch
    return Request(*place, [_digest(text) for text in texts])


def tool_request(
    place: Place, run_id: str, arguments: Mapping[str, Any], key: Sequence[str] | None
) -> Request:
    """`key` names the arguments that say which call it is. Without it, all of them do.

    In a fork, other arguments are a change that is being tried. So the run's id is in all but the
    first digest.
    """
    spelled = as_text(arguments)
    own = run_id + as_text([arguments.get(name) for name in key or ()])
    without_times = own + _TIMES_AND_IDS.sub("", spelled)
    texts = spelled, without_times, without_times if key is None else own
    return Request(*place, [_digest(text) for text in texts], arguments)


def _digest(text: str) -> str:
    return digest(text if text.isascii() else ascii(text))


class RequestList:
    """The requests of one turn, in the order in which they were first made.

    It is a chain of `ctx.decide` steps in a context of its own, so no other step's key moves.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._chain = contextvars.copy_context()
        self._length = 0
        # By place and number, the recorded entries that no request of this drive has had.
        self._free: dict[str, dict[int, Request]] | None = None
        # The places and words of the entries that went to a request with other words.
        self._given_away: set[tuple[str, str]] = set()
        # Requests have been seen to vary by this much, so such a match needs no wait.
        self._usual_distance = 0
        self._claimed = asyncio.Event()

    async def find_or_add(self, request: Request) -> tuple[int, Request]:
        """The number of the request's entry, and the request as it was first made.

        Raises:
            Failure: Its entry has gone to another request.
        """
        if self._free is None:
            self._free = self._read()
        free = self._free.get(request.place, {})
        with contextlib.suppress(TimeoutError):
            if (best := _nearest(request, free)) and best[0] > self._usual_distance:
                async with asyncio.timeout(_SECONDS_FOR_A_BETTER_MATCH * best[0]):
                    while _nearest(request, free):
                        self._claimed.clear()
                        await self._claimed.wait()
        best = _nearest(request, free)
        if (best is None or best[0]) and (request.place, request.likeness[0]) in self._given_away:
            self._chain.run(self._ctx.decide, lambda: request.place)
            raise Failure(
                "on resume, its requests came in another order, and one was taken for another. "
                "Resume it again: covey now knows to go by their exact words",
                "MEMBER_ERROR",
                self._ctx.agent,
            )
        if best is None:
            self._chain.run(self._ctx.decide, lambda: list(request))
            self._length += 1
            return self._length, request
        distance, _, number = best
        first = free.pop(number)
        self._claimed.set()
        if distance:
            self._usual_distance = max(self._usual_distance, distance)
            self._given_away.add((first.place, first.likeness[0]))
        return number, first

    def _read(self) -> dict[str, dict[int, Request]]:
        """Only a decision that is not yet recorded shows the end, so each drive adds a `None`."""
        free: dict[str, dict[int, Request]] = {}
        ends: list[None] = []
        while not ends:
            entry = self._chain.run(self._ctx.decide, lambda: ends.append(None))
            if isinstance(entry, str):  # a place where a loose match has proved wrong
                for number, request in free[entry].items():
                    free[entry][number] = request._replace(likeness=request.likeness[:1])
            elif entry is not None:
                self._length += 1
                request = Request(*entry)
                free.setdefault(request.place, {})[self._length] = request
        return free


def _nearest(request: Request, entries: Mapping[int, Request]) -> tuple[int, bool, int] | None:
    """Which of the digests is the first to agree, whether the branch differs, and the number."""
    return min(
        (
            (distance, entry.branch != request.branch, number)
            for number, entry in entries.items()
            for distance, mark in enumerate(entry.likeness)
            if request.likeness[distance] == mark
        ),
        default=None,
    )
