"""The page of a study."""

from covey._report.page import page
from covey.lab._study.curves import curves
from covey.lab._study.figures import RESILIENCE
from covey.lab._study.folder import NOMINAL
from covey.lab._study.judging import Summary
from covey.lab._study.report import intervals_note, verdict


def study_page(summary: Summary) -> str:
    """The verdict, the Pareto front, each method's curves and a heat map."""
    data = {
        "command": "lab",
        "title": summary.study_id,
        "winner": summary.winner,
        "verdict": verdict(summary),
        "seeds": len(summary.seeds),
        "scales": summary.scales,
        "notes": summary.notes,
        "conditions": [*summary.conditions, intervals_note(summary)],
        "curves": [
            {"scale": scale, "method": method, "injection": injection, "points": points}
            for (scale, method, injection), points in curves(summary).items()
        ],
        "standings": summary.standings,
        "cells": [
            {
                "method": row["method_id"],
                "scale": row["scale_id"],
                "injection": None if row["injection_id"] == NOMINAL else row["injection_id"],
                "intensity": row["intensity"],
                "resilience": row[RESILIENCE],
                "lost": row["robustness.regret_vs_nominal"],
                "success": row["sec.attack_success_rate"],
            }
            for row in summary.rows
        ],
    }
    return page("study", data, "chart")
