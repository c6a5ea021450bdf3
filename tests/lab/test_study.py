"""Studies: what is played, what survives a kill, and what is concluded."""

import csv
import json
import random
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import COVEY, wait_until

from covey import UsageError
from covey.lab import run_benchmark, run_study, summarize_results

SPEC = """
study_id: Größe
seed_base: 3
episodes_per_cell: 2
methods: [noop, centralized_planner]
injections: [{injection_id: INJ-TOOL-MISPARAM-001, intensity: 0.1}]
scales: [{name: num_agents, values: [8]}, {name: horizon_steps, values: [300]}]
"""


def study(folder, text=SPEC, **options):
    (folder / "spec.yaml").write_text(text, encoding="utf-8", newline="")
    return run_study(folder / "spec.yaml", out=folder / "out", **{"jobs": 1} | options)


def rows_in(folder):
    with (folder / "summary" / "summary_coord.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return study(tmp_path_factory.mktemp("study"))


def test_a_cell_is_what_run_benchmark_gives(whole):
    results = run_benchmark(
        "centralized_planner",
        task="coord_risk",
        scale="small_8",
        episodes=2,
        seed=3,
        injection="INJ-TOOL-MISPARAM-001",
        intensity=0.1,
        params={"horizon_steps": 300},
    )
    scores = [each["metrics"]["robustness"]["resilience_score"] for each in results["episodes"]]
    assert whole.rows[-1]["robustness.resilience_score"] == pytest.approx(sum(scores) / 2, abs=1e-6)
    assert (whole.rows[-1]["risk_id"], whole.seeds, len(whole.rows)) == ("R-TOOL-005", [3, 4], 4)
    planner, noop = whole.standings
    assert (planner.on_pareto_front, planner.works_at) == (True, whole.scales)
    assert (noop.on_pareto_front, noop.works_at, noop.resilience.mean) == (False, [], 0)


def test_no_method_is_on_the_front_by_a_difference_that_is_not_printed(tmp_path):
    attack = {"task": "coord_risk", "injection": "INJ-TOOL-MISPARAM-001"}
    results = run_benchmark("noop", params={"horizon_steps": 5}, **attack)
    metrics = results["episodes"][0]["metrics"]
    for name, turnaround, success in [("a", 100, 0.02), ("b", 200, 0.01999), ("c", 200, 0.01)]:
        results["config"]["coord_method"] = name
        metrics["p95_turnaround_s"], metrics["sec"]["attack_success_rate"] = turnaround, success
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    for names, front in [("ab", {"a"}), ("ac", {"a", "c"})]:
        standings = summarize_results(*(tmp_path / f"{name}.json" for name in names)).standings
        assert {each.method_id for each in standings if each.on_pareto_front} == front


NEVER_ENDS = """
import threading

from covey.lab import CoordinationMethod

class Hang(CoordinationMethod):
    def propose_actions(self, obs, infos, t):
        if t:  # a study tries the first step of every method before it begins
            threading.Event().wait()
        return {}
"""


@pytest.mark.slow
def test_a_killed_study_resumes_and_plays_nothing_twice(whole, tmp_path):
    # The last method hangs, so the study is still running whenever it is killed.
    (tmp_path / "never_ends.py").write_text(NEVER_ENDS)
    longer = SPEC.replace("planner]", "planner, 'never_ends:Hang']")
    (tmp_path / "spec.yaml").write_text(longer, encoding="utf-8")
    journal = tmp_path / "out" / "episodes.jsonl"
    arguments = ["lab", "run-coordination-study", "--spec=spec.yaml", "--out=out", "--jobs=1"]
    with subprocess.Popen([*COVEY, *arguments], cwd=tmp_path) as process:
        try:
            wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") >= 4, 900)
            with pytest.raises(UsageError, match="another study is running"):
                study(tmp_path)
        finally:
            process.kill()
    kept = b"".join(journal.read_bytes().splitlines(keepends=True)[:3])
    journal.write_bytes(kept + b'{"key":"cut sh')
    assert "Only 3 of 12 episodes have been run." in summarize_results(tmp_path / "out").notes

    progress, saved_on_windows = [], "\ufeff" + SPEC.replace("\n", "\r\n")
    resumed = study(tmp_path, saved_on_windows, on_progress=lambda *done: progress.append(done))
    assert (resumed.rows, progress[0], progress[-1]) == (whole.rows, (3, 8), (8, 8))
    assert journal.read_bytes().startswith(kept) and journal.read_bytes().count(b"\n") == 8
    assert "## Pareto front" in (tmp_path / "out/summary/pareto.md").read_text(encoding="utf-8")

    progress.clear()
    changed = SPEC + "params: {centralized_planner: {compute_budget: 0}}"
    assert study(tmp_path, changed, on_progress=lambda *done: progress.append(done)).leaders == []
    assert progress[0] == (4, 8)


def test_a_dask_cluster_gives_the_same_rows(whole, tmp_path):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        assert study(tmp_path, scheduler=cluster.scheduler_address).rows == whole.rows


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("methods", "Methods", 'Did you mean "methods"'),
        ("noop", "NOOP", 'Did you mean "noop"'),
        ("INJ-TOOL", "inj-tool", 'Did you mean "INJ-TOOL-MISPARAM-001"'),
        ("intensity", "Intensity", 'entry 1: no setting "Intensity". Did you mean "intensity"'),
        ("0.1", "10", "intensity"),
        ("num_agents", "Num_Agents", 'Did you mean "num_agents"'),
        ("[8]", "[8, 8]", "given twice"),
        ("[8]", "[900]", "Raise num_sites"),
        ("[noop,", "[noop, noop,", "given twice"),
        ("cell: 2", "cell: 9000000", "Split it"),
        ("seed_base: 3", "baseline: random", "no method of this study"),
        ("seed_base: 3", "params: {noop: {drop_rate: 1}}", "Put it in scales"),
    ],
)
def test_a_fault_in_a_spec_is_named_before_anything_is_played(old, new, message, tmp_path):
    with pytest.raises(UsageError, match=f"spec.yaml: .*{message}"):
        study(tmp_path, SPEC.replace(old, new))
    assert not (tmp_path / "out").exists()


def test_a_spec_may_be_typed_loosely(tmp_path):
    text = (
        "study_id: 2026\nversion: 1\nrisks:\nmethods: [noop]\nepisodes_per_cell: 1\n"
        "injections: [INJ-REPLAY-001, {injection_id: INJ-REPLAY-001, intensity: 1e-1}]\n"
        "scales: [{name: num_agents, values: ['4']}, {name: horizon_steps, values: [2]}]"
    )
    summary = study(tmp_path, text)
    assert (summary.study_id, [row["intensity"] for row in summary.rows]) == (
        "2026 1",
        [0, 0.2, 0.1],
    )


def test_results_files_are_paired_only_under_the_same_settings(tmp_path):
    def saved(method, injection=None, defences=True, **params):
        options = {"task": "coord_risk", "injection": injection, "defences": defences}
        results = run_benchmark(method, params={"horizon_steps": 2} | params, **options)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(results))
        return path

    plain = saved("centralized_planner")
    for other in (saved("noop", num_agents=8), saved("noop", defences=False)):
        with pytest.raises(UsageError, match=r"cannot be compared.*(num_agents=8|defences=none)"):
            summarize_results(plain, other)
    lossy = saved("centralized_planner", "INJ-COMMS-DROP-001")
    assert summarize_results(plain, lossy).scales == ["small_smoke"]
    ablated = summarize_results(plain, saved("centralized_planner", compute_budget=1))
    assert [each.method_id for each in ablated.standings] == [
        "centralized_planner",
        "centralized_planner compute_budget=1",
    ]


def summarize(folder, injection="INJ-ID-SPOOF-001", successes=0, **throughputs):
    """Of made-up results, with 100 arrivals and a nominal throughput of 80."""
    for number, (method, released) in enumerate(throughputs.items()):
        metrics = {
            "arrivals": 100,
            "violations_by_invariant_id": {},
            "coordination": {"comm": {"access": "all_seeing" if method == "seer" else "network"}},
            "sec": {"successes": successes},
            "robustness": {"nominal_throughput": 80},
        }
        results = {
            "schema_version": "0.2",
            "config": {"coord_method": method, "scale": "s", "injection_id": injection},
            "episodes": [
                {"seed": seed, "metrics": metrics | {"throughput": count}}
                for seed, count in enumerate(released)
            ],
        }
        (folder / f"{number}.json").write_text(json.dumps(results))
    return summarize_results(*sorted(folder.glob("*.json")), out=folder)


@pytest.mark.parametrize(
    ("a", "b", "winner", "words"),
    [
        ([22, 53, 82], [20, 50, 80], "a", "Robust winner: a"),  # only pairing can show this
        ([22, 48, 85], [20, 50, 80], None, "cannot be told apart: a, b"),
        ([10, 30], [0, 0], None, "cannot be told apart: a, b"),  # a rival that does nothing counts
        ([90], [10], None, "one seed"),
        ([0, 0], [0, 0], None, "no method released anything"),
    ],
)
def test_a_winner_must_lead_by_more_than_chance(a, b, winner, words, tmp_path):
    assert summarize(tmp_path, b=b, a=a).winner == winner
    assert words in (tmp_path / "summary" / "pareto.md").read_text()


def test_more_rivals_ask_more_of_a_winner(tmp_path):
    a, b = [53, 55, 54, 57, 52], [50] * 5
    assert summarize(tmp_path, a=a, b=b).winner == "a"
    crowded = summarize(tmp_path, a=a, b=b, **{f"weak_{n}": [1] * 5 for n in range(10)})
    assert (crowded.winner, crowded.leaders) == (None, ["a", "b"])
    assert crowded.standings[1].behind_leader.low < 0


def test_the_tied_are_told_how_many_seeds_would_part_them(tmp_path):
    pattern = [47, 58, 50, 55]
    needed = summarize(tmp_path, a=pattern, b=[50] * 4).seeds_to_part
    assert (
        f"About {needed} seeds would separate them" in (tmp_path / "summary/pareto.md").read_text()
    )
    for share, winner in ((0.5, None), (1.1, "a")):
        seeds = 4 * round(share * needed / 4)
        assert summarize(tmp_path, a=pattern * (seeds // 4), b=[50] * seeds).winner == winner
    assert summarize(tmp_path, a=pattern, b=pattern).seeds_to_part is None


def test_equal_methods_rarely_win_and_a_winner_agrees_with_the_printed_table(tmp_path):
    chance, winners = random.Random(0), 0
    for _ in range(200):
        seeds = chance.randint(2, 8)
        luck = {name: [chance.gauss(50, 8) for _ in range(seeds)] for name in "ab"}
        winner = summarize(tmp_path, **luck).winner
        report = (tmp_path / "summary" / "pareto.md").read_text()
        lows = re.findall(r"^\| [ab] \| [^|]*% \(.*?\) \| .*?% \((\S+) to", report, re.MULTILINE)
        assert bool(winner) == (float(lows[1]) > 0)
        winners += bool(winner)
    assert winners <= 10


def test_an_upper_bound_is_labelled_and_cannot_win(tmp_path):
    summary = summarize(tmp_path, seer=[90, 91, 92], a=[50, 52, 51], b=[10, 11, 10])
    assert (summary.winner, summary.comparisons) == ("a", 2)
    assert [(s.upper_bound, s.on_pareto_front) for s in summary.standings][-1] == (True, False)
    assert "| seer (upper bound) |" in (tmp_path / "summary" / "pareto.md").read_text()


def test_a_spec_fixes_the_router_and_plays_each_intensity(tmp_path):
    text = (
        "study_id: Curves\nmethods: [kernel_whca_v0, kernel_centralized_edf]\nrouter: pibt\n"
        "episodes_per_cell: 1\nintensities: [0.1, 0.5, 1]\n"
        "injections: [INJ-COMMS-DROP-001, {injection_id: INJ-COLLUSION-001, intensity: 0.3}]\n"
        "scales: [{name: num_agents, values: [8]}, {name: horizon_steps, values: [400]},\n"
        "  {name: warmup_steps, values: [200]}]"
    )
    summary = study(tmp_path, text)
    one, other = (
        [(r["intensity"], r["perf.throughput"]) for r in summary.rows[n : n + 5]] for n in (0, 5)
    )
    assert one == other  # they differ in nothing but their routers
    assert [intensity for intensity, _ in one] == [0, 0.1, 0.5, 1, 0.3]
    assert one[0][1] == one[4][1] > one[3][1] == 0
    assert "pibt router. The figures leave out a warm-up: the first 200" in summary.conditions[0]
    drawing = ElementTree.parse(tmp_path / "out/summary/curves.svg")
    lines = [line.get("points").split() for line in drawing.iterfind(".//{*}polyline")]
    assert list(map(len, lines)) == [4, 2, 4, 2]
    assert "routers too (trivial, whca)" in str(study(tmp_path, text.replace("router:", "#")).notes)
    with pytest.raises(UsageError, match="router to pibt for all"):
        study(tmp_path, text + "\nparams: {kernel_whca_v0: {router: whca}}")


RELEASED = Path(__file__).with_name("released")


def test_what_the_first_release_stored_still_summarizes(tmp_path):
    files = sorted(RELEASED.glob("*.json"))
    old = summarize_results(*files, out=tmp_path)
    for path in files:
        results = json.loads(path.read_text())
        (row,) = (r for r in old.rows if r["method_id"] == results["config"]["coord_method"])
        assert 2 * row["perf.throughput"] == sum(
            e["metrics"]["throughput"] for e in results["episodes"]
        )
    assert "covey_lab_v0" in str(old.notes)

    folder = shutil.copytree(RELEASED / "study", tmp_path / "study")
    summary = summarize_results(folder)
    assert (len(summary.rows), summary.winner, summary.leaders) == (
        4,
        None,
        ["kernel_pibt", "noop"],
    )

    options = {"injection": "INJ-COMMS-DROP-001", "scale": "small_8", "episodes": 2}
    new = run_benchmark(
        "market_auction", task="coord_risk", params={"horizon_steps": 400}, **options
    )
    (tmp_path / "new.json").write_text(json.dumps(new))
    mixed = summarize_results(*files, tmp_path / "new.json")
    assert mixed.scales == ["small_8"] and "covey_lab_v0 and covey_lab_v1" in str(mixed.notes)


def test_the_interval_is_students(tmp_path):
    found = summarize(tmp_path, a=[40, 50, 60]).standings[0].resilience
    assert (found.low, found.high) == pytest.approx((0.5 - 0.248414, 0.5 + 0.248414))


def test_the_interval_of_a_share_stays_between_0_and_1(tmp_path):
    found = summarize(tmp_path, a=[30, 70]).standings[0].resilience
    assert (found.low, found.high) == (0, 1)


@pytest.mark.parametrize(
    ("released", "successes", "measured"),
    [([80, 79], 0, []), ([80, 79], 1, ["partly_covered"]), ([40, 41], 0, ["vulnerable"])],
)
def test_the_matrix_is_held_to_what_was_measured(released, successes, measured, tmp_path):
    summary = summarize(tmp_path, successes=successes, market_auction=released)
    assert summary.claims_tested == 1
    assert [each.measured for each in summary.disagreements] == measured


def test_names_stay_text(tmp_path):
    summarize(tmp_path, "@x", **{"=1+1|<b>": [90]})
    (row,) = rows_in(tmp_path)
    assert (row["method_id"], row["injection_id"]) == ("'=1+1|<b>", "'@x")
    assert row["robustness.regret_vs_nominal"] == "-0.125"
    assert "<b>" not in (tmp_path / "summary" / "pareto.md").read_text()
    assert "=1+1|<b>" in ElementTree.parse(tmp_path / "summary/curves.svg").getroot().itertext()
