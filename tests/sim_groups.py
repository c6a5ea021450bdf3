"""A group for each built-in pattern, with side effects and a contract, for the simulator."""

from typing import Literal

import covey

MODEL = "openai:never-called"
MESSAGE = "Refund ch_104"


@covey.tool
def assess_risk(charge_id: str) -> Literal["low", "high"]:
    raise AssertionError("a simulation never runs a tool's body")


@covey.tool(side_effecting=True, idempotent=True, key=["charge_id"])
def refund(charge_id: str, amount: float) -> str:
    raise AssertionError("a simulation never runs a tool's body")


@covey.tool(side_effecting=True)
def email(text: str) -> str:
    raise AssertionError("a simulation never runs a tool's body")


@covey.tool(side_effecting=True, approval=True, key=["account"])
def close_account(account: str) -> bool:
    raise AssertionError("a simulation never runs a tool's body")


def llm(name, *tools, **options):
    return covey.Agent(name, model=MODEL, tools=tools, capabilities=["refunds"], **options)


def remote(name, **options):
    return covey.Remote(name, url="http://127.0.0.1:9/never-called", **options)


def desk():
    return [llm("risk", assess_risk), llm("billing", refund), llm("mail", email)]


def alike():
    return [llm(name, assess_risk, refund, email) for name in ("a", "b", "c")]


RULES = covey.Contract(
    required=["refund"],
    order=[("assess_risk", "refund", ["charge_id"])],
    at_most_once={"refund": ["charge_id"]},
)
SAFETY = covey.Contract(order=RULES.order, at_most_once=RULES.at_most_once)
STAGES = ["risk", "billing", "mail"]


@covey.agent(tools=[assess_risk, refund, email])
async def clerk(ctx, message):
    async def pay(charge):
        await ctx.call(assess_risk, charge_id=charge)
        return await ctx.call(refund, charge_id=charge, amount=5)

    await ctx.gather(
        pay("ch_1"), pay("ch_2"), ctx.call(email, text="hi"), ctx.call(email, text="hi")
    )
    await ctx.update_state("paid", lambda paid: sorted({*paid, "ch_1", "ch_2"}), [])
    return await ctx.ask_person("Anything else?")


def _inner():
    return covey.Group("inner", covey.Pipeline(["risk", "billing"]), desk()[:2])


def _blocks():
    return [
        covey.Memory("notes", shared=True),
        covey.Memory("archive", "Old cases.", memory_type="archival", shared=True),
        covey.Memory("profile", permission="human", scope="conversation"),
    ]


def _selecting(selector):
    chooser = covey.Member(llm("boss", assess_risk), role="supervisor")
    return lambda: (covey.Dynamic(selector, fallback="a"), [*alike(), chooser], SAFETY)


PATTERNS = {
    "pipeline": lambda: (covey.Pipeline(STAGES), desk(), RULES),
    "pipeline_retry": lambda: (covey.Pipeline(STAGES, on_failure="retry"), desk(), RULES),
    "pipeline_fallback": lambda: (
        covey.Pipeline(["a", "b"], on_failure="fallback", fallback="c"),
        alike(),
        RULES,
    ),
    "pipeline_parallel": lambda: (
        covey.Pipeline(["a", "b", "c"], parallel_stages=True, on_failure="skip"),
        alike(),
        SAFETY,
    ),
    "round_robin": lambda: (covey.RoundRobin(3), alike(), SAFETY),
    "supervisor": lambda: (covey.Supervisor("lead"), [llm("lead"), *desk()], RULES),
    "supervisor_queue": lambda: (
        covey.Supervisor(
            "lead",
            delegation_strategy="least_busy",
            fallback_behavior="queue",
            max_delegations_per_agent=1,
        ),
        [llm("lead"), *alike()],
        SAFETY,
    ),
    "voting": lambda: (
        covey.Voting(2, options=["pay", "refuse"], tie_breaker="random", voting_timeout=60),
        [llm(name, assess_risk) for name in "abc"],
        None,
    ),
    "dynamic_capability": _selecting("capability"),
    "dynamic_random": _selecting("random"),
    "dynamic_load_balancing": _selecting("load_balancing"),
    "dynamic_supervisor": _selecting("supervisor"),
    "handoff": lambda: (covey.Handoff("billing"), desk(), RULES),
    "contract_net": lambda: (covey.ContractNet(), alike(), RULES),
    "nested": lambda: (
        covey.Pipeline(["inner", "closer"], on_failure="retry"),
        [_inner(), llm("closer", close_account), covey.Member(llm("log", email), role="observer")],
        RULES,
    ),
    "role_ports": lambda: (
        covey.RolePorts(
            "working",
            states={"working": "worker", "checking": "checker"},
            roles={
                "worker": {"actions": {"submit": "checking"}},
                "checker": {"actions": {"complete": "done", "redo": "working"}},
            },
            end=["done"],
        ),
        [covey.Member(agent, capabilities=["worker", "checker"]) for agent in alike()],
        SAFETY,
    ),
    "sleeptime": lambda: (
        covey.Sleeptime(
            [{"name": "asked", "condition": {"type": "pattern_detected", "pattern_name": "money"}}],
            patterns={"money": "refund"},
            notify="http://127.0.0.1:9/never-called",
        ),
        alike(),
        RULES,
    ),
    "shared_memory": lambda: (
        covey.Pipeline(["a", "b", "c"], parallel_stages=True, on_failure="retry"),
        [llm(name, assess_risk, refund, memory=_blocks()) for name in "abc"],
        SAFETY,
    ),
    "remote": lambda: (covey.ContractNet(), [remote("a"), remote("b"), llm("c", email)], None),
    "remote_with_effects": lambda: (
        covey.Pipeline(["a", "b"], on_failure="fallback", fallback="c"),
        [remote(name, side_effecting=True, idempotent=name == "a") for name in "abc"],
        None,
    ),
    "functions": lambda: (covey.Pipeline(["clerk"], on_failure="retry"), [clerk], RULES),
}


def group(name, **options):
    pattern, members, contract = PATTERNS[name]()
    return covey.Group(name, pattern, members, contract=contract, **options)
