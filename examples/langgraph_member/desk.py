"""A LangGraph agent as it was written before covey, and the lines that put covey under it.

    covey sim desk:graph "Refund ch_104" --side-effecting refund --unprotected
    covey sim desk:group "Refund ch_104"

A simulation needs no key. With OPENAI_API_KEY and langchain-openai, `covey run` takes it too.
"""

from pathlib import Path

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import covey


@tool
def look_up(charge_id: str) -> str:
    """Find a charge."""
    return f"{charge_id}: $80, paid on Monday."


@tool
def refund(charge_id: str) -> str:
    """Pay a charge back."""
    with Path("refunds.txt").open("a") as ledger:
        print(charge_id, file=ledger)
    return f"Refunded {charge_id}."


model = ChatOpenAI(model="gpt-5.5").bind_tools([look_up, refund])


def think(state: MessagesState) -> MessagesState:
    return {"messages": [model.invoke(state["messages"])]}


builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode([look_up, refund]))
builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
graph = builder.add_edge("tools", "think").compile()

desk = covey.adopt(
    graph, name="desk", side_effecting=["refund"], options={"refund": {"key": ["charge_id"]}}
)
group = covey.Group(
    "support",
    covey.Pipeline(["desk"], on_failure="retry"),
    [desk],
    contract=covey.Contract(order=[("look_up", "refund")], enforce=True),
)
