"""The built-in patterns. A test that takes `on` runs on every back end."""

import asyncio

import pytest
from support import delegate, fails, hangs, run, says, scripted

import covey
from covey import Dynamic, Group, Handoff, Member, Pipeline, RoundRobin, Supervisor, Voting
from covey.testing import call


def speakers(result):
    return [response.agent for response in result.responses]


def until_all(on, group, pick, wanted):
    async def sample():
        seen = set()
        for _ in range(100):
            seen.add(pick(await group.run("x")))
            if seen >= wanted:
                break
        return seen == wanted

    return on.run(group, sample())


class TestPipeline:
    def test_each_stage_gets_the_last_output_and_can_see_the_original(self, on):
        @covey.agent
        async def last(ctx, message):
            return f"{message} from {ctx.message}"

        assert on.answer(Pipeline(["a", "last"]), [says("a"), last]).output == "a(go) from go"

    def test_a_model_sees_the_original_and_the_last_output(self, on):
        heard = []
        on.answer(
            Pipeline(["a", "b"]), [says("a", "draft"), scripted("b", "ok", heard=heard)], "Q1"
        )
        [message] = heard[0].messages
        assert "Q1" in message.text
        assert "[a] draft" in message.text

    def test_parallel_stages_start_at_once_on_the_original(self, on):
        members = [says("a", after=10 * on.second), says("b", after=10 * on.second)]
        result = on.answer(Pipeline(["a", "b"], parallel_stages=True), members, "x")
        assert result.output == "a: a(x)\n\nb: b(x)"
        assert on.took(10)

    def test_abort_is_the_default(self, on):
        result = on.answer(Pipeline(["a", "b"]), [fails("a"), says("b")])
        assert (result.status, speakers(result)) == ("failed", [])
        with pytest.raises(covey.Failure, match="a broke"):
            _ = result.output

    def test_skip_passes_the_last_good_output_on(self, on):
        pattern = Pipeline(["a", "b", "c"], on_failure="skip")
        assert on.answer(pattern, [says("a"), fails("b"), says("c")]).output == "c(a(go))"

    def test_skipping_every_stage_is_a_failure(self, on):
        assert on.answer(Pipeline(["a"], on_failure="skip"), [fails("a")]).status == "failed"

    def test_retry_is_bounded(self, on):
        result = on.answer(Pipeline(["a"], on_failure="retry", max_attempts=4), [fails("a")])
        assert (result.status, len(result.failures)) == ("failed", 4)

    def test_fallback_takes_over_after_a_stage_timeout(self, on):
        pattern = Pipeline(["a"], stage_timeout=7 * on.second, on_failure="fallback", fallback="b")
        result = on.answer(pattern, [hangs("a"), says("b")], "x")
        assert (result.output, result.failures[0].code, on.took(7)) == ("b(x)", "TIMEOUT", True)

    def test_one_of_three_parallel_members_raises_and_the_others_are_kept(self, on):
        pattern = Pipeline(["a", "b", "c"], parallel_stages=True)
        result = on.answer(
            pattern, [says("a", after=5 * on.second), fails("b"), says("c", after=9 * on.second)]
        )
        assert (result.status, speakers(result)) == ("failed", ["a", "c"])


class TestRoundRobin:
    def test_the_rotation_carries_on_in_a_new_group_on_the_same_store(self, on):
        def next_speakers():
            members = [says("a"), says("b"), says("c")]
            return speakers(on.answer(RoundRobin(2), members))

        assert [next_speakers() for _ in range(3)] == [["a", "b"], ["c", "a"], ["b", "c"]]

    def test_it_starts_at_current_index(self, on):
        assert speakers(on.answer(RoundRobin(current_index=1), [says("a"), says("b")])) == ["b"]

    def test_skip_unavailable(self, on):
        members = [Member(says("a"), active=False), says("b")]
        assert speakers(on.answer(RoundRobin(2), members)) == ["b", "b"]
        assert on.answer(RoundRobin(skip_unavailable=False), members).error.code == "UNAVAILABLE"

    def test_runs_at_once_take_different_turns(self, on):
        group = on.group(RoundRobin(), [says(name, after=1 * on.second) for name in "abc"])

        async def three():
            return await asyncio.gather(*(group.run("x") for _ in range(3)))

        assert sorted(speakers(result)[0] for result in on.run(group, three())) == ["a", "b", "c"]


class TestSupervisor:
    def test_it_delegates_in_parallel_and_synthesises(self, on):
        heard = []
        lead = scripted("lead", [delegate("x", "a"), delegate("y", "b")], "both", heard=heard)
        members = [lead, says("a", after=10 * on.second), says("b", after=10 * on.second)]
        result = on.answer(Supervisor("lead"), members, "go")
        assert (result.output, on.took(10)) == ("both", True)
        assert [message.text for message in heard[1].messages[-2:]] == ["a(x)", "b(y)"]

    def test_capability_picks_by_the_task(self, on):
        members = [
            scripted("lead", delegate("Refund it"), "ok"),
            says("a", capabilities=["shipping"]),
            says("b", capabilities=["refunds"]),
        ]
        assert speakers(on.answer(Supervisor("lead"), members)) == ["b", "lead"]

    @pytest.mark.parametrize("strategy", ["round_robin", "least_busy"])
    def test_strategies_spread_the_work(self, on, strategy):
        lead = scripted("lead", [delegate(f"task {n}") for n in range(4)], "ok")
        members = [lead, says("a", after=1 * on.second), says("b", after=1 * on.second)]
        result = on.answer(Supervisor("lead", delegation_strategy=strategy), members)
        assert sorted(speakers(result)) == ["a", "a", "b", "b", "lead"]

    def test_random_uses_everyone(self, on):
        lead = scripted("lead", *(delegate(f"task {n}") for n in range(20)), "ok")
        pattern = Supervisor("lead", delegation_strategy="random")
        assert set(speakers(on.answer(pattern, [lead, says("a"), says("b")]))) == {"a", "b", "lead"}

    @pytest.mark.parametrize(
        ("fallback", "status", "turns", "seconds"),
        [
            ("handle_self", "completed", 1, 10),
            ("queue", "completed", 2, 20),
            ("fail", "failed", 0, 0),
        ],
    )
    def test_the_cap_and_its_fallbacks(self, on, fallback, status, turns, seconds):
        lead = scripted("lead", [delegate("x", "a"), delegate("y", "a")], "ok")
        pattern = Supervisor("lead", max_delegations_per_agent=1, fallback_behavior=fallback)
        result = on.answer(pattern, [lead, says("a", after=10 * on.second)], "go")
        assert (result.status, speakers(result).count("a")) == (status, turns)
        assert on.took(seconds)

    def test_a_leader_that_repeats_one_delegation_is_stopped_soon(self, on):
        result = on.answer(Supervisor("lead"), [scripted("lead", delegate("x", "a")), says("a")])
        assert (result.error.code, speakers(result)) == ("LOOP", ["a"] * 3)

    def test_an_invented_member_is_told_and_retried(self, on):
        heard = []
        lead = scripted(
            "lead", delegate("x", "biling"), delegate("x", "billing"), "ok", heard=heard
        )
        result = on.answer(Supervisor("lead"), [lead, says("billing")])
        assert 'Did you mean "billing"?' in heard[1].messages[-1].text
        assert speakers(result) == ["billing", "lead"]

    def test_a_leader_hears_of_a_worker_that_hangs_and_needs_no_slot_meanwhile(self, on):
        @covey.agent
        async def lead(ctx, message):  # With no model call, no real work races the deadline.
            with pytest.raises(covey.Failure) as raised:
                await ctx.call("delegate", task="x", member="a")
            return str(raised.value)

        limits = covey.Limits(turn_timeout=5 * on.second, max_concurrency=1)
        result = on.answer(Supervisor("lead"), [lead, hangs("a")], limits=limits)
        assert "a: timed out" in result.output

    def test_a_leading_model_is_told_of_a_worker_that_hangs(self):
        heard = []
        lead = scripted("lead", delegate("x", "a"), "sorry", heard=heard)
        group = Group("g", Supervisor("lead"), [lead, hangs("a")])
        assert run(group.run("go")).output == "sorry"
        assert "a: timed out" in heard[1].messages[-1].text


class TestVoting:
    def voters(self, on, *votes):
        return [says(f"v{n}", vote, after=(3 * n + 1) * on.second) for n, vote in enumerate(votes)]

    def test_votes_are_counted_however_they_are_spelt(self, on):
        members = [*self.voters(on, "No", "YES."), scripted("m", call("vote", option="yes"))]
        assert on.answer(Voting(3, options=["yes", "no"]), members).output == "yes"

    def test_a_mention_of_an_option_is_no_vote(self, on):
        result = on.answer(
            Voting(1, options=["approve", "reject"]), self.voters(on, "I do not approve")
        )
        assert result.error.code == "NO_QUORUM"

    def test_no_quorum_in_time_is_a_failure(self, on):
        result = on.answer(Voting(2, voting_timeout=9 * on.second), [says("a", "yes"), hangs("b")])
        assert (result.error.code, on.took(9)) == ("NO_QUORUM", True)

    def test_tie_breakers(self, on):
        def winner(**rules):
            return on.answer(Voting(2, **rules), self.voters(on, "x", "y")[::-1])

        assert winner().error.code == "TIE"
        assert winner(tie_breaker="first_vote").output == "x"
        assert winner(tie_breaker="specific_agent", tie_breaker_agent="v1").output == "y"

    def test_a_random_tie_breaker_picks_either(self, on):
        group = on.group(Voting(2, tie_breaker="random"), [says("a", "x"), says("b", "y")])
        assert until_all(on, group, lambda result: result.output, {"x", "y"})

    def test_votes_are_weighted_by_expertise(self, on):
        members = [says("a", "x"), says("b", "y", capabilities=["tax"])]
        assert on.answer(Voting(2, weight_by_expertise=True), members, "A tax matter").output == "y"


class TestDynamic:
    members = (says("Ann", capabilities=["tax"]), says("allison", capabilities=["law"]), says("bo"))

    @pytest.mark.parametrize(
        ("message", "expected"),
        [
            ("@ALL hello", ["Ann", "allison", "bo"]),
            ("@allison hello", ["allison"]),
            ("what do you think, @ann?", ["Ann"]),
            ("BO: tax", ["bo"]),
            ("@bo and @Ann", ["bo", "Ann"]),
            ("write to me@bo.example about law", ["allison"]),
            ("my taxes", ["Ann"]),
        ],
    )
    def test_addressing(self, on, message, expected):
        assert speakers(on.answer(Dynamic(), self.members, message)) == expected

    def test_preferred_domain(self, on):
        members = [says("a"), Member(says("b"), role="specialist", domain="law")]
        pattern = Dynamic(selector_config={"preferred_domain": "law"})
        assert speakers(on.answer(pattern, members)) == ["b"]

    def test_load_balancing_takes_the_least_recently_used(self, on):
        group = on.group(Dynamic("load_balancing"), self.members)
        order = [speakers(on.run(group, group.run("x")))[0] for _ in range(4)]
        assert order == ["Ann", "allison", "bo", "Ann"]

    def test_random_reaches_everyone(self, on):
        group = on.group(Dynamic("random"), self.members)
        assert until_all(on, group, lambda result: speakers(result)[0], {"Ann", "allison", "bo"})

    def test_a_supervisor_chooses(self, on):
        boss = Member(scripted("boss", call("choose", members=["bo"])), role="supervisor")
        assert on.answer(Dynamic("supervisor"), [*self.members, boss]).output == "bo(go)"

    def test_choosing_nobody_fails_or_uses_the_fallback(self, on):
        members = [*self.members, Member(scripted("boss", "nobody"), role="supervisor")]
        assert on.answer(Dynamic("supervisor"), members).error.code == "NO_MEMBER"
        assert on.answer(Dynamic("supervisor", fallback="bo"), members).output == "bo(go)"


class TestHandoff:
    def test_the_new_agent_stays_in_charge_of_that_conversation_alone(self, on):
        members = [scripted("triage", call("handoff", to="billing")), says("billing")]
        group = on.group(Handoff("triage"), members)
        assert speakers(on.run(group, group.run("1", conversation="x"))) == ["triage", "billing"]
        assert speakers(on.run(group, group.run("2", conversation="x"))) == ["billing"]
        assert speakers(on.run(group, group.run("3", conversation="y"))) == ["triage", "billing"]

    def test_a_loop_stops_soon_and_is_named(self, on):
        members = [scripted("a", call("handoff", to="b")), scripted("b", call("handoff", to="a"))]
        result = on.answer(Handoff("a"), members)
        assert result.error.code == "LOOP"
        assert "a -> b -> a" in result.error.message
        assert len(result.responses) < 10


class TestMembers:
    def test_an_observer_sees_and_never_answers(self, on):
        seen = []

        @covey.agent
        async def watcher(ctx, message):
            seen[:] = [each.text for each in ctx.history]  # a replay runs this again
            return "unwanted"

        result = on.answer(Dynamic(), [says("a"), Member(watcher, role="observer")], "@all hi")
        assert (speakers(result), seen) == (["a"], ["@all hi", "a(@all hi)"])

    def test_a_group_is_a_member_and_an_agent_is_in_two(self, on):
        shared = says("a")
        inner = Group("inner", Pipeline(["a", "b"]), [shared, says("b")])
        assert on.answer(Pipeline(["inner", "a"]), [inner, shared]).output == "a(b(a(go)))"

    def test_a_misspelt_member_is_refused_at_once(self):
        with pytest.raises(covey.UsageError, match='Did you mean "billing"'):
            Group("support", Pipeline(["biling"]), [says("billing")])
