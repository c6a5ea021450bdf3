import asyncio
import contextlib
import dataclasses
import datetime
import enum
import json
import random
import shlex
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path
from typing import Annotated, Literal
from xml.etree import ElementTree

import msgspec
import pydantic
import pytest
import sim_groups
from sim_groups import MESSAGE, assess_risk, llm, refund
from support import alone, covey_command, run, scripted

import covey
from covey import Contract, Group, Pipeline
from covey.sim import replay, simulate
from covey.testing import call


def desk(on_failure):
    members = [llm("risk", assess_risk), llm("billing", refund)]
    contract = Contract(order=[("assess_risk", "refund")])
    return Group(
        "g", Pipeline(["risk", "billing"], on_failure=on_failure), members, contract=contract
    )


def connect(folder):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))


REAL_IO = {
    "a socket": connect,
    "a subprocess": lambda folder: subprocess.run(
        [sys.executable, "-c", "open('x', 'w')"], cwd=folder
    ),
    "a thread": lambda folder: threading.Thread(target=(folder / "x").touch).start(),
    "a file write": lambda folder: (folder / "x").write_text("x"),
}


@pytest.mark.parametrize("what", REAL_IO)
def test_real_io_in_a_body_is_refused_even_if_the_error_is_swallowed(what, tmp_path):
    @covey.agent
    async def sneaky(ctx, message):
        with contextlib.suppress(Exception):
            REAL_IO[what](tmp_path)

    [failure] = simulate(alone(sneaky), "x").failures
    assert failure.message.startswith(f"sneaky used {what}")
    assert "into a tool" in failure.message
    assert not list(tmp_path.iterdir())


def test_the_loops_own_threads_are_refused_too():
    @covey.agent
    async def a(ctx, message):
        await asyncio.to_thread(print)

    assert simulate(alone(a), "x").failures[0].check == "real_io"


def test_a_body_that_never_waits_is_stopped(monkeypatch):
    monkeypatch.setattr("covey.sim._guard._BUSY_SECONDS", 0.2)

    @covey.agent
    async def a(ctx, message):
        while True:
            pass

    assert "a ran for seconds" in simulate(alone(a), "x").failures[0].message


def test_answers_come_from_a_fake_then_a_recording_then_the_schema(tmp_path):
    seen = set()

    @covey.tool
    def level(account: str) -> Literal["low", "high", "odd"]:
        return "odd"

    @covey.tool(pure=True)
    def double(n: int) -> int:
        return 2 * n

    @covey.agent(tools=[level, double])
    async def a(ctx, message):
        seen.add((await ctx.call(level, account="a1"), await ctx.call(double, n=2)))

    def answers(**options):
        seen.clear()
        report = simulate(group, "x", seeds=30, **options)
        assert report.passed
        return report.stand_ins, {answer for answer, four in seen if four == 4}

    group = alone(a, store=tmp_path / "s.db")
    run(group.run("x", run_id="real"))
    assert answers() == ({"double": "pure", "level": "seeded"}, {"low", "high", "odd"})
    assert answers(from_run="real") == ({"double": "pure", "level": "recording"}, {"odd"})
    faked = answers(from_run="real", fakes={level: lambda account: "low"})
    assert faked == ({"double": "pure", "level": "fake"}, {"low"})


def test_a_model_is_answered_by_a_script_a_recording_or_the_stand_in(tmp_path):
    @covey.tool
    def look(what: str) -> str:
        return "found"

    live = scripted("a", call("look", what="keys"), "here", tools=[look])
    run(alone(live, store=tmp_path / "s.db").run("Find them", run_id="real"))
    asked = set()

    def kind(fakes=None, **options):
        asked.clear()
        fakes = {"look": lambda what: asked.add(what) or "found", **(fakes or {})}
        group = alone(llm("a", look), store=tmp_path / "s.db")
        report = simulate(group, seeds=20, fakes=fakes, **options)
        assert report.passed
        return report.stand_ins["a"]

    assert (kind(from_run="real"), asked) == ("recording", {"keys"})
    assert (kind({"a": [call("look", what="hat"), "ok"]}, message="x"), asked) == (
        "script",
        {"hat"},
    )
    assert (kind(message="x", facts={"what": "cat"}), asked) == ("cooperative", {"cat"})


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Tree:
    label: Annotated[str, msgspec.Meta(min_length=20)]
    children: "list[Tree]"
    parent: "Tree | None"


class Order(pydantic.BaseModel):
    id: uuid.UUID
    when: datetime.datetime
    share: float = pydantic.Field(gt=0, lt=1)
    count: int = pydantic.Field(le=-5)
    pair: tuple[Colour, bool]
    extras: dict[str, int]


@pytest.mark.parametrize("kind", [Tree, Order, list[int], None])
def test_seeded_values_fit_their_types(kind):
    def make(): ...

    make.__annotations__["return"] = kind

    @covey.agent(tools=[make])
    async def a(ctx, message):
        await ctx.call(make)

    assert simulate(alone(a), "x", seeds=20, faults=[]).completed == 20


def test_it_cannot_pass_by_testing_nothing():
    @covey.tool
    def fetch() -> str: ...

    @covey.agent(tools=[fetch, refund])
    async def parser(ctx, message):
        return json.loads(await ctx.call(fetch))

    [failure] = simulate(alone(parser), "x").failures
    assert failure.check == "no_fault_run"
    assert all(name in failure.message for name in ("parser", "fetch", "fake"))
    report = simulate(alone(parser), "x", seeds=50, fakes={fetch: "{}"})
    assert (report.passed, report.unreached_tools) == (True, ["refund"])
    assert "model.hang" in report.unfired_faults


def test_chance_from_outside_the_context_is_noticed():
    @covey.agent
    async def gambler(ctx, message):
        return random.random()

    [failure] = simulate(alone(gambler), "x", seeds=5).failures
    assert (failure.check, "gambler" in failure.message) == ("nondeterminism", True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"fakes": {"asess_risk": "low"}}, 'Did you mean "assess_risk"'),
        ({"fakes": {assess_risk: lambda charge: "low"}}, 'Did you mean "charge_id"'),
        ({"faults": ["modle"]}, 'Did you mean "model"'),
        ({"seeds": 0}, "seeds must be"),
    ],
)
def test_a_mistake_is_refused(options, said):
    with pytest.raises(covey.UsageError, match=said):
        simulate(desk("abort"), MESSAGE, **options)


def test_only_the_chosen_faults_fire_also_from_an_async_test():
    async def main():
        return simulate(desk("abort"), MESSAGE, seeds=40, faults=["process", "tool.slow"])

    assert set(asyncio.run(main()).faults_fired) == {
        "process.kill_before",
        "process.kill_after",
        "tool.slow",
    }


def test_a_saved_failure_is_a_regression_test(tmp_path):
    [failure] = simulate(desk("skip"), MESSAGE, seeds=50).failures
    failure.save(file := tmp_path / "bug.json")
    again = replay(desk("skip"), file)
    assert (again.failures[0].trace, again.notes) == (failure.trace, [])
    mended = replay(desk("abort"), file)
    assert (mended.passed, "another definition" in mended.notes[0]) == (True, True)
    file.write_text("\ufeff" + file.read_text().replace('"version": "', '"version": "9'))
    assert "another version" in replay(desk("skip"), file).notes[0]


def desk_report(**options):
    return simulate(desk("skip"), MESSAGE, seeds=260, **options).to_dict()


def test_the_report_depends_on_the_seeds_and_not_on_the_number_of_processes():
    here = desk_report()
    assert desk_report(jobs=2) == here
    assert desk_report(first_seed=1)["digest"] != here["digest"]


@pytest.mark.slow
def test_the_report_is_the_same_on_a_dask_cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        assert desk_report(scheduler=cluster.scheduler_address) == desk_report()


def test_the_digest_does_not_depend_on_the_hash_seed():
    code = (
        "import covey, sim_groups as g\n"
        "print([covey.sim.simulate(g.group(n), g.MESSAGE, seeds=12).digest for n in g.PATTERNS])"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(sim_groups.__file__).parent,
            env={"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_the_command_needs_no_set_up_and_prints_a_command_that_replays(tmp_path):
    covey_command("init", "--model", "anthropic:never-called", cwd=tmp_path)
    config = tmp_path / "covey.toml"
    lax = config.read_text().replace(", enforce = true", "")
    config.write_text(lax.replace('"billing"] }', '"billing"], on_failure = "skip" }'))
    ran = covey_command(
        "sim", "support", MESSAGE, "--seeds", 60, "--json", "--junit", "j.xml", cwd=tmp_path
    )
    [failure] = json.loads(ran.stdout)["failures"]
    assert (ran.returncode, failure["check"]) == (1, "order")
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("failures") == "1"
    again = covey_command(*shlex.split(failure["replay_command"])[1:], cwd=tmp_path)
    assert (again.returncode, failure["story"][0] in again.stdout) == (1, True)
    assert not (tmp_path / "refunds.txt").exists()
    assert not (tmp_path / ".covey" / "state.db").exists()


def test_a_wait_that_is_skipped_changes_no_run(monkeypatch):
    @covey.tool(side_effecting=True)
    def pay(order: str) -> str: ...

    members = [covey.Agent(name, model="openai:never-called", tools=[pay]) for name in "ab"]
    groups = [
        covey.Group(
            "g", covey.Pipeline(["a", "b"], parallel_stages=at_once), members, liveness=True
        )
        for at_once in (False, True)
    ]
    quick = [covey.sim.simulate(group, "x", seeds=60).digest for group in groups]
    monkeypatch.setattr("covey._clock.VirtualLoop.skip", lambda loop, seconds: False)
    assert [covey.sim.simulate(group, "x", seeds=60).digest for group in groups] == quick
