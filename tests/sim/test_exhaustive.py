"""Trying every set of faults, the completion floor, and several runs from the command."""

import contextlib
import json
import os
import shlex
from pathlib import Path

import pytest
import sim_groups
from sim_corpus import (
    BUGS,
    check,
    checker,
    confirm,
    email,
    led_by,
    member,
    pay,
    pay_if_approved,
    retried,
)
from support import covey_command

import covey
from covey import Failure, Group, Pipeline, UsageError
from covey.sim import replay, simulate

IS_LONG = "COVEY_SEEDS" in os.environ


def thirty_calls():
    """It pays twice only if the 7th and the 23rd look-up both fail, and no other."""

    async def clerk(ctx, order):
        await ctx.call(pay, order=order)
        failed = []
        for number in range(1, 30):
            try:
                await ctx.call(check, order=f"part {number}")
            except Failure:
                failed.append(number)
        if failed == [7, 23]:
            await ctx.call(pay, order=order)

    return Group("g", Pipeline(["clerk"]), [member(clerk)])


@pytest.mark.timeout(600)
def test_two_exact_faults_among_thirty_calls_are_missed_at_one_and_found_at_two():
    faults = None if IS_LONG else ["tool.error"]
    one = simulate(thirty_calls(), "o1", exhaustive=1, faults=faults)
    assert (one.passed, one.coverage.proved) == (True, True)
    assert f"no single fault among {one.coverage.places} places breaks it" in str(one)
    two = simulate(thirty_calls(), "o1", exhaustive=2, faults=faults)
    [failure] = two.failures
    assert (failure.check, [fault.occurrence for fault in failure.faults]) == (
        "double_effect",
        [7, 23],
    )
    assert (two.coverage.proved, "Proved" in str(two)) == (False, False)


def test_every_set_is_tried_once_with_the_places_that_a_fault_opens():
    seen = []

    async def clerk(ctx, order):
        failed = []
        for tool in (check, confirm):
            try:
                await ctx.call(tool, order=order)
            except Failure:
                failed.append(tool.name)
                with contextlib.suppress(Failure):
                    await ctx.call(email, text=f"{tool.name} failed")
        seen.append(failed)

    def coverage(most):
        return simulate(retried(clerk), "o1", exhaustive=most, faults=["tool.error"]).coverage

    # A look-up fails in 2 ways, and an effect in 4. So there are 4 single faults; and 2 * 2 pairs
    # of look-ups, and 2 * 4 for each look-up with its email.
    assert (coverage(1).places, coverage(1).tried) == (2, 4)
    assert (coverage(2).places, coverage(2).tried) == (3, 4 + 4 + 2 * 8)
    assert ["check", "confirm"] in seen
    assert str(coverage(2)).startswith("Proved for these stand-ins: no set of 2 faults among 3 pl")


def test_a_crash_is_tried_at_every_wait_of_a_turn():
    async def clerk(ctx, order):
        for _ in range(40):
            await ctx.call(check, order=order)

    assert simulate(retried(clerk), "x", exhaustive=1, faults=["member.crash"]).coverage.tried > 80


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_pruning_loses_no_outcome(monkeypatch):
    def outcomes():
        found = set()

        def note(trace):
            found.add(tuple((e.event_id, e.status, e.detail("resolved_by")) for e in trace.events))

        async def clerk(ctx, order):
            await ctx.call(check, order=order)
            await ctx.call(pay, order=order)

        contract = covey.Contract(checks=[note])
        group = Group(
            "g", Pipeline(["clerk"], on_failure="retry"), [member(clerk)], contract=contract
        )
        faults = None if IS_LONG else ["process", "store", "tool.error"]
        return found, simulate(group, "o1", exhaustive=2, faults=faults).coverage

    pruned, short = outcomes()
    monkeypatch.setattr("covey.sim._exhaustive._TRACELESS", ())
    whole, long = outcomes()
    assert (pruned, short.proved, long.pruned) == (whole, True, 0)
    assert short.tried + short.pruned == long.tried > short.tried


def test_a_group_that_breaks_with_no_fault_has_nothing_covered():
    group = BUGS["two_runs_read_and_then_write"][0](False).group
    report = simulate(group, ["o1", "o2"], together=True, exhaustive=2)
    assert (report.passed, report.coverage.covered, report.unfired_faults) == (False, 0, [])
    assert "a run with no faults has a finding" in str(report)


def test_a_spent_budget_proves_nothing_and_says_how_far_it_came():
    report = simulate(retried(checker.function), "o1", exhaustive=2, budget=100)
    assert (report.coverage.covered, report.coverage.tried, report.coverage.proved) == (
        1,
        100,
        False,
    )
    assert f"no single fault breaks it, but {report.coverage.left:,} sets of 2 faults" in str(
        report
    )


@pytest.mark.slow
def test_the_search_is_the_same_however_it_is_spread():
    from distributed import LocalCluster

    def report(**options):
        group = sim_groups.group("pipeline_retry")
        faults = ["tool.error", "model.500", "model.429"]
        return simulate(group, "x", exhaustive=2, budget=400, faults=faults, **options).to_dict()

    here = report()
    assert here["coverage"]["tried"] > 250
    assert report(jobs=2) == here
    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert report(scheduler=cluster.scheduler_address) == here


def test_a_group_that_gives_up_too_easily_fails(tmp_path):
    def desk(on_failure, fallback=None):
        spare = member(checker.function, "spare")
        pattern = Pipeline(["checker"], on_failure=on_failure, fallback=fallback)
        return Group("g", pattern, [checker, spare])

    report = simulate(desk("abort"), "o1", seeds=200, min_completed=0.65)
    [failure] = report.failures
    assert (failure.check, len(failure.faults)) == ("min_completed", 1)
    assert "tool.error" in report.fatal_faults["check"]
    assert {"member.crash", "message.drop"} <= set(report.fatal_faults["checker"])
    failure.save(file := tmp_path / "bug.json")
    assert not replay(desk("abort"), file).passed

    mended = simulate(desk("fallback", "spare"), "o1", seeds=200, min_completed=0.65)
    assert mended.passed
    assert mended.fatal_faults == {"check": ["tool.error (lasting)"], "checker": []}
    assert "  checker: none" in str(mended)


def test_a_run_that_the_person_stops_has_not_given_up():
    async def desk(ctx, order):
        await ctx.call(pay_if_approved, order=order)

    report = simulate(led_by(desk), "x", exhaustive=1, faults=["person"], min_completed=1)
    assert (report.passed, report.errors.keys()) == (True, {"DENIED", "CANCELLED"})


def test_a_late_answer_makes_a_quote_stale():
    async def desk(ctx, order):
        quoted = ctx.now()
        await ctx.ask_person("Is the quote fine?")
        await ctx.call(email, text="stale" if ctx.now() - quoted > 3600 else "fresh")

    def is_fresh(trace):
        return all(e.tool_call.input_parameters["text"] == "fresh" for e in trace.calls("email"))

    group = led_by(desk, contract=covey.Contract(checks=[is_fresh]))
    [failure] = simulate(group, "o1", exhaustive=1).failures
    assert [fault.name for fault in failure.faults] == ["person.late"]


def test_the_stores_and_the_persons_faults_would_notice_a_broken_runtime(monkeypatch):
    async def clerk(ctx, order):
        await ctx.ask_person("First?")
        await ctx.ask_person("Second?")
        await ctx.call(pay, order=order)

    def checks(fault):
        report = simulate(retried(clerk), "o1", exhaustive=1, faults=[fault])
        return {failure.check for failure in report.failures}

    assert checks("store") == checks("person") == set()
    with monkeypatch.context() as patch:
        patch.setattr(
            "covey._runtime.service.Answer._choose", lambda self, run, pending: pending[0]
        )
        assert checks("person.twice") == {"double_answer"}
    with monkeypatch.context() as patch:
        patch.setattr("covey._runtime.storage.lifecycle.require_unused", lambda *_: None)
        assert checks("store.prune") == {"double_effect"}
    monkeypatch.setattr("covey._runtime.storage.lifecycle.require_lease", lambda *_, **__: None)
    assert "double_effect" in checks("store.takeover")


def test_one_conversation_takes_its_runs_in_turn_and_two_do_not():
    group = BUGS["two_runs_read_and_then_write"][0](False).group

    def report(conversation):
        return simulate(
            group, ["o1", "o2"], together=True, conversation=conversation, seeds=1, faults=[]
        )

    assert (report("ann").passed, report(["ann", "bo"]).passed) == (True, False)


def test_a_run_that_depends_on_the_one_before_it_is_no_finding():
    async def desk(ctx, order):
        if order == "ship" and await ctx.get_state("order") != "placed":
            ctx.abort("there is no such order")
        await ctx.set_state("order", "placing")
        await ctx.ask("checker", order)
        await ctx.set_state("order", "placed")

    assert simulate(led_by(desk), ["place", "ship"], exhaustive=1).passed


def test_a_second_run_may_be_refused_as_a_duplicate():
    async def desk(ctx, order):
        if await ctx.update_state(order, lambda owner: owner or ctx.run_id) != ctx.run_id:
            ctx.abort("it is being handled")
        await ctx.call(pay, order=order)

    report = simulate(led_by(desk), ["o1", "o1"], together=True, seeds=100)
    assert (report.passed, report.completed > 50) == (True, True)
    assert "Even with no faults, run-2 fails" in report.notes[0]


@pytest.mark.parametrize(
    ("message", "options", "said"),
    [
        ("x", {"together": True}, "two or more messages"),
        ([], {}, "Give a message"),
        (["x", 3], {}, "must be text"),
        (["x", "y"], {"conversation": ["a"]}, "2 messages and 1 conversations"),
        ("x", {"exhaustive": 0}, "exhaustive must be"),
        ("x", {"budget": 5}, "Give exhaustive too"),
        ("x", {"min_completed": 50}, "is a share"),
        ("x", {"exhaustive": 1, "faults": ["model"]}, "test nothing"),
    ],
)
def test_a_mistake_is_refused(message, options, said):
    with pytest.raises(UsageError, match=said):
        simulate(retried(checker.function), message, **options)


def test_the_command_takes_several_messages_and_replays_them(tmp_path):
    (tmp_path / "shop.py").write_text(
        "from sim_corpus import BUGS\ngroup = BUGS['two_runs_both_find_it_unpaid'][0](False).group"
    )
    place = {"cwd": tmp_path, "env": {"PYTHONPATH": str(Path(sim_groups.__file__).parent)}}
    flags = "--together", "--exhaustive", 1, "--min-completed", 0.1, "--json"
    ran = covey_command("sim", "shop:group", "o1", "o1", *flags, **place)
    report = json.loads(ran.stdout)
    [failure] = [each for each in report["failures"] if each["check"] == "stale_check"]
    assert (ran.returncode, report["coverage"]["proved"]) == (1, False)
    again = covey_command(*shlex.split(failure["replay_command"])[1:], **place)
    assert (again.returncode, "run-2: g called pay_once" in again.stdout) == (1, True)
