"""The simulator's speed and memory: `python benchmarks/sim.py [SEEDS]`.

Three agents in a pipeline that retries, with every fault on and a contract. A run is a whole seed:
its restarts, a person's answers, the resume after a clean failure, and any twin that it needs.
"""

import resource
import sys
import time

import covey


@covey.tool
def assess_risk(charge_id: str) -> str: ...


@covey.tool(side_effecting=True, idempotent=True, key=["charge_id"])
def refund(charge_id: str) -> str: ...


@covey.agent(tools=[assess_risk])
async def risk(ctx, message):
    return await ctx.call(assess_risk, charge_id="ch_104")


@covey.agent(tools=[refund])
async def billing(ctx, message):
    return await ctx.call(refund, charge_id="ch_104")


@covey.agent
async def reply(ctx, message):
    return f"Done: {message}"


def desk(members):
    return covey.Group(
        "support",
        covey.Pipeline([member.name for member in members], on_failure="retry"),
        members,
        contract=covey.Contract(
            required=["refund"],
            order=[("assess_risk", "refund")],
            at_most_once={"refund": ["charge_id"]},
        ),
    )


FUNCTIONS = desk([risk, billing, reply])
MODELS = desk(
    [
        covey.Agent(name, model="openai:never-called", tools=tools)
        for name, tools in (("risk", [assess_risk]), ("billing", [refund]), ("reply", []))
    ]
)


def speed(label, group):
    best = 0
    for _ in range(5):
        started = time.process_time()
        report = covey.sim.simulate(group, "Refund ch_104", seeds=2000)
        best = max(best, report.seeds / (time.process_time() - started))
        assert report.passed, report
    faults = sum(report.faults_fired.values()) / report.seeds
    print(f"{label}: {best:,.0f} runs a CPU-second, with {faults:.1f} faults a run")


def exhaustive(label, group):
    started = time.process_time()
    report = covey.sim.simulate(group, "Refund ch_104", exhaustive=2)
    assert report.coverage.proved, report
    print(f"{label}, in {time.process_time() - started:.0f} CPU-seconds: {report.coverage}")


def memory(seeds):
    def peak(done):
        if done in (seeds // 10, seeds):
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"peak memory after {done:,} seeds: {megabytes:.1f} MB")

    assert covey.sim.simulate(FUNCTIONS, "Refund ch_104", seeds=seeds, progress=peak).passed


if __name__ == "__main__":
    speed("function agents", FUNCTIONS)
    speed("model agents, with the cooperative stand-in", MODELS)
    exhaustive("function agents", FUNCTIONS)
    memory(int(sys.argv[1]) if sys.argv[1:] else 100_000)
