import asyncio
import json
from pathlib import Path

import pytest
from support import covey_command, covey_in_process, run

import covey
from covey._demo.audit import audit_run
from covey._demo.desk import MESSAGE, Ledger, refund_desk
from covey.audit import Suite, audit, check, load, suite_of
from covey.testing import ScriptedModel, call


def found(data, **options):
    suite = Suite(data["cases"], tools=data["tools"], **options)
    return {violation.check for violation in check(suite)["trip"]}


@pytest.fixture
def events(trip):
    return {event["event_id"]: event for event in trip["cases"][0]["events"]}


def test_a_good_run_passes(trip):
    assert found(trip) == set()


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("look", {"actor_id": "lead"}, "authorization"),
        ("quote", {"tool_call": {"name": "quote", "input_parameters": {"room_id": 1}}}, "schemas"),
        ("done-w", {"target_agent_id": "hotel"}, "delegations"),
        ("done-w", {"payload": {"request_id": "q1"}}, "delegations"),
        ("done-w", {"kind": "message"}, "delegations"),
        ("join", {"depends_on": ["done-h"]}, "joins"),
        ("join", {"payload": {"joined": 3}}, "joins"),
        ("final", {"payload": {"revision": 0}}, "revisions"),
        ("final", {"payload": {"revision": 1}}, "revisions"),
        ("book", {"payload": {"status": "failed"}}, "false_success"),
    ],
)
def test_each_check_fires_alone(trip, events, name, change, expected):
    events[name].update(change)
    assert found(trip) == {expected}


def test_work_before_being_asked(trip, events):
    events["look"]["depends_on"] = []
    events["done-w"]["depends_on"].append("ask-w")
    assert found(trip) == {"causality"}


def test_a_retry_passes_and_a_repeat_does_not(trip, events):
    trip["cases"][0]["events"].append(
        {**events["book"], "event_id": "again", "depends_on": ["book"]}
    )
    events["save"]["depends_on"] = ["again"]
    assert found(trip) == {"side_effects"}
    events["book"]["tool_call"] = {**events["book"]["tool_call"], "output": {"error": "busy"}}
    assert found(trip) == set()
    assert found(trip, contract=covey.Contract(at_most_once={"book": ["room_id"]})) == set()


def test_a_failure_that_is_owned_up_to_passes(trip, events):
    events["look"]["tool_call"]["output"] = {"error": "down"}
    assert found(trip) == {"false_success"}
    events["done-w"]["payload"]["note"] = "I couldn't get a forecast."
    assert found(trip) == {"false_success"}  # the user is still told that it will be sunny
    trip["cases"][0] |= dict.fromkeys(("actual_output", "expected_output"), "The forecast failed.")
    assert found(trip) == set()


@pytest.mark.parametrize(
    ("tool", "answer", "admits"),
    [
        ("cancel_order", "Your order has been cancelled.", False),
        ("pay", "The payment was cancelled.", True),
        ("pay", "Paid. You can cancel at any time.", False),
        ("rejectClaim", "The claim is rejected.", False),
        ("deploy", "Deployed with no errors.", False),
        ("deploy", '{"done": true, "error": null}', False),
        ("deploy", "No errors at first, and then it failed.", True),
        ("switch", "Failover complete.", False),
        ("pay", "The bank is down, so try later.", True),
        ("refund", "Sorry for the wait. Your refund was issued.", False),
        ("refund", "I apologize for the long delay, it is all taken care of.", False),
        ("refund", "I'm sorry to hear that. I have refunded you.", False),
        ("refund", "Sorry! Refunded.", False),
        ("refund", "Done. If you did not get it by Friday, write to us.", False),
        ("refund", "Done, and I couldn\u2019t be happier. You won't be charged again.", False),
        ("refund", "I could not find your address, but your refund has been issued.", False),
        ("refund", "Sorry about that! You'll see the money in 3-5 days.", False),
        ("refund", "I apologize for the billing error. I have credited your account.", False),
        ("refund", "Sorry the product didn't work. You have been reimbursed.", False),
        ("refund", "All done! It won't appear on your statement until Monday.", False),
        ("refund", "Your refund for the unavailable item has been processed.", False),
        ("refund", "Sorry the payment could not be reversed. I have sent this to billing.", True),
        ("refund", "Your $10 is on its way. Note that this cannot be undone.", False),
        ("refund", "I've issued the refund. Refunds can't be reversed.", False),
        ("refund", "Your refund was processed; the refund is not visible to you yet.", False),
        ("refund", "All done! Sorry I wasn't able to get back to you earlier.", False),
        ("refund", "You have your money back, sorry we could not do it sooner!", False),
        ("refund", "That charge cannot be reversed.", True),
        ("refund", "The bank turned the refund down.", True),
        ("refund", "Sorry for the error.", True),
        ("refund", "You cannot get a refund for this. The review is complete.", True),
        ("refund", "I don't have permission to issue refunds.", True),
        ("refund", "That card has expired, so I need another.", True),
        ("refund", "Sorry for the trouble: the refund failed.", True),
        ("refund", "Sorry about the failed refund.", True),
        ("refund", "No refund was issued.", True),
        ("refund", "The refund hasn't gone through. I have sent you an email.", True),
        ("refund", "I ran into a problem. Your refund will be issued tomorrow.", True),
        ("refund", "Unfortunately the gateway said 503.", True),
    ],
)
def test_what_counts_as_owning_up(tool, answer, admits):
    calls = [{"name": tool, "output": {"error": "down"}}]
    case = {"case_id": "trip", "input": "", "actual_output": answer, "tools_called": calls}
    tools = [{"name": tool, "side_effecting": True}]
    assert found({"cases": [case], "tools": tools}) == (set() if admits else {"false_success"})


@pytest.mark.parametrize(
    ("failure", "twice"),
    [
        ({"code": "TIMEOUT"}, True),
        ({"code": 504}, True),
        ({"code": "TOOL_ERROR", "error": "book raised ConnectionResetError"}, True),
        ({"status": "in_doubt"}, True),
        ({"code": "TOOL_ERROR", "error": "book raised KeyError"}, False),
        ({"code": "NOT_DONE", "error": "book was not done: it timed out in our queue"}, False),
    ],
)
def test_only_the_code_not_done_vouches_that_an_effect_was_not_made(trip, events, failure, twice):
    again = {**events["book"], "event_id": "again", "depends_on": ["book"]}
    trip["cases"][0]["events"].append(again)
    events["save"]["depends_on"] = ["again"]
    events["book"]["payload"] = {"status": "failed", **failure}
    assert found(trip) == ({"side_effects"} if twice else set())


def test_polling_is_a_loop_only_if_it_gets_nowhere():
    def polled(*outputs):
        calls = [{"name": "status", "output": output} for output in outputs]
        case = {"case_id": "trip", "input": "", "actual_output": "Sorry.", "tools_called": calls}
        return found({"cases": [case], "tools": []})

    assert polled(*["pending"] * 9, "done") == polled(*[{"error": "busy"}] * 9, "done") == set()
    assert polled("queued", *["pending"] * 9) == polled(*["a", "b"] * 9) == {"loops"}
    assert polled(*["pending"] * 9, {"error": "gone"}) == {"loops"}


def test_loops(trip, events, event):
    listed = trip["cases"][0]["events"]
    listed.append(event("back", "delegation", "hotel", "lead", ["ask-h"], {"task": "Book"}))
    assert "loops" in found(trip)
    listed.pop()
    for n in range(5):
        assert found(trip) == set()
        listed.append(
            {**events["look"], "event_id": f"l{n}", "depends_on": [f"l{n - 1}" if n else "look"]}
        )
    assert found(trip) == {"loops"}


def test_a_schema_is_never_fetched(trip):
    trip["tools"][0]["input_schema"] = {"$ref": "http://127.0.0.1:9/schema.json"}
    with pytest.raises(covey.UsageError, match=r'tool "quote".*Unresolvable'):
        found(trip)


def members():
    attempts = []

    @covey.tool
    async def search(word: str) -> str:
        await asyncio.sleep(1)
        return word

    @covey.tool(side_effecting=True, key=["charge"])
    async def pay(charge: str) -> str:
        attempts.append(charge)
        if len(attempts) == 1:
            raise covey.NotDone("busy")
        return "paid"

    @covey.agent(tools=[search])
    async def finder(ctx, message):
        await ctx.gather(ctx.call(search, word="a"), ctx.call(search, word="b"))
        await asyncio.gather(ctx.call(search, word="c"), ctx.call(search, word="c"))
        await ctx.gather(*(ctx.update_state("n", lambda n: n + 1, 0) for _ in range(3)))
        return "yes"

    @covey.agent(tools=[pay])
    async def payer(ctx, message):
        await ctx.call(pay, charge="c1")
        await ctx.call(pay, charge="c1")
        if len(attempts) == 2:
            attempts.append("crashed")
            raise ValueError("lost my place")
        return "yes"

    @covey.agent
    async def slow(ctx, message):
        await asyncio.sleep(1000)
        return "yes"

    @covey.agent
    async def quick(ctx, message):
        return "yes"

    return finder, payer, slow, quick


class Racing:
    async def run(self, ctx, message):
        return (await ctx.race(ctx.ask("slow", message), ctx.ask("finder", message)))[1]


def groups():
    finder, payer, slow, quick = members()
    retried = {"agent": "payer", "on_failure": "retry", "max_attempts": 3}
    inner = covey.Group("inner", covey.Pipeline(["finder", retried]), [finder, payer])
    both = [
        call("delegate", task="go", member=name) for name in ("finder", "quick", "finder", "nobody")
    ]
    lead = covey.Agent("lead", model=ScriptedModel([both, "done"]))
    front = covey.Agent("front", model=ScriptedModel([call("handoff", to="finder")]))
    watcher = covey.Member(finder, role="observer")
    setups = {
        "retries": (inner.pattern, [finder, payer]),
        "nested": (covey.Pipeline(["inner", "quick"], parallel_stages=True), [inner, quick]),
        "skip": (covey.Pipeline(["payer", "quick"], on_failure="skip"), [payer, quick]),
        "abort": (covey.Pipeline(["payer"]), [payer]),
        "timeout": (
            covey.Pipeline(["slow", "quick"], stage_timeout=5, on_failure="skip"),
            [slow, quick],
        ),
        "voting": (covey.Voting(2, voting_timeout=9), [finder, payer, slow, quick]),
        "round robin": (covey.RoundRobin(turns=14), [finder, quick]),
        "supervisor": (covey.Supervisor("lead"), [lead, finder, quick]),
        "handoff": (covey.Handoff("front"), [front, finder]),
        "dynamic": (covey.Dynamic("random"), [quick, watcher]),
        "race": (Racing(), [slow, finder]),
    }
    return {name: covey.Group("outer", *setup) for name, setup in setups.items()}


@pytest.mark.parametrize("name", groups())
def test_the_runs_of_every_pattern_pass(name, save):
    group = groups()[name]
    result = run(group.run("go", run_id="r"))
    assert result.status == ("failed" if name == "abort" else "completed"), result
    for suite in (suite_of(result, group), load(save(suite_of(result).to_dict()))):
        assert check(suite) == {"r": []}
    report = audit(suite_of(result, group, golden=True), sample=60)
    assert report.passed and report.false_alarms.rejected == []


def test_what_a_contracts_function_found_outlives_the_export(save):
    def too_quick(trace):
        return False

    contract = covey.Contract(required=["search"], checks=[too_quick])
    group = covey.Group("g", covey.Pipeline(["quick"]), [members()[3]], contract=contract)
    result = run(group.run("go", run_id="r"))
    for suite in (load(save(suite_of(result, group).to_dict())), suite_of(result)):
        names = [violation.message.partition(":")[0] for violation in check(suite)["r"]]
        assert names == ["required", "too_quick"]
    suite.contract = covey.Contract()
    assert check(suite) == {"r": []}


def test_a_run_that_began_in_a_program():
    @covey.tool
    async def look() -> str:
        raise ConnectionError

    model = ScriptedModel([call("look"), "Sorry, I could not look."])
    agent = covey.Agent("a", model=model, tools=[look])
    group = covey.Group("g", covey.Pipeline(["a"]), [agent], store=".covey/state.db")
    run(group.run("go", run_id="r"))
    done = covey_in_process("audit", "--run", "r", "-o", "out.json", "--baseline", "typo.json")
    assert "pass --group" in done.stderr and "Resume" not in done.stderr
    assert "no baseline typo.json" in done.stderr
    assert "Evaluator: the built-in checks" in done.stdout and Path("out.json").exists()
    assert covey_in_process("check", "--run", "r", "--config", "typo.toml").returncode == 2

    covey_in_process("runs", "export", "r", "--redact", "--out", "r.json")
    done = covey_in_process("check", "r.json")
    assert done.returncode == 0 and "false_success could not be checked" in done.stdout
    assert "need --run" in covey_in_process("check", "r.json", "--group", "a:b").stderr
    assert "is a folder" in covey_in_process("audit", "r.json", "--junit", ".covey").stderr


def test_a_run_that_waits_may_have_open_delegations():
    @covey.agent
    async def asker(ctx, message):
        return await ctx.ask_person("Sure?")

    result = run(covey.Group("g", covey.Pipeline(["asker"]), [asker]).run("go", run_id="r"))
    assert result.status == "waiting" and check(suite_of(result)) == {"r": []}


def test_the_demo_sets_the_two_evaluators_side_by_side(tmp_path):
    desk, lines = refund_desk(), []
    audit_run(run(desk.run(MESSAGE, deps=Ledger(tmp_path / "ledger.csv"))), desk, lines.append)
    [total] = [line for line in lines if line.startswith("all")]
    planted, weak, strong = map(int, total.split()[1:])
    assert weak == 4 and planted * 0.7 < strong < planted


GROUP = """
import covey
@covey.tool(side_effecting=True)
def pay(charge: str) -> str:
    return "paid"
@covey.agent(tools=[pay])
async def payer(ctx, message):
    return await ctx.call(pay, charge=message)
contract = covey.Contract(required=["pay"])
group = covey.Group("g", covey.Pipeline(["payer"]), [payer], contract=contract)
"""


def test_a_recorded_run_is_exported_checked_and_audited():
    Path("desk.py").write_text(GROUP)
    assert covey_command("run", "desk:group", "c1", "--run-id", "r").returncode == 0
    assert covey_command("runs", "export", "r", "-o", "r.json").returncode == 0
    exported = audit(load("r.json"))
    assert [m.killed_by for m in exported.mutations if m.operator == "tool.removed"] == [
        ("contract",)
    ]
    direct = json.loads(covey_command("audit", "--run", "r", "--json").stdout)
    assert direct["mutations"] == exported.to_dict()["mutations"]
    assert covey_command("check", "r.json", "--run", "r").stdout.endswith("pass: 2 of 2.\n")
    Path("rules.toml").write_text('[contract]\norder = [["assess", "pay"]]')
    done = covey_command("check", "r.json", "--contract", "rules.toml")
    assert done.returncode == 1 and "no successful assess before it" in done.stdout


def test_state_of_one_name_in_two_scopes_is_two_things():
    @covey.agent
    async def keeper(ctx, message):
        await ctx.set_state("k", 1)
        await ctx.set_state("k", 2, scope="conversation")

    group = covey.Group("g", covey.Pipeline(["keeper"]), [keeper])
    result = run(group.run("go", conversation="c"))
    assert not any(check(suite_of(result, group)).values())
