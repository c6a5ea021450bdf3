"""The bounds on a run, and the count of what it has used."""

import dataclasses

import msgspec

from covey._errors import UsageError, require_number, require_seconds
from covey._stored_names import stored_as

# Of a message, a set of facts or a person's answer. It is more than any model's window holds.
MAX_TEXT_CHARS = 4_000_000
# Of a run id or a conversation's name.
MAX_NAME_CHARS = 500


@stored_as("Limits")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on one run. Times are seconds and costs are US dollars.

    Raises:
        UsageError: A value is not a number, or is out of range.

    Examples:
        >>> Limits(turn_timeout=60, max_cost=0.5).max_turns
        100
    """

    turn_timeout: float = 300
    """A member's own time in one turn. Time spent waiting for other members does not count."""
    max_turns: int = 100
    max_depth: int = 8
    """How deeply members may ask members."""
    max_repeats: int = 3
    """How often, in one turn, a member may ask another the same thing or make one hand-off."""
    max_concurrency: int = 32
    max_tokens: int = 2_000_000
    max_cost: float = 10
    max_steps: int = 25
    """Model replies in one turn."""
    max_messages: int = 40
    """How many messages of history an agent sees."""
    retries: int = 3
    """Further tries after a model's error or unusable reply, or an idempotent call in doubt."""
    grace: float = 1
    """How long a side effect under way may take to finish once its turn is over."""
    model_timeout: float = 120
    """How long a model may stay silent before the request is given up and tried again."""
    requests_per_minute: float | None = None
    """For each model, over all of the group's runs in this process."""
    breaker_failures: int = 5
    """Errors in a row after which a model is not called for `breaker_cooldown`."""
    breaker_cooldown: float = 30
    queue_timeout: float = 3600
    """How long a message may wait for the runs ahead of it in its conversation."""
    approval_timeout: float | None = None
    """How long a call may wait for approval. After that it is denied."""
    max_context_tokens: int | None = None
    """The most tokens that an `Agent` sends in one request. The model's window also applies."""
    max_result_tokens: int = 10_000
    """The most tokens that a model sees of one tool's result. The record keeps all of it."""

    def __post_init__(self) -> None:
        for name in ("turn_timeout", "model_timeout", "breaker_cooldown", "queue_timeout"):
            require_seconds(name, getattr(self, name))
        counts = "max_turns max_depth max_repeats max_concurrency max_tokens max_steps"
        for name in (*counts.split(), "max_messages", "breaker_failures", "max_result_tokens"):
            require_number(name, getattr(self, name), least=1, whole=True)
        require_number("retries", self.retries, whole=True)
        require_number("max_cost", self.max_cost)
        require_number("grace", self.grace)
        if self.approval_timeout is not None:
            require_seconds("approval_timeout", self.approval_timeout)
        if self.max_context_tokens is not None:
            require_number("max_context_tokens", self.max_context_tokens, least=1, whole=True)
        if self.requests_per_minute is not None:
            require_number("requests_per_minute", self.requests_per_minute, least=0.001)


def require_length(name: str, length: int, most: int, advice: str) -> None:
    if length > most:
        raise UsageError(f"{name} has {length:,} characters, and the limit is {most:,}. {advice}")


def backoff(tries: int) -> float:
    """Seconds to wait after this many failed tries."""
    return min(0.5 * 2.0 ** min(tries - 1, 6), 30.0)


class Usage(msgspec.Struct, omit_defaults=True, gc=False):
    """What was used. `cost` is in US dollars, and leaves out models whose price is unknown."""

    turns: int = 0
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.turns + other.turns,
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cost + other.cost,
        )
