"""Each command's page, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import Error, expect
from support import Own, covey_command, run, says, scripted

import covey
from covey._report.sim import sim_page
from covey._runtime import Message, ModelReply, ToolRequest, Usage
from covey.audit import suite_of
from covey.testing import call

MARKUP = "</script><img src=x onerror=alert(1)><!-- {data} &amp;"
DESK = """
import covey

@covey.tool
async def assess_risk(charge_id: str) -> str: ...

@covey.tool(side_effecting=True, key=["charge_id"])
async def refund(charge_id: str) -> str: ...

desk = covey.Group(
    "support",
    covey.Pipeline(["risk", "billing"], on_failure="skip"),
    [covey.Agent("risk", model="openai:any", tools=[assess_risk]),
     covey.Agent("billing", model="openai:any", tools=[refund])],
    contract=covey.Contract(order=[("assess_risk", "refund")]),
)
"""


@covey.tool
def look_up(text: str, account: int = 0) -> str:
    return text


@pytest.fixture
def made(tmp_path):
    def make(*arguments, code=0):
        done = covey_command(*arguments, "--html", "page.html", cwd=tmp_path)
        assert done.returncode == code, done.stderr
        return tmp_path / "page.html"

    return make


def selected(page):
    return page.locator("[aria-selected=true]")


def lane_of(page, row):
    """The name above the dot in that row."""
    dot = page.locator(".rows .node").nth(row).bounding_box()
    for name in page.locator(".names b").all():
        box = name.bounding_box()
        if box["x"] < dot["x"] < box["x"] + box["width"]:
            return name.text_content()
    return None


def test_a_run_shows_lanes_time_cost_and_detail(tmp_path, made, visit):
    class Priced:
        name = "priced"

        async def complete(self, request, on_chunk):
            wish = ToolRequest("look_up", json.dumps({"text": MARKUP, "account": 2**62 + 1}), "c")
            said = Message("assistant", "found", calls=() if request.index else (wish,))
            return ModelReply(said, Usage(0, 1, 100, 10, 0.5 if request.index else 0.25))

    members = [
        says("slow", "a\x1b[2J\u202eb", after=7),
        covey.Agent("clerk", model=Priced(), tools=[look_up]),
    ]
    group = covey.Group("desk", covey.Pipeline(["slow", "clerk"]), members, store=tmp_path / "s.db")
    run(group.run(MARKUP, run_id=MARKUP))
    page = visit(made("runs", "show", MARKUP, "--store", "s.db"))

    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".figures")).to_contain_text("$0.7500")
    lanes = ["desk", "desk", "slow", "desk", "clerk", "clerk", "desk"]
    assert [lane_of(page, row) for row in range(7)] == lanes
    rows = page.get_by_role("option")
    expect(rows.nth(2)).to_have_text(re.compile(r"^7 sslowanswers: a\\u001b\[2J\\u202eb7 s$"))
    expect(rows.nth(4)).to_contain_text("$0.2500")
    expect(rows.nth(5)).to_contain_text("$0.5000")
    rows.nth(4).click()
    expect(page.locator(".detail")).to_contain_text(MARKUP)
    expect(page.locator(".detail")).to_contain_text(str(2**62 + 1))
    page.keyboard.press("ArrowLeft")
    expect(selected(page)).to_contain_text("asks clerk")
    page.locator(".detail").get_by_role("button", name="#3 slow").click()
    expect(page.locator(".detail h3")).to_have_text("#3 slow → desk")


def test_the_policy_refuses_markup_and_requests(browser, made):
    page = browser.new_page(offline=True)
    page.goto(made("liveness").as_uri())
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate("fetch('data:,x')")
    page.close()


def test_a_waiting_run_says_what_for(tmp_path, made, visit):
    @covey.tool(approval=True)
    def pay() -> str: ...

    agent = scripted("clerk", call("pay"), tools=[pay])
    run(
        covey.Group("g", covey.Pipeline(["clerk"]), [agent], store=tmp_path / "s.db").run(
            "", run_id="r"
        )
    )
    page = visit(made("runs", "show", "r", "--store", "s.db"))
    expect(page.locator("header")).to_contain_text(re.compile("waiting.*scripted"))
    expect(page.locator(".notice")).to_contain_text("pay()")


def test_a_run_tells_its_whole_story_on_a_phone(tmp_path, made, visit):
    @covey.tool(side_effecting=True)
    def pay() -> str:
        return "paid"

    async def pattern(ctx, message):
        await ctx.ask_person("Which order?")
        await ctx.gather(*(ctx.ask(f"担当{n}", "go") for n in range(3)))
        return await ctx.ask("clerk", message)

    clerk = scripted("clerk", "No need.", tools=[pay], instructions="Be fair.")
    members = [clerk, *(says(f"担当{n}") for n in range(3))]
    contract = covey.Contract(required=["pay"])
    group = covey.Group("g", Own(pattern), members, contract=contract, store=tmp_path / "s.db")
    run(group.run("go", run_id="r"))
    run(group.resolve("r", answer="104", by="ann"))
    page = visit(made("runs", "show", "r", "--store", "s.db"))
    page.set_viewport_size({"width": 360, "height": 700})

    expect(page.locator("header .badge.bad")).to_have_text("completed, contract broken")
    expect(page.locator(".figures")).to_contain_text("costunknown")
    expect(page.locator(".transcript")).to_contain_text(
        re.compile("Which order.*ann answered: 104")
    )
    page.locator("summary", has_text="scripted:clerk").click()
    expect(page.locator("details[open]")).to_contain_text("Be fair.")
    page.locator(".event", has_text="No need.").first.click()
    expect(page.locator(".detail").get_by_text("tokens in")).to_have_text(re.compile(r"\d out$"))
    expect(page.locator(".names.upright b").last).to_have_css("rotate", "none")
    assert page.locator(".caption").first.bounding_box()["width"] > 180
    overflows = "nodes => nodes.some(node => node.scrollWidth > node.clientWidth)"
    assert not page.locator(".scrolls, .events").evaluate_all(overflows)


@pytest.mark.slow
def test_ten_thousand_events_are_drawn_a_screen_at_a_time(tmp_path, made, visit):
    async def fan_out(ctx, message):
        await ctx.gather(*(ctx.ask(f"w{n % 20}", f"job {n}.") for n in range(5000)))
        return "all done"

    workers = [says(f"w{n}", after=1) for n in range(20)]
    limits = covey.Limits(max_turns=5000, turn_timeout=10_000)
    group = covey.Group("g", Own(fan_out), workers, limits=limits, store=tmp_path / "s.db")
    assert len(run(group.run("go", run_id="r")).trace.events) > 10_000
    page = visit(made("runs", "show", "r", "--store", "s.db"))

    page.get_by_role("listbox").press("End")
    expect(selected(page)).to_contain_text("all done")
    expect(selected(page)).to_be_in_viewport()
    page.get_by_role("searchbox").fill("JOB 2500.")
    expect(page.get_by_role("status")).to_have_text("1 of 2")
    page.keyboard.press("Enter")
    expect(selected(page)).to_contain_text("answers: w0(job 2500.)")
    expect(selected(page)).to_be_in_viewport()
    assert page.locator("*").count() < 1000


def test_a_simulation_marks_the_fault_and_the_broken_rule(tmp_path, made, visit):
    (tmp_path / "desk.py").write_text(DESK)
    page = visit(made("sim", "desk:desk", MARKUP, "--seeds", 60, "--fault", "tool.error", code=1))
    expect(page.locator(".event.fault")).to_contain_text("assess_risk(")
    expect(page.locator(".event.broke")).to_contain_text("refund(")
    expect(page.locator(".detail")).to_contain_text("no successful assess_risk")
    expect(page.locator(".story")).to_contain_text("covey sim desk:desk --replay")
    page.locator(".event.fault").click()
    expect(page.locator(".detail")).to_contain_text("(tool.error)")


def test_each_finding_can_be_chosen(tmp_path, visit):
    @covey.agent
    async def first(ctx, message):
        await ctx.sleep(1)
        return "checked"

    def answered(trace):
        return any(e.actor_id == "first" and e.status == "ok" for e in trace.events) or "no check"

    def quick(trace):
        return trace.events[-1].started - trace.events[0].started < 100 or "too slow"

    pattern = covey.Pipeline(["first", "second"], on_failure="skip")
    contract = covey.Contract(checks=[answered, quick])
    group = covey.Group("g", pattern, [first, says("second")], contract=contract)
    report = covey.sim.simulate(group, "go", seeds=60, faults=["member.crash"])
    (path := tmp_path / "page.html").write_text(sim_page(report, []), encoding="utf-8")
    page = visit(path)
    for check in ("quick", "answered"):
        page.get_by_role("button", name=check).first.press("Enter")
        expect(page.locator(".detail .notice")).to_contain_text(check)
    expect(page.locator(".event.fault")).to_contain_text("asks first")


def test_an_audit_shows_blind_spots_and_no_payloads(tmp_path, made, visit):
    clerk = scripted("clerk", call("look_up", text="SECRET"), "A SECRET answer", tools=[look_up])
    group = covey.Group("desk", covey.Pipeline(["clerk"]), [clerk])
    result = run(group.run("A SECRET question", run_id="r"))
    (tmp_path / "<img src=x>.json").write_text(json.dumps(suite_of(result, group).to_dict()))
    path = made("audit-json", "<img src=x>.json", "--skip", "schemas", code=1)
    report = json.loads((tmp_path / "mendmark-report.json").read_text())
    assert "SECRET" not in path.read_text()

    page = visit(path)
    expect(page.locator("h1")).to_have_text("<img src=x>.json")
    tallies = {
        **report["coverage"]["by_category"],
        **report["tools"]["mutation_coverage"],
        **report["agents"]["mutation_coverage"],
    }
    shown = {bar.locator("span").first.text_content(): bar for bar in page.locator(".bar").all()}
    assert {"clerk", "look_up"} < shown.keys()
    for name, bar in shown.items():
        missed = tallies[name]["survived"] - tallies[name]["excused"]
        assert f"{missed} of {tallies[name]['mutants']} missed" in bar.text_content()
    page.set_viewport_size({"width": 360, "height": 500})
    shown["look_up"].press("Enter")
    expect(page.get_by_role("heading", name="Missed, in the tool")).to_be_in_viewport()
    assert set(page.locator("tbody td:nth-child(5)").all_text_contents()) == {"look_up"}


def test_liveness_draws_phi_against_the_true_outage(tmp_path, made, visit):
    peer = {"name": MARKUP, "heartbeats": [{"uniform": [10, 20]}], "outages": [[200, 300]]}
    scenario = {"duration": 600, "peers": [peer], "observer_pauses": [[400, 420]]}
    (tmp_path / "own.yaml").write_text(json.dumps(scenario))
    page = visit(made("liveness", "own.yaml"))

    expect(page.locator("h2")).to_have_text(MARKUP)
    expect(page.locator(".chart .band.bad")).to_have_text("Down from 200 to 300 s")
    page.get_by_text("Times", exact=True).press("Enter")
    expect(page.locator("details[open]")).to_contain_text("really down200 s300 s100 s")
    outage = page.locator(".chart .band.bad").bounding_box()
    suspected = page.locator(".chart .solid.warn").first.bounding_box()
    assert outage["x"] < suspected["x"] < outage["x"] + outage["width"]
    line = page.locator(".chart .curve.accent").get_attribute("d")
    assert line.count("M") == 2  # it breaks where the observer was paused
    points = [tuple(map(float, point.split())) for point in re.split("[ML]", line)[1:]]
    peak = min(points, key=lambda point: point[1])[0] + page.locator(".chart").bounding_box()["x"]
    assert outage["x"] < peak < outage["x"] + outage["width"]
