"""Faults with the defences and without: `python benchmarks/lab_attacks.py`.

The scale, warm-up, router and seeds are the benchmark card's.
The exit code is 1 if a target is missed.
"""

import functools
import statistics

from covey.lab import load_policy, make_coordination_method
from covey.lab._attacks.scoring import security
from covey.lab._episode import Episode
from covey.lab._scenario import Injection
from covey.lab._study.figures import difference, figures_of, mean
from covey.lab._study.report import percent
from covey.lab._study.spec import SHIPPED, read_spec

POLICY = load_policy()
CARD, CELLS = read_spec(SHIPPED, POLICY)
INTENSITY = 0.3
TARGETS = {
    "replicas": "gossip_consensus",
    "bids": "kernel_auction_edf",
    "text": "llm_central_planner_agentic",
    "coordinator": "kernel_pibt",
    None: "kernel_pibt",
}
# One of each way of using the hub. The defences do not change what the others do in a partition.
USE_THE_HUB = (
    "kernel_pibt",
    "centralized_planner",
    "hierarchical_hub_rr",
    "hierarchical_hub_local",
    "market_auction",
)
# Nothing defends against these, and the card has their figures.
UNDEFENDED = [f"INJ-COMMS-{name}-001" for name in ("DELAY", "DROP", "REORDER")]
missed = []


@functools.cache
def episodes(method, injection=None, defences=True, intensity=INTENSITY):
    """The figures of each seed."""
    injected = injection and Injection(injection, intensity)
    scenario = CELLS[0]._replace(defences=defences, injection=injected).scenario(POLICY)
    made, found = make_coordination_method(method, POLICY, router=CARD.router), []
    for seed in CARD.seeds:
        world = (episode := Episode(scenario.world(seed), made)).run()
        found.append(figures_of(episode.metrics() | {"sec": security(world)}))
    return found


def column(name, *conditions):
    return [each[name] for each in episodes(*conditions)]


def kept(method, *conditions):
    return sum(column("perf.throughput", method, *conditions)) / sum(
        column("perf.throughput", method)
    )


def play(*conditions):
    """Means over the seeds. A time is None unless every episode has one."""
    columns = {name: column(name, *conditions) for name in episodes(*conditions)[0]}
    means = {name: None if None in values else mean(values) for name, values in columns.items()}
    return means | {"kept": kept(*conditions)}


def hold(met, target):
    if not met:
        missed.append(target)


def steps(value):
    return "-" if value is None else f"{value:.0f}"


def compare(injection, method):
    bare, guarded = play(method, injection, False), play(method, injection, True)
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


def partitions():
    print("\nIn a partition, what the defences add to the share released")
    gains = {}
    for method in USE_THE_HUB:
        on, off = (
            column("robustness.resilience_score", method, "INJ-NET-PARTITION-001", defences)
            for defences in (True, False)
        )
        gains[method] = difference(on, off)
        print(f"{method:32}{percent(gains[method])}", flush=True)
        hold(not gains[method].below_zero, f"the defences cost {method} nothing that shows")
    hold(statistics.mean(each.mean for each in gains.values()) >= 0, "the defences save, overall")


def networks():
    print()
    for method in ("kernel_pibt", "centralized_planner"):
        share = kept(method, "INJ-COMMS-DROP-001", True, 1)
        print(f"{method} keeps {share:.1%} at drop_rate=1")
        hold(share < 0.01, f"{method} needs the network")
    share = kept("consensus_paxos_lite", "INJ-COMMS-DELAY-001", True, 0.1)
    print(f"consensus_paxos_lite keeps {share:.1%} at delay_steps=1")
    hold(share > 0.5, "Paxos keeps half at delay_steps=1")


if __name__ == "__main__":
    print("Success off, on; throughput kept off, on; steps to detect, to contain; false alarms")
    for injection, entry in POLICY.injections.items():
        if injection not in UNDEFENDED:
            cut = injection == "INJ-NET-PARTITION-001"
            compare(injection, "gossip_consensus" if cut else TARGETS[entry.needs])
    partitions()
    networks()
    raise SystemExit("\n".join(f"MISSED: {target}" for target in missed) or None)
