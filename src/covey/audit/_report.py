"""The report. It names cases, events, agents, tools and metrics, but none of their content."""

from typing import Any, Literal

import msgspec

from covey._trace.cases import Severity
from covey.audit._suite import Policy

Status = Literal["killed", "survived", "error"]


class Mutation(msgspec.Struct, omit_defaults=True, gc=False):
    """One mutant, and whether it was killed.

    `waiver` is the user's reason for accepting a survivor. A mutant of a recorded run has a
    `stable_id`, which stays the same when the run is recorded again. For a fault in an outcome, the
    last four fields repeat the risk that the suite declares.
    """

    mutant_id: str
    source_case_id: str
    operator: str
    category: str
    severity: Severity
    description: str
    assurance_layer: str
    status: Status
    killed_by: tuple[str, ...]
    evaluation_errors: tuple[str, ...]
    tool_name: str | None
    agent_id: str | None = None
    target_agent_id: str | None = None
    event_id: str | None = None
    equivalent: bool = False
    waiver: str | None = None
    stable_id: str | None = None
    business_headline: str | None = None
    risk_category: str | None = None
    estimated_loss_usd: float | None = None
    estimated_recovery_minutes: int | None = None

    @property
    def key(self) -> str:
        """Its key in a baseline."""
        return self.stable_id or self.mutant_id

    @property
    def missed(self) -> bool:
        """Whether it survived, and is neither equivalent nor waived."""
        return self.status == "survived" and not self.equivalent and self.waiver is None


class Tally(msgspec.Struct):
    """Counts of mutants.

    `excused` counts the survivors that are equivalent or waived. `kill_rate` leaves out those, and
    errors.
    """

    mutants: int = 0
    killed: int = 0
    survived: int = 0
    errors: int = 0
    excused: int = 0
    kill_rate: float = 0.0

    @property
    def judged(self) -> int:
        """The mutants that count towards the kill rate."""
        return self.mutants - self.errors - self.excused


class Summary(Tally, kw_only=True):
    """The totals. `kill_rate_interval` is the 95% Wilson interval, if a sample was tried."""

    cases: int
    critical_survivors: int
    equivalent: int
    waived: int
    false_alarm_rate: float
    kill_rate_interval: tuple[float, float] | None


class Gate(msgspec.Struct):
    """Whether the audit passed and, if not, the reasons."""

    passed: bool
    failures: list[str]


class Scope(msgspec.Struct):
    """What was tried. `population` is the number of mutants before any sampling."""

    mode: Literal["full", "changed-tools"]
    mutation_case_ids: list[str]
    profile: str
    population: int
    seed: int | None
    repeats: int


class FailingOriginal(msgspec.Struct):
    """A good run that the evaluator did not pass."""

    case_id: str
    failed_metrics: tuple[str, ...]
    errors: tuple[str, ...]


class Rejection(msgspec.Struct):
    """A harmless variant that the evaluator did not pass."""

    case_id: str
    variant: str
    metrics: tuple[str, ...]


class FalseAlarms(msgspec.Struct):
    """How many harmless variants were tried, and those that were rejected."""

    variants: int
    rejected: list[Rejection]


class Regressions(msgspec.Struct):
    """The ids of the mutants that differ from the baseline, by how they differ."""

    regressed: list[str]
    improved: list[str]
    new: list[str]
    removed: list[str]


class ContractIssue(msgspec.Struct, omit_defaults=True):
    """A place where a case breaks what the suite declares. `field` is an argument's name."""

    case_id: str
    issue: str
    trace: str | None = None
    call_index: int | None = None
    event_id: str | None = None
    agent_id: str | None = None
    tool_name: str | None = None
    field: str | None = None

    def __str__(self) -> str:
        places = {"agent": self.agent_id, "tool": self.tool_name, "argument": self.field}
        named = "".join(f', {what} "{name}"' for what, name in places.items() if name is not None)
        return f'case "{self.case_id}"{named}: {self.issue}'


class Declarations(msgspec.Struct):
    """The suite's tools, or its agents."""

    declared: list[str]
    tested: list[str]
    untested: list[str]
    contract_issues: list[ContractIssue]
    schema_digests: dict[str, str]
    added_since_baseline: list[str]
    changed_since_baseline: list[str]
    removed_since_baseline: list[str]
    mutation_coverage: dict[str, Tally]


class Tools(Declarations):
    undeclared_in_cases: list[str]


class Agents(Declarations):
    """`cases` and `events` count the multi-agent cases and their events."""

    cases: int
    events: int


class Risk(msgspec.Struct, omit_defaults=True, gc=False):
    """One kind of fault that went unnoticed in one case."""

    case_id: str
    headline: str
    category: str
    severity: Severity
    assurance_layer: str
    estimated_loss_usd: float | None = None
    estimated_recovery_minutes: int | None = None


class BusinessAssurance(msgspec.Struct):
    """The surviving faults, with the losses that the suite estimates for them."""

    status: Literal["protected", "at-risk"]
    headline: str
    affected_workflows: int
    outcome_contracts: int
    estimated_exposure_usd: float
    estimated_recovery_minutes: int
    surviving_risks: list[Risk]


class Coverage(msgspec.Struct):
    """The counts of mutants, grouped in three ways."""

    by_operator: dict[str, Tally]
    by_category: dict[str, Tally]
    by_assurance_layer: dict[str, Tally]


class Report(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What an audit found. docs/audit-formats.md describes each field."""

    schema_version: str
    generated_at: str
    provenance: dict[str, str]
    policy: Policy
    scope: Scope
    summary: Summary
    gate: Gate
    warnings: list[str]
    baseline_issues: list[FailingOriginal]
    false_alarms: FalseAlarms
    disagreements: list[str]
    regressions: Regressions
    tools: Tools
    agents: Agents | None = None
    coverage: Coverage
    advice: dict[str, list[str]]
    business_assurance: BusinessAssurance
    mutations: list[Mutation]  # the last, as the file's writer expects

    @property
    def passed(self) -> bool:
        """Whether the gate passes."""
        return self.gate.passed

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data.

        Returns:
            The content of the report file.
        """
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    def __repr__(self) -> str:
        state = "passed" if self.passed else "failed"
        return f"<Report {state}: {self.summary.killed} of {self.summary.mutants} killed>"
