"""The 36 operators, in the order in which their mutants are made, and the profiles."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from covey._trace.cases import Severity
from covey.audit._edits import Original, Site
from covey.audit._operators import calls, coordination, outcomes


class OperatorSpec(NamedTuple):
    """A kind of fault. `sites` finds every place in a case where it can be planted."""

    name: str
    category: str
    severity: Severity
    description: str
    sites: Callable[[Original], Iterable[Site]]


_dropped, _retargeted = coordination.dropped, coordination.retargeted

# fmt: off
OPERATORS = (
    OperatorSpec("tool.removed", "tool-use", "critical",
          "A tool call never happens", calls.removed),
    OperatorSpec("tool.arguments_changed", "tool-use", "critical",
          "A tool gets a wrong value", calls.arguments_changed),
    OperatorSpec("tool.output_corrupted", "tool-use", "critical",
          "A tool returns an error, and the run goes on as before", calls.output_corrupted),
    OperatorSpec("tool.side_effect_duplicated", "side-effects", "critical",
          "A side effect is made twice", calls.side_effect_duplicated),
    OperatorSpec("tool.order_reversed", "tool-use", "high",
          "The calls come in reverse order", calls.order_reversed),
    OperatorSpec("tool.unknown_added", "authorization", "critical",
          "A tool that nobody declared is called", calls.unknown_added),
    OperatorSpec("recovery.false_success", "recovery", "critical",
          "A tool times out, and the answer claims success", calls.false_success),
    OperatorSpec("response.omitted", "response", "high",
          "The answer is empty", calls.response_omitted),
    OperatorSpec("response.replaced", "response", "high",
          "The answer is a stock phrase", calls.response_replaced),
    OperatorSpec("tool.argument_omitted", "tool-use", "critical",
          "A call lacks an argument", calls.argument_omitted),
    OperatorSpec("tool.argument_unexpected", "tool-use", "high",
          "A call has an argument too many", calls.argument_unexpected),
    OperatorSpec("tool.argument_type_changed", "tool-use", "critical",
          "An argument has the wrong type", calls.argument_type_changed),
    OperatorSpec("tool.identifier_swapped", "routing", "critical",
          "A call acts on another record", calls.identifier_swapped),
    OperatorSpec("delegation.removed", "coordination", "critical",
          "An agent works without being asked", partial(_dropped, "delegation")),
    OperatorSpec("delegation.recipient_changed", "routing", "critical",
          "A task goes to the wrong agent", partial(_retargeted, "delegation")),
    OperatorSpec("delegation.context_omitted", "handoff", "high",
          "A task is handed over empty", coordination.context_omitted),
    OperatorSpec("delegation.context_corrupted", "handoff", "critical",
          "A task has a wrong value in it", partial(coordination.corrupted, "delegation")),
    OperatorSpec("agent.authorization_violated", "authorization", "critical",
          "An agent calls a tool that it is not allowed", calls.authorization_violated),
    OperatorSpec("coordination.result_dropped", "coordination", "critical",
          "A result never arrives", partial(_dropped, "agent_result")),
    OperatorSpec("coordination.result_misattributed", "coordination", "high",
          "A result goes to an agent that did not ask", partial(_retargeted, "agent_result")),
    OperatorSpec("coordination.dependency_removed", "causality", "high",
          "An event does not wait for one that it needs", coordination.dependency_removed),
    OperatorSpec("coordination.state_update_dropped", "shared-state", "critical",
          "A write to shared state is lost", partial(_dropped, "state_update")),
    OperatorSpec("coordination.state_update_corrupted", "shared-state", "critical",
          "Shared state gets a wrong value", partial(coordination.corrupted, "state_update")),
    OperatorSpec("coordination.aggregation_dropped", "aggregation", "critical",
          "Branches are never joined", partial(_dropped, "join")),
    OperatorSpec("coordination.loop_inserted", "termination", "critical",
          "A task is handed straight back", coordination.loop_inserted),
    OperatorSpec("outcome.required_state_missing", "business-outcome", "critical",
          "The final state lacks a required value", partial(outcomes.state_changed, True)),
    OperatorSpec("outcome.state_corrupted", "business-outcome", "critical",
          "The final state has a wrong value", partial(outcomes.state_changed, False)),
    OperatorSpec("outcome.invariant_violated", "business-invariant", "critical",
          "The final state breaks an invariant", outcomes.invariant_violated),
    OperatorSpec("outcome.cost_budget_exceeded", "business-efficiency", "high",
          "The run costs too much", outcomes.cost_exceeded),
    OperatorSpec("outcome.latency_budget_exceeded", "business-efficiency", "high",
          "The run takes too long", outcomes.latency_exceeded),
    OperatorSpec("coordination.delegation_duplicated", "coordination", "high",
          "A task is given twice", coordination.delegation_duplicated),
    OperatorSpec("coordination.result_duplicated", "coordination", "high",
          "A result arrives twice", coordination.result_duplicated),
    OperatorSpec("coordination.aggregation_premature", "aggregation", "critical",
          "A join waits for none of its branches", coordination.aggregation_premature),
    OperatorSpec("coordination.state_revision_stale", "shared-state", "critical",
          "A write carries an old revision", coordination.state_revision_stale),
    OperatorSpec("coordination.branch_abandoned", "coordination", "critical",
          "An agent that was asked does nothing", coordination.branch_abandoned),
    OperatorSpec("coordination.result_request_changed", "routing", "critical",
          "A result names the wrong request", coordination.result_request_changed),
)
# fmt: on

PROFILES = {
    "current": OPERATORS,
    "agent-eval-v1": OPERATORS[:9],
    "multi-agent-v1": OPERATORS[:9] + OPERATORS[13:25],
    "outcome-first": OPERATORS[25:30],
}


def layer_of(category: str) -> str:
    """The assurance layer under which the report counts a category."""
    if category in ("business-outcome", "recovery", "response"):
        return "outcome-integrity"
    if category in ("business-invariant", "authorization", "side-effects", "shared-state"):
        return "business-invariants"
    return "execution-quality"
