"""Rewrite the card in docs/benchmarks.md from its folder: `python benchmarks/lab_card.py DIR`.

The folder is the --out of `covey lab run-coordination-study`. Only seeds that every cell has played
count, so a run that is still growing gives a whole card.
"""

import sys
import textwrap
from collections import Counter
from pathlib import Path

import msgspec

from covey.lab import load_policy
from covey.lab._study.curves import curves_svg
from covey.lab._study.folder import read_journal, read_manifest
from covey.lab._study.judging import judge
from covey.lab._study.report import intervals_note, ranking_row, verdict
from covey.lab._study.spec import SHIPPED, read_spec

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "### The benchmark card\n", "### Learning and LLM methods\n"
CARD, CELLS = read_spec(SHIPPED, load_policy())
COMMS = ("COMMS-DELAY", "COMMS-DROP", "COMMS-REORDER", "NET-PARTITION")


def whole_seeds(folder):
    manifest = read_manifest(folder)
    played = {record.key: record for record, _ in read_journal(folder)}
    records = [played[key] for key in manifest.keys if key in played]
    cells = Counter(record.seed for record in records)
    records = [record for record in records if cells[record.seed] == len(CELLS)]
    if not records:
        raise SystemExit(f"{folder}: no seed has been played in all of the card's cells.")
    return records, msgspec.structs.replace(manifest, keys=[record.key for record in records])


def least_kept(summary, injection):
    """The method that keeps least of its nominal throughput at the lowest intensity."""
    mildest = f"INJ-{injection}-001", min(CARD.intensities)
    share, method = min(
        (row["perf.throughput"] / row["robustness.nominal_throughput"], row["method_id"])
        for row in summary.rows
        if (row["injection_id"], row["intensity"]) == mildest
        if row["robustness.nominal_throughput"]
    )
    return f"{share:.0%} under `{injection}` (`{method}`)"


def section(records, summary):
    scale, seeds = CELLS[0].settings, summary.seeds
    costs = [each.cpu_ms_per_step for each in records if each.cpu_ms_per_step is not None]
    minutes = sum(costs) * scale["horizon_steps"] / 60_000
    short = f", of the {CARD.episodes_per_cell} that it plays" * (len(seeds) < len(CARD.seeds))
    intensities = ", ".join(map(str, CARD.intensities))
    about = (
        "`covey lab run-coordination-study --out card`, then `python benchmarks/lab_card.py card`: "
        f"every injection at the intensities {intensities}, with {scale['num_agents']} agents and "
        f"the defences on. {summary.conditions[0]} It has {len(seeds)} seeds, from {seeds[0]}"
        f"{short}. The {len(costs):,} episodes that ran took {minutes:.0f} CPU-minutes, which a "
        "study spreads over all cores."
    )
    heads = ["Method", "Resilience", "Behind the leader", "No attack", "p95 turnaround, s"]
    rows = [[*heads, "Attack success", "Front"], ["---"] * 7]
    for each in summary.standings:
        name, *figures = ranking_row(each)
        rows.append([name.replace(each.method_id, f"`{each.method_id}`"), *figures])
    notes = [
        f"- At the lowest intensity, the least that any method keeps of its throughput is "
        f"{', '.join(least_kept(summary, name) for name in COMMS)}.",
        f"- {len(summary.disagreements)} of the matrix's {summary.claims_tested} tested claims "
        "differ from what was measured; the report lists them.",
        *(f"- {note}" for note in summary.notes),
    ]
    parts = [
        *(
            textwrap.fill(text, 104, break_on_hyphens=False)
            for text in (about, verdict(summary), intervals_note(summary))
        ),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "![Resilience against the intensity of each injection](images/lab-curves.svg)",
        "\n".join(
            textwrap.fill(note, 104, subsequent_indent="  ", break_on_hyphens=False)
            for note in notes
        ),
    ]
    return "\n" + "\n\n".join(parts) + "\n\n"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    records, manifest = whole_seeds(Path(sys.argv[1]))
    summary, page = judge(records, manifest), (DOCS / "benchmarks.md").read_text()
    before, after = page[: page.index(BEGIN) + len(BEGIN)], page[page.index(END) :]
    (DOCS / "benchmarks.md").write_text(before + section(records, summary) + after)
    (DOCS / "images" / "lab-curves.svg").write_text(curves_svg(summary))
