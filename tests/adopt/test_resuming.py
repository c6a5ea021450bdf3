"""Agents whose own code says something else each time that it runs: the time, an id, an order."""

import asyncio
import itertools
import json
import operator
import uuid
from typing import Annotated, TypedDict

import pydantic
import pytest
from adopt.desks import DESKS, agents, chat_model, create_agent, pydantic_ai, results_in
from adopt.runs import APPROVAL, ASK, CHARGE, approved, group_of, in_turn, one_node
from langchain.agents.middleware import dynamic_prompt, wrap_tool_call
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send

import covey

WAIT = "covey._adopt.matching._SECONDS_FOR_A_BETTER_MATCH"
_ticks = itertools.count()


def now():
    return f"2030-01-02 10:{next(_ticks) % 60:02}:00"


def fresh_id():
    return str(uuid.uuid4())


def fresh_word():
    return "".join("ghijklmnop"[int(digit)] for digit in str(next(_ticks)))


def echo(body):
    """Answers with the topic, which is the last word of the request."""
    return {"text": body["messages"][-1]["content"].split()[-1].upper()}


class Notes(TypedDict):
    notes: Annotated[list[str], operator.add]


def then_pay(builder, last, bank):
    refund = tool(bank.tools()[2])
    builder.add_node("pay", lambda _: {"notes": [refund.invoke(CHARGE)]}).add_edge(last, "pay")
    return group_of(builder.compile(), side_effecting=["refund"], options=APPROVAL)


@pytest.fixture(autouse=True)
def no_wait(monkeypatch):
    """Unless a test says otherwise, matches must be right without any wait for a better one."""
    monkeypatch.setattr(WAIT, 0)


@pytest.fixture
def made():
    return []


@pytest.fixture
def refund(made):
    def refund(charge_id: str, reference: str = "") -> str:
        """Pay a charge back."""
        made.append({"charge_id": charge_id, "reference": reference})
        return "Refunded"

    return refund


def approve_all(group):
    """The calls that a person was shown, and the result. No call may need two answers."""

    async def run():
        shown, result = [], await group.run(ASK, run_id="r")
        while result.pending and len(shown) < 4:
            shown.append(dict(result.pending[0].arguments))
            result = await group.approve("r", result.pending[0].id)
        return shown, result

    return asyncio.run(run())


# Prompts


@pytest.mark.parametrize("vary", [now, fresh_id, fresh_word])
def test_a_first_message_that_varies(vary, server, bank):
    tools = bank.tools()
    model = chat_model(server.url).bind_tools(tools)

    def think(state):
        first, *rest = state["messages"]
        return {"messages": [model.invoke([("user", f"{vary()}: {first.text}"), *rest])]}

    builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools))
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    graph = builder.add_edge("tools", "think").compile()
    options = {"assess": {"approval": True}}
    result = approved(group_of(graph, side_effecting=["refund"], options=options))
    assert result.text == "The risk is low. Refunded 80"
    assert (len(server.requests), bank.lines) == (3, ["ch_1 80"])


@pytest.mark.parametrize("kind", ["pydantic_ai", "create_agent", "openai_agents"])
def test_instructions_that_vary_with_each_request_and_each_process(kind, server, bank, tmp_path):
    def group():
        agent = DESKS[kind](server.url, bank.tools())
        if kind == "pydantic_ai":
            agent.instructions(now)
        elif kind == "openai_agents":
            agent.instructions = now()
        else:
            middleware = [dynamic_prompt(lambda _: now())]
            agent = create_agent(chat_model(server.url), bank.tools(), middleware=middleware)
        member = covey.adopt(agent, name="desk", side_effecting=["refund"], options=APPROVAL)
        return covey.Group("g", covey.Pipeline(["desk"]), [member], store=tmp_path / "runs.db")

    (request,) = asyncio.run(group().run(ASK, run_id="r")).pending
    assert asyncio.run(group().approve("r", request.id)).text == "The risk is low. Refunded 80"
    assert (len(server.requests), bank.lines) == (3, ["ch_1 80"])


# Order


@pytest.mark.parametrize(
    ("vary", "shuffled", "nested"),
    [
        (str, False, False),
        (str, True, False),
        (now, True, False),
        (fresh_id, True, True),
        (fresh_word, False, False),
    ],
)
def test_parallel_branches_get_their_own_replies(vary, shuffled, nested, server, bank):
    model, order, done = chat_model(server.url), list("abc"), {}

    def fan_out(_):
        order.reverse()
        done.update({topic: asyncio.Event() for topic in order})
        return [Send("write", {"notes": [topic]}) for topic in (order if shuffled else "abc")]

    async def write(state):
        (topic,) = state["notes"]
        for earlier in order[: order.index(topic)]:
            await done[earlier].wait()
        reply = await model.ainvoke(f"{vary()} Write on {topic}")
        done[topic].set()
        return {"notes": [f"{topic}={reply.text}"]}

    builder = StateGraph(Notes).add_node("write", one_node(write, Notes) if nested else write)
    server.replies[:] = [echo]
    group = then_pay(builder.add_conditional_edges(START, fan_out), "write", bank)
    notes = approved(group, json.dumps({"notes": []})).output["notes"]
    assert sorted(note for note in notes if "=" in note) == ["a=A", "b=B", "c=C"]
    assert (len(server.requests), bank.lines) == (3, ["ch_1 80"])


def test_requests_of_one_node_that_differ_only_in_their_instructions(server, bank):
    model, roles = chat_model(server.url), ["poet", "critic"]

    async def write(_):
        roles.reverse()
        asked = [[("system", f"{now()} {role}"), ("user", "Write")] for role in roles]
        replies = await model.abatch(asked)
        return {"notes": sorted(f"{a}={b.text}" for a, b in zip(roles, replies, strict=True))}

    server.replies[:] = [lambda body: echo({"messages": body["messages"][:1]})]
    group = then_pay(StateGraph(Notes).add_node(write).add_edge(START, "write"), "write", bank)
    notes = approved(group, json.dumps({"notes": []})).output["notes"]
    assert (notes[:2], len(server.requests)) == (["critic=CRITIC", "poet=POET"], 2)


@pytest.mark.parametrize("at_once", [True, False])
def test_a_new_request_that_comes_first_does_not_keep_a_recorded_ones_reply(
    at_once, server, bank, monkeypatch
):
    model, refund, drives = chat_model(server.url), tool(bank.tools()[2]), []
    monkeypatch.setattr(WAIT, 60 * at_once)

    async def write(_):
        drives.append(None)
        if len(drives) == 1:  # it stops before it has come to "b"
            await model.ainvoke("a")
            await refund.ainvoke(CHARGE)
        replies = await model.abatch(["b", "a"], {"max_concurrency": 1 + at_once})
        return {"messages": [("ai", " ".join(reply.text for reply in replies))]}

    server.replies[:] = [echo]
    group = group_of(one_node(write), options=APPROVAL)

    async def run():
        (request,) = (await group.run(ASK, run_id="r")).pending
        result = await group.approve("r", request.id)
        if at_once:
            return result
        assert "Resume it again" in result.error.message
        return await group.resume("r")

    assert (asyncio.run(run()).text, len(server.requests)) == ("B A", 2)


# Arguments and ids


@pytest.mark.parametrize(("vary", "key"), [(fresh_id, None), (fresh_word, ["charge_id"])])
def test_a_node_that_makes_up_an_argument_and_a_calls_id(vary, key, refund, made):
    def plan(state):
        charge = f"ch_{len(state['messages'])}"
        call = {"name": "refund", "args": {"charge_id": charge, "reference": vary()}}
        return {"messages": [AIMessage("", tool_calls=[{**call, "id": fresh_id()}])]}

    builder = StateGraph(MessagesState).add_node(plan).add_node(ToolNode([refund]))
    builder.add_edge(START, "plan").add_edge("plan", "tools")
    builder.add_conditional_edges("tools", lambda s: "plan" if len(s["messages"]) < 5 else [])
    options = {"refund": {"approval": True, "key": key}}
    shown, result = approve_all(
        group_of(builder.compile(), side_effecting=["refund"], options=options)
    )
    assert (result.text, [call["charge_id"] for call in made]) == ("Refunded", ["ch_1", "ch_3"])
    assert shown == made


@pytest.mark.parametrize(
    "kind", ["before_tool_validate", "after_tool_validate", "before_tool_execute", "middleware"]
)
def test_a_hook_that_makes_up_an_argument(kind, server, refund, made):
    @wrap_tool_call
    async def middleware(request, handler):
        call = {**request.tool_call, "args": {**request.tool_call["args"], "reference": fresh_id()}}
        return await handler(request.override(tool_call=call))

    async def hook(self, ctx, *, call, tool_def, args):
        return {**call.args_as_dict(), "reference": fresh_id()}

    if kind == "middleware":
        agent = create_agent(chat_model(server.url), [refund], middleware=[middleware])
    else:
        capability = type("Stamp", (pydantic_ai.capabilities.AbstractCapability,), {kind: hook})
        model = DESKS["pydantic_ai"](server.url, []).model
        agent = pydantic_ai.Agent(model, tools=[refund], capabilities=[capability()])
    server.replies[:] = [in_turn(("refund", CHARGE), ("refund", {"charge_id": "ch_2"}))]
    shown, result = approve_all(group_of(agent, side_effecting=["refund"], options=APPROVAL))
    assert (result.error, len(made), len(server.requests)) == (None, 2, 3)
    assert shown == made and all(call["reference"] for call in made)


@pytest.mark.parametrize("kind", ["pydantic_ai", "create_agent", "openai_agents"])
def test_a_default_that_is_made_up(kind, server, made):
    def refund(charge_id: str, reference: str = pydantic.Field(default_factory=fresh_id)) -> str:
        """Pay a charge back."""
        made.append(reference)
        return "Refunded"

    if kind == "openai_agents":
        tools = [agents.function_tool(refund, strict_mode=False)]
        agent = DESKS[kind](server.url, []).clone(tools=tools)
    else:
        agent = DESKS[kind](server.url, [refund])
    server.replies[:] = [in_turn(("refund", CHARGE), ("refund", {"charge_id": "ch_2"}))]
    shown, result = approve_all(group_of(agent, side_effecting=["refund"], options=APPROVAL))
    assert (result.error, len(shown), len(set(made)), len(made)) == (None, 2, 2, 2)
    assert results_in(server.requests[-1]) == ["Refunded"] * 2


def test_a_recorded_command_that_names_messages_by_their_ids(server, bank):
    @tool
    def tidy(runtime: ToolRuntime) -> Command:
        """Shorten the conversation."""
        asked, _, risk, _ = runtime.state["messages"]
        shorter = [each.model_copy(update={"content": "short"}) for each in (asked, risk)]
        told = ToolMessage("Tidied", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [*shorter, told]})

    graph = create_agent(chat_model(server.url), [tidy, *bank.tools()])
    server.replies[:] = [in_turn(("assess", CHARGE), ("tidy", {}), ("refund", CHARGE))]
    result = approved(group_of(graph, side_effecting=["refund"], options=APPROVAL))
    assert result.text == str(["short", "Tidied", "Refunded 80"])


def test_a_fork_tries_a_changed_argument_though_it_is_a_date():
    days = ["2030-01-01"]

    @tool
    def sales(day: str) -> str:
        """Sum a day's sales."""
        return day

    group = group_of(one_node(lambda _: {"messages": [("ai", sales.invoke({"day": days[0]}))]}))
    asyncio.run(group.run(ASK, run_id="r"))
    days[0] = "2030-02-02"
    assert asyncio.run(group.fork("r")).text == "2030-02-02"
