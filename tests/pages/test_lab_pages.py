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

    page.get_by_label("Steps a second").select_option("3")  # so that it cannot end before Pause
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


def view_box(page):
    return [float(n) for n in page.locator(".floor").get_attribute("viewBox").split()]


def test_the_replay_zooms_pans_and_follows_one_agent(tmp_path, lab, visit):
    (tmp_path / "open.map").write_text(
        "type octile\nheight 30\nwidth 30\nmap\n" + ("." * 30 + "\n") * 30
    )
    results, path = lab("route", "open.map", "--agents", 5, "--steps", 60, "--router", "guided")
    page = visit(path)
    floor = page.locator(".floor")
    page.get_by_role("button", name="Zoom in").click()
    assert view_box(page) == [5, 5, 20, 20]
    floor.scroll_into_view_if_needed()
    floor.hover()
    page.mouse.down()
    floor.hover(position={"x": 5, "y": floor.bounding_box()["height"] / 2})
    page.mouse.up()
    assert view_box(page) == pytest.approx([10, 5, 20, 20], abs=0.2)
    page.get_by_role("button", name="Whole floor").click()
    assert view_box(page) == [0, 0, 30, 30]

    row, column = results["paths"][3][0]
    to_screen = "(svg, [x, y]) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()).toJSON()"
    floor.scroll_into_view_if_needed()
    point = floor.evaluate(to_screen, [column + 0.5, row + 0.5])
    page.mouse.click(point["x"], point["y"])
    expect(page.get_by_label("Follow")).to_have_value("agent_3")
    expect(page.locator(".doing")).to_contain_text(
        "bound for row {}, column {}".format(*results["goals"][3][0])
    )
    for step in (0, 25, 60):
        page.get_by_role("slider").fill(str(step))
        row, column = results["paths"][3][step]
        corner = [min(max(at + 0.5 - 5, 0), 20) for at in (column, row)]
        assert view_box(page) == pytest.approx([*corner, 10, 10])
        expect(page.locator(".doing")).to_contain_text(f"agent_3: at row {row}, column {column}")
    page.get_by_label("Follow").select_option("no one")
    expect(page.locator(".followed")).to_be_hidden()


def test_a_warehouse_is_replayed_and_following_changes_the_site(lab, visit):
    scale = ["--param", "num_agents=9", "--param", "num_sites=2", "--param", "horizon_steps=50"]
    _, path = lab("run-benchmark", "--coord-method", "kernel_pibt", "--domain", "warehouse", *scale)
    page = visit(path)
    expect(page.locator(".floor .letter")).to_have_text([*"SSSSSSSSPP"])
    expect(page.locator(".legend").first).to_contain_text("packing")
    page.get_by_label("Follow").select_option("agent_4")
    page.get_by_role("slider").fill("40")
    expect(page.get_by_label("Site")).to_have_value("2")
    expect(page.locator(".doing")).to_contain_text(re.compile("bound for (shelf|packing)_"))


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

    page.get_by_role("combobox", name="Method").select_option("noop")
    expect(page.locator(".curves .accent title")).to_have_text("noop")
    expect(page.locator(".curves polyline")).to_have_count(3)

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
