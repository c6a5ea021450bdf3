"""The model layer over real HTTP."""

import asyncio
import dataclasses
import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import sys
from typing import Literal

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from model_server import ModelServer
from ports import free_port

import covey
from covey import Agent, Group, Limits, Model, Pipeline, events

NAMES = [
    "openai:gpt-5.5",
    "anthropic:claude-sonnet-5-5",
    "google:gemini-3.8-flash",
    "openai-responses:gpt-6.2-sol",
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
        _, result = streamed(Agent("a", model=model(server, name)), model_timeout=0.3, retries=0)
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


@pytest.mark.parametrize(
    "name", [*NAMES[:4], "openrouter:a/b", "deepseek:m", "azure:m", "vertex:m"]
)
def test_no_key_is_one_clear_message(name):
    with pytest.raises(covey.UsageError, match=r"needs an API key. Set [A-Z_]+_API_KEY"):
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


@every_provider
def test_a_model_refusal_is_not_retried_and_its_tokens_count(name):
    with ModelServer({"text": "The first half", "finish": "content_filter"}) as server:
        result = streamed(Agent("a", model=model(server, name)))[1]
    assert "content filter" in result.error.message
    assert (len(server.requests), result.total_usage.tokens) == (1, 110)


def test_a_misspelt_setting_is_refused():
    with ModelServer() as server, pytest.raises(covey.UsageError, match='Did you mean "top_p"'):
        streamed(Agent("a", model=model(server, settings={"topp": 1})))


@pytest.mark.parametrize(
    ("name", "status", "code", "said", "advice"),
    [
        (NAMES[0], 429, "insufficient_quota", "You exceeded your quota", "out of credit"),
        (NAMES[3], 429, "insufficient_quota", "You exceeded your quota", "out of credit"),
        ("deepseek:m", 402, None, "Insufficient Balance", "out of credit"),
        (NAMES[1], 400, "invalid_request_error", "Your credit balance is too low", "out of credit"),
        (NAMES[1], 401, "authentication_error", "invalid x-api-key", "Check the API key"),
        (NAMES[0], 404, "model_not_found", "No such model", "Check the model's name"),
        (NAMES[0], 400, "context_length_exceeded", "Too many tokens", "Send less"),
        (NAMES[3], 400, "context_length_exceeded", "Your input exceeds it", "Send less"),
        (NAMES[1], 400, "invalid_request_error", "prompt is too long: 9 > 8 maximum", "Send less"),
        (NAMES[2], 400, "INVALID_ARGUMENT", "The input token count exceeds it", "Send less"),
        (NAMES[4], 400, None, "the request exceeds the available context size", "Send less"),
        ("openai:m", 400, None, "prompt is too long: 9000 tokens > 8000 maximum", "Send less"),
        ("openai:m", 400, None, "This model's maximum prompt length is 8000", "Send less"),
        ("openai:m", 400, None, "The input token count (9000) exceeds the maximum", "Send less"),
        ("openai:m", 400, None, "It is longer than the maximum model length", "Send less"),
        ("openai:m", 422, None, "`inputs` tokens + `max_new_tokens` must be <= 8192", "Send less"),
        ("openai:m", 413, None, "Request Entity Too Large", "Send less"),
        ("openai:m", 402, None, "Insufficient Balance", "out of credit"),
    ],
)
def test_a_final_error_is_not_retried_and_says_what_to_do(name, status, code, said, advice):
    with ModelServer({"status": status, "code": code, "text": said}) as server:
        error = streamed(Agent("a", model=model(server, name)))[1].error
    assert (said in error.message, advice in error.message) == (True, True)
    expected = "CONTEXT_OVERFLOW" if advice == "Send less" else "MODEL_ERROR"
    assert (error.code, len(server.requests)) == (expected, 1)


def test_a_context_overflow_inside_the_stream_is_recognised():
    refusal = {"error": {"message": "The prompt is greater than the context length"}}
    with ModelServer({"chunks": [refusal]}) as server:
        error = streamed(Agent("a", model=model(server, "openai:m")))[1].error
    assert (error.code, len(server.requests)) == ("CONTEXT_OVERFLOW", 1)


def write_certificate(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + secret)


@pytest.mark.parametrize("name", ["openai:m", NAMES[3]])
def test_a_certificate_of_ones_own_is_refused_until_it_is_named(name, tmp_path, monkeypatch):
    write_certificate(path := tmp_path / "own.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path)
    server = ModelServer({"text": "hello"})
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    with server:
        agent = Agent("a", model=model(server, name))
        assert "its certificate is refused" in streamed(agent, retries=0)[1].error.message
        assert server.requests == []
        monkeypatch.setenv("SSL_CERT_FILE", str(path))
        assert streamed(agent)[1].output == "hello"


@every_provider
def test_a_call_that_the_token_limit_cut_off_never_runs(name):
    ran = []

    def purge(days: int = 0) -> None:
        ran.append(days)

    cut = {"calls": [("purge", {"days": 9}), ("purge", "")], "finish": "length"}
    with ModelServer(cut, {"text": "done"}) as server:
        result = streamed(Agent("a", model=model(server, name), tools=[purge]))[1]
    assert (result.output, ran) == ("done", [9])
    assert "token limit" in json.dumps(server.requests[1])


def test_failed_replies_are_counted_in_the_store_and_against_the_limit(on):
    with ModelServer({"text": "half of a long answer", "cut": True}) as server:
        members = [Agent("a", model=model(server, NAMES[1]), fallback_models=[model(server)])]
        group = on.group(Pipeline(["a"]), members, limits=Limits(max_tokens=150))
        if "store" in on.place:  # on real time, as the server is
            on.run = lambda _, call: asyncio.run(call)
        result = on.run(group, group.run("go", run_id="r"))
    assert (result.error.code, len(server.requests)) == ("MAX_TOKENS", 2)
    assert on.run(group, group.result("r")).total_usage.input_tokens == 200


@pytest.mark.parametrize("name", NAMES[:4])
def test_cached_tokens_are_priced_as_such(name):
    def cost(cached, **prices):
        with ModelServer({"text": "hi", "cached": cached}) as server:
            return streamed(Agent("a", model=model(server, name, **prices)))[1].total_usage.cost

    own = {"input_price": 10, "output_price": 0}
    assert 0 < cost(90) < cost(0)
    assert 100e-6 < cost(90, **own) < 400e-6
    assert cost(90, **own, cached_input_price=2) == pytest.approx(280e-6)


def test_openai_is_asked_by_responses_unless_it_has_an_address(monkeypatch):
    from covey._agents.model import address_of

    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    assert address_of(Model("openai:gpt-5.5")).name == "openai:gpt-5.5"
    with ModelServer({"text": "hi"}) as server:
        for name, tools in (("gpt-5.5", [add]), ("gpt-6.2-sol", []), ("gpt-6.2-sol", [add])):
            agent = Agent("a", model=model(server, f"openai:{name}"), tools=tools)
            assert streamed(agent)[1].output == "hi"
    assert server.paths == ["/chat/completions", "/chat/completions", "/responses"]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("openrouter:openai/gpt-5.5", "openai"),
        ("deepseek:deepseek-v4-pro", "openai"),
        ("azure:gpt-5.5", "openai"),
        ("together:m", "openai"),
        ("vllm:m", "openai"),
        ("litellm:m", "openai"),
        ("vertex:gemini-3.8-flash", "google.genai"),
        ("groq:m", "groq"),
        ("mistral:m", "mistralai"),
    ],
)
def test_other_providers_by_name_in_a_file(name, module, tmp_path, monkeypatch):
    pytest.importorskip(module)
    monkeypatch.setenv("OPENAI_API_VERSION", "2025-04-01-preview")
    (tmp_path / "sums.py").write_text("def add(a: int, b: int) -> int:\n    return a + b\n")
    with ModelServer({"calls": [("add", {"a": 70, "b": 7})]}, {"text": "done"}) as server:
        (tmp_path / "covey.toml").write_text(
            f'[model]\nmodel = "{name}"\nbase_url = "{server.url}"\napi_key_env = "DUMMY_KEY"\n'
            '[[groups]]\nname = "g"\npattern = "round_robin"\n'
            'members = [{ name = "a", tools = ["sums:add"] }]\n'
        )
        monkeypatch.delitem(sys.modules, "sums", raising=False)
        result = asyncio.run(covey.load("g", tmp_path).run("go"))
    assert (result.output, result.trace.calls()[0].tool_call.output) == ("done", 77)


def test_a_tag_at_ones_own_server_is_not_taken_for_a_provider(tmp_path):
    (tmp_path / "covey.toml").write_text(
        'model = "ollama:qwen3"\n[[groups]]\nname = "g"\npattern = "round_robin"\n'
        'members = [{ name = "a", model = "mistral:7b" }]\n'
    )
    assert covey.load("g", tmp_path).members[0].agent.model.name == "ollama:mistral:7b"


def test_a_missing_sdk_gives_the_command_and_a_slip_the_provider():
    with pytest.raises(covey.UsageError, match=r"pip install .pydantic-ai-slim\[cohere\]"):
        streamed(Agent("a", model="cohere:command-a"))
    with pytest.raises(covey.UsageError, match='Did you mean "openrouter"'):
        Model("openruter:m")


def test_pydantic_ais_own_model_objects_are_models():
    from pydantic_ai import messages
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.providers.openai import OpenAIProvider

    says = FunctionModel(lambda *_: messages.ModelResponse([messages.TextPart("done")]))
    calling = {"thinking": "hm", "calls": [("add", {"a": 1, "b": 2})]}
    with ModelServer(lambda body: {"text": "done"} if body["input"][1:] else calling) as server:
        provider = OpenAIProvider(base_url=server.url, api_key="dummy")
        real = OpenAIResponsesModel("gpt-6.2-sol", provider=provider)
        for given in (real, real, FallbackModel(real), says, TestModel(custom_output_text="done")):
            assert streamed(Agent("a", model=given, tools=[add]), retries=0)[1].output == "done"
    assert streamed(Agent("a", model="test"))[1].status == "completed"


REUSE = """
import asyncio, os, sys, covey
agent = covey.Agent("a", model=covey.Model("openai:m", base_url=sys.argv[1]))
group = covey.Group("g", covey.Pipeline(["a"]), [agent], limits=covey.Limits(retries=0))

async def thrice():
    assert [(await group.run("go")).output for _ in range(3)] == ["hi"] * 3

asyncio.run(thrice())
with asyncio.Runner() as runner:
    runner.run(thrice())
    if not os.fork():
        asyncio.run(thrice())
        os._exit(0)
    assert os.wait()[1] == 0
    runner.run(thrice())
"""


def test_a_connection_is_kept_between_runs_but_not_between_loops_or_processes():
    with ModelServer({"text": "hi"}) as server:
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", REUSE, server.url]
        ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "Warning: unclosed" in ended.stderr) == (0, False), ended.stderr
    assert (len(server.requests), server.connections) == (12, 3)
