"""The page of a simulation."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from covey._report.graph import Mark, graph_of
from covey._report.page import page
from covey.sim import Finding, Report
from covey.sim._report import where_faults_struck


def sim_page(report: Report, replay_commands: Sequence[str]) -> str:
    """The page of `report`. `replay_commands` has the command that replays each failure."""
    data = {
        "group": report.group,
        "seeds": report.seeds,
        "completed": report.completed,
        "errors": list(report.errors.items()),
        "summary": report.summary().split("\n"),
        "fired": list(report.faults_fired.items()),
        "failures": [_failure(*each) for each in zip_longest(report.failures, replay_commands)],
    }
    return page("sim", data, "graph")


def _failure(finding: Finding, replay_command: str | None) -> dict[str, Any]:
    ids = [event.event_id for event in finding.trace.events]
    marks: list[Mark] = []
    if ids:
        for fault, places in zip(finding.faults, where_faults_struck(finding), strict=True):
            where = next((place for place in places if place in ids), ids[0])
            marks.append((where, "fault", f"{fault} ({fault.name})"))
        # A rule that no one event broke, such as a deadlock, is shown where the run stopped.
        broken = finding.event_id if finding.event_id in ids else ids[-1]
        marks.append((broken, "broke", f"{finding.check}: {finding.message}"))
    return {
        "check": finding.check,
        "seed": str(finding.seed),
        "count": finding.count,
        "misbehaviour": finding.misbehaviour,
        "story": finding.story,
        "again": replay_command,
        "graph": graph_of(finding.trace, marks=marks),
    }
