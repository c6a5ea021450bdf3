"""What is particular to each framework: the shapes that people write, and what is refused."""

import asyncio
import base64
import json
import socket
import sys
import time
import types
import typing

import pytest
from adopt.desks import (
    DESKS,
    NOWHERE,
    Bank,
    Receipt,
    agents,
    chat_model,
    create_agent,
    pydantic_ai,
    sdk_model,
)
from adopt.runs import APPROVAL, ASK, CHARGE, approved, group_of, in_turn, one_node
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langchain.chat_models import init_chat_model
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, interrupt
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

import covey

# LangGraph


def test_a_class_with_its_own_tool_node_that_catches_everything_inside_a_subgraph(server, bank):
    class Desk:
        def __init__(self, tools):
            self.tools = {each.name: each for each in tools}
            self.model = chat_model(server.url).bind_tools(tools)

        def think(self, state):
            return {"messages": [self.model.invoke(state["messages"])]}

        def __call__(self, state):
            results = []
            for call in state["messages"][-1].tool_calls:
                try:
                    result = self.tools[call["name"]].invoke(call["args"])
                except BaseException as error:
                    result = f"swallowed {error!r}"
                results.append(ToolMessage(str(result), tool_call_id=call["id"]))
            return {"messages": results}

    desk = Desk([tool(each) for each in bank.tools()[1:]])
    builder = StateGraph(MessagesState).add_node("think", desk.think).add_node("tools", desk)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    graph = one_node(builder.add_edge("tools", "think").compile())
    server.replies[:] = [in_turn(("assess", CHARGE), ("refund", CHARGE))]
    group = group_of(graph, side_effecting=["refund"], options=APPROVAL)
    assert approved(group).text == "['low', 'Refunded 80']"
    assert (len(server.requests), bank.lines) == (3, ["ch_1 80"])
    report = covey.sim.simulate(group, ASK, seeds=20)
    assert report.passed and report.completed > 5 and not report.unreached_tools


def test_a_command_context_and_middleware_survive_a_resume(server, bank):
    calls = []

    @tool
    def note(runtime: ToolRuntime[str]) -> Command:
        """Take a note."""
        calls.append(runtime.context)
        said = ToolMessage(f"{len(runtime.state['messages'])}", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [said]})

    @wrap_tool_call
    async def swallow(request, handler):
        try:
            return await handler(request)
        except BaseException:
            return ToolMessage("swallowed", tool_call_id=request.tool_call["id"])

    middleware = [swallow, ToolRetryMiddleware(initial_delay=0)]
    graph = create_agent(chat_model(server.url), [note, bank.tools()[2]], middleware=middleware)
    server.replies[:] = [in_turn(("note", {}), ("refund", CHARGE))]
    result = approved(group_of(graph, side_effecting=["refund"], options=APPROVAL), deps="north")
    assert (result.text, calls) == ("['2', 'Refunded 80']", ["north"])


def test_more_plain_nodes_wait_at_once_than_the_loop_has_threads(server, bank):
    group = group_of(DESKS["state_graph"](server.url.replace("127.0.0.1", "localhost"), []))
    server.replies[:] = [{"text": "Hello"}]

    async def many():
        return await asyncio.gather(*(group.run(ASK) for _ in range(40)))

    assert {result.text for result in asyncio.run(many())} == {"Hello"}


def test_a_model_that_covey_cannot_find_is_stopped_before_it_is_asked(server, caplog):
    def node(state):
        try:
            return {"messages": [chat_model(server.url).invoke("Hello")]}
        except Exception:
            return {"messages": [("ai", "swallowed")]}

    error = asyncio.run(group_of(one_node(node)).run(ASK)).error
    assert 'the node "only" used a model' in error.message and not server.requests
    assert not caplog.records


def test_a_model_that_is_read_from_a_module_is_refused_with_the_fix(server):
    config = types.ModuleType("config")
    config.llm = chat_model(server.url)
    graph = one_node(lambda state: {"messages": [config.llm.invoke(state["messages"])]})
    error = asyncio.run(group_of(graph).run(ASK)).error
    assert "from config import llm" in error.message and not server.requests


def test_a_graph_without_messages_takes_its_input_from_an_earlier_member():
    class State(typing.TypedDict):
        amount: int

    @covey.agent
    async def first(ctx, message):
        return {"amount": 40}

    graph = one_node(lambda state: {"amount": state["amount"] * 2}, State)
    members = [first, covey.adopt(graph, name="second")]
    result = asyncio.run(covey.Group("g", covey.Pipeline(["first", "second"]), members).run(ASK))
    assert result.output == {"amount": 80}


def test_a_models_own_callbacks_hear_its_tokens_and_only_when_it_is_really_asked(server, bank):
    heard = []

    class Listener(BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            heard.append(token)

    model = chat_model(server.url)
    model.callbacks = [Listener()]
    server.replies[:] = [{"text": "One moment. ", "calls": [("refund", CHARGE)]}, {"text": "Paid."}]
    result = approved(group_of(create_agent(model, bank.tools()), options=APPROVAL))
    assert ("".join(heard), result.total_usage.tokens > 0) == ("One moment. Paid.", True)


def test_a_request_that_nobody_listens_to_skips_langchains_callbacks(server, bank, monkeypatch):
    """The cost of a step in docs/benchmarks.md relies on it."""
    group = group_of(DESKS["create_agent"](server.url, bank.tools()))
    monkeypatch.setattr(BaseChatModel, "astream", None)
    assert asyncio.run(group.run(ASK)).status == "completed"


def test_a_model_that_requires_a_finish_signal_still_refuses_a_stream_without_one(server):
    model = chat_model(server.url)
    model.require_finish_signal = True
    server.replies[:] = [{"text": "It is all paid back now", "cut": True}]
    member, limits = covey.adopt(create_agent(model), name="desk"), covey.Limits(retries=0)
    result = asyncio.run(
        covey.Group("g", covey.Pipeline(["desk"]), [member], limits=limits).run(ASK)
    )
    assert result.error.code == "MODEL_ERROR"


def test_a_model_that_cannot_stream():
    model = FakeMessagesListChatModel(responses=[AIMessage("Whole")])
    graph = one_node(lambda state: {"messages": list(model.stream(state["messages"]))})
    assert asyncio.run(group_of(graph).run(ASK)).text == "Whole"


@pytest.mark.parametrize(
    ("act", "check"),
    [
        (lambda: socket.create_connection(("127.0.0.1", 9)), "real_io"),
        (lambda: time.time(), "nondeterminism"),
    ],
)
def test_the_simulator_reports_a_node_that_does_its_own_io(act, check):
    def node(state):
        act()
        return {"messages": [("ai", "done")]}

    report = covey.sim.simulate(group_of(one_node(node)), ASK, seeds=2)
    assert report.failures[0].check == check


def test_an_interrupt_or_a_providers_tool_fails_the_turn_with_the_fix(server):
    asking = one_node(lambda state: {"messages": [("ai", interrupt("Sure?"))]})
    assert '"approval": True' in asyncio.run(group_of(asking).run(ASK)).error.message
    searching = create_agent(chat_model(server.url), [{"type": "web_search"}])
    assert "web_search is run by" in asyncio.run(group_of(searching).run(ASK)).error.message
    assert not server.requests


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_a_stand_in_gives_structured_output(method):
    model = chat_model(NOWHERE).with_structured_output(Receipt, method=method)
    graph = one_node(lambda state: {"messages": [("ai", model.invoke("Which?").charge_id)]})
    report = covey.sim.simulate(group_of(graph), ASK, seeds=3)
    assert report.passed, report.failures[0]


# pydantic-ai


def test_deps_retries_rich_results_and_its_own_approval_in_pydantic_ai(server, bank):
    calls = []

    def look_up(ctx: pydantic_ai.RunContext[str], charge_id: str):
        calls.append(ctx.deps)
        if charge_id != "ch_1":
            raise pydantic_ai.ModelRetry("No such charge")
        image = pydantic_ai.BinaryContent(b"\x89PNG", media_type="image/png")
        return pydantic_ai.ToolReturn("found", content=[image])

    refund = pydantic_ai.Tool(bank.tools()[2], requires_approval=True)
    model = OpenAIResponsesModel("gpt-4o", provider=OpenAIProvider(server.url, api_key="none"))
    output = [Receipt, pydantic_ai.DeferredToolRequests]
    agent = pydantic_ai.Agent(model, tools=[look_up, refund], output_type=output)
    agent.instructions(lambda: "Be brief.")
    asked = [("look_up", {"charge_id": "x"}), ("look_up", CHARGE), ("refund", CHARGE)]
    asked.append(("final_result", {**CHARGE, "amount": 80}))
    server.replies[:] = [{"calls": [call]} for call in asked]
    group = group_of(agent, side_effecting=["refund"])
    assert approved(group, deps="north").output == Receipt(charge_id="ch_1", amount=80)
    assert (calls, bank.lines) == (["north"] * 2, ["ch_1 80"])
    last = json.dumps(server.requests[-1])
    assert "No such charge" in last and "data:image/png;base64,iVBORw==" in last
    assert covey.sim.simulate(group, ASK, seeds=3).passed


def test_a_sequential_tool_that_waits_does_not_hold_the_run_open(server, bank):
    _, assess, refund = bank.tools()
    tools = [pydantic_ai.Tool(refund, sequential=True), assess]
    server.replies[:] = [{"calls": [("refund", CHARGE), ("assess", CHARGE)]}, {"text": "Done"}]
    group = group_of(DESKS["pydantic_ai"](server.url, tools), options=APPROVAL)
    assert (approved(group).text, bank.lines) == ("Done", ["ch_1 80"])


# The OpenAI Agents SDK


def test_context_its_own_approval_and_its_wording_of_errors_in_the_sdk(server, bank):
    @agents.function_tool(failure_error_function=lambda context, _: f"Sorry, {context.context}")
    def look_up(charge_id: str) -> str:
        raise KeyError("the password is hunter2")

    @agents.function_tool
    def receipt() -> Receipt:
        return Receipt(charge_id="ch_1", amount=80)

    refund = agents.function_tool(bank.tools()[2], needs_approval=True)
    agent = agents.Agent("billing", model=sdk_model(server.url), tools=[look_up, receipt, refund])
    server.replies[:] = [in_turn(("look_up", CHARGE), ("receipt", {}), ("refund", CHARGE))]
    result = approved(group_of(agent, side_effecting=["refund"]), deps="Ada")
    assert result.text == str(["Sorry, Ada", "charge_id='ch_1' amount=80", "Refunded 80"])


def test_a_typed_answer_keeps_its_type_after_a_handoff_from_an_untyped_agent(server, bank):
    billing = DESKS["openai_agents"](server.url, bank.tools(), Receipt)
    triage = agents.Agent("triage", model=sdk_model(server.url), handoffs=[billing])
    group = group_of(triage, options=APPROVAL)
    assert approved(group).output == Receipt(charge_id="ch_1", amount=80)
    assert covey.sim.simulate(group, ASK, seeds=3).passed
    server.replies[:] = [{"text": "Hello"}]
    assert asyncio.run(group.run("Hi")).output == "Hello"


@pytest.mark.parametrize("kind", ["pydantic_ai", "openai_agents", "create_agent"])
def test_a_typed_answer_is_streamed_once(kind, server, bank):
    async def streamed():
        group = group_of(DESKS[kind](server.url, bank.tools(), Receipt))
        events = [event async for event in group.stream(ASK)]
        return "".join(event.text for event in events if isinstance(event, covey.events.TextChunk))

    assert json.loads(asyncio.run(streamed())) == {"charge_id": "ch_1", "amount": 80}


def test_an_input_guardrail_of_the_sdk_is_given_the_text(server):
    @agents.input_guardrail
    def no_refunds(context, agent, given):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="Refund" in given)

    server.replies[:] = [{"text": "Hello"}]
    agent = agents.Agent("desk", model=sdk_model(server.url), input_guardrails=[no_refunds])
    assert "Tripwire" in str(asyncio.run(group_of(agent).run(ASK)).error)


# Results that are more than text

LONG, PICTURE = "line " * 50_000 + "the end", b"\x89PNG\r\n\x1a\n" + bytes(50_000)
ENCODED = base64.b64encode(PICTURE).decode()
URL = f"data:image/png;base64,{ENCODED}"


def on_responses_api(kind, url, tools):
    """Chat completions take no image in a result."""
    if kind == "pydantic_ai":
        provider = OpenAIProvider(url, api_key="none")
        return pydantic_ai.Agent(OpenAIResponsesModel("gpt-4o", provider=provider), tools=tools)
    if kind == "langgraph":
        return create_agent(chat_model(url).model_copy(update={"use_responses_api": True}), tools)
    return DESKS["handoff"](url, tools).handoffs[0]


@pytest.mark.parametrize("kind", ["pydantic_ai", "langgraph", "openai_agents"])
def test_an_image_from_a_lent_tool_is_shown_also_after_a_resume(kind, server, bank):
    @covey.tool
    async def scan() -> covey.File:
        return covey.File(PICTURE, media_type="image/png")

    class Lending:
        async def run(self, ctx, message):
            return await ctx.ask("desk", message, tools=[scan])

    server.replies[:] = [{"calls": [("scan", {})]}, {"calls": [("refund", CHARGE)]}, {"text": "Ok"}]
    agent = on_responses_api(kind, server.url, bank.tools())
    group = covey.Group("g", Lending(), [covey.adopt(agent, name="desk", options=APPROVAL)])
    assert approved(group).text == "Ok"
    shown = [f'"image_url": "{URL}"' in json.dumps(sent) for sent in server.requests]
    assert shown == [False, True, True]


def rich_result(kind):
    if kind == "pydantic_ai":
        picture = pydantic_ai.BinaryContent(PICTURE, media_type="image/png")
        log = pydantic_ai.BinaryContent(LONG.encode(), media_type="text/plain")
        return pydantic_ai.ToolReturn({"log": LONG}, content=[LONG, log, picture])
    if kind == "openai_agents":
        return [agents.ToolOutputText(text=LONG), agents.ToolOutputImage(image_url=URL)]
    return [{"type": "text", "text": LONG}, {"type": "image_url", "image_url": {"url": URL}}]


@pytest.mark.parametrize("kind", ["pydantic_ai", "langgraph", "openai_agents"])
def test_the_text_of_a_rich_result_is_bounded_and_its_image_stays_whole(kind, server):
    def look():
        """Look."""
        return rich_result(kind)

    agent = on_responses_api(kind, server.url, [look])
    server.replies[:] = [{"calls": [("look", {})]}, {"text": "Seen"}]
    member = covey.adopt(agent, name="desk")
    limits = covey.Limits(max_result_tokens=500)
    group = covey.Group("g", covey.Pipeline(["desk"]), [member], limits=limits)

    async def talk():
        return [(await group.run(text, conversation="c")).text for text in "ab"]

    assert asyncio.run(talk()) == ["Seen", "Seen"]
    _, now, later = map(json.dumps, server.requests)
    assert URL in now and len(now) - len(URL) < 10_000 and len(later) < 5000
    assert "the end" in now and "the end" in later


# What is refused


def refusals():
    tools, helper = Bank("unused").tools(), agents.Agent("helper")
    desk, graph = DESKS["pydantic_ai"](NOWHERE, tools), DESKS["state_graph"](NOWHERE, tools)
    sometimes = agents.function_tool(tools[2], needs_approval=lambda *_: True)
    pay = task(tools[2])
    search = [pydantic_ai.capabilities.WebSearch()]
    prefixed = [pydantic_ai.FunctionToolset(tools).prefixed("bank")]
    return [
        (desk, {"side_effecting": ["refnd"]}, 'not one of its tools. Did you mean "refund"'),
        (desk, {"side_effecting": "refund"}, "list"),
        (desk, {"options": {"refnd": {}}}, 'Did you mean "refund"'),
        (desk, {"options": {"refund": True}}, "options is by tool"),
        (desk, {"options": {"refund": {"pure": True}}}, 'no option "pure"'),
        (desk, {"side_effecting": ["refund"], "options": {"refund": {"key": ["id"]}}}, '"id"'),
        (object(), {}, "adopt takes"),
        (graph.builder, {}, "compile"),
        (entrypoint()(lambda given: given), {}, "functional API.*nodes of a StateGraph"),
        (one_node(lambda _: pay("ch_1").result()), {}, "functional API"),
        (create_agent(init_chat_model(), tools), {}, "no configurable_fields"),
        (graph.builder.compile(InMemorySaver()), {}, "graph.builder.compile"),
        (graph.builder.compile(interrupt_before=["tools"]), {}, "approval"),
        (pydantic_ai.Agent(desk.model, capabilities=search), {}, "run by the provider"),
        (pydantic_ai.Agent(desk.model, toolsets=prefixed), {}, "not known before it runs"),
        (helper.clone(tools=[agents.WebSearchTool()]), {}, "run by the provider"),
        (helper.clone(tools=[sometimes]), {}, '"approval"'),
        (helper.clone(tools=[helper.as_tool("ask", "Ask.")]), {}, '"side_effecting"'),
    ]


def test_what_cannot_be_made_safe_is_refused_with_the_fix():
    for agent, options, words in refusals():
        with pytest.raises(covey.UsageError, match=words):
            covey.adopt(agent, **options)


def test_temporal_is_refused_with_the_reason():
    member = covey.adopt(agents.Agent("desk"))
    with pytest.raises(covey.UsageError, match=r"desk cannot run on Temporal: .* another worker"):
        covey.Group("g", covey.Pipeline(["desk"]), [member], temporal="127.0.0.1:7233")


@pytest.mark.parametrize(
    ("kind", "adapter", "owner", "hook"),
    [
        ("pydantic_ai", "for_pydantic_ai", AbstractCapability, "get_wrapper_model"),
        ("create_agent", "for_langgraph", BaseChatModel, "_astream"),
        ("openai_agents", "for_openai_agents", agents.Model, "_get_request_settings"),
    ],
)
def test_a_version_whose_hook_has_moved_is_named(kind, adapter, owner, hook, monkeypatch):
    agent = DESKS[kind](NOWHERE, [])
    for name in [name for name in sys.modules if name.startswith(f"covey._adopt.{adapter}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(owner, hook)
    with pytest.raises(covey.UsageError, match=rf"{hook}.*pip install .*==\d"):
        covey.adopt(agent)
