"""Ways to build and run an adopted agent that several test files share."""

import asyncio

from adopt.desks import results_in
from langgraph.graph import START, MessagesState, StateGraph

import covey

ASK, CHARGE = "Refund ch_1", {"charge_id": "ch_1"}
APPROVAL = {"refund": {"approval": True}}


def group_of(agent, **options):
    return covey.Group("g", covey.Pipeline(["desk"]), [covey.adopt(agent, name="desk", **options)])


def approved(group, message=ASK, **options):
    """The result of a run that waits once, so that all before that is replayed."""

    async def run():
        waiting = await group.run(message, run_id="r", **options)
        assert waiting.status == "waiting", waiting.error
        return await group.approve("r", waiting.pending[0].id, **options)

    return asyncio.run(run())


def in_turn(*calls):
    """A script that makes these calls one by one, and answers with all of their results."""

    def script(body):
        done = results_in(body)
        return (
            {"calls": [calls[len(done)]]} if done[len(calls) - 1 :] == [] else {"text": str(done)}
        )

    return script


def one_node(node, state=MessagesState, **options):
    return StateGraph(state).add_node("only", node).add_edge(START, "only").compile(**options)
