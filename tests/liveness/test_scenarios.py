import json

import pytest
from support import covey_command

import covey
from covey.liveness import FixedTimeout, run_scenario


def failed(report):
    return [validator.name for validator in report.validators if validator.status == "failed"]


@pytest.mark.parametrize("seed", [42, 7, 1337])
def test_phi_passes_where_a_fixed_timeout_does_not(seed):
    assert {validator.status for validator in run_scenario(seed=seed).validators} == {"passed"}
    assert failed(run_scenario(seed=seed, detector="fixed_timeout")) == ["accuracy"]
    slow = run_scenario(seed=seed, detector=FixedTimeout, settings={"timeout": 100})
    assert failed(slow) == ["detection_time"]


def test_completeness_and_recovery_can_fail():
    class Unforgiving(FixedTimeout):
        def heartbeat(self, peer, *, now):
            if not self.suspect(peer, now=now):
                super().heartbeat(peer, now=now)

    assert failed(run_scenario(detector=Unforgiving, settings={"timeout": 30})) == ["recovery"]
    assert "completeness" in failed(run_scenario(detector="fixed", settings={"timeout": 999}))


@pytest.mark.parametrize("name", ["loss", "partition", "heavy_tails", "changing_pace"])
def test_the_shipped_scenarios_pass(name):
    assert {validator.status for validator in run_scenario(name).validators} == {"passed"}


@pytest.mark.parametrize("name", ["loss", "heavy_tails", "changing_pace"])
def test_the_shipped_scenarios_fail_without_probes(name):
    assert failed(run_scenario(name, probes=0)) == ["accuracy"]


def test_the_same_seed_gives_the_same_bytes():
    first, second = (
        covey_command("liveness", "--seed", 7, "--json", env={"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert (first.returncode, first.stdout) == (0, second.stdout)
    assert json.loads(first.stdout)["peers"][0]["outages"] == [[200, 320]]


def test_either_spelling_of_an_accent_gives_the_same_heartbeats(tmp_path):
    def played(name):
        (tmp_path / "s.yaml").write_text(f"peers: [{{name: {name}}}]", encoding="utf-8")
        return {**run_scenario(tmp_path / "s.yaml").to_dict()["peers"][0], "name": ""}

    assert played("caf\u00e9") == played("cafe\u0301") != played("cafe")


def test_a_detector_plugs_in_by_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from covey.liveness import FixedTimeout\n"
        "def hasty(timeout): return FixedTimeout(timeout=timeout)"
    )
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[covey.detectors]\nhasty = mine:hasty\n")
    ran = covey_command("liveness", "--detector", "hasty", "--param", "timeout=5", cwd=tmp_path)
    assert (ran.returncode, "failed  accuracy" in ran.stdout) == (1, True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("peers: [{name: a, outage: []}]", 'Did you mean "outages"'),
        ("peers: [{name: a, outages: [[9, 3]]}]", "start, end"),
        ("peers: [{name: a}]\nloss: 5", "loss"),
        ("peers: [{name: a}]\nduration: 1e9", "Shorten"),
        ("peers: [{name: a}]\nverdict_every: 501", "would never be asked"),
        ("peers:\n\t- name: a", "line 2.*Indent with spaces"),
        ("```yaml\npeers: [{name: a}]\n```", "Markdown fence"),
        ("loss:\u00a00\npeers: [{name: a}]", "no-break spaces"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(tmp_path, text, said):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(covey.UsageError, match=said):
        run_scenario(tmp_path / "s.yaml")
