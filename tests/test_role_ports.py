import json
import math
import random
import shutil
from pathlib import Path

import pytest
from support import covey_command, run

import covey
from covey._runtime import service_of
from covey.testing import ModelError, ScriptedModel, call

EXAMPLE = Path(__file__).parent.parent / "examples" / "reviewer"


def desk(**changes):
    declared = {
        "states": {"working": "worker", "checking": "checker"},
        "roles": {
            "worker": {"actions": {"submit": "checking"}},
            "checker": {"actions": {"complete": "done", "redo": "working", "give_up": "dropped"}},
        },
        "end": ["done"],
        "fail": ["dropped"],
        "answer": "worker",
    }
    return covey.RolePorts(changes.pop("start", "working"), **declared | changes)


def scripted(name, *replies, heard=None, **options):
    def reply(request):
        if heard is not None:
            heard.append(request)
        return replies[min(request.index, len(replies) - 1)]

    return covey.Agent(name, model=ScriptedModel(reply, name=name), **options)


def result_of(pattern, *members):
    return run(covey.Group("desk", pattern, members).run("Write it"))


def path_of(result):
    return [step.action for step in covey.RolePorts.fit([result]).explain(result).steps]


def test_a_worker_cannot_complete_and_is_told():
    heard = []
    worker = scripted("worker", call("complete"), call("submit", text="draft"), heard=heard)
    result = result_of(desk(), worker, scripted("checker", call("complete", text="fine")))
    assert result.output == "draft"
    assert path_of(result) == ["submit", "complete"]
    assert [tool.name for tool in heard[0].tools] == ["submit"]
    assert '"complete" is not among its tools' in heard[1].messages[-1].text


def test_a_members_own_tool_cannot_stand_in_for_another_roles_action():
    @covey.tool(ends_turn=True)
    def complete() -> str:
        return "done"

    heard = []
    worker = scripted("worker", call("complete"), tools=[complete], heard=heard)
    result = result_of(desk(), worker, scripted("checker", call("complete")))
    assert result.error.code == "BAD_REPLY"
    assert len(heard) == covey.Limits().retries + 1
    assert "no action of the worker" in heard[-1].messages[-1].text


def test_one_member_without_a_speciality_fills_every_role():
    result = result_of(desk(), scripted("anyone", call("submit", text="a"), call("complete")))
    assert [response.agent for response in result.responses] == ["anyone", "anyone"]


def test_a_port_is_bound_to_the_next_able_member_when_one_fails():
    broken = scripted("ann", ModelError(status=400), capabilities=["worker"])
    spare = scripted("bob", call("submit", text="by bob"), capabilities=["Worker"])
    result = result_of(desk(), broken, spare, scripted("checker", call("complete")))
    assert result.output == "by bob"
    assert [failure.agent for failure in result.failures] == ["ann"]


def test_a_fail_state_and_a_loop_both_end_the_run_with_the_reason():
    worker = scripted("worker", call("submit"))
    dropped = result_of(desk(), worker, scripted("checker", call("give_up", text="hopeless")))
    assert (dropped.error.code, dropped.error.message) == (
        "STOPPED",
        "it ended in dropped: hopeless",
    )
    looping = result_of(desk(max_steps=6), worker, scripted("checker", call("redo")))
    assert (looping.error.code, len(looping.responses)) == ("MAX_STEPS", 6)


def counting():
    def add(state: covey.RolePorts.State, amount: int) -> str:
        """Add to the total."""
        if amount < 1:
            state.refuse("it must be positive")
        state.data.append(amount)
        return "done" if sum(state.data) >= 5 else "counting"

    return covey.RolePorts(
        "counting",
        states={"counting": lambda state: "odd" if len(state.data) % 2 else "even"},
        roles={"even": {"actions": [add]}, "odd": {"actions": [add]}},
        end=["done"],
        setup=list,
        observe=lambda state: f"So far: {state.data}",
        answer=lambda state: state.data,
    )


def test_functions_hold_the_state_and_may_refuse():
    heard = []
    even = scripted("even", call("add", amount=0), call("add", amount=2), heard=heard)
    result = result_of(counting(), even, scripted("odd", call("add", amount=1)))
    assert result.output == [2, 1, 2]
    assert heard[0].tools[0].schema["required"] == ["amount"]
    assert heard[1].messages[-1].text.endswith("So far: []\n\nadd was refused: it must be positive")
    stubborn = result_of(counting(), scripted("anyone", call("add", amount=0)))
    assert "refused 4 times in a row" in stubborn.error.message


def test_a_resumed_run_rebuilds_its_state_without_asking_again():
    heard, down = [], True
    odd = ScriptedModel(lambda _: ModelError(status=400) if down else call("add", amount=4))
    even = scripted("even", call("add", amount=2), heard=heard)
    group = covey.Group("sum", counting(), [even, covey.Agent("odd", model=odd)])
    assert run(group.run("Count", run_id="r")).status == "failed"
    down = False
    result = run(group.resume("r"))
    assert (result.output, len(heard), path_of(result)) == ([2, 4], 1, ["add", "add"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": "workin"}, 'Did you mean "working"'),
        ({"states": {"working": "wroker", "checking": "checker"}}, 'no role "wroker"'),
        ({"states": {"working": {"worker": 0.5}, "checking": "checker"}}, "add up to 0.5"),
        ({"states": {"working": "worker"}}, 'action "submit": no state "checking"'),
        ({"end": "done"}, "must be a list"),
        ({"end": ["done", "working"]}, "declared twice"),
        ({"roles": {"worker": {"action": {}}}}, 'Did you mean "actions"'),
        ({"roles": {"worker": {"actions": {"go": {}}}}}, "leads nowhere"),
        ({"roles": ["worker"]}, "must be a table"),
        ({"observe": "tools:look"}, "must be a function"),
    ],
)
def test_a_mistake_in_the_declaration_is_named(changes, message):
    with pytest.raises(covey.UsageError, match=message):
        desk(**changes)


def test_a_role_that_nobody_can_fill_is_found_before_the_run():
    with pytest.raises(covey.UsageError, match='no member can fill the role "checker"'):
        covey.Group("desk", desk(), [scripted("worker")])


def test_the_tables_are_recovered_from_runs_sampled_from_known_ones():
    policy = {"senior": {"complete": 0.7, "redo": 0.3}, "junior": {"redo": 0.6, "give_up": 0.4}}
    verdicts = {"complete": "done", "redo": "working", "give_up": "dropped"}
    pattern = desk(
        states={"working": "worker", "checking": {"senior": 0.75, "junior": 0.25}},
        roles={
            "worker": {"actions": {"submit": {"to": {"checking": 0.8, "working": 0.2}}}},
            "senior": {"actions": verdicts},
            "junior": {"actions": verdicts},
        },
    )

    async def act(ctx, message):
        odds = policy.get(ctx.agent, {"submit": 1})
        [action] = random.Random(ctx.random()).choices(list(odds), list(odds.values()))
        return await ctx.call(action)

    group = covey.Group("desk", pattern, [covey.agent(act, name=role) for role in pattern.roles])
    service_of(group).executor.random.seed(1)

    async def sample():
        return [await group.run("go") for _ in range(800)]

    network = covey.RolePorts.fit(run(sample()))
    assert network.roles["checking"] == pytest.approx(pattern.states["checking"], abs=0.04)
    for role, odds in policy.items():
        assert network.actions[role, "checking"] == pytest.approx(odds, abs=0.06)
    onward = network.transitions["working", "submit"]
    assert onward == pytest.approx({"checking": 0.8, "working": 0.2}, abs=0.03)
    # A round is 1 / 0.8 + 1 = 2.25 steps, and is the last with chance 0.525 + 0.1.
    assert network.outlook()["working"] == pytest.approx((0.525 / 0.625, 2.25 / 0.625), rel=0.05)


def judged(*verdicts):
    return result_of(
        desk(), scripted("worker", call("submit")), scripted("checker", *map(call, verdicts))
    )


def test_likelihood_and_outlook_match_a_hand_calculation():
    runs = [judged("complete"), judged("complete"), judged("redo", "redo", "complete")]
    runs.append(judged("give_up"))
    network = covey.RolePorts.fit(runs)
    # The checker completes 3/6, redoes 2/6 and gives up 1/6. So finishing is 3/4, and the steps
    # left are c = 1 + w / 3 and w = 1 + c: c = 2 and w = 3.
    assert network.outlook() == {
        "working": pytest.approx((0.75, 3)),
        "checking": pytest.approx((0.75, 2)),
    }
    found = network.explain(runs[2])
    assert found.log_likelihood == pytest.approx(math.log(1 / 3 * 1 / 3 * 1 / 2))
    assert (found.least_likely.number, found.least_likely.action) == (2, "redo")
    unseen = covey.RolePorts.fit(runs[:3]).explain(runs[3])
    assert (unseen.log_likelihood, unseen.least_likely.action) == (-math.inf, "give_up")


def test_a_run_in_which_nobody_answered_counts_against_finishing():
    silent = scripted("checker", ModelError(status=400))
    broken = result_of(desk(), scripted("worker", call("submit")), silent)
    outlook = covey.RolePorts.fit([broken, judged("complete")]).outlook()
    assert outlook["working"] == pytest.approx((0.5, 2))


def test_the_reviewer_example_runs_and_is_explained(tmp_path):
    shutil.copy(EXAMPLE / "covey.toml", tmp_path)
    ran = covey_command("run", "notes", "Announce 2.0", "--run-id", "a", "--json", cwd=tmp_path)
    assert json.loads(ran.stdout)["output"].endswith("Back up your store first.")
    found = json.loads(covey_command("runs", "explain", "a", "--json", cwd=tmp_path).stdout)
    actions = [step["action"] for step in found["steps"]]
    assert actions == ["submit", "request_changes", "submit", "approve"]
    assert found["log_likelihood"] == pytest.approx(math.log(0.25))
    assert found["outlook"]["drafting"] == {"chance_of_finishing": 1, "expected_steps": 4}
    shown = covey_command("runs", "explain", "a", "--tables", cwd=tmp_path).stdout
    assert "Least likely: step 2, at 0.500" in shown


def test_calls_in_one_reply_run_in_order_and_a_bad_one_is_reported():
    heard = []
    batch = [call("add", amount=n) for n in (0, 1, "two", 2)] + [call("subtract")]
    anyone = scripted("anyone", batch, call("add", amount=3), heard=heard)
    pattern = covey.RolePorts(
        "counting",
        states={"counting": "even"},
        roles={"even": counting().roles["even"]},
        end=["done"],
        setup=list,
        answer=lambda state: state.data,
    )
    result = result_of(pattern, anyone)
    assert (result.output, len(heard)) == ([1, 2, 3], 2)
    assert list(heard[0].tools[0].schema["properties"]) == ["amount"]
    told = heard[1].messages[-1].text
    assert "add was refused: it must be positive" in told
    assert 'Your call to add was not run: the argument "amount" is wrong' in told
    assert "Your call to subtract was not run" in told
    assert result.responses[1].action.arguments == {"amount": 3}


def test_a_queued_call_does_not_pass_work_that_was_done_after_it():
    heard = []
    checker = scripted("checker", [call("redo"), call("complete")], call("give_up"), heard=heard)
    result = result_of(desk(), scripted("worker", call("submit")), checker)
    assert path_of(result) == ["submit", "redo", "submit", "give_up"]
    assert "complete was not run: it was the worker's turn" in heard[1].messages[-1].text


def test_queued_calls_outlive_a_resume():
    def add(state, amount: int) -> str:
        if amount == 2 and down:
            raise covey.Failure("down")
        state.data.append(amount)
        return "done" if amount == 3 else "counting"

    heard, down = [], True
    pattern = covey.RolePorts(
        "counting",
        states={"counting": "counter"},
        roles={"counter": {"actions": [add]}},
        end=["done"],
        setup=list,
        answer=lambda state: state.data,
    )
    counter = scripted("counter", [call("add", amount=n) for n in (1, 2, 3)], heard=heard)
    group = covey.Group("sum", pattern, [counter])
    assert run(group.run("Count", run_id="r")).status == "failed"
    down = False
    assert (run(group.resume("r")).output, len(heard)) == ([1, 2, 3], 1)


def test_a_role_may_take_prose_as_an_action():
    def submit_at_last(text, last):
        return ("submit", {"text": text}) if last else None

    heard = []
    roles = {**desk().roles, "worker": {**desk().roles["worker"], "on_prose": submit_at_last}}
    worker = scripted("worker", "My draft.", heard=heard)
    result = result_of(desk(roles=roles), worker, scripted("checker", call("complete")))
    assert (result.output, len(heard)) == ("My draft.", covey.Limits().retries + 1)
