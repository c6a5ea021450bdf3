"""The demo's last act: two evaluators face the same faults, planted in its run."""

from collections.abc import Callable

from covey._runtime import Group, Result


def audit_run(result: Result, group: Group, say: Callable[[str], None] = print) -> None:
    from covey.audit import audit, suite_of

    suite = suite_of(result, group)
    weak = audit(suite, lambda case: case.actual_output == case.expected_output)
    strong = audit(suite)
    say(f"{weak.summary.mutants} faults are planted in this run, one at a time. Who notices?\n")
    row = "{:<16}{:>8}{:>14}{:>18}".format
    say(row("fault", "planted", "answer only", "built-in checks"))
    for category, tally in weak.coverage.by_category.items():
        noticed = strong.coverage.by_category[category].killed
        say(row(category, tally.mutants, tally.killed, noticed))
    say(row("all", weak.summary.mutants, weak.summary.killed, strong.summary.killed))
    alarms = (len(report.false_alarms.rejected) for report in (weak, strong))
    say(row("false alarms", weak.false_alarms.variants, *alarms))
    if strong.advice:
        say("\nWhat would catch the rest:")
    for category, remedies in strong.advice.items():
        for remedy in remedies:
            say(f"  {category}: {remedy}")
