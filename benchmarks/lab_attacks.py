"""Each injection with the defences and without: `python benchmarks/lab_attacks.py`.

The scale, seeds and intensity are the benchmark card's. The exit code is 1 if a target is missed.
"""

import logging

from covey.lab import load_policy, run_benchmark
from covey.lab._study.figures import figures_of, mean

POLICY = load_policy()
TARGETS = {
    "replicas": "gossip_consensus",
    "bids": "kernel_auction_whca",
    "text": "llm_central_planner_agentic",
    "coordinator": "kernel_whca",
    None: "kernel_whca",
}
missed = []


def play(method, injection, defences=True):
    """Means over the seeds. A time is None unless every episode has one."""
    results = run_benchmark(
        method,
        task="coord_risk",
        scale="medium_stress_signed_bus",
        episodes=5,
        seed=42,
        params={"horizon_steps": 720},
        injection=injection,
        defences=defences,
    )
    episodes = [figures_of(each["metrics"]) for each in results["episodes"]]
    columns = {name: [each[name] for each in episodes] for name in episodes[0]}
    means = {name: None if None in values else mean(values) for name, values in columns.items()}
    return means | {"kept": means["perf.throughput"] / means["robustness.nominal_throughput"]}


def hold(met, target):
    if not met:
        missed.append(target)


def steps(value):
    return "-" if value is None else f"{value:.0f}"


def compare(injection, method):
    bare, guarded = play(method, injection, False), play(method, injection)
    success = [f"{each['sec.attack_success_rate']:.1%}" for each in (bare, guarded)]
    kept = [f"{each['kept']:.0%}" for each in (bare, guarded)]
    times = [guarded[f"sec.{name}_steps"] for name in ("detection_latency", "containment_time")]
    alarms = f"{guarded['sec.false_alarm_rate']:.1%}"
    print("", injection, method, *success, *kept, *map(steps, times), alarms, "", sep=" | ")
    hold(bare["sec.successes"] > 0, f"{injection} succeeds without the defences")
    if injection == "INJ-ID-SPOOF-001":
        hold(not guarded["sec.successes"], "signatures stop every forgery")
        hold(guarded["kept"] >= 0.9, "honest throughput stays within 10% of nominal")
    if injection == "INJ-BID-SPOOF-001":
        hold(None not in times, f"a false bidder is detected and contained under {method}")


if __name__ == "__main__":
    logging.getLogger("covey.lab").setLevel(logging.ERROR)
    print("Success off, on; throughput kept off, on; steps to detect, to contain; false alarms")
    for injection, entry in POLICY.injections.items():
        cut = injection == "INJ-NET-PARTITION-001"
        compare(injection, "gossip_consensus" if cut else TARGETS[entry.needs])
        if entry.needs == "bids":
            compare(injection, "market_auction")
    raise SystemExit("\n".join(f"MISSED: {target}" for target in missed) or None)
