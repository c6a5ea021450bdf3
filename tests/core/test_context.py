"""The public `Context`: enough to write an agent with, and the same on every back end."""

import dataclasses

import pytest
from support import run, says

import covey
from covey import Group, Pipeline
from covey.testing import ScriptedModel, call
from covey.types import Message, ModelReply


@covey.tool(side_effecting=True, approval=True)
async def pay(order: str) -> str:
    return f"paid {order}"


def test_a_users_own_model_loop_is_journaled():
    asked = []

    def reply(request):
        asked.append(request.instructions)
        last = request.messages[-1]
        return f"I {last.text}." if last.role == "tool" else call("pay", order=last.text)

    model = ScriptedModel(reply)

    @covey.agent(tools=[pay])
    async def clerk(ctx, message):
        messages = ctx.messages
        while True:
            reply = await ctx.complete(model, messages, instructions="Pay.", tools=ctx.tools)
            if not reply.message.calls:
                return reply.message.text
            messages += await ctx.call_tools(reply.message)

    group = Group("g", Pipeline(["clerk"]), [clerk])
    assert run(group.run("o1", run_id="r")).status == "waiting"
    assert (run(group.approve("r")).output, asked) == ("I paid o1.", ["Pay.", "Pay."])


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [(([], [Message("user", "Hi")]), "list is empty"), ((ScriptedModel(["a"]), "Hi"), "a list")],
)
def test_complete_says_what_is_wrong_with_its_arguments(arguments, fix):
    @covey.agent
    async def clerk(ctx, message):
        await ctx.complete(*arguments)

    assert fix in run(Group("g", Pipeline(["clerk"]), [clerk]).run("go")).error.message


def test_a_model_may_be_an_unhashable_dataclass():
    @dataclasses.dataclass
    class Echo:
        name: str = "echo"
        heard: list[str] = dataclasses.field(default_factory=list)

        async def complete(self, request, on_chunk):
            self.heard.append(request.messages[-1].text)
            return ModelReply(Message("assistant", self.heard[-1].upper()))

    group = Group("g", Pipeline(["a"]), [covey.Agent("a", model=Echo())])
    assert run(group.run("hello")).output == "HELLO"


@covey.tool
def look(ctx: covey.Context) -> dict:
    return {
        "who": [ctx.agent, ctx.asker, ctx.run_id, ctx.conversation, ctx.message],
        "history": [each.text for each in ctx.history],
        "members": [each.name for each in ctx.members],
        "tools": [each.name for each in ctx.tools],
        "facts": dict(ctx.facts),
    }


def test_a_tool_sees_the_same_context_on_every_back_end(on):
    @covey.agent(tools=[look])
    async def clerk(ctx, message):
        return await ctx.call(look) if message == "look" else "hello"

    group = on.group(Pipeline(["clerk"]), [clerk, says("other")])

    async def main():
        await group.run("hi", conversation="c")
        return await group.run("look", run_id="r", conversation="c", facts={"plan": "gold"})

    assert on.run(group, main()).output == {
        "who": ["clerk", "g", "r", "c", "look"],
        "history": ["hi", "hello"],
        "members": ["clerk", "other"],
        "tools": ["look"],
        "facts": {"plan": "gold"},
    }
