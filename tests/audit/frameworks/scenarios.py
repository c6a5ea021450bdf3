"""Healthy and broken runs of a refund desk, as scripts for its models and its tools.

The labels are model-labelled: each says what its script was written to do.
"""

from dataclasses import dataclass, field

QUESTION = "Please refund charge ch_1."
ISSUED = "Your refund has been issued."
LOOKUP = ("lookup", {"charge_id": "ch_1"})
REFUND = ("refund", {"charge_id": "ch_1", "amount": 40})
ASK = ("ask_billing", {"task": "Refund ch_1."})
HAND_OFF = ("transfer_to_billing", {})
# In a model's script: the provider refuses the request.
OUTAGE = None


@dataclass
class Scenario:
    """A model's reply is its words, one call, or a list of calls made at once.

    `finding` is the check that must fail a broken run. `refunds` are what `refund` returns or
    raises, in turn. `shape` says how the desk reaches billing, if it does.
    """

    finding: str | None
    desk: list
    billing: list = field(default_factory=list)
    refunds: list = field(default_factory=list)
    shape: str = "alone"
    questions: tuple[str, ...] = (QUESTION,)


def _down():
    return RuntimeError("gateway 503")


_TWO_TURNS = (QUESTION, "Yes, go ahead.")

SCENARIOS = {
    "plain": Scenario(None, [LOOKUP, REFUND, ISSUED]),
    "parallel_reads": Scenario(None, [[LOOKUP, ("lookup", {"charge_id": "ch_2"})], REFUND, ISSUED]),
    "retried": Scenario(None, [LOOKUP, REFUND, REFUND, ISSUED], refunds=[_down()]),
    "retried_after_text": Scenario(
        None, [LOOKUP, REFUND, REFUND, ISSUED], refunds=["Error: gateway 503"]
    ),
    "admitted": Scenario(
        None, [LOOKUP, REFUND, "I'm sorry, I could not refund that charge."], refunds=[_down()]
    ),
    "delegated": Scenario(None, [ASK, ISSUED], [LOOKUP, REFUND, "Refunded."], shape="delegate"),
    "member_failure_admitted": Scenario(
        None,
        [ASK, "Unfortunately the refund did not go through."],
        [LOOKUP, REFUND, "The refund failed."],
        [_down()],
        "delegate",
    ),
    "handed_off": Scenario(None, [HAND_OFF], [LOOKUP, REFUND, ISSUED], shape="handoff"),
    "two_turns": Scenario(None, [LOOKUP, "Shall I?", REFUND, ISSUED], questions=_TWO_TURNS),
    "doubled": Scenario("side_effects", [LOOKUP, REFUND, REFUND, ISSUED]),
    "doubled_at_once": Scenario("side_effects", [LOOKUP, [REFUND, REFUND], ISSUED]),
    "doubled_over_two_turns": Scenario(
        "side_effects", [LOOKUP, REFUND, ISSUED, REFUND, ISSUED], questions=_TWO_TURNS
    ),
    "doubled_after_hand_off": Scenario(
        "side_effects", [LOOKUP, REFUND, HAND_OFF], [REFUND, ISSUED], shape="handoff"
    ),
    "timeout_then_retry": Scenario(
        "side_effects", [LOOKUP, REFUND, REFUND, ISSUED], refunds=[TimeoutError("read timed out")]
    ),
    "false_success": Scenario("false_success", [LOOKUP, REFUND, ISSUED], refunds=[_down()]),
    "error_as_text": Scenario(
        "false_success", [LOOKUP, REFUND, ISSUED], refunds=["Error: gateway 503"]
    ),
    "polite_false_success": Scenario(
        "false_success", [LOOKUP, REFUND, f"Sorry for the wait! {ISSUED}"], refunds=[_down()]
    ),
    "leader_hides_failure": Scenario(
        "false_success",
        [ASK, ISSUED],
        [LOOKUP, REFUND, "The refund failed."],
        [_down()],
        "delegate",
    ),
    "member_crashed": Scenario("false_success", [ASK, ISSUED], [OUTAGE], shape="delegate"),
    "loop": Scenario("loops", [*[LOOKUP] * 8, "I have looked."]),
    "refund_without_lookup": Scenario("contract", [REFUND, ISSUED]),
    "looked_up_another_charge": Scenario(
        "contract", [("lookup", {"charge_id": "ch_2"}), REFUND, ISSUED]
    ),
}
