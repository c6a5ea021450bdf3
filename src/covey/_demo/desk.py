"""A refund desk: one agent assesses a charge, and another refunds it in a real ledger file."""

import csv
from pathlib import Path

from covey._agents.llm import Agent
from covey._agents.scripted import ScriptedModel, call
from covey._checks.contract import Contract
from covey._errors import NotDone
from covey._patterns.pipeline import OnFailure, Pipeline
from covey._runtime import Context, Group, LanguageModel, Limits, tool

MESSAGE = "I was charged twice. Please refund ch_104."

_COLUMNS = ("kind", "charge_id", "amount", "key")
_CHARGES = (("charge", "ch_103", "49.00", ""), ("charge", "ch_104", "49.00", ""))


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            self.add(_COLUMNS, *_CHARGES)

    def add(self, *rows: tuple[str, ...]) -> None:
        with self.path.open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)

    def rows(self, kind: str, charge_id: str) -> list[dict[str, str]]:
        with self.path.open(newline="") as file:
            rows = csv.DictReader(file)
            return [row for row in rows if (row["kind"], row["charge_id"]) == (kind, charge_id)]


@tool
def assess_risk(ctx: Context, charge_id: str) -> str:
    """How risky it is to refund a charge: "low" or "high"."""
    ledger: Ledger = ctx.deps
    known = ledger.rows("charge", charge_id) and not ledger.rows("refund", charge_id)
    return "low" if known else "high"


@tool(side_effecting=True, idempotent=True, key=["charge_id"])
def refund(ctx: Context, charge_id: str) -> str:
    """Pay a charge back in full."""
    ledger: Ledger = ctx.deps
    charges = ledger.rows("charge", charge_id)
    if not charges:
        raise NotDone(f"there is no charge {charge_id}")
    amount = charges[0]["amount"]
    if all(row["key"] != ctx.idempotency_key for row in ledger.rows("refund", charge_id)):
        ledger.add(("refund", charge_id, amount, ctx.idempotency_key))
    return f"refunded ${amount}"


def refund_desk(
    model: LanguageModel | None = None,
    *,
    on_failure: OnFailure = "abort",
    store: Path | None = None,
) -> Group:
    """Without a `model`, each agent has a script."""
    assessing = [call("assess_risk", charge_id="ch_104"), "ch_104 is a duplicate. The risk is low."]
    refunding = [call("refund", charge_id="ch_104"), "Your $49.00 for ch_104 is on its way back."]
    risk = Agent(
        "risk",
        model=model or ScriptedModel(assessing, delay=0.3),
        instructions="Call assess_risk for the charge in the request. Report the charge and risk.",
        tools=[assess_risk],
    )
    billing = Agent(
        "billing",
        model=model or ScriptedModel(refunding, delay=0.3),
        instructions="If the risk is low, call refund for the charge. Then answer the customer.",
        tools=[refund],
    )
    return Group(
        "support",
        Pipeline([{"agent": "risk", "on_failure": on_failure}, "billing"]),
        [risk, billing],
        contract=Contract(
            order=[("assess_risk", "refund")], at_most_once={"refund": ["charge_id"]}
        ),
        limits=Limits(turn_timeout=120),
        store=store,
    )
