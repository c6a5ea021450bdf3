import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Own, run, says, scripted

import covey
from covey import Dynamic, Group, Handoff, Limits, Pipeline, Supervisor
from covey._runtime import service_of
from covey.testing import ModelError, ScriptedModel, call


def texts(messages):
    return [message.text for message in messages]


def troubled(heard, paid):
    """An agent whose run goes as its fact "fate" says. Each answer names its run."""

    @covey.tool(side_effecting=True, key=["run"])
    async def pay(run: str) -> None:
        paid.append(run)

    @covey.tool(side_effecting=True, approval=True)
    async def close() -> None:
        pass

    hung = set()

    async def reply(request):
        run_id, fate = request.instructions.split()
        heard.append((run_id, request))
        if fate == "plain":
            return f"answer {run_id}"
        if request.index == 0:
            return call("pay", run=run_id)
        if fate == "fails":
            return ModelError(status=401, kind="bad_key")
        if fate == "hangs" and run_id not in hung:
            hung.add(run_id)
            await asyncio.sleep(100)
        return call("close") if (fate, request.index) == ("waits", 1) else f"answer {run_id}"

    return covey.Agent(
        "a",
        model=ScriptedModel(reply),
        tools=[pay, close],
        instructions=lambda ctx: f"{ctx.run_id} {ctx.facts['fate']}",
    )


def killing(group, writes):
    """As after a kill, the next drive gets only this many more writes into the store."""
    storage, leases = service_of(group)._storage, []
    commit = storage.commit

    def until_killed(lease, *arguments, **options):
        leases.append(lease)
        if lease == leases[0] and len(leases) > writes:
            raise covey.types.StoreError("killed")
        return commit(lease, *arguments, **options)

    storage.commit = until_killed


KILLS = [f"killed after {writes}" for writes in range(9)]
SENDS = st.tuples(
    st.sampled_from(["no", "now", "I know", "no", "answer r0"]),
    st.sampled_from(["plain", "waits", "fails", "stopped", "cancelled", *KILLS]),
)
ACTS = st.tuples(st.sampled_from(["approve", "deny", "cancel", "resume"]), st.integers(0, 5))


@settings(max_examples=200)
@given(steps=st.lists(SENDS | ACTS, min_size=2, max_size=10), guarded=st.booleans())
def test_no_message_is_dropped_doubled_or_reordered(steps, guarded):
    heard, paid, sent, expected = [], [], [], []
    checks = [lambda ctx, text: None] * guarded
    group = Group(
        "g",
        Pipeline(["a"]),
        [troubled(heard, paid)],
        limits=Limits(max_messages=200),
        input_guardrails=checks,
        output_guardrails=checks,
    )

    async def send(text, fate):
        run_id, stops = f"r{len(sent)}", fate in ("stopped", "cancelled")
        sent.append(text)
        expected.append(text)
        facts = {"fate": "hangs" if stops else fate.split()[0]}
        if fate in KILLS:  # a message that no guardrail has passed yet is in no history
            killing(group, int(fate.split()[-1]) + 2 * guarded)
        task = asyncio.ensure_future(group.run(text, run_id=run_id, conversation="c", facts=facts))
        await asyncio.sleep(1)
        if fate == "cancelled":
            await group.cancel(run_id)
        elif fate == "stopped":
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError, covey.types.StoreError):
            await task

    async def story():
        for first, second in [*steps, ("last", "plain")]:
            run_id = f"r{len(sent) if isinstance(second, str) else second}"
            if isinstance(second, str):
                await send(first, second)
            with contextlib.suppress(covey.UsageError):
                if isinstance(second, int):
                    await getattr(group, first)(run_id)
                last = (await group.result(run_id)).trace.events[-1:]
                if last and last[0].event_id == "end" and last[0].status == "ok":
                    expected.extend({(last[0].payload["output"],)} - set(expected))
        return await group.history("c")

    history = run(story())
    told = [m.text if m.role == "user" else (m.text,) for m in history if not m.failed]
    assert told == expected
    shown = heard[-1][1].messages
    lines = [line for m in shown if m.role == "user" for line in m.text.split("\n\n")]
    assert [line for line in lines if not line.startswith("[g] ")] == sent
    answers = [line for m in shown if m.role == "assistant" for line in m.text.split("\n\n")]
    assert [(a,) for a in answers if a.startswith("answer")] == [
        each for each in expected[:-1] if isinstance(each, tuple)
    ]
    assert len(paid) == len(set(paid))
    for run_id in paid:
        assert f"pay(run='{run_id}')" in " ".join(texts(shown)) or (f"answer {run_id}",) in told


def test_each_way_to_stop_is_noted_with_what_was_done(on):
    heard = []
    group = on.group(Pipeline(["a"]), [troubled(heard, [])])

    async def story():
        for run_id, fate in [("r1", "waits"), ("r2", "waits"), ("r3", "fails")]:
            await group.run(run_id, run_id=run_id, conversation="c", facts={"fate": fate})
        await group.cancel("r1")
        while len(await group.history("c")) < 7:
            await asyncio.sleep(0.05)
        await group.approve("r2")
        return await group.history("c"), await group.history("c", latest=1)

    history, latest = on.run(group, story())
    assert [m.error_code or m.text for m in history] == [
        *("r1", "WAITING", "r2", "WAITING", "r3", "MODEL_ERROR", "CANCELLED", "answer r2")
    ]
    assert "pay(run='r1')" in history[6].text and "pay(run='r3')" in history[5].text
    assert "close() needs approval" in heard[2][1].messages[0].text
    assert latest == history[-1:]


def test_an_answer_that_has_a_reply_inside_it_is_kept():
    async def pattern(ctx, message):
        await ctx.ask("a", message)
        return "I know now"

    group = Group("g", Own(pattern), [says("a", "no")])
    run(group.run("hi", conversation="c"))
    assert texts(run(group.history("c"))) == ["hi", "I know now"]


def test_joined_answers_are_shown_to_members_once_and_to_the_customer_as_told():
    heard = []
    group = Group("g", Dynamic(), [scripted("a", "one", heard=heard), scripted("b", "two")])
    told = [run(group.run("@all hi", conversation="c")).output for _ in range(2)]
    assert texts(heard[1].messages) == ["@all hi", "one", "[b] two\n\n@all hi"]
    assert texts(run(group.history("c")))[1::2] == told


def test_the_calls_of_a_member_that_the_run_went_on_without_are_noted():
    members = [troubled([], []), says("b")]
    group = Group("g", Pipeline(["a", "b"], on_failure="skip"), members)
    run(group.run("hi", run_id="r", conversation="c", facts={"fate": "fails"}))
    assert "pay(run='r')" in run(group.history("c"))[1].text


def test_a_message_that_a_model_refuses_does_not_block_the_next():
    def reply(request):
        return ModelError(kind="refused") if "forbidden" in repr(request.messages) else "ok"

    group = Group("g", Pipeline(["a"]), [covey.Agent("a", model=ScriptedModel(reply))])
    said = ["hi", "forbidden", "sorry", "again"]
    ended = [run(group.run(text, conversation="c")).status for text in said]
    assert ended == ["completed", "failed", "completed", "completed"]


@pytest.mark.parametrize(
    ("pattern", "tool"),
    [(Supervisor("lead"), "handoff"), (Handoff("lead"), "handoff_outside")],
)
def test_a_group_that_is_a_member_hands_off_again(on, pattern, tool):
    heard = []

    def model(name, to, tool, topic):
        def reply(request):
            heard.append(request)
            is_new = "Passing" not in request.messages[-1].text
            leaves = is_new and request.messages[-1].text.endswith(topic)
            return call(tool, to=to) if leaves else f"{name} here"

        return covey.Agent(name, model=ScriptedModel(reply))

    team = Group("team", pattern, [model("lead", "triage", tool, "password"), says("x")])
    group = on.group(Handoff("triage"), [model("triage", "team", "handoff", "refund"), team])

    async def story():
        said = ["refund", "more", "password", "thanks"]
        return [(await group.run(text, conversation="c")).output for text in said]

    assert on.run(group, story()) == ["lead here", "lead here", "triage here", "triage here"]
    assert repr(texts(heard[2].messages)).count("lead here") == 1


def test_a_refusal_to_resume_says_what_has_changed(tmp_path):
    @covey.tool(approval=True)
    def close() -> None:
        pass

    def make(*others, instructions="", **options):
        agent = scripted("a", call("close"), tools=[close], instructions=instructions)
        return Group("g", Pipeline(["a"]), [agent, *others], store=tmp_path / "s.db", **options)

    run(make().run("hi", run_id="r"))
    with pytest.raises(covey.UsageError) as refusal:
        run(make(says("b"), instructions="Be brief.", limits=Limits(retries=1)).approve("r"))
    assert (
        '"b" was added; the members or their roles of the group; the limits of the group; '
        'the instructions, model or code of "a". To'
    ) in str(refusal.value)
