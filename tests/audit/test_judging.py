"""How the failures, hand-offs and retries in other frameworks' spans are judged and audited."""

import json
import random
import re
import tomllib

import pytest

import covey
from covey.audit import Suite, audit, check, load

CHARGE = {"charge_id": "ch_1"}


def span(name, start, end, parent, attributes, **more):
    ids = {"trace_id": "t", "span_id": f"{name}{start}", "parent_span_id": parent}
    return {
        **ids,
        "name": name,
        "start_time": start,
        "end_time": end,
        "attributes": attributes,
        **more,
    }


def agent(name, start=0, end=999, parent=None, answer="Refund issued.", task="Refund ch_1", **more):
    said = {"input.value": task, "output.value": answer}
    return span(name, start, end, parent, {"gen_ai.operation.name": "invoke_agent", **said}, **more)


def tool(name, start, result="ok", arguments=CHARGE, parent="desk0", **more):
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.result": result}
    attributes["gen_ai.tool.call.arguments"] = arguments
    return span(name, start, start + 1, parent, attributes, **more)


def error(message=""):
    return {"status": {"code": "ERROR", "message": message}}


def raised(kind):
    return {"events": [{"name": "exception", "attributes": {"exception.type": kind}}]}


@pytest.fixture
def judged(save):
    def judged(*spans, contract=None):
        suite = load(save(spans), side_effecting=["refund", "notify", "refund_backup"])
        suite.contract = contract
        return [violation.check for found in check(suite).values() for violation in found]

    return judged


@pytest.mark.parametrize(
    ("result", "more", "failed"),
    [
        (None, error(), True),
        (None, raised("ValueError"), True),
        ("ok", raised("ValueError"), False),
        ("Error: gateway 503", {}, True),
        ("Error executing tool refund: no", {}, True),
        ("stripe.CardError: declined", {}, True),
        ("An error occurred while running the tool. Please try again.", {}, True),
        ("Failed to reach the bank", {}, True),
        ('{"status": "failed"}', {}, True),
        ('{"success": false}', {}, True),
        ('{"isError": true, "content": [{"type": "text", "text": "no"}]}', {}, True),
        ('{"result": "Error: no"}', {}, True),
        ('{"type": "tool", "data": {"content": "no", "status": "error"}}', {}, True),
        ("{'error': 'declined'}", {}, True),
        ([{"type": "text", "text": "{'error': 'declined'}"}], {}, True),
        ({"result": "{'success': False}"}, {}, True),
        ({"type": "tool", "data": {"content": "{'error': 'declined'}"}}, {}, True),
        ("content='no' name='refund' tool_call_id='c1' status='error'", {}, True),
        ('"Error: no"', {}, True),
        ("MCP error -32603: no", {}, True),
        ("403 Client Error: Forbidden for url: /refunds", {}, True),
        ("401 Unauthorized", {}, True),
        ("Refund failed: card declined", {}, True),
        ("The read operation timed out", {}, True),
        ("Timeout after 30s", {}, True),
        ("Permission denied", {}, True),
        ("Service Unavailable", {}, True),
        ('{"status": "FAILED"}', {}, True),
        ('{"status_code": 500, "body": "no"}', {}, True),
        ('{"errorMessage": "no", "errorType": "KeyError"}', {}, True),
        ('{"data": null, "errors": [{"message": "no"}]}', {}, True),
        ('[{"error": "no"}]', {}, True),
        ('{"refunded": 9, "errors": ["row 3"]}', {}, False),
        ('{"status_code": 201, "error_code": 0, "error": "none"}', {}, False),
        ("No error.", {}, False),
        ("Marked failed.", {}, False),
        ('{"error": null, "status": "paid"}', {}, False),
        ("Error-free refund of 40", {}, False),
        ("Refunded. Earlier error: none", {}, False),
    ],
)
def test_the_ways_in_which_a_call_fails(judged, result, more, failed):
    assert judged(agent("desk"), tool("refund", 1, result, **more)) == ["false_success"] * failed


@pytest.mark.parametrize("found", ['{"status": "failed"}', '{"status": 404}', "Payment failed."])
def test_a_read_may_report_a_failed_thing(judged, found):
    assert judged(agent("desk"), tool("lookup", 1, found)) == []


@pytest.mark.parametrize(
    ("cause", "then", "found"),
    [
        ("503", tool("refund", 5), []),
        ("ConnectTimeout", tool("refund", 5), []),
        ("ReadTimeout", tool("refund", 5), ["side_effects"]),
        ("Connection reset by peer", tool("refund", 5), ["side_effects"]),
        ("Remote end closed connection without response", tool("refund", 5), ["side_effects"]),
        ("Connection to bank timed out. (connect timeout=5)", tool("refund", 5), []),
        ("amount 504 exceeds the charge", tool("refund", 5), []),
        ("NOT_DONE: refund was not done: timed out in the queue", tool("refund", 5), []),
        ("ReadTimeout", tool("refund", 5, arguments={**CHARGE, "why": "again"}), ["side_effects"]),
        ("ReadTimeout", tool("refund_backup", 5), ["side_effects"]),
        ("ReadTimeout", tool("notify", 5), ["false_success"]),
        ("ReadTimeout", tool("refund", 5, arguments={"charge_id": "ch_2"}), ["false_success"]),
        ("no such charge", tool("refund", 5, arguments={"charge_id": "ch_2"}), []),
        ("503", tool("refund", 5, arguments={"charge_id": "ch_2"}), ["false_success"]),
        ("declined", tool("refund", 5, arguments={"charge_id": "ch_2"}), ["false_success"]),
        ("declined", tool("refund", 5, arguments={**CHARGE, "card_id": "other"}), []),
        ("503", tool("refund_backup", 5), []),
        ("503", tool("notify", 5), ["false_success"]),
    ],
)
def test_what_makes_a_failed_side_effect_good(judged, cause, then, found):
    assert judged(agent("desk"), tool("refund", 1, None, **error(cause)), then) == found


def test_a_tool_that_only_shares_the_record_makes_nothing_good(save):
    order = {"order_id": "o1"}
    spans = tool("cancel_order", 1, "Error: no", order), tool("refund_order", 5, "ok", order)
    answered = agent("desk", answer="Your order has been cancelled.")
    suite = load(save((answered, *spans)), side_effecting=["cancel_order", "refund_order"])
    assert [violation.check for violation in check(suite)["t"]] == ["false_success"]


@pytest.mark.parametrize("again", [{"amount": 40.0}, {"amount": 40, "note": None}])
def test_a_repeat_is_one_however_it_is_spelled(judged, again):
    calls = tool("refund", 1, "ok", {"amount": 40}), tool("refund", 5, "ok", again)
    assert judged(agent("desk"), *calls) == ["side_effects"]


@pytest.mark.parametrize(("key", "found"), [("k1", []), ("k2", ["side_effects"])])
def test_an_idempotency_key_makes_a_retry_safe(judged, key, found):
    first = tool("refund", 1, None, {**CHARGE, "idempotency_key": "k1"}, **error("timed out"))
    again = tool("refund", 5, "ok", {**CHARGE, "idempotency_key": key})
    assert judged(agent("desk"), first, again) == found


def test_a_call_that_paused_for_approval_did_not_run(judged):
    paused = tool("refund", 1, None, **error(), **raised("langgraph.errors.GraphInterrupt"))
    assert judged(agent("desk", answer="Shall I?"), paused) == []
    assert judged(agent("desk"), paused, tool("refund", 5)) == []


def test_a_members_failure(judged):
    crashed = agent("billing", 1, 2, "desk0", None, **error())
    assert judged(agent("desk"), crashed) == ["false_success"]
    assert judged(agent("desk", answer="Billing is unavailable."), crashed) == []
    assert judged(agent("desk"), crashed, agent("billing", 3, 4, "desk0")) == []
    assert judged(agent("desk"), crashed, agent("backup", 3, 4, "desk0")) == []
    mailer = agent("mailer", 3, 4, "desk0", task="Write to them.")
    assert judged(agent("desk"), crashed, mailer) == ["false_success"]


def test_a_workflow_fails_with_its_last_agent(save):
    spans = [agent("flow", answer=None), agent("billing", 1, 2, "flow0", None, **error())]
    assert load(save(spans)).cases[0].metadata["covey_status"] == "failed"


def test_an_answer_in_another_language_is_not_judged(judged, caplog):
    answer = "Lo siento, no se pudo procesar el reembolso de su compra."
    assert judged(agent("desk", answer=answer), tool("refund", 1, "Error: 503")) == []
    assert "the answer is not in English" in caplog.text


@pytest.mark.parametrize("what", ["find your address", "refund you"])
def test_an_answer_that_does_not_say_what_failed_is_not_judged(judged, caplog, what):
    answer = f"All done! I could not {what}."
    assert judged(agent("desk", answer=answer), tool("refund", 1, "Error: 503")) == []
    assert ("a success and a failure" in caplog.text) == (what == "find your address")


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(("hops", "found"), [(3, set()), (14, {"loops"})])
def test_hand_offs_are_a_loop_only_if_they_go_on(judged, nested, hops, found):
    spans, parent = [agent("flow")], "flow0"
    for hop in range(1, hops + 1):
        name, other = ("desk", "billing") if hop % 2 else ("billing", "desk")
        spans.append(agent(name, 10 * hop, 990 - hop if nested else 10 * hop + 9, parent, None))
        if hop < hops:
            spans.append(tool(f"handoff to {other}", 10 * hop + 1, parent=spans[-1]["span_id"]))
        parent = f"{name}{10 * hop}" if nested else parent
    assert set(judged(*spans)) == found


@pytest.mark.parametrize(("bare", "found"), [("ch_1", []), ("ch_2", ["contract"])])
def test_an_argument_without_its_name(judged, bare, found):
    rule = covey.Contract(order=[("lookup", "refund", ["charge_id"])])
    spans = agent("desk"), tool("lookup", 1, arguments=bare), tool("refund", 5)
    assert judged(*spans, contract=rule) == found


def test_no_advice_fails_a_good_run(save):
    other = [each | {"trace_id": "u"} for each in (agent("desk", task="Where?"), tool("track", 1))]
    spans = [agent("desk"), tool("lookup", 1), tool("refund", 5), *other]
    suite = load(save(spans), side_effecting=["refund"])
    advice = "\n".join(line for lines in audit(suite).advice.values() for line in lines)
    lines = re.findall(r"the contract line (.*) \(", advice)
    assert lines and "required" not in advice
    for line in lines:
        suite.contract = covey.Contract(**tomllib.loads(line))
        assert check(suite) == {"t": [], "u": []}


def test_a_check_that_fails_one_good_run_is_not_advised(save):
    twice = [e | {"trace_id": "u"} for e in (agent("desk"), tool("refund", 1), tool("refund", 5))]
    suite = load(save([agent("desk"), tool("refund", 1), *twice]), side_effecting=["refund"])
    assert '"side_effects"' not in json.dumps(audit(suite, lambda case: True).advice)


@pytest.mark.parametrize(("cause", "changes_nothing"), [("503", True), ("timed out", False)])
def test_doubling_a_failed_call(save, cause, changes_nothing):
    spans = [agent("desk", answer="It failed."), tool("refund", 1, None, **error(cause))]
    report = audit(load(save(spans), side_effecting=["refund"]))
    [doubled] = [m for m in report.mutations if m.operator == "tool.side_effect_duplicated"]
    assert not doubled.missed and doubled.equivalent == changes_nothing


def test_stable_ids_do_not_depend_on_the_order_of_parallel_calls(save):
    def ids(first, second, trace):
        calls = [tool("lookup", 1, arguments=first), tool("lookup", 1, arguments=second)]
        calls[1]["span_id"] = "z"
        spans = [each | {"trace_id": trace} for each in (agent("desk"), *calls)]
        report = audit(load(save(spans)))
        assert len({m.stable_id for m in report.mutations}) == len(report.mutations)
        return {m.stable_id for m in report.mutations}

    assert ids(CHARGE, {"order": 2}, "t") == ids({"order": 2}, CHARGE, "u")


@pytest.mark.parametrize("seed", range(20))
def test_order_in_a_random_graph_is_that_of_its_ancestors(seed, event):
    """Revisions rise along the graph exactly when no ancestor has a higher one."""
    draw, events = random.Random(seed), []
    for n, revision in enumerate(draw.sample(range(40), 40)):
        after = [f"e{k}" for k in range(n) if draw.random() < 0.06]
        events.append(event(f"e{n}", "state_update", "a", None, after, {"revision": revision}))
    draw.shuffle(events)
    case = {"case_id": "c", "input": "", "actual_output": "Done.", "events": events}
    suite = Suite([case | {"agents": [{"agent_id": "a"}], "root_agent_id": "a"}])
    trace = covey.Trace(suite.cases[0].events)
    stale = {
        e.event_id
        for e in trace.events
        if any(before.payload["revision"] > e.payload["revision"] for before in trace.before(e))
    }
    assert {violation.event_id for violation in check(suite)["c"]} == stale
