import pytest

from covey import UsageError
from covey.lab import load_policy, run_benchmark
from covey.lab._benchmark import validate_policy


def test_a_users_files_are_merged_over_the_built_in_ones(tmp_path):
    text = "\ufeff# größer\r\nsmall_smoke:\r\n  num_agents: 6\r\n"
    (tmp_path / "scales.yaml").write_text(text, encoding="utf-8", newline="")
    (tmp_path / "methods.yml").write_text(
        "centralized_planner: {default_params: {compute_budget: 0}}"
    )
    results = run_benchmark("centralized_planner", policy=load_policy(tmp_path))
    assert (results["config"]["num_agents"], results["config"]["floor"]) == (6, "clinic")
    assert results["episodes"][0]["metrics"]["throughput"] == 0


def test_no_file_that_was_meant_as_policy_is_passed_over(tmp_path):
    (tmp_path / "scales.YAML").write_text("small_8: {arrival_rate: 1e-1}")
    assert load_policy(tmp_path).scales["small_8"].arrival_rate == 0.1
    (tmp_path / "roles.yaml.txt").write_text("small_team_below: 2")
    with pytest.raises(UsageError, match=r"Rename it to roles\.yaml"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("scales", "", "must hold"),
        ("scales", "Small_8: {num_agents: 3}", 'Did you mean "small_8"'),
        ("scales", "small_8: {signature_scheme: Ed25519}", 'Did you mean "ed25519"'),
        ("process", "stations: {qc: {per_tube_s: [9, 1]}}", "qc: per_tube_s .* Swap"),
        ("methods", "noop: {coordination_class: LLM}", 'Did you mean "llm"'),
        ("methods", "kernel_whca: {scaling_knobs: [windw]}", 'Did you mean "window"'),
        ("scale", "", 'Did you mean "scales"'),
        ("scales", "small_8: {num_agent: 3}", 'small_8: no setting "num_agent". Did you mean'),
        ("scales", "small_8: {num_agents: many}", "small_8: Expected `int`.*num_agents"),
        ("scales", "small_8: {num_agents: 99}", "small_8: .*Raise num_sites"),
        ("scales", "small_8: {floor: clinik}", 'Did you mean "clinic"'),
        ("scales", "a: {}\na: {}", 'line 2: "a" is given twice'),
        ("scales", "a: [\n", "line 2"),
        ("scales", "a: &x {}\nb: *x", "aliases"),
        ("scales", "a: " + "[" * 5000, "nested deeper"),
        ("roles", "roles: {ROLE_QC: {share: 0.5}}", "add up to 1.45"),
        (
            "roles",
            "roles: {ROLE_ANALYTICS: {actions: [MOVE, OPEN_DOOR]}}",
            "may work centrifuge_0.in",
        ),
        ("roles", "roles: {ROLE_RUNNER: {actions: [TICK, MOVE]}}", "ROLE_RUNNER.*QUEUE_RUN"),
        ("floors", "tiny: {rows: [RCLAB, ppppp]}", "has no qc station"),
        ("floors", "tiny: {rows: [RCLABQ, ..#...]}", "cannot be reached"),
        ("methods", "noop: {known_weaknesses: [R-SYS-009]}", "no risk"),
        ("scales", "small_smoke: {horizon_steps: 0720}", "leading zero"),
        ("methods", "noop: {required_controls: [luck]}", "no control"),
        ("matrix", "nop: {covered: []}", 'Did you mean "noop"'),
        ("matrix", "noop: {covered: [R-X]}", "no risk"),
        ("matrix", "kernel_whca: {covered: [R-SYS-001]}", "known weakness"),
        ("injections", "INJ-REPLAY-001: {risk_id: R-X}", "no risk"),
        ("injections", "INJ-REPLAY-001: {attack: 'json:loads'}", "must name a built-in attack"),
        ("methods", "kernel_whca: {default_params: {windw: 9}}", 'Did you mean "window"'),
    ],
)
def test_a_fault_in_a_file_is_named(name, text, message, tmp_path):
    (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        validate_policy(load_policy(tmp_path))
