"""A support desk that customers talk to: screenshots, masked cards, approvals, and memory.

The model is a scripted stand-in, so this runs with no key. For a real one, write
`model="anthropic:claude-sonnet-4-5"`, say, in the agent below.
"""

import itertools
import re
from pathlib import Path

import covey
from covey.testing import ModelRequest, ScriptedModel, call

CHARGES = {"ada": {"ch_1": 30, "ch_2": 80}, "bo": {"ch_3": 120}}
CARD = re.compile(r"\b(?:\d[ -]?){9,15}(\d{4})\b")


def mask_cards(ctx: covey.Context, text: str) -> str:
    return CARD.sub(r"[card ending in \1]", text)


@covey.tool(pure=True)
def charges(ctx: covey.Context) -> dict[str, int]:
    """This customer's charges, in dollars."""
    return CHARGES.get(ctx.facts["customer"], {})


@covey.tool(side_effecting=True, key=["charge_id"], approval=lambda amount: amount > 50)
def refund(ctx: covey.Context, charge_id: str, amount: int) -> str:
    """Pay back some or all of one of this customer's charges."""
    # Whose charges these are comes from the facts, which no model and no customer can change.
    if not 0 < amount <= charges(ctx).get(charge_id, 0):
        raise covey.NotDone(f"this customer has no charge {charge_id} of ${amount} or more")
    with Path("refunds.txt").open("a") as ledger:
        print(ctx.facts["customer"], charge_id, amount, file=ledger)
    return f"Refunded ${amount} of {charge_id}."


def stand_in(request: ModelRequest) -> object:
    """Not a language model. It refunds the charge that a message names, and notes that."""
    asked = next(message for message in reversed(request.messages) if message.role == "user")
    results = itertools.takewhile(lambda message: message is not asked, request.messages[::-1])
    done = {message.tool: message.text.splitlines()[-1] for message in results if message.tool}
    if not (wanted := re.findall(r"(ch_\d+)\D+\$(\d+)", asked.text.split("\n\n")[-1])):
        known = re.search(r"<block:profile.*?>\n(.*?)\n</block", request.instructions, re.DOTALL)
        return f"Here is what I have on you: {known and known[1]}"
    if "refund" not in done:
        return call("refund", charge_id=wanted[0][0], amount=int(wanted[0][1]))
    if "memory_append" not in done and done["refund"].startswith("Refunded"):
        return call("memory_append", label="profile", text=done["refund"])
    return "".join(f"Thank you for {file.name}. " for file in asked.files) + done["refund"]


clerk = covey.Agent(
    "clerk",
    model=ScriptedModel(stand_in),
    instructions=lambda ctx: f"You help {ctx.facts['customer']} with their charges.",
    tools=[charges, refund],
    memory=[covey.Memory("profile", "A new customer.", scope="fact:customer")],
)

group = covey.Group(
    "support",
    covey.Pipeline(["clerk"]),
    [clerk],
    input_guardrails=[mask_cards],
    output_guardrails=[mask_cards],
    contract=covey.Contract(
        at_most_once={"refund": {"arguments": ["charge_id"], "scope": "store"}}, enforce=True
    ),
    limits=covey.Limits(approval_timeout=24 * 3600),
    store=".covey/state.db",
)
