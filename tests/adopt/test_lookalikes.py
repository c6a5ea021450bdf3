"""Requests that are really two, though they differ only in an id or a date, or not at all."""

import asyncio
import itertools
import json
import operator
import uuid
from typing import Annotated, TypedDict

import pytest
from adopt.desks import chat_model
from adopt.runs import APPROVAL, group_of, one_node
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

WAIT = "covey._adopt.matching._SECONDS_FOR_A_BETTER_MATCH"
IDS, DAYS = ["10000001", "10000002"], ["2030-01-01", "2030-01-02"]


class Notes(TypedDict):
    todo: list[str]
    notes: Annotated[list[str], operator.add]


@pytest.fixture
def made():
    return []


@pytest.fixture
def refund(made):
    @tool
    async def refund(charge: str, reference: str = "") -> str:
        """Pay a charge back."""
        made.append(charge)
        return f"paid {charge}"

    return refund


class Drives:
    """Sends each item to `work`. The first drive stops before it has come to the second item."""

    def __init__(self, work, *, nested=False, lag=0.05):
        self.count, self.first = 0, None

        def fan_out(state):
            self.count, self.first = self.count + 1, state["todo"][0]
            return [Send("work", {"todo": [item]}) for item in state["todo"]]

        async def node(state):
            (item,) = state["todo"]
            if item == self.first:  # on resume, the other one overtakes it
                await asyncio.sleep(lag * (self.count > 1))
            elif self.count == 1:
                await asyncio.Event().wait()
            return {"notes": [f"{item}: {await work(item)}"]}

        class Result(TypedDict):
            notes: Annotated[list[str], operator.add]

        inner = StateGraph(Notes, output_schema=Result).add_node(node).add_edge(START, "node")
        builder = StateGraph(Notes).add_node("work", inner.compile() if nested else node)
        self.graph = builder.add_conditional_edges(START, fan_out).compile()


def finish(graph, todo=()):
    """The run's notes, and how often it had to be resumed. Each call is approved."""
    group = group_of(graph, side_effecting=["refund"], options=APPROVAL)

    async def run():
        failures, result = 0, await group.run(json.dumps({"todo": todo}), run_id="r")
        for _ in range(6):
            if result.error:
                assert "Resume it again" in result.error.message
                failures, result = failures + 1, await group.resume("r")
            elif result.pending and result.pending[0].kind == "doubt":
                result = await group.resolve("r", result.pending[0].id, done=False)
            elif result.pending:
                result = await group.approve("r", result.pending[0].id)
        return sorted(result.output["notes"]), failures

    return asyncio.run(run())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("todo", [IDS, DAYS])
def test_a_branch_that_overtakes_does_not_take_anothers_call(todo, nested, refund, made):
    async def work(item):
        return await refund.ainvoke({"charge": item, "reference": str(uuid.uuid4())})

    notes, failures = finish(Drives(work, nested=nested).graph, todo)
    assert (sorted(made), notes, failures) == (todo, [f"{x}: paid {x}" for x in todo], 0)


@pytest.mark.parametrize(("todo", "expected"), [(IDS, 0), (DAYS, 1)])
def test_a_branch_that_comes_too_late_still_has_its_own_call(
    todo, expected, refund, made, monkeypatch
):
    async def work(item):
        return await refund.ainvoke({"charge": item, "reference": str(uuid.uuid4())})

    monkeypatch.setattr(WAIT, 0)
    notes, failures = finish(Drives(work).graph, todo)
    assert (sorted(made), notes, failures) == (todo, [f"{x}: paid {x}" for x in todo], expected)


@pytest.mark.parametrize("listed", [False, True])
def test_a_node_that_takes_its_ids_in_another_order(listed, refund, made):
    """As it does from a set. The ids are in the message, or in a tool's result."""
    drives = itertools.count()

    @tool
    async def charges() -> list[str]:
        """List the charges."""
        return IDS

    async def pay(state):
        notes = []
        for item in sorted(state["todo"] or await charges.ainvoke({}), reverse=next(drives) > 0):
            paid = await refund.ainvoke({"charge": item, "reference": str(uuid.uuid4())})
            notes.append(f"{item}: {paid}")
        return {"notes": notes}

    notes, failures = finish(one_node(pay, Notes), [] if listed else IDS)
    assert (sorted(made), notes, failures) == (IDS, [f"{x}: paid {x}" for x in IDS], 0)


@pytest.mark.parametrize("todo", [IDS, DAYS])
def test_prompts_with_a_fresh_id_and_a_real_one(todo, server, refund):
    model, order = chat_model(server.url), list(todo)

    async def write(_):
        order.reverse()
        replies = await model.abatch([f"{uuid.uuid4()} Write on {item}" for item in order])
        await refund.ainvoke({"charge": "ch_1"})
        return {"notes": [f"{a}: {b.text}" for a, b in zip(order, replies, strict=True)]}

    server.replies[:] = [lambda body: {"text": body["messages"][-1]["content"].split()[-1]}]
    assert finish(one_node(write, Notes)) == ([f"{x}: {x}" for x in todo], 0)
    assert len(server.requests) == 2


@pytest.mark.parametrize("nested", [False, True])
def test_branches_that_make_the_same_request_keep_their_own_replies(nested, server, refund, made):
    model = chat_model(server.url)

    async def work(item):
        code = (await model.ainvoke("Make up a voucher code")).text
        return await refund.ainvoke({"charge": f"{item} {code}"})

    server.replies[:] = [{"text": "red"}, {"text": "blue"}]
    finish(Drives(work, nested=nested).graph, ["ann", "bob"])
    assert (sorted(made), len(server.requests)) == (["ann red", "bob blue"], 2)


def test_a_loop_that_makes_the_same_request_and_call_on_purpose(server, refund, made):
    model = chat_model(server.url)

    async def again(_):
        notes = []
        for _ in range(2):
            notes.append(f"{len(notes)} {(await model.ainvoke('A colour')).text}")
            await refund.ainvoke({"charge": "ch_1"})
        return {"notes": notes}

    server.replies[:] = [{"text": "red"}, {"text": "blue"}]
    assert finish(one_node(again, Notes)) == (["0 red", "1 blue"], 0)
    assert (made, len(server.requests)) == (["ch_1", "ch_1"], 2)


def test_branches_whose_provider_gives_every_call_the_same_id(server, refund, made):
    model, asked = chat_model(server.url).bind_tools([refund]), []

    def script(body):
        arguments = json.dumps({"charge": body["messages"][-1]["content"]})
        call = {"index": 0, "id": "call_0", "function": {"name": "refund", "arguments": arguments}}
        delta = {"role": "assistant", "tool_calls": [call]}
        return {"chunks": [{"choices": [{"index": 0, "delta": delta}]}]}

    async def pay(state):
        asked.append(None)
        calls = {item: (await model.ainvoke(item)).tool_calls[0] for item in state["todo"]}
        items = ["ann", "bob", "cy"] if len(asked) == 1 else ["bob", "ann", "cy"]
        results = await asyncio.gather(*(refund.ainvoke(calls[item]) for item in items))
        return {"notes": [f"{a}: {b.text}" for a, b in zip(items, results, strict=True)]}

    server.replies[:] = [script]
    notes, _ = finish(one_node(pay, Notes), todo := ["ann", "bob", "cy"])
    assert (sorted(made), notes) == (todo, [f"{x}: paid {x}" for x in todo])


@pytest.mark.parametrize("differs", ["model", "user", "image", "tools", "schema"])
def test_requests_with_the_same_words_that_differ_in_something_else(differs, server, refund):
    model, order = chat_model(server.url), ["first", "second"]

    def ask(word):
        image = {"type": "image_url", "image_url": {"url": f"https://example.com/{word}.png"}}
        schema = {"title": word, "type": "object", "properties": {}}
        form = {"type": "json_schema", "json_schema": {"name": word, "schema": schema}}
        asked = {
            "model": model.bind(model=word),
            "user": model.bind(user=word),
            "tools": model.bind_tools([{"name": word, "description": "", "parameters": schema}]),
            "schema": model.bind(response_format=form),
        }.get(differs, model)
        content = [{"type": "text", "text": "Judge"}, *[image] * (differs == "image")]
        return asked.ainvoke([("user", content)])

    async def judge(_):
        order.reverse()
        replies = await asyncio.gather(*map(ask, order))
        await refund.ainvoke({"charge": "ch_1"})
        return {"notes": [f"{a}: {b.text}" for a, b in zip(order, replies, strict=True)]}

    server.replies[:] = [lambda body: {"text": json.dumps({"is": "first" in json.dumps(body)})}]
    notes, _ = finish(one_node(judge, Notes))
    assert (notes, len(server.requests)) == (['first: {"is": true}', 'second: {"is": false}'], 2)
