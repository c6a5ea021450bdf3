from pathlib import Path

import covey

CHARGES = {"a-104": {"ch_1": 25.0, "ch_2": 25.0}}


@covey.tool
def charges(ctx: covey.Context) -> dict[str, float]:
    """This customer's charges."""
    # The account is a fact of the run, so no model can be talked into naming another.
    return CHARGES[ctx.facts["account"]]


@covey.tool(side_effecting=True, key=["charge_id"], approval=True)
def refund(ctx: covey.Context, charge_id: str) -> str:
    """Pay a charge back."""
    if charge_id not in CHARGES[ctx.facts["account"]]:
        raise covey.NotDone(f"This customer has no charge {charge_id}.")
    with Path(__file__).with_name("refunds.txt").open("a") as file:
        print(charge_id, file=file)
    return f"Refunded {charge_id}."
