"""What is sent is what each provider asks for, and what comes back is put together rightly."""

import asyncio
import dataclasses
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from typing import Any, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_server import ModelServer, chat_chunk

import covey
from covey._agents.mcp.tools import described_by
from covey._agents.providers import direct_chat

APIS = [
    "openai:gpt-5.5",
    "openai-responses:gpt-6.2-sol",
    "anthropic:claude-sonnet-5-5",
    "google:gemini-3.8-flash",
]


def answer(server, name=APIS[0], **options):
    agent = covey.Agent("a", model=covey.Model(name, base_url=server.url), **options)
    return asyncio.run(covey.Group("g", covey.Pipeline(["a"]), [agent]).run("go"))


DESK = """
import asyncio, json, os, signal, sys, covey
from pathlib import Path

@covey.tool(side_effecting=True)
def book(seat: int) -> str:
    with Path("booked").open("a") as file:
        print(seat, file=file)
    return f"booked {seat}"

def look(seat: int) -> str:
    if seat == 3 and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return f"free {seat}"

first, second = (covey.Model(name, base_url=url) for name, url in json.loads(sys.argv[1]))
agent = covey.Agent("a", model=first, fallback_models=[second], tools=[book, look])
group = covey.Group("g", covey.Pipeline(["a"]), [agent], store="state.db")

async def main():
    for run_id in ("one", "two"):
        print((await group.run(run_id, run_id=run_id, conversation="c")).output)

asyncio.run(main())
"""


def thinks_and_calls(*calls):
    blocks = [("thinking", "first this"), ("text", "\n\n")]
    for name, seat in calls:
        blocks += [("thinking", f"now {seat}"), ("call", name, {"seat": seat})]
    # Kimi's ids, which Anthropic refuses.
    return {"blocks": blocks, "id_prefix": "functions.look:"}


def conversation():
    """The replies of a model and of its fallback, which takes the second step and the last."""
    down = {"status": 402}
    first = [thinks_and_calls(("look", 1), ("book", 1)), down, thinks_and_calls(("look", 3))]
    second = [thinks_and_calls(("book", 2)), {"text": "Goodbye."}]
    return [*first, {"text": "Booked."}, thinks_and_calls(("look", 4)), down], second


@pytest.mark.parametrize("pair", list(zip(APIS, [*APIS[2:], APIS[1], APIS[0]], strict=True)))
@pytest.mark.slow
def test_a_conversation_survives_a_kill_and_a_fallback(pair, tmp_path):
    first, second = (ModelServer(*replies) for replies in conversation())
    with first, second:
        models = json.dumps(list(zip(pair, (first.url, second.url), strict=True)))
        command = [sys.executable, "-c", DESK, models]
        runs = [subprocess.run(command, cwd=tmp_path, capture_output=True) for _ in range(2)]
    assert first.refusals + second.refusals == []
    assert [run.returncode for run in runs] == [-signal.SIGKILL, 0], runs[-1].stderr
    assert runs[1].stdout.split() == [b"Booked.", b"Goodbye."]
    assert (tmp_path / "booked").read_text().split() == ["1", "2"]
    assert (len(first.requests), len(second.requests)) == (6, 2)


@pytest.mark.parametrize("pair", list(itertools.product(APIS, APIS)), ids=" then ".join)
def test_any_provider_can_take_over_from_any_other(pair):
    def look(seat: int) -> str:
        return "free"

    def book(seat: int) -> str:
        return "booked"

    first, second = (ModelServer(*replies) for replies in conversation())
    if pair[0] == pair[1]:  # one provider knows its own signatures, at any address
        second.issued = first.issued
    with first, second:
        models = [
            covey.Model(n, base_url=s.url) for n, s in zip(pair, (first, second), strict=True)
        ]
        agent = covey.Agent("a", model=models[0], fallback_models=models[1:], tools=[look, book])
        group = covey.Group("g", covey.Pipeline(["a"]), [agent])
        results = [asyncio.run(group.run(text, conversation="c")) for text in ("one", "two")]
    assert first.refusals + second.refusals == []
    assert [result.output for result in results] == ["Booked.", "Goodbye."]


def swap_first_two(parts):
    parts[:2] = parts[1::-1]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (APIS[0], lambda body: body["messages"].pop()),
        (APIS[1], lambda body: body["input"].pop(1)),
        (APIS[1], lambda body: body["input"][1].update(encrypted_content="other")),
        (APIS[2], lambda body: swap_first_two(body["messages"][1]["content"])),
        (APIS[2], lambda body: body["messages"][1]["content"].append({"type": "text", "text": ""})),
        (APIS[3], lambda body: body["contents"][1]["parts"][-1].pop("thoughtSignature")),
    ],
)
def test_the_servers_refuse_what_covey_must_not_send(name, spoil):
    with ModelServer({"thinking": "hm", "calls": [("getpid", {})]}, {"text": "done"}) as server:
        assert answer(server, name, tools=[covey.tool(lambda: os.getpid(), name="getpid")]).output
        spoil(body := server.requests[1])
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            urllib.request.urlopen(server.url + server.paths[1], json.dumps(body).encode())
        refusal.value.close()


@dataclasses.dataclass
class Tree:
    size: tuple[int, str]
    branches: "list[Tree]"


class Cash(pydantic.BaseModel):
    kind: Literal["cash"]


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    number: str = pydantic.Field("0", pattern="^[0-9]+$")


def loose(rows: list[Any], value: Any, filters: dict[str, Any], bare: list) -> None: ...
def typed(unit: Literal["c", "f"], tree: Tree, limit: int | None = None) -> None: ...
def pay(by: Cash | Card, split: dict[str, Cash]) -> None: ...


OLD_DRAFT = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "definitions": {"pair": {"type": "array", "items": [{"type": "number"}, {"enum": ["m"]}]}},
    "oneOf": [
        {"properties": {"at": {"$ref": "#/definitions/pair"}}, "required": ["at"]},
        {"properties": {"town": {"type": "string", "pattern": r"^\p{L}+$"}}},
    ],
}


@pytest.mark.parametrize("name", APIS)
def test_schemas_are_accepted_and_an_open_mapping_stays_open(name):
    tools = [loose, typed, pay, described_by(OLD_DRAFT, print, {"name": "find"})]
    with ModelServer({"text": "done"}) as server:
        assert answer(server, name, tools=tools).output == "done"
    sent = json.dumps(server.requests[0])
    filters = json.JSONDecoder().raw_decode(sent.partition('"filters": ')[2])[0]
    assert filters.get("additionalProperties") is not False
    assert '"town"' in sent and "definitions" not in sent


@pytest.mark.parametrize("name", APIS)
def test_a_mapping_can_be_an_answer(name):
    with ModelServer({"calls": [("final_answer", {"answer": {"a": 1}})]}) as server:
        assert answer(server, name, output=dict[str, int]).output == {"a": 1}


def piece(arguments="", name=None, **rest):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"function": function, **rest}


OSLO, LIMA = '{"city":"Oslo"}', '{"city":"Lima"}'


def each_city(*pieces):
    """`pieces` are functions of a call's number and arguments."""
    return [make(n, text) for n, text in enumerate((OSLO, LIMA)) for make in pieces]


def head(n, _, **changes):
    return piece(**{"name": "look", "id": f"id{n}", "index": n, **changes})


STREAMS = {
    "as OpenAI": each_city(
        head, lambda n, t: piece(t[:5], index=n), lambda n, t: piece(t[5:], index=n)
    ),
    "interleaved": [head(0, 0), head(1, 0), piece(LIMA, index=1), piece(OSLO, index=0)],
    "one index": each_city(lambda n, t: head(n, t, index=0), lambda n, t: piece(t, index=0)),
    "no index": each_city(
        lambda n, t: piece(t[:5], "look", id=f"id{n}"), lambda n, t: piece(t[5:])
    ),
    "no index or id": each_city(lambda n, t: piece(t, "look")),
    "one index and one id": each_city(lambda n, t: piece(t, "look", id="x", index=0)),
    "one id": each_city(lambda n, t: head(n, t, id="x"), lambda n, t: piece(t, index=n)),
    "an index for each piece": each_city(
        lambda n, t: head(n, t, index=2 * n), lambda n, t: piece(t, index=2 * n + 1)
    ),
    "an id for each piece": each_city(head, lambda n, t: piece(t, id=f"other{n}", index=n)),
    "all repeated in each piece": each_city(
        lambda n, t: head(n, t, arguments=t[:5]), lambda n, t: head(n, t, arguments=t[5:])
    ),
    "arguments so far": each_city(
        lambda n, t: head(n, t, arguments=t[:5]), lambda n, t: piece(t, index=n)
    ),
    "whole again at the end": each_city(
        lambda n, t: head(n, t, arguments=t[:5]),
        lambda n, t: piece(t[5:], index=n),
        lambda n, t: head(n, t, arguments=t),
    ),
    "whole three times": each_city(*[lambda n, t: head(n, t, arguments=t)] * 3),
    "empty object first": each_city(
        lambda n, t: head(n, t, arguments="{}"), lambda n, t: piece(t, index=n)
    ),
    "name in pieces": each_city(
        lambda n, t: head(n, t, name="lo"), lambda n, t: piece(t, "ok", index=n)
    ),
    "name last": each_city(
        lambda n, t: piece(t, id=f"id{n}", index=n), lambda n, t: piece("", "look", index=n)
    ),
    "arguments as an object": each_city(lambda n, t: head(n, t, arguments=json.loads(t))),
}


@pytest.mark.parametrize("shape", STREAMS)
@pytest.mark.parametrize("in_one_chunk", [False, True])
def test_calls_are_put_together_however_they_are_streamed(shape, in_one_chunk):
    cities = []

    async def look(city: str) -> str:
        cities.append(city)
        return "mild"

    batches = [STREAMS[shape]] if in_one_chunk else [[each] for each in STREAMS[shape]]
    chunks = [*(chat_chunk({"tool_calls": batch}) for batch in batches), chat_chunk({}, "stop")]
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    with ModelServer({"chunks": [{**c, "usage": usage} for c in chunks]}, {"text": "ok"}) as server:
        result = answer(server, tools=[look])
    assert (result.output, cities, result.total_usage.tokens) == ("ok", ["Oslo", "Lima"], 120)


def test_two_calls_with_the_same_arguments_are_two_calls():
    rolls = []
    pieces = [piece("{}", "roll", id=name, index=0) for name in "ab"]
    chunks = [chat_chunk({"tool_calls": pieces}, "tool_calls")]
    with ModelServer({"chunks": chunks}, {"text": "ok"}) as server:
        answer(server, tools=[covey.tool(lambda: rolls.append(1), name="roll")])
    assert rolls == [1, 1]


def test_a_chat_request_is_the_one_that_openais_own_client_sends(monkeypatch):
    def look(city: str) -> str:
        return "żółć"

    settings = {"seed": 1, "extra_body": {"top_k": 3}, "extra_headers": {"X-Team": "a"}}
    sent = []
    for is_direct in (True, False):
        monkeypatch.setattr(direct_chat, "can_replace", lambda _, answer=is_direct: answer)
        call = {"chunks": [chat_chunk({"tool_calls": [head(0, 0, arguments=OSLO)]}, "tool_calls")]}
        with ModelServer(call, {"text": "ok"}) as server:
            model = covey.Model(APIS[0], base_url=server.url, max_tokens=9, settings=settings)
            agent = covey.Agent("a", model=model, instructions="Be brief.", tools=[look])
            assert asyncio.run(covey.Group("g", covey.Pipeline(["a"]), [agent]).run("go")).output
        names = "authorization", "content-type", "accept", "x-team", "user-agent"
        sent.append((server.paths, server.requests, [server.headers[-1][name] for name in names]))
    assert sent[0] == sent[1]


def test_a_proxy_is_used(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with ModelServer({"text": "straight"}) as server, ModelServer({"text": "by proxy"}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert answer(server).output == "by proxy"


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 90)))
def test_events_are_read_however_the_network_splits_them(newline, cuts):
    text = '\ufeffdata: {"a": "ż"}\n\n: alive\n\nevent: x\ndata:[1,\ndata: 2]\n\ndata: 3\n\n'
    stream, events = text.encode().replace(b"\n", newline), direct_chat._Events()
    pieces = [stream[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    read = [json.loads(data) for piece in pieces if piece for data in events.completed_by(piece)]
    assert read == [{"a": "ż"}, [1, 2], 3]


def test_an_error_in_the_middle_of_a_stream_is_tried_again():
    broken = {"chunks": [chat_chunk({"content": "Half"}), {"error": {"message": "overloaded"}}]}
    with ModelServer(broken, {"text": "whole"}) as server:
        assert answer(server).output == "whole"


@pytest.mark.filterwarnings("ignore")
def test_each_listed_model_costs_what_the_price_list_itself_says():
    from genai_prices.data_snapshot import get_snapshot
    from pydantic_ai.usage import RequestUsage

    from covey._agents.providers.prices import _at_listed_prices

    pick = random.Random(0).choice
    for provider in get_snapshot().providers:
        for model in provider.models:
            used = RequestUsage(input_tokens=pick([900, 200_000, 900_000]), output_tokens=70)
            used.cache_read_tokens, used.cache_write_tokens = pick([0, 500]), pick([0, 300])
            used.output_reasoning_tokens = pick([0, 20])
            context = pick([{}, {"service_tier": "flex"}, {"service_tier": "priority", "x": 1}])
            expected = model.calc_price(used, provider, price_context=context).total_price
            cost = _at_listed_prices(used, (provider, model), context)
            assert cost == pytest.approx(float(expected)), model.id
