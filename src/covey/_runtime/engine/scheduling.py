"""All that the simulator may know of a live turn, and the one thing that it may do to it."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from covey._runtime.definitions.memory import Grant
from covey._runtime.definitions.messages import Message
from covey._runtime.engine.deadlines import TurnDeadline
from covey._runtime.engine.heartbeat import Heartbeat
from covey._runtime.engine.memory import visible_blocks
from covey._runtime.engine.turn import POSITION, Branch, Turn
from covey._runtime.journal.journal import Journal


class TurnView:
    __slots__ = ("_turn", "info")

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.info = turn.info

    @property
    def journal(self) -> Journal:
        return self._turn.run.journal

    @property
    def transcript(self) -> Sequence[Message]:
        """Its model's tool calls so far, and their results."""
        return self._turn.transcript

    @property
    def blocks(self) -> dict[str, Grant]:
        return visible_blocks(self._turn)

    @property
    def is_over(self) -> bool:
        return self._turn.over

    @property
    def has_stopped(self) -> bool:
        """Whether it is over, or waits for a person."""
        return self._turn.over or self._turn.branch.suspended

    @property
    def children(self) -> list["TurnView"]:
        """The turns that it waits for."""
        return [TurnView(child) for child in self._turn.children]

    @property
    def task(self) -> asyncio.Task[None] | None:
        """Where its body runs, once that has had to wait."""
        return self._turn.task

    @property
    def bodies_running(self) -> int:
        """How many patterns, members and timed calls of the whole run are running."""
        return len(self._turn.run.work.deadlines)

    @property
    def may_have_siblings(self) -> bool:
        """Whether other work of the run may be ready at the same time."""
        parent = self._turn.parent
        return self.bodies_running > 2 or bool(parent and parent.branch.counts.get(""))

    def members_at_work(self) -> int:
        """Over the whole run: those whose body runs, and that wait for no other."""
        root, running = self._turn, self._turn.run.work.deadlines
        while root.parent is not None:
            root = root.parent
        return sum(t.deadline in running and not (t.over or t.children) for t in _under(root))

    def restart(self) -> None:
        """Ready the turn to run its body again from the top, where its calls meet their record."""
        turn = self._turn
        turn.occurrences, turn.action, turn.transcript = {}, None, ()
        turn.branch = Branch(turn, (turn.info.event_id,))
        POSITION.set((turn.branch, "", ""))
        turn.run.identity.restart(turn.info.key)


def _under(turn: Turn) -> Iterator[Turn]:
    for child in turn.children:
        yield child
        yield from _under(child)


def current_turn() -> TurnView | None:
    """The turn in which the running code works."""
    position = POSITION.get(None)
    return None if position is None else TurnView(position[0].turn)


def current_step() -> tuple[str, str, str]:
    """The running code's branch path, and the key and the event id of its latest step."""
    branch, key, event_id = POSITION.get()
    return branch.path, key, event_id


def is_deadline(callback: Any) -> bool:
    """Whether a timer's callback only enforces a turn's deadline or looks at its heartbeats."""
    return isinstance(getattr(callback, "__self__", None), (TurnDeadline, Heartbeat))
