import asyncio
import dataclasses
import re

import pytest
from support import Own, run, says, scripted

import covey
from covey import Group, Pipeline, Supervisor, events
from covey.testing import call

CARD = "4242 4242 4242 4242"


def mask(ctx, text):
    return re.sub(r"(\d{4} ){3}\d{4}", "[card]", text)


async def no_promises(ctx, text):
    return "A colleague will answer." if "SECRET" in text else None


def texts(messages):
    return [message.text for message in messages]


def decisions(result):
    return [e.payload["decision"] for e in result.trace.events if e.detail("guardrail")]


def streamed(group, message, **options):
    async def collect():
        return [event async for event in group.stream(message, **options)]

    return collect()


def test_what_an_input_guardrail_removes_reaches_no_model_tool_history_or_record(on):
    heard, read = [], []

    @covey.tool(side_effecting=True, approval=True)
    async def close(ctx: covey.Context) -> None:
        read.append([ctx.message, *texts(ctx.messages)])

    members = [
        scripted("lead", call("delegate", member="a", task="Close it"), "ok", heard=heard),
        scripted("a", call("close"), "closed", tools=[close], heard=heard),
    ]
    checks = [lambda ctx, text: text.strip(), mask]
    group = on.group(Supervisor("lead"), members, input_guardrails=checks)
    message = f" My card is {CARD}"

    async def story():
        assert (await group.run(message, run_id="r", conversation="c")).status == "waiting"
        await group.approve("r")
        again = await group.run(message, run_id="r", conversation="c")
        await group.run("thanks", conversation="c")
        return again, await group.history("c")

    result, history = on.run(group, story())
    assert (decisions(result), history[0].text) == (["changed", "changed"], "My card is [card]")
    assert read[0][0] == "My card is [card]"
    assert "4242" not in repr([heard, read, history, result.trace.events])


def test_the_store_keeps_only_the_checked_message(tmp_path):
    group = Group("g", Pipeline(["a"]), [says("a")], input_guardrails=[mask], store=tmp_path / "s")
    run(group.run(CARD, run_id="r", conversation="c"))
    with pytest.raises(covey.UsageError, match=r"another message: '\[card\]'"):
        run(group.run("other", run_id="r", conversation="c"))


def test_a_blocked_message_leaves_nothing_even_if_the_abort_is_caught(on):
    async def screen(ctx, text):
        if (await ctx.ask("judge", text)).text == "bad" and "attack" in text:
            with pytest.raises(covey.Failure):
                ctx.abort("that is off topic", code="OFF_TOPIC")

    heard = []
    members = [scripted("a", "ok", heard=heard), says("judge", "bad")]
    group = on.group(Pipeline(["a"]), members, input_guardrails=[screen])

    async def story():
        blocked = await group.run("attack", conversation="c")
        await group.run("hello", conversation="c")
        return blocked, await group.history("c")

    blocked, history = on.run(group, story())
    assert (blocked.error.code, decisions(blocked)) == ("OFF_TOPIC", ["blocked"])
    assert (texts(history), texts(heard[0].messages)) == (["hello", "ok"], ["hello"])


@pytest.mark.parametrize("side", ["input_guardrails", "output_guardrails"])
@pytest.mark.parametrize("broken", [lambda ctx, text: int(text), lambda ctx, text: False])
def test_a_broken_guardrail_passes_nothing(side, broken):
    group = Group("g", Pipeline(["a"]), [says("a")], **{side: [broken]})
    error = run(group.run("SECRET")).error
    assert (error.code, "SECRET" in str(error)) == ("GUARDRAIL_ERROR", False)


def test_no_unchecked_text_is_streamed_returned_or_remembered(on):
    heard = []
    delegating = ["SECRET plan", call("delegate", member="a", task="Find it")]
    members = [scripted("lead", delegating, "SECRET draft", heard=heard), says("a", "found")]
    group = on.group(Supervisor("lead"), members, output_guardrails=[no_promises])

    async def story():
        seen = await streamed(group, "hi", conversation="c")
        await group.run("and?", conversation="c")
        return seen, await group.history("c")

    seen, history = on.run(group, story())
    result = seen[-1].result
    assert not re.search("SECRET|found|Find", repr([seen[:-1], result.to_dict()]))
    assert [e.text for e in seen if isinstance(e, events.TextChunk)] == [result.output]
    assert texts(history[:2]) == ["hi", "A colleague will answer."]
    assert "SECRET" not in repr(heard[2].messages)
    assert heard[2].messages[-2].role == "assistant"


def test_a_guardrail_decides_once_however_often_the_run_is_resumed():
    checked = []

    async def ask_first(ctx, text):
        return await ctx.ask_person(f"Send this? {text}")

    def count(ctx, text):
        checked.append(text)

    options = {"input_guardrails": [count], "output_guardrails": [ask_first]}
    group = Group("g", Pipeline(["a"]), [says("a", "draft")], **options)
    assert run(group.run("hi", run_id="r")).pending[0].text == "Send this? draft"
    assert (run(group.resolve("r", answer="better")).output, checked) == ("better", ["hi"])


@dataclasses.dataclass
class Receipt:
    card: str


def test_a_typed_answer_keeps_its_type_or_fails():
    agent = scripted("a", {"card": CARD}, output=Receipt)
    masked = Group("g", Pipeline(["a"]), [agent], output_guardrails=[mask])
    assert run(masked.run("hi")).output == Receipt("[card]")
    spoilt = Group("g", Pipeline(["a"]), [agent], output_guardrails=[lambda ctx, text: "No."])
    assert run(spoilt.run("hi")).error.code == "BAD_OUTPUT"


def test_a_group_that_is_a_member_has_its_own_guardrails():
    options = {"input_guardrails": [mask], "output_guardrails": [no_promises]}
    heard = []
    inner = Group("inner", Pipeline(["a"]), [scripted("a", "SECRET", heard=heard)], **options)
    seen = run(streamed(Group("g", Pipeline(["inner"]), [inner]), CARD))
    assert (texts(heard[0].messages), "SECRET" in repr(seen)) == (["[card]"], False)
    assert seen[-1].result.output == "A colleague will answer."


def test_a_private_ask_sees_and_leaves_nothing(on):
    async def reviewed(ctx, message):
        draft = await ctx.ask("writer", message)
        verdict = await ctx.ask("reviewer", draft, private=True)
        return draft if message == "first" else f"Held back. {len(verdict.text)}"

    reviews, drafts = [], []
    members = [
        scripted("writer", "a draft", heard=drafts),
        scripted("reviewer", "VERDICT", heard=reviews),
    ]
    group = on.group(Own(reviewed), members)

    async def story():
        seen = [await streamed(group, text, conversation="c") for text in ("first", "2", "3")]
        return seen, await group.history("c")

    seen, history = on.run(group, story())
    assert [texts(request.messages) for request in reviews] == [["a draft"]] * 3
    assert not re.search("VERDICT|reviewer", repr([seen, seen[0][-1].result.responses, drafts]))
    assert texts(history[:4]) == ["first", "a draft", "2", "Held back. 7"]
    assert repr(drafts[2].messages).count("a draft") == 1


def test_a_guardrail_that_hangs_passes_nothing():
    async def stuck(ctx, text):
        await asyncio.Event().wait()

    result = run(Group("g", Pipeline(["a"]), [says("a")], output_guardrails=[stuck]).run("hi"))
    assert (result.error.code, decisions(result)) == ("TIMEOUT", ["blocked"])


def test_guardrails_hold_under_faults():
    async def screen(ctx, text):
        if (await ctx.ask("judge", text)).text == "bad":
            ctx.abort("off topic", code="OFF_TOPIC")

    def is_masked(trace):
        return "4242" not in repr([e for e in trace.events if not e.detail("private")])

    members = [scripted("a", "SECRET"), scripted("judge", "fine")]
    options = {"input_guardrails": [screen, mask], "output_guardrails": [no_promises]}
    rules = covey.Contract(checks=[is_masked])
    group = Group("g", Pipeline(["a"]), members, contract=rules, **options)
    assert covey.sim.simulate(group, [CARD, CARD], seeds=100).failures == []
