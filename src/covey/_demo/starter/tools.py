from pathlib import Path

import covey

REFUNDS = Path(__file__).with_name("refunds.txt")


@covey.tool
def assess_risk(charge_id: str) -> str:
    """How risky it is to refund a charge: "low" or "high"."""
    return "low" if charge_id.startswith("ch_") else "high"


@covey.tool(side_effecting=True, key=["charge_id"])
def refund(charge_id: str) -> str:
    """Pay a charge back."""
    with REFUNDS.open("a") as file:
        print(charge_id, file=file)
    return f"Refunded {charge_id}."
