"""What the journal holds. These are a stored format: add fields only at the end, with defaults."""

from typing import Any

import msgspec

from covey._runtime.messages import ModelReply
from covey._runtime.result import Action
from covey._trace.graph import Event

# For each turn from the outermost inwards: its task, and which attempt at that task it is.
Lineage = tuple[tuple[str, str], ...]


class _Entry(msgspec.Struct, array_like=True, tag=str.lower, gc=False):
    key: str


class Asked(_Entry):
    """A turn began. `same_as` is the event that already holds the message, if one does."""

    event: Event
    budgets: tuple[str, ...] = ()
    same_as: str | None = None


class Answered(_Entry):
    """A turn ended. `typed_by` names the member whose type the output has, if not the actor."""

    event: Event
    action: Action | None = None
    typed_by: str | None = None


class Began(_Entry):
    """A side effect is about to be made."""

    event: Event
    effect: str
    lineage: Lineage


class Called(_Entry):
    """A call ended, or was refused."""

    event: Event
    effect: str | None = None
    lineage: Lineage = ()


class Undone(_Entry):
    """A person found that a side effect in doubt never happened."""

    effect: str


class Noted(_Entry):
    """An event that is over as soon as it happens: a join, a write, the start or the end."""

    event: Event


class Decided(_Entry):
    """A value that could have been otherwise: the time, a read, the winner of a race."""

    after: tuple[str, ...]
    value: Any


class Replied(_Entry):
    """A model replied to an agent's request number `index`."""

    after: tuple[str, ...]
    agent: str
    model: str
    index: int
    reply: ModelReply
    budgets: tuple[str, ...] = ()


class Resolved(_Entry):
    """A person's word on the pending request `key`: approved or done if `yes`."""

    yes: bool
    value: Any = None


class Reopened(_Entry):
    """A failed run was taken up again, and these events are forgotten."""

    events: list[str]


Entry = Asked | Answered | Began | Called | Undone | Noted | Decided | Replied | Resolved | Reopened

encode_entries = msgspec.json.Encoder().encode
decode_entries = msgspec.json.Decoder(list[Entry]).decode
