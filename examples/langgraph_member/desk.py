"""A compiled LangGraph graph as one member of a group.

    covey run desk:group "Refund ch_104"
    covey sim desk:group "Refund ch_104" --fakes desk:FAKES

The graph is behind a tool, so covey records its answer and never runs it again on resume.
"""

from typing import TypedDict

from langgraph.graph import END, START, StateGraph

import covey


class Ticket(TypedDict, total=False):
    text: str
    charge_id: str


def find_charge(ticket: Ticket) -> Ticket:
    return {"charge_id": next(word for word in ticket["text"].split() if word.startswith("ch_"))}


builder = StateGraph(Ticket).add_node(find_charge)
graph = builder.add_edge(START, "find_charge").add_edge("find_charge", END).compile()


# A graph that changes the world must be marked side_effecting=True.
@covey.tool
async def run_graph(text: str) -> Ticket:
    return await graph.ainvoke({"text": text})


@covey.tool(side_effecting=True, key=["charge_id"])
def refund(charge_id: str) -> str:
    return f"Refunded {charge_id}."


@covey.agent(tools=[run_graph])
async def triage(ctx: covey.Context, message: str) -> str:
    return (await ctx.call(run_graph, text=message))["charge_id"]


@covey.agent(tools=[refund])
async def billing(ctx: covey.Context, message: str) -> str:
    return await ctx.call(refund, charge_id=message)


group = covey.Group(
    "desk",
    covey.Pipeline(["triage", "billing"], on_failure="retry"),
    [triage, billing],
    contract=covey.Contract(order=[("run_graph", "refund")]),
)

FAKES = {run_graph: lambda text: {"text": text, "charge_id": "ch_104"}}
