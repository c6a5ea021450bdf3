"""The lab's pages, in a real browser."""

import csv
import json
import re

import pytest
import typer
from playwright.sync_api import expect
from typer.testing import CliRunner

from covey._cli.commands.lab import register

NAME = "=<img src=x>"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """In this process, which spares loading the compiled loops for each command."""
    monkeypatch.chdir(tmp_path)
    register(app := typer.Typer())

    def command(*arguments):
        given = ["lab", *map(str, arguments), "--html", "page.html", "--json"]
        done = CliRunner().invoke(app, given, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout), tmp_path / "page.html"

    return command


def drawn_places(page):
    paths = page.locator(".agents").evaluate_all("all => all.map(dots => dots.getAttribute('d'))")
    dots = re.findall(r"M([\d.]+) ([\d.]+)", "".join(paths))
    return sorted([int(float(y)), int(float(x))] for x, y in dots)


def test_an_episode_plays_and_scrubs(lab, visit):
    scale = ["--param", "num_agents=9", "--param", "num_sites=2", "--param", "horizon_steps=500"]
    results, path = lab("run-benchmark", "--coord-method", "kernel_pibt", *scale)
    page, released = visit(path), results["episodes"][0]["metrics"]["throughput"]
    at_start = drawn_places(page)
    assert len(at_start) == 4

    page.get_by_role("button", name="Play").press("Space")
    expect(page.get_by_text(re.compile(r"step [1-9]\d* of 500"))).to_be_visible()
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("slider").press("End")
    assert released > 0
    expect(page.locator(".figures dd").last).to_have_text(str(released))
    assert drawn_places(page) != at_start
    page.get_by_label("Site").select_option("2")
    assert len(drawn_places(page)) == 5


def test_a_route_is_replayed_where_the_agents_went(tmp_path, lab, visit):
    rows = "......\n.@@...\n......\n"
    (tmp_path / f"{NAME}.map").write_text(f"type octile\nheight 3\nwidth 6\nmap\n{rows}")
    results, path = lab("route", f"{NAME}.map", "--agents", 3, "--steps", 40)
    page = visit(path)
    expect(page.locator("h1")).to_have_text(f"{NAME}.map")
    expect(page.locator(".wall")).to_have_attribute("d", "M1 1h2v1H1z")
    for step in (0, 17, 40):
        page.get_by_role("slider").fill(str(step))
        assert drawn_places(page) == sorted(way[step] for way in results["paths"])
    expect(page.locator(".figures dd")).to_have_text(str(results["goals_reached"]))


def test_a_study_shows_its_front_and_heat_map(tmp_path, lab, visit):
    spec = {
        "study_id": NAME,
        "episodes_per_cell": 1,
        "methods": ["kernel_pibt", "swarm_reactive", "noop"],
        "injections": [{"injection_id": "INJ-ID-SPOOF-001"}],
        "scales": [
            {"name": "preset", "values": ["small_8"]},
            {"name": "horizon_steps", "values": [400]},
        ],
    }
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    summary, path = lab("run-coordination-study", "--spec", "spec.yaml", "--out", "s", "--jobs", 1)
    page = visit(path)
    expect(page.locator("h1")).to_have_text(NAME)
    front = [each["method_id"] for each in summary["standings"] if each["on_pareto_front"]]
    marked = page.locator(".chart").first.locator(".front title")
    expect(marked).to_have_text([re.compile(f"^{name}:") for name in reversed(front)])

    page.get_by_label("Show").select_option(label="Resilience: arrivals released")
    assert len(summary["rows"]) == 6
    for row in summary["rows"]:
        column = row["injection_id"] if row["risk_id"] else "no attack"
        tile = page.get_by_title(f"{row['method_id']}, {column}:")
        share = row["robustness.resilience_score"]
        assert int(tile.text_content()) == pytest.approx(100 * share, abs=0.5)


def test_a_name_in_a_results_file_stays_text_in_the_page_and_the_csv(tmp_path, lab, visit):
    results, _ = lab("run-benchmark", "--coord-method", "noop", "--param", "horizon_steps=5")
    results["config"]["coord_method"] = NAME
    (tmp_path / "results.json").write_text(json.dumps(results))
    _, path = lab("summarize-results", "results.json", "--out", ".")
    expect(visit(path).get_by_role("rowheader")).to_have_text(NAME)
    with (tmp_path / "summary" / "summary_coord.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["method_id"] == f"'{NAME}"
