"""The warehouse, a user's own domain, and a user's allocator in both built-in ones."""

import random
import re
import shutil
from pathlib import Path

import pytest

from covey import UsageError, lab
from covey.lab import get_domain_adapter_factory, load_policy, run_benchmark, run_study

POLICY = load_policy()
EXAMPLE = Path(__file__).parents[2] / "examples" / "lab"


def metrics(method, scale="small_8", params=(), **options):
    params = {"horizon_steps": 150, **dict(params)}
    results = run_benchmark(method, scale=scale, params=params, **{"domain": "warehouse"} | options)
    return results["episodes"][0]["metrics"]


def save_map(folder, rows):
    head = f"type octile\nheight {len(rows)}\nwidth {len(rows[0])}\nmap\n"
    (folder / "floor.map").write_text(head + "\n".join(rows))
    return str(folder / "floor.map")


@pytest.mark.parametrize(
    "method", [name for name in POLICY.methods if name not in ("marl_ppo", "noop", "random")]
)
def test_every_method_packs_orders(method):
    assert metrics(method)["released_in_last_quarter"] > 0


@pytest.mark.parametrize("injection", POLICY.injections)
def test_every_injection_succeeds_in_the_warehouse(injection):
    by_surface = {"bids": "kernel_auction_edf", "text": "llm_central_planner_agentic"}
    method = by_surface.get(POLICY.injections[injection].needs, "hierarchical_hub_rr")
    method = "gossip_consensus" if "COMMS" in injection or "NET" in injection else method
    attack = {"task": "coord_risk", "injection": injection, "intensity": 0.5, "defences": False}
    params = {"horizon_steps": 300, "arrival_rate": 0.3}
    assert metrics(method, params=params, **attack)["sec"]["successes"] > 0


def test_no_code_of_the_lab_knows_the_warehouse():
    for path in Path(lab.__file__).parent.rglob("*.py"):
        code = re.sub(r'""".*?"""', "", path.read_text(), flags=re.DOTALL)
        assert not re.search("warehouse|shelf|packing|PICKER", code), path


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("domain", POLICY.domains)
def test_a_map_keeps_its_shape_as_a_floor(domain, seed, tmp_path):
    chance = random.Random(seed)
    rows = ["".join(chance.choices(".@", [1, 0.07 * seed], k=22)) for _ in range(18)]
    floor = {"floor": save_map(tmp_path, rows)}
    drawn = get_domain_adapter_factory(domain)("small_8", **floor).scale_config["rows"]
    for row, column in ((r, c) for r in range(18) for c in range(22)):
        if rows[row][column] == "@":
            assert drawn[row + 1][column + 1] != "."
    assert "".join(drawn).count(".") > 0.9 * "".join(rows).count(".")
    found = metrics("kernel_pibt", params=floor | {"horizon_steps": 500}, domain=domain)
    assert found["throughput"] > 0 and not found["violations_by_invariant_id"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"domain": "warehose"}, 'Did you mean "warehouse"'),
        ({"params": {"floor": "clinic"}}, "floor of the domain hospital_lab"),
        ({"params": {"floor": "nowhere.map"}}, "nowhere.map"),
        ({"params": {"domain_id": "hospital_lab"}}, "but domain_id is"),
    ],
)
def test_a_wrong_domain_or_floor_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        metrics("noop", **options)


@pytest.mark.parametrize("rows", [["..", ".."], ["@@"], ["." * 200] * 101])
def test_a_map_of_the_wrong_size_is_refused(rows, tmp_path):
    with pytest.raises(UsageError, match=r"floor\.map: (its walls|is larger)"):
        metrics("noop", params={"floor": save_map(tmp_path, rows)})


BAKERY = """
bakery:
  setting: a bakery
  items: loaves
  floor: kitchen
  carrier: ROLE_BAKER
  devices: oven
  stages:
    larder: {mark: L, trays: [out], leads_to: oven}
    oven: {mark: O, trays: [in, out], leads_to: till}
    till: {mark: T, trays: [in], action: TICK, releases: true}
  process:
    step_s: 10
    on_time_s: 900
    priorities:
      {STAT: {share: 0, due_s: 1}, URGENT: {share: 0, due_s: 1}, ROUTINE: {share: 1, due_s: 900}}
    stations:
      oven: {role: ROLE_BAKER, batch: 9, fixed_s: 60, per_tube_s: [0, 0]}
      till: {role: ROLE_BAKER, batch: 9, fixed_s: 10, per_tube_s: [0, 0]}
  roles:
    roles: {ROLE_BAKER: {share: 1, token_share: 0, actions: [TICK, QUEUE_RUN, START_RUN, MOVE]}}
    small_team_below: 0
    small_team: [[ROLE_BAKER]]
"""
KITCHEN = "kitchen: {domain_id: bakery, rows: [ppppppp, '.......', .L.O.T., '.......']}"


def bakery(folder, text=BAKERY):
    (folder / "domains.yaml").write_text(text)
    (folder / "floors.yaml").write_text(KITCHEN)
    return load_policy(folder)


def test_a_users_domain_is_data_alone(tmp_path):
    policy = bakery(tmp_path)
    assert (
        metrics("market_auction", "small_smoke", domain="bakery", policy=policy)["throughput"] > 0
    )
    assert get_domain_adapter_factory("bakery", policy)().domain_id == "bakery"
    with pytest.raises(UsageError, match='no domain "bakery"'):
        get_domain_adapter_factory("bakery")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("leads_to: till", "leads_to: til", 'Did you mean "till"'),
        (", leads_to: till", "", "oven needs leads_to"),
        ("leads_to: till", "leads_to: larder", "larder needs an in tray"),
        ("[in, out]", "[out, in]", "in that order"),
        (", releases: true", "", "no stage releases"),
        ("mark: T", "mark: O", "same mark"),
        ("mark: T", "mark: D", "mark"),
        ("      oven: {role", "      #", "stations lacks oven"),
        ("on_time_s: 900", "on_time_s: 900\n    critical_rate: 0.1", "till needs a notices tray"),
        ("carrier: ROLE_BAKER", "carrier: ROLE_VAN", "no role"),
    ],
)
def test_a_fault_in_a_domain_is_named(old, new, message, tmp_path):
    with pytest.raises(UsageError, match=f"domains.yaml: bakery: .*{message}"):
        bakery(tmp_path, BAKERY.replace(old, new))


def test_a_users_allocator_is_studied_in_both_domains(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "mine"))
    spec = Path("study.yaml")
    spec.write_text(spec.read_text().replace("cell: 5", "cell: 1").replace("0.3, 0.6", "1"))
    summary = run_study(spec, out="out", jobs=1)
    own = [row for row in summary.rows if row["method_id"] == "fullest_first:method"]
    assert len(summary.scales) == 2 and not summary.notes
    assert [row["perf.throughput"] > 0 for row in own] == [True, True, False] * 2
