"""Telling, on resume, which recorded request a graph or a hook is making again.

Order will not do, since parallel branches arrive in any. Nor will the words alone, since code that
is run again may put the time or a fresh id in them. So each request is listed in the journal with
its place and a few digests, and on resume each entry goes to the request that is most like it.

A real id or date looks just like one that is made up, so three rules guard an inexact match. An id
that the turn was given is not made up. A request waits a moment for one that fits the entry better.
And if that one comes later still, the turn fails, and the journal notes the mistake.
"""

import asyncio
import contextlib
import contextvars
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from covey._errors import Failure
from covey._runtime import Context, Message, as_text, digest

# How long an entry is kept for a request that fits it better, before a looser one may have it.
# The loosest waits twice as long.
_SECONDS_FOR_A_BETTER_MATCH = 0.5
# The share of that wait for a gap that has been accepted before, since each step may have it.
_SHARE_FOR_A_USUAL_GAP = 0.02
# UUIDs and other long numbers.
_IDS = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*(?:\.\d+)?")
# Those, dates, and times of day. The group makes `split` keep them.
_TIMES_AND_IDS = re.compile(rf"({_IDS.pattern}|\d+[-/.]\d\d?[-/.]\d+|\d+:\d\d[:\d]*(?:\.\d+)?)")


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
        marks: A digest of each of its times and ids, in order.
        arguments: Those of a tool call.
    """

    place: str
    branch: str
    likeness: Sequence[str]
    marks: Sequence[str]
    arguments: Mapping[str, Any] | None = None


class _Gap(NamedTuple):
    """How far a request is from an entry. The smallest is the best match. Stored runs hold these.

    Attributes:
        level: Which digest of their `likeness` is the first to agree.
        other_marks: How many times and ids differ, if nothing else does.
    """

    level: int
    other_marks: int
    is_other_branch: bool


def model_request(
    place: Place, instructions: str, messages: Sequence[Message], particulars: str
) -> Request:
    """`particulars` is what shapes the reply beside the words, such as the model and images."""
    # Replies and results come from the journal, so only the other texts need the slow search.
    written = "\n".join([instructions, *(m.text for m in messages if m.role == "user")])
    rest = (m.text + "".join(c.arguments for c in m.calls) for m in messages if m.role != "user")
    recorded = _digest("\n".join([particulars, *rest]))
    words, marks = _words_and_marks(written)
    texts = recorded + written, recorded + words, place.branch
    return Request(*place, [_digest(text) for text in texts], marks)


def tool_request(
    place: Place, run_id: str, arguments: Mapping[str, Any], key: Sequence[str] | None
) -> Request:
    """`key` names the arguments that say which call it is. Without it, all of them do.

    In a fork, other arguments are a change that is being tried. So the run's id is in all but the
    first digest.
    """
    spelled = as_text(arguments)
    own = run_id + as_text([arguments.get(name) for name in key or ()])
    words, marks = _words_and_marks(spelled)
    texts = spelled, own + words, own + words if key is None else own
    return Request(*place, [_digest(text) for text in texts], marks, arguments)


def _words_and_marks(text: str) -> tuple[str, list[str]]:
    pieces = _TIMES_AND_IDS.split(text)
    return "".join(pieces[::2]), [_digest(piece) for piece in pieces[1::2]]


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
        # By an entry's number: the gap at which an earlier drive gave it to the wrong request.
        self._wrong_gaps: dict[int, _Gap] = {}
        # By place and number, the entries that went to an inexact match, and its gap.
        self._given_away: dict[str, dict[int, tuple[Request, _Gap]]] = {}
        self._usual_gaps: set[_Gap] = set()
        self._waiting: list[Request] = []
        self._changed = asyncio.Event()
        # The marks of the ids that the turn was given, and the texts not yet searched for them.
        self._real_ids: set[str] = set()
        self._unsearched = [message.text for message in ctx.messages]
        self._has_added = False

    def note_given(self, text: str) -> None:
        """Ids in a reply or a result are real, unless they may echo one that this drive made."""
        if not self._has_added:
            self._unsearched.append(text)

    async def find_or_add(self, request: Request) -> tuple[int, Request]:
        """The number of the request's entry, and the request as it was first made.

        Raises:
            Failure: Its entry has gone to another request.
        """
        if self._free is None:
            self._free = self._read()
        free = self._free.get(request.place, {})
        if (best := self._nearest(request, free)) and any(best[0]):
            await self._wait_for_better(request, free, best[0])
            best = self._nearest(request, free)
        self._check_given_away(request, best and best[0])
        if best is None:
            self._chain.run(self._ctx.decide, lambda: list(request))
            self._length += 1
            self._has_added = True
            return self._length, request
        gap, number = best
        first = free.pop(number)
        self._changed.set()
        if any(gap):
            self._usual_gaps.add(gap)
            self._given_away.setdefault(first.place, {})[number] = first, gap
        return number, first

    async def _wait_for_better(self, request: Request, free: dict[int, Request], gap: _Gap) -> None:
        """Wait a moment, and then for as long as a waiting request fits its entry better."""
        seconds = _SECONDS_FOR_A_BETTER_MATCH * max(1, gap.level)
        if gap in self._usual_gaps:
            seconds *= _SHARE_FOR_A_USUAL_GAP
        self._waiting.append(request)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while free:
                        await self._next_change()
            while (best := self._nearest(request, free)) and self._has_rival(*best, free):
                await self._next_change()
        finally:
            self._waiting.remove(request)
            self._changed.set()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _has_rival(self, gap: _Gap, number: int, free: Mapping[int, Request]) -> bool:
        gaps = (self._gap(other, number, free[number]) for other in self._waiting)
        return any(other is not None and other < gap for other in gaps)

    def _check_given_away(self, request: Request, own_gap: _Gap | None) -> None:
        given_away = self._given_away.get(request.place, {})
        for number, (entry, taken_at) in given_away.items():
            gap = self._gap(request, number, entry)
            if gap is not None and gap < min(taken_at, own_gap or taken_at):
                mistake = {"entry": number, "gap": list(taken_at)}
                self._chain.run(self._ctx.decide, mistake.copy)
                raise Failure(
                    "on resume, its requests came in another order, and one was taken for another. "
                    "Resume it again: covey now knows which is which",
                    "MEMBER_ERROR",
                    self._ctx.agent,
                )

    def _nearest(self, request: Request, free: Mapping[int, Request]) -> tuple[_Gap, int] | None:
        gaps = ((self._gap(request, number, entry), number) for number, entry in free.items())
        return min(((gap, number) for gap, number in gaps if gap is not None), default=None)

    def _gap(self, request: Request, number: int, entry: Request) -> _Gap | None:
        """`None` if the request cannot be the entry's."""
        agree = [a == b for a, b in zip(request.likeness, entry.likeness, strict=True)]
        if request.place != entry.place or not any(agree):
            return None
        level, other_marks = agree.index(True), 0
        if level and self._has_real_id({*request.marks}.difference(entry.marks)):
            return None
        if level == 1:
            other_marks = sum(a != b for a, b in zip_longest(request.marks, entry.marks))
        gap = _Gap(level, other_marks, request.branch != entry.branch)
        return None if number in self._wrong_gaps and gap >= self._wrong_gaps[number] else gap

    def _has_real_id(self, marks: set[str]) -> bool:
        """Dates do not count, since the clock may show one that is also in a message."""
        while self._unsearched:
            self._real_ids.update(map(_digest, _IDS.findall(self._unsearched.pop())))
        return not marks.isdisjoint(self._real_ids)

    def _read(self) -> dict[str, dict[int, Request]]:
        free: dict[str, dict[int, Request]] = {}
        for decided in self._recorded():
            if isinstance(decided, dict):
                self._wrong_gaps[decided["entry"]] = _Gap(*decided["gap"])
            elif decided is not None:
                self._length += 1
                request = Request(*decided)
                free.setdefault(request.place, {})[self._length] = request
        return free

    def _recorded(self) -> Iterator[Any]:
        """Only a decision that is not yet recorded shows the end, so each drive adds a `None`."""
        ends: list[None] = []
        while not ends:
            yield self._chain.run(self._ctx.decide, lambda: ends.append(None))
