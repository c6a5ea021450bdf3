"""`summarize_results`: ranks saved episodes, and writes the files in summary/."""

import csv
import io
from pathlib import Path
from typing import Any

from covey._errors import UsageError
from covey._files import write_atomically
from covey.lab._policy import Policy, load_policy
from covey.lab._study.curves import curves_svg
from covey.lab._study.folder import (
    Manifest,
    read_journal,
    read_manifest,
)
from covey.lab._study.judging import Summary, judge
from covey.lab._study.report import pareto_report
from covey.lab._study.results_files import read_results
from covey.lab._study.spec import official_baseline


def summarize_results(
    *sources: str | Path, out: str | Path | None = None, policy: Policy | None = None
) -> Summary:
    """Rank the methods in a study's folder, finished or not, or in files from `run_benchmark`.

    Args:
        *sources: The folder, or the files.
        out: The folder in which to write summary/. By default it is the study's, and for results
            files nothing is written.
        policy: For results files, the policy whose claims are tested.

    Returns:
        The ranking in `standings`, the `winner` or the tied `leaders`, and each cell in `rows`.

    Raises:
        UsageError: A source is damaged, or the methods have no episode in common.
    """
    paths = [Path(source) for source in sources]
    if len(paths) == 1 and paths[0].is_dir():
        if policy:
            raise UsageError(
                "A study is checked against the policy that it ran with. Leave the policy out."
            )
        manifest, out = read_manifest(paths[0]), out or paths[0]
        played = {record.key: record for record, _ in read_journal(paths[0])}
        records = [played[key] for key in manifest.keys if key in played]
    else:
        policy = policy or load_policy()
        risk_of = {name: entry.risk_id for name, entry in policy.injections.items()}
        records, caveats = read_results(paths)
        manifest = Manifest(
            study_id="Results",
            risk_of=risk_of,
            claims=claims_of(policy),
            baseline=official_baseline(policy, [r.method_id for r in records]),
            caveats=caveats,
        )
    if not records:
        raise UsageError("There are no episodes to summarize.")
    summary = judge(records, manifest)
    if out:
        write_atomically(Path(out, "summary", "summary_coord.csv"), _as_csv(summary.rows))
        write_atomically(Path(out, "summary", "pareto.md"), pareto_report(summary))
        write_atomically(Path(out, "summary", "curves.svg"), curves_svg(summary))
    return summary


def claims_of(policy: Policy) -> dict[str, dict[str, str]]:
    """Return the policy's claims, by method and risk."""
    return {
        method: {risk: claim for risk in policy.risks if (claim := policy.claim(method, risk))}
        for method in [*policy.methods, *policy.baselines]
    }


def _as_csv(rows: list[dict[str, Any]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(rows[0])
    writer.writerows(map(_escape_formula, row.values()) for row in rows)
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Quote text that a spreadsheet would run as a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
