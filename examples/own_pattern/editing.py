"""A pattern of your own: a writer revises until a critic accepts, and only then is it published."""

import dataclasses

import covey


@dataclasses.dataclass
class Review:
    accepted: bool
    note: str = ""


@dataclasses.dataclass
class Revise:
    rounds: int = 3

    async def run(self, ctx: covey.Context, message: str) -> covey.Response:
        brief = message
        for _ in range(self.rounds):
            draft = await ctx.ask("writer", brief)
            review = (await ctx.ask("critic", draft.text)).output
            if review.accepted:
                return await ctx.ask("publisher", draft.text)
            brief = f"{draft.text}\n{review.note}"
        raise covey.Failure(f"no draft was accepted in {self.rounds} rounds", "REJECTED")


@covey.tool(side_effecting=True)
def publish(text: str) -> str:
    return f"Published: {text}"


@covey.agent
async def writer(ctx: covey.Context, message: str) -> str:
    draft, _, note = message.partition("\n")
    return f"{draft}." if note else draft.capitalize()


@covey.agent
async def critic(ctx: covey.Context, message: str) -> Review:
    return Review(True) if message.endswith(".") else Review(False, "End with a full stop.")


@covey.agent(tools=[publish])
async def publisher(ctx: covey.Context, message: str) -> str:
    return await ctx.call(publish, text=message)


group = covey.Group(
    "editing",
    Revise(),
    [writer, critic, publisher],
    contract=covey.Contract(required=["publish"], at_most_once={"publish": []}),
)
