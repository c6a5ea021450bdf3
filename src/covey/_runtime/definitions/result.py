"""What a turn and a run give back."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from covey._checks.contract import Violation
from covey._errors import Failure
from covey._runtime.definitions.codec import Stored, as_text
from covey._runtime.definitions.files import File
from covey._runtime.definitions.limits import Usage
from covey._trace.graph import Trace

Status = Literal["completed", "failed", "waiting"]


class Action(msgspec.Struct, frozen=True):
    """The call to an `ends_turn` tool with which a member answered."""

    name: str
    arguments: dict[str, Any]


class Response(msgspec.Struct, frozen=True, gc=False):
    """A member's answer. `output` is typed if a type was declared; `text` is it as text."""

    agent: str
    text: str
    output: Any = None
    action: Action | None = None
    event_id: str = ""

    def __str__(self) -> str:
        return self.text


class Revised(msgspec.Struct, frozen=True):
    """An answer as an output guardrail has changed it."""

    stored: Stored
    # Whose type it has, as in `Outcome`, and who had written it.
    typed_by: str | None
    agent: str | None


class Pending(msgspec.Struct, frozen=True):
    """Something that only a person can settle. Give its `id` with the answer."""

    id: str
    kind: Literal["approval", "question", "doubt"]
    agent: str
    text: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    expires: float | None = None
    """With an `approval_timeout`: when it is denied, in seconds since 1970."""

    def has_expired(self, now: float) -> bool:
        """Tell whether it is too late to approve it.

        Args:
            now: Seconds since 1970.

        Returns:
            Whether `expires` has come.
        """
        return self.expires is not None and now >= self.expires

    def __str__(self) -> str:
        return f"{self.text} [request {self.id}]"


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `Failure` as it is stored."""

    code: str
    message: str
    agent: str | None = None

    def as_failure(self) -> Failure:
        return Failure(self.message, self.code, self.agent)

    @classmethod
    def of(cls, failure: Failure) -> "Problem":
        message = str(failure.message).encode(errors="backslashreplace").decode()
        return cls(failure.code, message, failure.agent)


class Cost(msgspec.Struct, frozen=True, array_like=True):
    """In US dollars, beside the number of replies that are left out for want of a price."""

    known: float = 0.0
    unpriced: int = 0

    @property
    def total(self) -> float | None:
        return None if self.unpriced else self.known

    def __str__(self) -> str:
        if self.unpriced and not self.known:
            return "unknown"
        amount = "under $0.0001" if 0 < self.known < 0.00005 else f"${self.known:.4f}"
        return f"{amount} + unknown" if self.unpriced else amount


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a run last stopped. `typed_by` is the member whose declared type `output` has."""

    status: Status
    output: Any = None
    typed_by: str | None = None
    error: Problem | None = None
    pending: tuple[Pending, ...] = ()
    violations: tuple[Violation, ...] = ()
    # The output's snapshot, if it needs one, and the files in it.
    exact: list[Any] | None = None
    files: tuple[File, ...] = ()
    # So far. It is here so that a list of runs need not read their journals.
    cost: Cost | None = None


class Result:
    """How a run ended, with its whole record. `Group.run` makes it.

    Attributes:
        run_id: The run's id, to resume or answer it by.
        status: "completed", "failed", or "waiting" for a person.
        error: Why it failed, if it did.
        pending: What it waits for. A cancelled or unfinished run lists its calls in doubt.
        violations: The rules of the contract that it broke.
        responses: Every answer by a member, in order, except private ones and
            drafts that an output guardrail had yet to check.
        failures: Every turn that failed, also those that the pattern recovered from.
        usage: What each agent used.
        trace: The causal graph of all that happened.
    """

    def __init__(
        self,
        run_id: str,
        outcome: Outcome,
        output: Any,
        responses: list[Response],
        failures: list[Failure],
        usage: Mapping[str, Usage],
        trace: Trace,
    ) -> None:
        self.run_id = run_id
        self.status: Status = outcome.status
        self.error = outcome.error.as_failure() if outcome.error else None
        self.pending = list(outcome.pending)
        self.violations = list(outcome.violations)
        self.responses = responses
        self.failures = failures
        self.usage = dict(usage)
        self.trace = trace
        self._output = output
        self._data = outcome.output

    @property
    def output(self) -> Any:
        """The group's answer.

        Raises:
            Failure: The run did not complete. It names the cause.
        """
        if self.error is not None:
            raise self.error
        if self.status == "waiting":
            reasons = " ".join(map(str, self.pending))
            raise Failure(f'run "{self.run_id}" is waiting for a person. {reasons}', "WAITING")
        return self._output

    @property
    def text(self) -> str:
        """`output` as text.

        Raises:
            Failure: The run did not complete.
        """
        _ = self.output
        return as_text(self._data)

    @property
    def total_usage(self) -> Usage:
        """What all agents used together."""
        return sum(self.usage.values(), Usage())

    def to_dict(self) -> dict[str, Any]:
        """The result as `covey run --json` prints it.

        Returns:
            Plain data, without the trace.
        """
        plain = {
            "run_id": self.run_id,
            "status": self.status,
            "output": self._data,
            "responses": [{"agent": each.agent, "text": each.text} for each in self.responses],
            "error": None if self.error is None else str(self.error),
            "error_code": None if self.error is None else self.error.code,
            "pending": self.pending,
            "violations": self.violations,
            "usage": {name: msgspec.structs.asdict(used) for name, used in self.usage.items()},
        }
        data = dict(msgspec.to_builtins(plain))
        for request in data["pending"]:
            if request["expires"] is None:
                del request["expires"]
        return data

    def __repr__(self) -> str:
        detail = self.error or [str(request) for request in self.pending] or self._data
        return f"<Result {self.run_id} {self.status}: {detail!s:.200}>"
