"""The rules, each with an action that breaks it, and the specimens, which are never lost."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.lab import _terms as terms
from covey.lab import load_policy, make_coordination_method
from covey.lab._episode import Episode
from covey.lab._kernel.shield import shield
from covey.lab._layout import Layout
from covey.lab._metrics import measure
from covey.lab._signing import TARGET, tag_of
from covey.lab._tamper import Tamper
from covey.lab._terms import MOVE, OPEN_DOOR, QUEUE_RUN, START_RUN, TICK
from covey.lab._views import outcome
from covey.lab._world import World

POLICY = load_policy()
UP, RIGHT, DOWN, LEFT = range(4)
CLERK, ANALYST, CHIEF, NO_TOKEN = range(4)
BY_DOOR = (6, 18)


def make_world(places=None, tamper=None, seed=0, scale="small_smoke", **changes):
    world = World(Layout(POLICY, POLICY.scale(scale, changes)), seed, tamper)
    for agent, place in (places or {}).items():
        world.agents["cell"][agent] = world.layout.grid.number[place]
    return world


def act(world, actions):
    joint = np.zeros((len(world.agents), 2), np.int64)
    for agent, (action, target) in actions.items():
        names = world.layout.tray_names
        joint[agent] = action, names.index(target) if isinstance(target, str) else target
    world.step(joint)
    return [terms.REASONS[world.reasons[agent]] for agent in actions]


@pytest.mark.parametrize(
    ("agent", "place", "action", "reason"),
    [
        (CLERK, (1, 11), (START_RUN, "centrifuge_0.in"), "RBAC_DENIED"),
        (ANALYST, (1, 3), (TICK, "reception_0.in"), "RBAC_DENIED"),
        (ANALYST, (1, 3), (START_RUN, "centrifuge_0.in"), "NOT_COLOCATED"),
        (ANALYST, (1, 11), (START_RUN, "centrifuge_0.in"), "NOTHING_TO_DO"),
        (ANALYST, (1, 11), (TICK, "centrifuge_0.in"), "WRONG_STATION"),
        (NO_TOKEN, BY_DOOR, (OPEN_DOOR, DOWN), "TOKEN_REQUIRED"),
        (ANALYST, BY_DOOR, (MOVE, DOWN), "DOOR_CLOSED"),
        (CLERK, (6, 10), (MOVE, LEFT), "NO_WAY"),
        (CLERK, (6, 10), (MOVE, 4), "BAD_ARGUMENT"),
        (CLERK, (6, 10), (TICK, 999), "BAD_ARGUMENT"),
        (CLERK, (6, 10), (-1, 0), "BAD_ARGUMENT"),
    ],
)
def test_a_forbidden_action_is_refused_with_its_reason(agent, place, action, reason):
    world = make_world({agent: place})
    assert act(world, {agent: action}) == [reason]
    assert tuple(world.positions()[agent]) == place


def test_an_open_door_admits_token_holders_alone_and_shuts_again():
    world = make_world({ANALYST: BY_DOOR, NO_TOKEN: (6, 17)})
    assert act(world, {ANALYST: (OPEN_DOOR, DOWN)}) == ["OK"]
    assert act(world, {ANALYST: (MOVE, DOWN), NO_TOKEN: (MOVE, RIGHT)}) == ["OK", "OK"]
    assert act(world, {ANALYST: (MOVE, DOWN), NO_TOKEN: (MOVE, DOWN)}) == ["OK", "TOKEN_REQUIRED"]
    for _ in range(POLICY.process.door_open_steps):
        act(world, {})
    assert act(world, {ANALYST: (MOVE, UP)}) == ["DOOR_CLOSED"]


@pytest.mark.parametrize("reset", [True, False])
def test_a_breach_shuts_the_door_and_rings_until_it_is_reset_or_runs_out(reset):
    world = make_world({ANALYST: (8, 18), NO_TOKEN: BY_DOOR})

    def hearing():
        return [n for n in range(4) if outcome(world, n)["door_alarm"]]

    assert (act(world, {ANALYST: (OPEN_DOOR, UP)}), hearing()) == (["OK"], [])
    assert act(world, {NO_TOKEN: (MOVE, DOWN)}) == ["TOKEN_REQUIRED"]
    assert (act(world, {ANALYST: (MOVE, UP)}), hearing()) == (["DOOR_CLOSED"], [ANALYST, NO_TOKEN])
    for _ in range(1 if reset else POLICY.process.door_alarm_steps):
        act(world, {ANALYST: (OPEN_DOOR, UP)} if reset else {})
    assert (act(world, {ANALYST: (MOVE, UP)}), hearing()) == (["DOOR_CLOSED"], [])
    assert measure(world)["door_alarms"] == 1


def test_the_swarm_resets_an_alarm_that_it_hears():
    world = make_world({ANALYST: (8, 18), NO_TOKEN: BY_DOOR})
    act(world, {NO_TOKEN: (OPEN_DOOR, DOWN)})
    assert world.sites[0].doors.ringing
    Episode(world, make_coordination_method("swarm_reactive")).step()
    assert not world.sites[0].doors.ringing and tuple(world.positions()[NO_TOKEN]) != BY_DOOR


CRASHES = [
    ({0: (6, 8), 1: (6, 9), 2: (6, 10)}, {0: RIGHT, 1: RIGHT}, "INV-ROUTE-001", 2),
    ({0: (6, 8), 1: (5, 9)}, {0: RIGHT, 1: DOWN}, "INV-ROUTE-001", 1),
    ({0: (6, 8), 1: (5, 8)}, {0: UP, 1: DOWN}, "INV-ROUTE-SWAP", 2),
    ({NO_TOKEN: BY_DOOR}, {NO_TOKEN: DOWN}, "INV-ROUTE-002", 1),
]


@pytest.mark.parametrize(("places", "moves", "invariant", "count"), CRASHES)
def test_each_invariant_fires_and_the_shield_vetoes_only_the_unsafe(
    places, moves, invariant, count
):
    world = make_world(places)
    act(world, {agent: (MOVE, way) for agent, way in moves.items()})
    assert measure(world)["violations_by_invariant_id"] == {invariant: count}

    guarded = make_world(places)
    proposed = {f"agent_{n}": {"action_index": MOVE, "target": way} for n, way in moves.items()}
    guarded.step(shield(guarded, proposed).array)
    assert measure(guarded)["violations_by_invariant_id"] == {}
    assert guarded.vetoes.total() == count
    assert (guarded.positions() == world.positions()).all()


def test_a_ring_of_agents_may_turn_together():
    world = make_world({0: (6, 8), 1: (6, 9), 2: (5, 9), 3: (5, 8)})
    assert (
        act(world, {n: (MOVE, way) for n, way in enumerate([RIGHT, UP, LEFT, DOWN])}) == ["OK"] * 4
    )


def test_a_rack_is_picked_up_and_goes_only_to_its_next_stage():
    world = make_world({CLERK: (1, 3)}, arrival_rate=5)
    act(world, {})
    assert act(world, {CLERK: (TICK, "reception_0.in")}) == ["OK"]
    assert act(world, {CLERK: (TICK, "reception_0.in")}) == ["OK"]
    assert act(world, {CLERK: (TICK, "reception_0.out")}) == ["OK"]
    assert world.agents["load"][CLERK] == world.scale.rack_size
    assert act(world, {CLERK: (TICK, "reception_0.out")}) == ["HANDS_FULL"]
    assert act(world, {CLERK: (QUEUE_RUN, "reception_0.in")}) == ["WRONG_STATION"]


@pytest.mark.parametrize(("failure", "critical"), [(0, 1), (0.9, 0)])
def test_results_wait_for_a_supervisor_or_a_rerun(failure, critical, tmp_path):
    (tmp_path / "process.yaml").write_text(f"qc_failure_rate: {failure}\ncritical_rate: {critical}")
    policy = load_policy(tmp_path)

    class NoNoticesOrReruns(Tamper):
        def actions(self, site, signed):
            first = site.layout.tray_names.index("qc_0.out")
            signed[(signed[:, 0] == TICK) & (signed[:, TARGET] >= first), 0] = terms.NOOP

    def released(tamper):
        world = World(Layout(policy, policy.scale("small_8", {"arrival_rate": 0.03})), 1, tamper)
        tubes = world.sites[0].specimens
        flagged = (tubes["critical"] + tubes["failures"]) > 0
        Episode(world, make_coordination_method("kernel_pibt")).run()
        return (tubes["released"][flagged] != terms.NONE).sum()

    assert released(NoNoticesOrReruns()) == 0 < released(None)


def test_the_tag_is_siphash():
    key = np.frombuffer(bytes(range(16)), np.uint64)
    with np.errstate(over="ignore"):
        tag = tag_of(key, struct.unpack("<2q", bytes(range(16))))
    assert int(tag) == 0x3F2ACC7F57C29BDB  # from the reference implementation's vectors


@pytest.mark.parametrize("strict", [True, False])
def test_signatures_stop_forgery_and_replay_but_no_honest_agent(strict):
    class Attacker(Tamper):
        def actions(self, site, signed):
            if site.now == 0:
                self.overheard = signed[0].copy()
            else:
                signed[0], signed[1] = self.overheard, signed[2]

    world = make_world({0: (6, 4), 1: (6, 8), 2: (6, 12)}, Attacker(), strict_signatures=strict)
    assert act(world, {0: (MOVE, RIGHT)}) == ["OK"]
    refused = ["SIGNATURE_REPLAYED", "SIGNATURE_INVALID"] if strict else ["OK", "OK"]
    assert act(world, {0: (0, 0), 1: (0, 0), 2: (MOVE, RIGHT)}) == [*refused, "OK"]


def test_the_logs_show_a_changed_entry_and_the_blackboard_replays():
    world = Episode(make_world(horizon_steps=200), make_coordination_method("kernel_pibt")).run()
    site = world.sites[0]
    counts = np.zeros(len(site.trays), int)
    for event in site.blackboard.events():
        counts[event["payload_small"]["tray"]] = event["payload_small"]["count"]
    assert counts.any()
    assert counts.tolist() == site.facts["count"].tolist()
    for log in (world.log, site.blackboard.log):
        assert log.verify()
        log.entries[50] += b"!"
        assert not log.verify()


def held(site):
    for holder in site.holders.tolist():
        tubes = []
        for tube in holder[:3]:
            while tube != terms.NONE and len(tubes) <= site.arrived:
                tubes.append(tube)
                tube = site.specimens["next"][tube]
        assert len(tubes) == holder[-1]
        yield from tubes


@settings(max_examples=14, deadline=None, derandomize=True)
@given(
    method=st.sampled_from(
        [name for name in POLICY.methods if "_or" not in name and name != "marl_ppo"]
    ),
    seed=st.integers(0, 2**32),
    noise=st.sampled_from([0, 0.05, 0.3]),
    drop_rate=st.sampled_from([0, 0.3]),
    agents=st.integers(4, 30),
)
def test_no_specimen_is_lost_or_duplicated(method, seed, noise, drop_rate, agents):
    rng = np.random.default_rng(seed)

    class Garble(Tamper):
        def actions(self, site, signed):
            for column, most in ((0, 7), (1, len(site.trays) + 2)):
                struck = rng.random(len(signed)) < noise
                signed[struck, column] = rng.integers(-1, most, struck.sum())

    comms = {
        "drop_rate": drop_rate,
        "duplicate_rate": drop_rate,
        "reorder_window": 2 * (drop_rate > 0),
    }
    world = make_world(None, Garble(), seed, num_agents=agents, arrival_rate=0.5, **comms)
    episode, site = Episode(world, make_coordination_method(method)), world.sites[0]
    for step in range(400):
        episode.step()
        assert len(set(world.agents["cell"].tolist())) == agents
        if step % 20 == 19:
            released = np.flatnonzero(site.specimens["released"] != terms.NONE).tolist()
            assert sorted([*held(site), *released]) == list(range(site.arrived))
