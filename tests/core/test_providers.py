"""The model layer over real HTTP."""

import asyncio
import dataclasses
import json
import os
from typing import Literal

import pytest
from model_server import ModelServer
from support import free_port

import covey
from covey import Agent, Group, Limits, Model, Pipeline, events

NAMES = [
    "openai:gpt-4o",
    "anthropic:claude-sonnet-5",
    "google:gemini-3-flash-preview",
    "ollama:qwen3",
]
every_provider = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(autouse=True)
def dummy_key(monkeypatch):
    monkeypatch.setenv("DUMMY_KEY", "dummy-secret")


@covey.tool
def add(a: int, b: int) -> int:
    return a + b


def model(server, name=NAMES[0], **options):
    return Model(name, base_url=server.url, api_key_env="DUMMY_KEY", **options)


def streamed(agent, **limits):
    group = Group("g", Pipeline([agent.name]), [agent], limits=Limits(**limits))

    async def collect():
        return [event async for event in group.stream("go")]

    seen = asyncio.run(collect())
    return seen, seen[-1].result


@every_provider
def test_text_reasoning_parallel_calls_and_usage(name):
    first = {
        "thinking": "let me add",
        "calls": [("add", {"a": 1, "b": 2}), ("add", {"a": 30, "b": 47})],
    }
    with ModelServer(first, {"text": "three and more"}) as server:
        priced = model(server, name, input_price=1, output_price=10)
        seen, result = streamed(Agent("a", model=priced, instructions="Be exact.", tools=[add]))
    assert result.output == "three and more"
    assert [e.text for e in seen if isinstance(e, events.TextChunk)] == [
        "three ",
        "and ",
        "more",
        "",
    ]
    assert "".join(e.text for e in seen if isinstance(e, events.ReasoningChunk)) == "let me add"
    assert sorted(event.tool_call.output for event in result.trace.calls()) == [3, 77]
    assert all(part in json.dumps(server.requests[1]) for part in ("77", "Be exact."))
    assert (result.usage["a"].tokens, result.usage["a"].cost) == (220, pytest.approx(400e-6))


def test_anthropic_gets_its_signed_reasoning_back():
    first = {"thinking": "hm", "calls": [("add", {"a": 1, "b": 2})]}
    with ModelServer(first, {"text": "3"}) as server:
        streamed(Agent("a", model=model(server, NAMES[1]), tools=[add]))
    assert server.requests[1]["messages"][1]["content"][0]["signature"] == "signed"


@dataclasses.dataclass
class Verdict:
    risk: Literal["low", "high"]


@every_provider
def test_structured_output_with_and_without_tools(name):
    with ModelServer({"calls": [("final_answer", {"risk": "low"})]}) as server:
        agent = Agent("a", model=model(server, name), tools=[add], output=Verdict)
        assert streamed(agent)[1].output == Verdict("low")
    with ModelServer({"text": '{"answer": [1, 2]}'}) as server:
        assert streamed(Agent("a", model=model(server, name), output=list[int]))[1].output == [1, 2]
    assert "answer" in json.dumps(server.requests[0])


@every_provider
def test_only_covey_retries_and_a_cut_stream_is_no_answer(name):
    cut = {"text": "half of a long answer", "cut": True}
    with ModelServer({"status": 500}, cut, {"text": "whole"}) as server:
        seen, result = streamed(Agent("a", model=model(server, name)))
    assert (result.output, len(server.requests)) == ("whole", 3)
    assert sum(isinstance(event, events.Error) for event in seen) == 2


@every_provider
def test_retry_after_is_read(name):
    with ModelServer({"status": 429, "headers": {"Retry-After": "900"}}) as server:
        error = streamed(Agent("a", model=model(server, name)))[1].error
    assert (error.code, len(server.requests)) == ("RATE_LIMITED", 1)
    assert "900 s" in error.message


@every_provider
def test_a_stalled_stream_times_out(name):
    with ModelServer({"text": "one two three four", "stall": True}) as server:
        _, result = streamed(
            Agent("a", model=model(server, name)), model_timeout=0.3, retries=0, turn_timeout=20
        )
    assert "model_timeout" in result.error.message


def test_a_strict_server_accepts_many_speakers_and_broken_calls():
    replies = [{"calls": [("add", '{"a": '), ("no such", {})]}, {"text": "fine"}]
    with ModelServer(*replies) as server:
        members = [Agent(name, model=model(server), tools=[add]) for name in "abc"]
        group = Group("g", covey.RoundRobin(4), members)
        for message in ("one", "two"):
            assert asyncio.run(group.run(message, conversation="x")).output == "fine"


def test_cost_counts_against_the_limit():
    with ModelServer({"calls": [("add", {"a": 1, "b": 2})]}) as server:
        priced = model(server, input_price=1000, output_price=1000)
        _, result = streamed(Agent("a", model=priced, tools=[add]), max_cost=0.25)
    assert (result.error.code, len(server.requests)) == ("MAX_COST", 3)


def test_a_wrong_key_is_not_retried_or_shown():
    with ModelServer({"status": 401, "text": "bad key dummy-secret"}) as server:
        error = streamed(Agent("a", model=model(server)))[1].error
    assert "Check the API key" in error.message
    assert ("dummy-secret" in error.message, len(server.requests)) == (False, 1)


@pytest.mark.parametrize("name", NAMES[:3])
def test_no_key_is_one_clear_message(name):
    with pytest.raises(covey.UsageError, match=r"needs an API key. Set [A-Z]+_API_KEY"):
        streamed(Agent("a", model=name))


@every_provider
def test_a_server_that_is_down_is_one_clear_message(name):
    down = Model(name, base_url=f"http://127.0.0.1:{free_port()}", api_key_env="DUMMY_KEY")
    assert "cannot connect to" in streamed(Agent("a", model=down), retries=0)[1].error.message


@pytest.mark.skipif(
    "COVEY_TEST_MODEL" not in os.environ, reason="needs a real model: see CONTRIBUTING.md"
)
def test_a_real_model_streams_and_follows_a_schema():
    real = Model(
        os.environ["COVEY_TEST_MODEL"], base_url=os.environ.get("COVEY_TEST_URL"), max_tokens=200
    )
    seen, result = streamed(Agent("a", model=real, instructions="Rate the risk.", output=Verdict))
    assert isinstance(result.output, Verdict)
    assert sum(isinstance(event, events.TextChunk) for event in seen) > 1
    assert result.usage["a"].tokens > 0


def test_a_reply_that_a_filter_stopped_is_no_answer():
    with ModelServer({"text": "The first half", "finish": "content_filter"}) as server:
        assert "content filter" in streamed(Agent("a", model=model(server)))[1].error.message


def test_a_misspelt_setting_is_refused():
    with ModelServer() as server, pytest.raises(covey.UsageError, match='Did you mean "top_p"'):
        streamed(Agent("a", model=model(server, settings={"topp": 1})))
