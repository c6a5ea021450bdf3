import asyncio

import pytest
from support import fails, hangs, run, says, scripted

import covey
from covey import Dynamic, Group, Handoff, Member, Pipeline, RoundRobin, Supervisor, Voting
from covey.testing import VirtualClock, call


def answer(pattern, members, message="go", **options):
    return run(Group("g", pattern, members, **options).run(message))


def speakers(result):
    return [response.agent for response in result.responses]


def delegate(task, member=None):
    return call("delegate", task=task, **({"member": member} if member else {}))


class TestPipeline:
    def test_each_stage_gets_the_last_output_and_can_see_the_original(self):
        @covey.agent
        async def last(ctx, message):
            return f"{message} from {ctx.message}"

        assert answer(Pipeline(["a", "last"]), [says("a"), last]).output == "a(go) from go"

    def test_a_model_sees_the_original_and_the_last_output(self):
        heard = []
        answer(Pipeline(["a", "b"]), [says("a", "draft"), scripted("b", "ok", heard=heard)], "Q1")
        [message] = heard[0].messages
        assert "Q1" in message.text
        assert "[a] draft" in message.text

    def test_parallel_stages_start_at_once_on_the_original(self):
        clock = VirtualClock()
        members = [says("a", after=10), says("b", after=10)]
        result = clock.run(Group("g", Pipeline(["a", "b"], parallel_stages=True), members).run("x"))
        assert (result.output, clock.elapsed) == ("a: a(x)\n\nb: b(x)", 10)

    def test_abort_is_the_default(self):
        result = answer(Pipeline(["a", "b"]), [fails("a"), says("b")])
        assert (result.status, speakers(result)) == ("failed", [])
        with pytest.raises(covey.Failure, match="a broke"):
            _ = result.output

    def test_skip_passes_the_last_good_output_on(self):
        pattern = Pipeline(["a", "b", "c"], on_failure="skip")
        assert answer(pattern, [says("a"), fails("b"), says("c")]).output == "c(a(go))"

    def test_skipping_every_stage_is_a_failure(self):
        assert answer(Pipeline(["a"], on_failure="skip"), [fails("a")]).status == "failed"

    def test_retry_is_bounded(self):
        result = answer(Pipeline(["a"], on_failure="retry", max_attempts=4), [fails("a")])
        assert (result.status, len(result.failures)) == ("failed", 4)

    def test_fallback_takes_over_after_a_stage_timeout(self):
        clock = VirtualClock()
        pattern = Pipeline(["a"], stage_timeout=7, on_failure="fallback", fallback="b")
        result = clock.run(Group("g", pattern, [hangs("a"), says("b")]).run("x"))
        assert (result.output, result.failures[0].code, clock.elapsed) == ("b(x)", "TIMEOUT", 7)

    def test_one_of_three_parallel_members_raises_and_the_others_are_kept(self):
        pattern = Pipeline(["a", "b", "c"], parallel_stages=True)
        result = answer(pattern, [says("a", after=5), fails("b"), says("c", after=9)])
        assert (result.status, speakers(result)) == ("failed", ["a", "c"])


class TestRoundRobin:
    def test_the_rotation_carries_on_in_a_new_group_on_the_same_store(self, tmp_path):
        def next_speakers():
            members = [says("a"), says("b"), says("c")]
            return speakers(answer(RoundRobin(2), members, store=tmp_path / "s.db"))

        assert [next_speakers() for _ in range(3)] == [["a", "b"], ["c", "a"], ["b", "c"]]

    def test_it_starts_at_current_index(self):
        assert speakers(answer(RoundRobin(current_index=1), [says("a"), says("b")])) == ["b"]

    def test_skip_unavailable(self):
        members = [Member(says("a"), active=False), says("b")]
        assert speakers(answer(RoundRobin(2), members)) == ["b", "b"]
        assert answer(RoundRobin(skip_unavailable=False), members).error.code == "UNAVAILABLE"

    def test_runs_at_once_take_different_turns(self):
        group = Group("g", RoundRobin(), [says(name, after=1) for name in "abc"])

        async def three():
            return await asyncio.gather(*(group.run("x") for _ in range(3)))

        assert sorted(speakers(result)[0] for result in run(three())) == ["a", "b", "c"]


class TestSupervisor:
    def test_it_delegates_in_parallel_and_synthesises(self):
        heard, clock = [], VirtualClock()
        lead = scripted("lead", [delegate("x", "a"), delegate("y", "b")], "both", heard=heard)
        members = [lead, says("a", after=10), says("b", after=10)]
        result = clock.run(Group("g", Supervisor("lead"), members).run("go"))
        assert (result.output, clock.elapsed) == ("both", 10)
        assert [message.text for message in heard[1].messages[-2:]] == ["a(x)", "b(y)"]

    def test_capability_picks_by_the_task(self):
        members = [
            scripted("lead", delegate("Refund it"), "ok"),
            says("a", capabilities=["shipping"]),
            says("b", capabilities=["refunds"]),
        ]
        assert speakers(answer(Supervisor("lead"), members)) == ["b", "lead"]

    @pytest.mark.parametrize("strategy", ["round_robin", "least_busy"])
    def test_strategies_spread_the_work(self, strategy):
        lead = scripted("lead", [delegate(f"task {n}") for n in range(4)], "ok")
        members = [lead, says("a", after=1), says("b", after=1)]
        result = answer(Supervisor("lead", delegation_strategy=strategy), members)
        assert sorted(speakers(result)) == ["a", "a", "b", "b", "lead"]

    def test_random_uses_everyone(self):
        lead = scripted("lead", *(delegate(f"task {n}") for n in range(24)), "ok")
        pattern = Supervisor("lead", delegation_strategy="random")
        assert set(speakers(answer(pattern, [lead, says("a"), says("b")]))) == {"a", "b", "lead"}

    @pytest.mark.parametrize(
        ("fallback", "status", "turns", "seconds"),
        [
            ("handle_self", "completed", 1, 10),
            ("queue", "completed", 2, 20),
            ("fail", "failed", 0, 0),
        ],
    )
    def test_the_cap_and_its_fallbacks(self, fallback, status, turns, seconds):
        clock = VirtualClock()
        lead = scripted("lead", [delegate("x", "a"), delegate("y", "a")], "ok")
        pattern = Supervisor("lead", max_delegations_per_agent=1, fallback_behavior=fallback)
        result = clock.run(Group("g", pattern, [lead, says("a", after=10)]).run("go"))
        assert (result.status, speakers(result).count("a")) == (status, turns)
        assert clock.elapsed == seconds

    def test_a_leader_that_repeats_one_delegation_is_stopped_soon(self):
        result = answer(Supervisor("lead"), [scripted("lead", delegate("x", "a")), says("a")])
        assert (result.error.code, speakers(result)) == ("LOOP", ["a"] * 3)

    def test_an_invented_member_is_told_and_retried(self):
        heard = []
        lead = scripted(
            "lead", delegate("x", "biling"), delegate("x", "billing"), "ok", heard=heard
        )
        result = answer(Supervisor("lead"), [lead, says("billing")])
        assert 'Did you mean "billing"?' in heard[1].messages[-1].text
        assert speakers(result) == ["billing", "lead"]

    def test_a_leader_hears_of_a_worker_that_hangs_and_needs_no_slot_meanwhile(self):
        heard = []
        lead = scripted("lead", delegate("x", "a"), "sorry", heard=heard)
        limits = covey.Limits(turn_timeout=5, max_concurrency=1)
        assert answer(Supervisor("lead"), [lead, hangs("a")], limits=limits).output == "sorry"
        assert "timed out after 5 s" in heard[1].messages[-1].text


class TestVoting:
    def voters(self, *votes):
        return [says(f"v{n}", vote, after=n + 1) for n, vote in enumerate(votes)]

    def test_votes_are_counted_however_they_are_spelt(self):
        members = [*self.voters("No", "YES."), scripted("m", call("vote", option="yes"))]
        assert answer(Voting(3, options=["yes", "no"]), members).output == "yes"

    def test_a_mention_of_an_option_is_no_vote(self):
        result = answer(Voting(1, options=["approve", "reject"]), self.voters("I do not approve"))
        assert result.error.code == "NO_QUORUM"

    def test_no_quorum_in_time_is_a_failure(self):
        clock = VirtualClock()
        group = Group("g", Voting(2, voting_timeout=30), [says("a", "yes"), hangs("b")])
        assert (clock.run(group.run("?")).error.code, clock.elapsed) == ("NO_QUORUM", 30)

    def test_tie_breakers(self):
        def winner(**rules):
            return answer(Voting(2, **rules), self.voters("x", "y")[::-1])

        assert winner().error.code == "TIE"
        assert winner(tie_breaker="first_vote").output == "x"
        assert winner(tie_breaker="specific_agent", tie_breaker_agent="v1").output == "y"
        assert {winner(tie_breaker="random").output for _ in range(40)} == {"x", "y"}

    def test_expertise_weighs(self):
        members = [says("a", "x"), says("b", "y", capabilities=["tax"])]
        assert answer(Voting(2, weight_by_expertise=True), members, "A tax matter").output == "y"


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
    def test_addressing(self, message, expected):
        assert speakers(answer(Dynamic(), self.members, message)) == expected

    def test_preferred_domain(self):
        members = [says("a"), Member(says("b"), role="specialist", domain="law")]
        pattern = Dynamic(selector_config={"preferred_domain": "law"})
        assert speakers(answer(pattern, members)) == ["b"]

    def test_load_balancing_takes_the_least_recently_used(self):
        group = Group("g", Dynamic("load_balancing"), self.members)
        order = [speakers(run(group.run("x")))[0] for _ in range(4)]
        assert order == ["Ann", "allison", "bo", "Ann"]

    def test_random_reaches_everyone(self):
        group = Group("g", Dynamic("random"), self.members)
        assert len({speakers(run(group.run("x")))[0] for _ in range(60)}) == 3

    def test_a_supervisor_chooses(self):
        boss = Member(scripted("boss", call("choose", members=["bo"])), role="supervisor")
        assert answer(Dynamic("supervisor"), [*self.members, boss]).output == "bo(go)"

    def test_nobody_is_not_the_first_member(self):
        members = [*self.members, Member(scripted("boss", "nobody"), role="supervisor")]
        assert answer(Dynamic("supervisor"), members).error.code == "NO_MEMBER"
        assert answer(Dynamic("supervisor", fallback="bo"), members).output == "bo(go)"


class TestHandoff:
    def test_the_new_agent_stays_in_charge_of_that_conversation_alone(self):
        members = [scripted("triage", call("handoff", to="billing")), says("billing")]
        group = Group("g", Handoff("triage"), members)
        assert speakers(run(group.run("1", conversation="x"))) == ["triage", "billing"]
        assert speakers(run(group.run("2", conversation="x"))) == ["billing"]
        assert speakers(run(group.run("3", conversation="y"))) == ["triage", "billing"]

    def test_a_loop_stops_soon_and_is_named(self):
        members = [scripted("a", call("handoff", to="b")), scripted("b", call("handoff", to="a"))]
        result = answer(Handoff("a"), members)
        assert result.error.code == "LOOP"
        assert "a -> b -> a" in result.error.message
        assert len(result.responses) < 10


class TestMembers:
    def test_an_observer_sees_and_never_answers(self):
        seen = []

        @covey.agent
        async def watcher(ctx, message):
            seen.extend(each.text for each in ctx.history)
            return "unwanted"

        result = answer(Dynamic(), [says("a"), Member(watcher, role="observer")], "@all hi")
        assert (speakers(result), seen) == (["a"], ["@all hi", "a(@all hi)"])

    def test_a_group_is_a_member_and_an_agent_is_in_two(self):
        shared = says("a")
        inner = Group("inner", Pipeline(["a", "b"]), [shared, says("b")])
        assert answer(Pipeline(["inner", "a"]), [inner, shared]).output == "a(b(a(go)))"

    def test_a_misspelt_member_is_refused_at_once(self):
        with pytest.raises(covey.UsageError, match='Did you mean "billing"'):
            Group("support", Pipeline(["biling"]), [says("billing")])
