import asyncio
import itertools
import json
import random

import pytest
from model_server import ModelServer
from support import run

import covey
from covey import Group, Limits, Pipeline, events
from covey.testing import ModelError, ScriptedModel, call


@covey.tool
async def page(size: int) -> str:
    return ("lorem " * size)[:size]


def size_of(request):
    return sum(len(message.text) for message in request.messages) // 4


def reader(heard, window=None, **options):
    """It reads a page of the size that a message ends with. Its window is not announced."""

    def reply(request):
        if window and size_of(request) > window:
            return ModelError(status=400, kind="too_long")
        heard.append(request)
        last = request.messages[-1]
        size = last.text.split()[-1]
        return call("page", size=int(size)) if last.role == "user" and size.isdigit() else "Read."

    return covey.Agent("a", model=ScriptedModel(reply), tools=[page], **options)


def chat(group, said):
    async def story():
        return [await group.run(text, conversation="c") for text in said]

    return story()


def test_every_message_is_answered_under_a_window_that_is_not_announced():
    def reply(body):
        if len(json.dumps(body["messages"])) > 4 * 8000:
            return {"status": 400, "code": "context_length_exceeded"}
        last = body["messages"][-1]
        if last["role"] == "tool":
            return {"text": "Read."}
        return {"calls": [("page", json.dumps({"size": int(last["content"].split()[-1])}))]}

    sizes = random.Random(0).choices([100, 10_000, 1_000_000], k=40)
    with ModelServer(reply) as server:
        model = covey.Model("openai:m", base_url=f"{server.url}/v1")
        group = Group("g", Pipeline(["a"]), [covey.Agent("a", model=model, tools=[page])])
        results = asyncio.run(chat(group, [f"Read {size}" for size in sizes]))
    assert ([r.output for r in results], server.refusals) == (["Read."] * 40, [])
    sent = [body["messages"] for body in server.requests]
    assert sum(b[: len(a)] == a for a, b in itertools.pairwise(sent)) >= 0.8 * len(sent)


def test_the_window_is_learned_once(on):
    heard, limits = [], Limits(max_messages=1000)
    group = on.group(Pipeline(["a"]), [reader(heard, window=4000)], limits=limits)
    on.run(group, chat(group, ["Read 40000"] * 4))
    assert [request.index for request in heard[2:]] == [0, 1] * 3


def test_a_long_result_is_shortened_for_the_model_and_whole_in_the_record():
    heard = []
    result = run(Group("g", Pipeline(["a"]), [reader(heard)]).run("Read 1000000"))
    shown = heard[-1].messages[-1].text
    assert (len(shown) < 41_000, "too long to show in full" in shown) == (True, True)
    assert [len(e.tool_call.output) for e in result.trace.events if e.tool_call] == [1_000_000]


def test_tool_results_are_shortened_before_turns_are_dropped():
    heard = []
    group = Group("g", Pipeline(["a"]), [reader(heard)], limits=Limits(max_context_tokens=2000))
    run(chat(group, [f"Message {n}: 900" for n in range(9)]))
    assert max(map(size_of, heard)) <= 2000
    assert heard[-1].messages[0].text == "Message 0: 900"
    assert 1 <= sum(message.role == "tool" for message in heard[-1].messages) < 9


def test_a_known_window_is_kept_to_without_a_refusal():
    heard = []
    agent = reader(heard)
    agent.model.context_window = 3000
    run(chat(Group("g", Pipeline(["a"]), [agent]), ["word " * 500] * 12))
    assert 1500 < max(map(size_of, heard)) <= 2400
    assert covey.Model("openai:gpt-4o").context_window == 128_000
    assert covey.Model("openai:gpt-4o", base_url="http://127.0.0.1:1/v1").context_window is None


@pytest.mark.parametrize("huge", ["x" * 3_000_000, "語" * 200_000], ids=["latin", "han"])
def test_a_message_larger_than_the_window_is_answered_and_blocks_nothing(huge):
    heard = []
    group = Group("g", Pipeline(["a"]), [reader(heard, window=4000)])
    assert [r.output for r in run(chat(group, ["hi", huge, "thanks"]))] == ["Read."] * 3
    assert "too long to show in full" in heard[1].messages[-1].text
    assert run(group.history("c"))[2].text == huge


def test_a_turn_with_many_large_results_stays_within_the_window():
    def reply(request):
        if size_of(request) > 3000:
            return ModelError(status=400, kind="too_long")
        done = sum(call.name == "page" for call in calls)
        calls.extend(batch := [call("page", size=20_000)] * 12)
        return batch if done < 100 else "Read."

    calls = []
    agent = covey.Agent("a", model=ScriptedModel(reply), tools=[page])
    assert run(Group("g", Pipeline(["a"]), [agent]).run("go")).output == "Read."


@pytest.mark.parametrize("refusal", [{"kind": "too_long"}, {}])
@pytest.mark.parametrize("trouble", [{"status": 503}, {"status": 401, "kind": "bad_key"}])
def test_a_fallback_that_is_down_does_not_let_one_message_block_the_next(refusal, trouble):
    def reply(request):
        is_bad = any(message.text.count("bad") > 500 for message in request.messages)
        return ModelError(status=400, **refusal) if is_bad else "ok"

    down = ScriptedModel(lambda _: ModelError(**trouble), name="down")
    agent = covey.Agent("a", model=ScriptedModel(reply), fallback_models=[down])
    results = run(chat(Group("g", Pipeline(["a"]), [agent]), ["hi", "bad " * 2000, "hi"]))
    assert (results[1].status == "completed", results[2].output) == (bool(refusal), "ok")


def test_a_request_that_cannot_be_smaller_fails_and_can_be_tried_again():
    replies = [ModelError(status=400, kind="too_long"), "ok"]
    agent = covey.Agent("a", model=ScriptedModel(lambda _: replies.pop(0)))
    group = Group("g", Pipeline(["a"]), [agent])
    assert run(group.run("hi", run_id="r")).error.code == "CONTEXT_OVERFLOW"
    assert run(group.resume("r")).output == "ok"


def summarizer(asked):
    def reply(request):
        asked.append(request)
        words = request.messages[0].text.split()
        return "SUMMARY " + " ".join(word for word in words if word.startswith("fact"))

    return ScriptedModel(reply, name="cheap")


def test_every_turn_is_in_the_window_or_in_the_summary(on):
    heard, asked = [], []
    group = on.group(Pipeline(["a"]), [reader(heard, summarize=summarizer(asked), max_messages=6)])
    facts = [f"fact{n}" for n in range(10)]

    async def story():
        return [event for text in facts async for event in group.stream(text, conversation="c")]

    seen = on.run(group, story())
    words = " ".join(message.text for message in heard[-1].messages).split()
    assert [word for word in words if word.startswith("fact")] == facts
    assert 2 <= len(asked) <= 3
    assert not any("SUMMARY" in e.text for e in seen if isinstance(e, events.TextChunk))


def test_a_resumed_run_repeats_neither_a_summary_nor_a_refused_request():
    @covey.tool(side_effecting=True, approval=True)
    async def close() -> None:
        pass

    def reply(request):
        heard.append(request)
        if size_of(request) > 2000:
            return ModelError(status=400, kind="too_long")
        return call("close") if request.messages[-1].text.endswith("close") else "ok"

    heard, asked = [], []
    agent = covey.Agent("a", model=ScriptedModel(reply), tools=[close], summarize=summarizer(asked))
    group = Group("g", Pipeline(["a"]), [agent])
    said = [f"fact{n} {'word ' * 500}" for n in range(3)]
    waiting = run(chat(group, [*said, said[0] + "close"]))[-1]
    run(chat(group, said))
    before = len(heard), len(asked)
    assert run(group.approve(waiting.run_id)).output == "ok"
    assert (len(heard) - 1, len(asked)) == before
    assert "SUMMARY fact0" in heard[-1].messages[0].text


def test_a_summary_that_fails_blocks_nothing():
    heard, broken = [], ScriptedModel(lambda _: ModelError(status=400))
    group = Group("g", Pipeline(["a"]), [reader(heard, summarize=broken, max_messages=4)])
    assert {result.output for result in run(chat(group, "abcde"))} == {"Read."}
    assert "could not be summarized" in heard[-1].messages[0].text


def test_a_history_function_decides_and_no_result_loses_its_call():
    heard = []
    group = Group("g", Pipeline(["a"]), [reader(heard, history=lambda ctx, all: all[-3:])])
    run(chat(group, ["Read 5", "hello"]))
    assert [message.text for message in heard[-1].messages[1:]] == ["Read.", "hello"]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_any_slice_of_the_history_suits_a_strict_server(count):
    asks = {"calls": [("page", {"size": 5})]}
    with ModelServer(asks, {"text": "Read."}, asks, {"text": "Read."}) as server:
        model = covey.Model("openai:m", base_url=server.url)
        agent = covey.Agent("a", model=model, tools=[page], history=lambda ctx, all: all[-count:])
        results = asyncio.run(chat(Group("g", Pipeline(["a"]), [agent]), "ab"))
    assert (server.refusals, [result.output for result in results]) == ([], ["Read."] * 2)
