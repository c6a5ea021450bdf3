"""A run as a suite holds it: the events, who may do what, and what was expected."""

from typing import Annotated, Any, Literal, Self

import msgspec

from covey._trace.graph import Event, ToolCall

Severity = Literal["low", "medium", "high", "critical"]
Name = Annotated[str, msgspec.Meta(pattern=r"\S")]
_Dollars = Annotated[float, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(ge=0)]

# The role of an actor that is a pattern's code, not an agent that decides for itself.
PATTERN_ROLE = "pattern"

# Keys of a case's metadata. Exported suites hold them, so they must not change.
# How the run ended. Every recorded run has it, and a suite that a person wrote does not.
RUN_STATUS = "covey_status"
# The rules of the run's contract, and the names of those that it broke.
CONTRACT = "covey_contract"
VIOLATIONS = "covey_violations"
# The id of the session that the case's traces belong to.
SESSION = "covey_session"
# True if the answer was not recorded, or was redacted.
ANSWER_UNKNOWN = "covey_answer_unknown"
# How to make the instrumentation record messages and arguments. Every case made from spans has it.
CONTENT_SETTING = "covey_content_setting"
# The agents that called tools, and whose offered tools were not recorded.
TOOLS_UNKNOWN = "covey_tools_unknown"
# True if calls may be missing: there are no tool spans, and a model's reply was not recorded.
CALLS_UNKNOWN = "covey_calls_unknown"

# The arguments in which a tool takes an idempotency key.
KEY_ARGUMENTS = ("idempotency_key", "idempotencyKey")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part of a suite, in which a misspelt key is an error."""


class ToolSpec(Record, frozen=True):
    """A tool that a suite declares. An empty `input_schema` allows any arguments."""

    name: Name
    input_schema: dict[str, Any] = {}
    description: str | None = None
    side_effecting: bool = False


class AgentSpec(Record, frozen=True):
    """An agent in a case. It may call only its `allowed_tools`, which by default is none."""

    agent_id: Name
    role: str | None = None
    description: str | None = None
    allowed_tools: tuple[Name, ...] = ()


class ToolCallRecord(ToolCall, frozen=True, array_like=False, forbid_unknown_fields=True):
    """A call: `name`, `input_parameters`, `output` and `description`."""

    name: Name


class AgentEvent(Event, frozen=True, array_like=False, forbid_unknown_fields=True):
    """An event of a case. It has the fields of an event of a `Trace`."""

    event_id: Name
    tool_call: ToolCallRecord | None = None


class OutcomeInvariant(Record, frozen=True):
    """A rule on the value at `path`, a JSON Pointer into the final state."""

    invariant_id: Name
    description: str
    path: Annotated[str, msgspec.Meta(pattern="^/")]
    operator: Literal[
        "equals",
        "not_equals",
        "exists",
        "not_exists",
        "contains",
        "greater_than_or_equal",
        "less_than_or_equal",
    ]
    expected: Any = None
    severity: Severity = "critical"

    @property
    def steps(self) -> list[str]:
        """The keys that `path` is made of."""
        return [step.replace("~1", "/").replace("~0", "~") for step in self.path.split("/")[1:]]


class OutcomeRisk(Record, frozen=True):
    """What is at stake if a wrong outcome goes unnoticed."""

    headline: Name
    category: Literal[
        "operational", "financial", "compliance", "customer", "security", "reputation"
    ] = "operational"
    severity: Severity = "critical"
    estimated_loss_usd: _Dollars | None = None
    estimated_recovery_minutes: _Count | None = None


class OutcomeContract(Record, frozen=True):
    """The state that a run left behind, and what it was allowed to cost."""

    objective: Name
    actual_state: dict[str, Any] = {}
    expected_state: dict[str, Any] = {}
    invariants: tuple[OutcomeInvariant, ...] = ()
    risk: OutcomeRisk | None = None
    actual_cost_usd: _Dollars | None = None
    maximum_cost_usd: _Dollars | None = None
    actual_duration_ms: _Count | None = None
    maximum_duration_ms: _Count | None = None


class AgentCase(Record, frozen=True):
    """One run. A single agent's has `tools_called`; a group's has `agents` and `events`."""

    case_id: Name
    input: str
    actual_output: str
    expected_output: str | None = None
    tools_called: tuple[ToolCallRecord, ...] = ()
    expected_tools: tuple[ToolCallRecord, ...] = ()
    metadata: dict[str, Any] = {}
    tags: tuple[Name, ...] = ()
    agents: tuple[AgentSpec, ...] = ()
    events: tuple[AgentEvent, ...] = ()
    expected_events: tuple[AgentEvent, ...] = ()
    root_agent_id: str | None = None
    outcome: OutcomeContract | None = None

    @property
    def is_multi_agent(self) -> bool:
        """Whether it has agents or events, and not only a list of calls."""
        return bool(self.agents or self.events or self.expected_events)

    def with_changes(self, **changes: Any) -> Self:
        """A copy with other values.

        Args:
            **changes: The new value of each field, by its name.

        Returns:
            The copy. This one is unchanged.

        Raises:
            TypeError: A case has no such field.
        """
        return msgspec.structs.replace(self, **changes)


def calls_of(
    events: tuple[AgentEvent, ...], listed: tuple[ToolCallRecord, ...]
) -> tuple[ToolCallRecord, ...]:
    """The calls in `events`, or with no events, those `listed`."""
    return tuple(event.tool_call for event in events if event.tool_call) if events else listed


def run_status(case: AgentCase) -> str:
    """How the run ended. A case that does not say counts as completed."""
    return str(case.metadata.get(RUN_STATUS, "completed"))
