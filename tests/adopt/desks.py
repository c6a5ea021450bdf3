"""One refund desk, written the usual way in each framework. None of it knows of covey."""

import json
import os
import signal
from pathlib import Path

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")

import agents
import openai
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.messages import SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL, RULES = "gpt-4o", "You work at the refund desk."
SETTINGS = {}
NOWHERE = "http://127.0.0.1:9"


class Receipt(pydantic.BaseModel):
    charge_id: str
    amount: int


class Bank:
    """The world outside. Its ledger is a file, so it outlives a killed process."""

    def __init__(self, ledger, *, trouble=None):
        self.ledger, self.trouble = Path(ledger), trouble

    @property
    def lines(self):
        return self.ledger.read_text().splitlines() if self.ledger.exists() else []

    def tools(self):
        async def look_up(charge_id: str) -> dict:
            """Find a charge."""
            return {"charge_id": charge_id, "amount": 80}

        def assess(charge_id: str) -> str:
            """Say how risky a refund is."""
            return "low"

        def refund(charge_id: str, amount: int = 80) -> str:
            """Pay a charge back."""
            with self.ledger.open("a") as ledger:
                print(charge_id, amount, file=ledger)
            if self.trouble == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.trouble == "raises":
                raise ConnectionError("the bank hung up")
            return f"Refunded {amount}"

        return [look_up, assess, refund]


def with_pydantic_ai(url, tools, output=None):
    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="none"))
    typed = pydantic_ai.NativeOutput(output) if output else str
    return pydantic_ai.Agent(
        model, system_prompt=RULES, tools=tools, output_type=typed, model_settings=SETTINGS
    )


def chat_model(url):
    return ChatOpenAI(
        model=MODEL, base_url=url, api_key="none", streaming=True, max_retries=0, **SETTINGS
    )


def with_create_agent(url, tools, output=None):
    return create_agent(chat_model(url), tools, system_prompt=RULES, response_format=output)


def with_state_graph(url, tools):
    model = chat_model(url).bind_tools(tools)

    def think(state: MessagesState):
        return {"messages": [model.invoke([SystemMessage(RULES), *state["messages"]])]}

    builder = StateGraph(MessagesState).add_node(think)
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    return builder.add_edge("tools", "think").compile()


def sdk_model(url, kind=agents.OpenAIChatCompletionsModel):
    return kind(MODEL, openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0))


def with_openai_agents(url, tools, output=None):
    tools = [agents.function_tool(tool) for tool in tools]
    model = {"model": sdk_model(url), "model_settings": agents.ModelSettings(**SETTINGS)}
    return agents.Agent("billing", instructions=RULES, tools=tools, output_type=output, **model)


def with_handoff(url, tools):
    """On the Responses API, and with a way back."""
    model = sdk_model(url, agents.OpenAIResponsesModel)
    billing = with_openai_agents(url, tools).clone(model=model)
    triage = agents.Agent("triage", instructions=RULES, model=model, handoffs=[billing])
    triage.model_settings = billing.model_settings
    billing.handoffs.append(agents.handoff(triage))
    return triage


DESKS = {
    "pydantic_ai": with_pydantic_ai,
    "create_agent": with_create_agent,
    "state_graph": with_state_graph,
    "openai_agents": with_openai_agents,
    "handoff": with_handoff,
}


async def alone(agent, message):
    """The answer without covey. It is streamed, since that is all that the test server does."""
    if isinstance(agent, pydantic_ai.Agent):

        async def listen(_, events):
            async for _ in events:
                pass

        return (await agent.run(message, event_stream_handler=listen)).output
    if isinstance(agent, agents.Agent):
        result = agents.Runner.run_streamed(agent, message, max_turns=100)
        async for _ in result.stream_events():
            pass
        return result.final_output
    state = await agent.ainvoke({"messages": [("user", message)]})
    return state.get("structured_response") or state["messages"][-1].text


def offered(body):
    return [tool.get("function", tool)["name"] for tool in body.get("tools", ())]


def results_in(body):
    """What tools have told the model since the user last spoke, without hand-offs."""
    results = []
    for item in body.get("messages") or body["input"]:
        if item.get("role") == "user":
            results = []
        elif item.get("role") == "tool" or item.get("type") == "function_call_output":
            results.append(item.get("content") or item["output"])
    return [result for result in results if '"assistant"' not in result]


def clerk(body):
    """A script for the test server: two calls at once, then the refund, then the answer."""
    results, charge = results_in(body), {"charge_id": "ch_1"}
    if "transfer_to_billing" in offered(body):
        return {"calls": [("transfer_to_billing", {})]}
    if not results:
        return {"calls": [("look_up", charge), ("assess", charge)]}
    if len(results) == 2:
        return {"calls": [("refund", {**charge, "amount": 80})]}
    if body.get("response_format"):
        return {"text": json.dumps({**charge, "amount": 80})}
    return {"text": f"The risk is {results[1]}. {results[2]}"}
