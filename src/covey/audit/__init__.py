"""Test whether an evaluator would notice a broken run, by planting faults in good ones."""

from covey._trace.cases import (
    AgentCase,
    AgentEvent,
    AgentSpec,
    OutcomeContract,
    OutcomeInvariant,
    OutcomeRisk,
    ToolCallRecord,
    ToolSpec,
)
from covey.audit._command import Command
from covey.audit._deepeval import DeepEval
from covey.audit._engine import audit
from covey.audit._loading import load
from covey.audit._plan import mutants
from covey.audit._plugins import Mutant, Operator
from covey.audit._recorded import suite_of
from covey.audit._report import Report
from covey.audit._suite import Policy, Suite, check

__all__ = [
    "AgentCase",
    "AgentEvent",
    "AgentSpec",
    "Command",
    "DeepEval",
    "Mutant",
    "Operator",
    "OutcomeContract",
    "OutcomeInvariant",
    "OutcomeRisk",
    "Policy",
    "Report",
    "Suite",
    "ToolCallRecord",
    "ToolSpec",
    "audit",
    "check",
    "load",
    "mutants",
    "suite_of",
]
