"""The page of an audit. It is made from the report alone, which holds no payloads."""

from covey._report.page import page
from covey.audit import Report

_MOST_SURVIVORS = 5000


def audit_page(report: Report, subject: str) -> str:
    """The page of `report`, with `subject` as its title."""
    missed = sorted(
        (mutation for mutation in report.mutations if mutation.missed),
        key=lambda mutation: mutation.severity != "critical",
    )
    agents = report.agents
    data = {
        "subject": subject,
        "summary": report.summary,
        "needed": report.policy.minimum_kill_rate,
        "gate": report.gate,
        "warnings": report.warnings,
        "category": list(report.coverage.by_category.items()),
        "agent": list(agents.mutation_coverage.items()) if agents else [],
        "tool": list(report.tools.mutation_coverage.items()),
        "untested": {"tool": report.tools.untested, "agent": agents.untested if agents else []},
        "advice": list(report.advice.items()),
        "missed": len(missed),
        "survivors": [
            {
                "id": mutation.mutant_id,
                "severity": mutation.severity,
                "description": mutation.description,
                "category": mutation.category,
                "agent": mutation.agent_id,
                "tool": mutation.tool_name,
            }
            for mutation in missed[:_MOST_SURVIVORS]
        ],
    }
    return page("audit", data)
