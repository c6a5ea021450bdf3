"""What the journal holds. A stored format: keep each tag, and add fields last, with defaults."""

from typing import Any

import msgspec

from covey._errors import Failure
from covey._runtime.definitions.files import File
from covey._runtime.definitions.limits import Usage
from covey._runtime.definitions.messages import ModelReply
from covey._runtime.definitions.result import Action, Pending, Problem
from covey._runtime.definitions.turn import Lineage
from covey._trace.graph import Event


class _Entry(msgspec.Struct, array_like=True, gc=False):
    # The step that the entry is about. It names a place in the run's causal tree.
    key: str


class Asked(_Entry, tag="asked"):
    """A turn began. `same_as` is the event that already holds the message, if one does."""

    event: Event
    budgets: tuple[str, ...] = ()
    same_as: str | None = None


class Answered(_Entry, tag="answered"):
    """A turn ended. `typed_by` names the member whose type the output has, if not the actor."""

    event: Event
    action: Action | None = None
    typed_by: str | None = None
    # The snapshots of the output and of the action's arguments, where they need them.
    exact: list[Any] | None = None
    action_exact: dict[str, Any] | None = None
    # The files in the output.
    files: tuple[File, ...] = ()


class Began(_Entry, tag="began"):
    """A side effect is about to be made."""

    event: Event
    effect: str
    lineage: Lineage
    # By name, the snapshots of the arguments that need one.
    exact: dict[str, Any] | None = None


class Joined(_Entry, tag="joined"):
    """A call asks for a side effect that another call began, and will get its result."""

    effect: str
    lineage: Lineage


class Called(_Entry, tag="called"):
    """A call ended, or was refused."""

    event: Event
    effect: str | None = None
    lineage: Lineage = ()
    # The result's snapshot, if it needs one, and the files in it.
    exact: list[Any] | None = None
    files: tuple[File, ...] = ()


class Undone(_Entry, tag="undone"):
    """A side effect that began never happened: a person said so, or its tool was never run."""

    effect: str


class Erred(_Entry, tag="erred"):
    """A side-effecting tool answered the call `key` with an error. It is never forgotten."""

    message: str


class Noted(_Entry, tag="noted"):
    """An event that is over as soon as it happens: a join, a write, the start or the end."""

    event: Event


class Decided(_Entry, tag="decided"):
    """A value that could have been otherwise: the time, a read, the winner of a race."""

    after: tuple[str, ...]
    value: Any
    # For a read of state or memory, the names of what was read. A fork starts its copies from it.
    read: tuple[str, ...] = ()


class Prompt(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A request, by the hashes of its parts. What it did not have is empty."""

    instructions: str
    messages: list[str]
    tools: str
    output: str


class Prompted(_Entry, tag="prompted"):
    """A model call began. A run that is resumed before the reply begins it again."""

    after: tuple[str, ...]
    agent: str
    turn: str
    at: float
    # The first model to be tried, and a digest of its name and settings.
    model: str
    settings: str
    prompt: Prompt | None
    # Whether input guardrails had yet to pass the message, so that the texts were not kept.
    unchecked: bool = False


class Texts(_Entry, tag="texts"):
    """Parts of prompts, by their hashes."""

    texts: dict[str, msgspec.Raw]


class Missed(_Entry, tag="missed"):
    """A try at the model call `key` failed. `then` is "retry", "fallback" or "gave_up"."""

    model: str
    code: str
    error: str
    at: float
    then: str


class Replied(_Entry, tag="replied"):
    """A model replied to an agent's request number `index`."""

    after: tuple[str, ...]
    agent: str
    model: str
    index: int
    reply: ModelReply
    budgets: tuple[str, ...] = ()
    at: float | None = None
    # Whether the user gave the model's price, which may be nothing.
    has_own_price: bool = False
    # Whether a fork took it from its parent.
    kept: bool = False

    @property
    def is_priced(self) -> bool:
        return bool(self.reply.usage.cost or self.has_own_price or self.kept)


class Spent(_Entry, tag="spent"):
    """In the turn `key`, a model's reply failed, and was paid for all the same."""

    agent: str
    usage: Usage
    budgets: tuple[str, ...] = ()


class Waited(_Entry, tag="waited"):
    """The run stopped to wait for the request `key`."""

    request: Pending
    at: float


class Resolved(_Entry, tag="resolved"):
    """A person's word on the pending request `key`: approved or done if `yes`."""

    yes: bool
    value: Any = None
    # Who said so, and the arguments that they changed as they approved.
    by: str | None = None
    arguments: dict[str, Any] | None = None
    # Whether nobody answered in time, which is a denial.
    expired: bool = False
    at: float | None = None

    @property
    def signed(self) -> dict[str, Any]:
        """What the event that it led to records of it."""
        if self.expired:
            return {"expired": True}
        return {} if self.by is None else {"by": self.by}

    def denial_of(self, what: str) -> str:
        if self.expired:
            return f"{what} was denied, as nobody approved it in time (approval_timeout)."
        return f"a person denied {what}" + (f": {self.value}" if self.value else ".")


class Reopened(_Entry, tag="reopened"):
    """A failed run was taken up again, and these events are forgotten."""

    events: list[str]


class Struck(_Entry, tag="struck"):
    """A failure that `Reopened` took out of the trace. Only the run's account still has it."""

    event: Event


class Resumed(_Entry, tag="resumed"):
    """A drive took up a run that had "failed", "been interrupted" or "waited"."""

    at: float
    was: str
    changed: bool


class Parted(_Entry, tag="parted"):
    """A fork keeps no more of its parent's steps. `event` is the first that differs, if one is."""

    after: tuple[str, ...]
    agent: str
    at: float
    reason: str
    event: str | None = None


# What a step can come to.
StepResult = Answered | Called | Noted | Decided | Replied
# What explains a run, and is never replayed.
Remark = Prompted | Texts | Missed | Waited | Struck | Resumed | Parted
Entry = StepResult | Asked | Began | Joined | Undone | Resolved | Reopened | Spent | Erred | Remark

encode_entries = msgspec.json.Encoder().encode
decode_entries = msgspec.json.Decoder(list[Entry]).decode


def failure_payload(failure: Failure, actor: str) -> dict[str, Any]:
    """A failure as the payload of `actor`'s event."""
    problem = Problem.of(failure)
    payload = {"status": "failed", "code": problem.code, "error": problem.message}
    return payload if problem.agent in (None, actor) else {**payload, "agent": problem.agent}


def failure_of(event: Event) -> Failure:
    """The failure that an event records."""
    payload = event.payload
    return Failure(payload["error"], payload["code"], payload.get("agent", event.actor_id))
