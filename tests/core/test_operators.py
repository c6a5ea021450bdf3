"""What people, second processes and the store itself do to a run that is under way."""

import asyncio
import contextlib
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading

import pytest
from support import COVEY, Own, covey_command, covey_in_process, run, says, wait_until

import covey
from covey import Group, Limits, Pipeline
from covey.types import StoreError


def desk(store, paid, gate=None, **options):
    """A clerk who waits for `gate`, and then pays for each word of the message."""

    @covey.tool(side_effecting=True, approval=options.pop("approval", False))
    async def pay(order: str) -> str:
        paid.append(order)
        return "paid"

    @covey.agent(tools=[pay])
    async def clerk(ctx, message):
        if gate is not None:
            gate.reached.set()
            await gate.opened.wait()
        return " ".join([await ctx.call(pay, order=order) for order in message.split()])

    return Group("desk", Pipeline(["clerk"]), [clerk], store=store, **options)


class Gate:
    def __init__(self):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()

    async def hold(self, call):
        task = asyncio.ensure_future(call)
        await self.reached.wait()
        return task


@pytest.fixture
def store(tmp_path):
    return tmp_path / "data" / "state.db"


def test_a_second_answer_does_not_go_to_the_next_request(store):
    paid = []
    group = desk(store, paid, approval=True)
    [first] = run(group.run("a b", run_id="r")).pending
    [second] = run(group.approve("r", first.id)).pending
    assert first.id in str(first) and first.id != second.id
    for late in (group.approve, group.deny):
        with pytest.raises(covey.UsageError, match="has been answered already"):
            run(late("r", first.id))
    assert paid == ["a"]
    assert run(group.approve("r")).output == "paid paid"  # as released: without an id


def test_concurrent_approvals_of_one_request_do_not_approve_the_next(store):
    paid = []

    async def main():
        [request] = (await desk(store, paid, approval=True).run("a b", run_id="r")).pending
        answers = [desk(store, paid, approval=True).approve("r", request.id) for _ in range(8)]
        return await asyncio.gather(*answers, return_exceptions=True)

    refused = [each for each in asyncio.run(main()) if isinstance(each, covey.UsageError)]
    assert (len(refused), paid) == (7, ["a"])


def test_a_driver_that_lost_its_lock_is_fenced_by_the_next(store):
    paid = []

    async def main():
        first = await (gate := Gate()).hold(desk(store, paid, gate).run("a", run_id="r"))
        store.with_name("state.db-locks").unlink()
        program = "import asyncio, sys, pathlib, test_operators as t; paid = []; " + (
            "asyncio.run(t.desk(pathlib.Path(sys.argv[1]), paid).resume('r')); print(*paid)"
        )
        here = {"PYTHONPATH": ":".join([__file__.rpartition("/")[0], *sys.path])}
        other = subprocess.check_output([sys.executable, "-c", program, store], env=here, text=True)
        gate.opened.set()
        with pytest.raises(covey.UsageError, match="taken over"):
            await first
        return other.split()

    assert (asyncio.run(main()), paid) == (["a"], [])


@pytest.mark.parametrize(
    "damage",
    [
        lambda store: store.unlink(),
        lambda store: shutil.rmtree(store.parent),
        lambda store: store.write_bytes(b""),
        lambda store: store.with_name("state.db-wal").unlink(),
        lambda store: shutil.copy(store, store.with_name("copy")).replace(store),
    ],
    ids=["deleted", "folder deleted", "emptied", "log deleted", "replaced"],
)
def test_a_store_that_has_gone_takes_no_effect_and_no_new_run(store, damage):
    paid = []

    async def main():
        group = desk(store, paid, gate := Gate())
        running = await gate.hold(group.run("a", run_id="r"))
        damage(store)
        gate.opened.set()
        for attempt in (running, group.run("b")):
            with pytest.raises(StoreError, match="deleted, emptied or replaced"):
                await attempt

    asyncio.run(main())
    assert paid == []


def test_a_locked_store_pauses_a_run_and_not_the_loop(store):
    paid = []

    async def main():
        group = desk(store, paid, gate := Gate(), limits=Limits(turn_timeout=2))
        running = await gate.hold(group.run("a", run_id="r"))
        with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            gate.opened.set()
            await asyncio.sleep(3)  # longer than the member may take
            assert (await group.result("r")).error.code == "UNFINISHED" and paid == []
        return await running

    assert (run(main()).output, paid) == ("paid", ["a"])


def test_the_wait_for_a_conversation_has_a_limit(store):
    paid = []

    async def main():
        group = desk(store, paid, gate := Gate(), limits=Limits(queue_timeout=0.1))
        running = await gate.hold(group.run("a", run_id="first", conversation="c"))
        with pytest.raises(covey.UsageError, match=r'stayed busy.*queue_timeout.*"first"'):
            await group.run("b", run_id="second", conversation="c")
        gate.opened.set()
        await running
        await group.run("b", run_id="second", conversation="c")

    run(main())
    assert paid == ["a", "b"]


@pytest.mark.parametrize(
    ("message", "options", "named"),
    [
        ("x" * 4_000_001, {}, "The message"),
        ("x", {"run_id": "r" * 501}, "The run id"),
        ("x", {"conversation": "c" * 501}, "The conversation's name"),
        ("x", {"facts": {"big": "x" * 4_000_001}}, "The set of facts"),
    ],
    ids=["message", "run id", "conversation", "facts"],
)
def test_what_is_too_long_is_refused_and_not_stored(store, message, options, named):
    with pytest.raises(covey.UsageError, match=named):
        run(Group("g", Pipeline(["a"]), [says("a")], store=store).run(message, **options))
    assert sum(file.stat().st_size for file in store.parent.iterdir()) < 1_000_000


def test_a_tool_that_hangs_cannot_take_all_threads():
    let_go, entered = threading.Event(), []

    @covey.tool(timeout=0.01)
    def stuck() -> str:
        entered.append(1)
        let_go.wait()
        return ""

    async def pattern(ctx, message):
        for _ in range(10_000):  # on a busy machine, a call may time out before it is refused
            try:
                await ctx.call(stuck)
            except covey.Failure as failure:
                if failure.code != "TIMEOUT":
                    raise

    try:
        result = asyncio.run(Group("g", Own(pattern), [says("a")]).run("go"))
    finally:
        let_go.set()
    assert len(entered) <= 64 and "still hold their threads" in result.error.message


@pytest.mark.parametrize("spare_starts", [0.5, 1.5])
@pytest.mark.parametrize("stopped_at", [n / 4 + 0.1 for n in range(12)])
def test_a_hedge_makes_one_effect_wherever_it_is_stopped(spare_starts, stopped_at):
    paid = []

    @covey.tool(side_effecting=True)
    async def refund(order: str) -> str:
        paid.append(order)
        await asyncio.sleep(1)
        return "ok"

    async def body(ctx, message):
        await ctx.call(refund, order="o1")
        await ctx.sleep(2 if ctx.agent == "main" else 0.5)
        return ctx.agent

    async def hedge(ctx, message):
        async def later():
            await ctx.sleep(spare_starts)
            return await ctx.ask("spare", message, task="answer")

        _, winner = await ctx.race(ctx.ask("main", message, task="answer"), later())
        await ctx.sleep(2)
        return winner

    members = [covey.agent(body, name=name, tools=[refund]) for name in ("main", "spare")]
    group = Group("g", Own(hedge), members)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(group.run("go", run_id="r"), stopped_at)
        return await group.resume("r")

    assert (run(main()).status, paid) == ("completed", ["o1"])


@pytest.mark.parametrize("refused", ["a", "b", "c"])
def test_a_fan_out_that_is_retried_after_not_done_waits_for_no_person(refused):
    paid, refusals = [], [refused]

    @covey.tool(side_effecting=True)
    async def pay(order: str) -> str:
        await asyncio.sleep("cab".index(order))
        if order in refusals:
            raise covey.NotDone(f"busy with {refusals.pop()}")
        paid.append(order)
        return "paid"

    @covey.agent(tools=[pay])
    async def clerk(ctx, message):
        return await ctx.gather(*(ctx.call(pay, order=order) for order in "abc"))

    result = run(Group("g", Pipeline(["clerk"], on_failure="retry"), [clerk]).run("go"))
    assert (result.status, sorted(paid)) == ("completed", ["a", "b", "c"])


SLOW_PAYMENT = """
import asyncio, pathlib, covey

@covey.tool(side_effecting=True)
async def pay(card: str) -> str:
    with open("ledger", "a") as ledger:
        print("paid", file=ledger)
    while not pathlib.Path("finish").exists():
        await asyncio.sleep(0.01)
    return "paid"

@covey.agent(tools=[pay])
async def clerk(ctx, message):
    await ctx.call(pay, card=message)
    while not pathlib.Path("resumed").exists():
        await asyncio.sleep(0.01)
    return "done"

limits = covey.Limits(grace=60)
group = covey.Group("g", covey.Pipeline(["clerk"]), [clerk], limits=limits, store="state.db")
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_lets_a_running_side_effect_finish(tmp_path, stop):
    (tmp_path / "slow.py").write_text(SLOW_PAYMENT)
    command = ["run", "slow:group", "4111", "--run-id", "r"]
    with subprocess.Popen([*COVEY, *command], cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "ledger").exists)
        process.send_signal(stop)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        (tmp_path / "finish").touch()
    assert process.returncode != 0
    (tmp_path / "resumed").touch()
    assert covey_command(*command, cwd=tmp_path).returncode == 0
    assert (tmp_path / "ledger").read_text() == "paid\n"


def test_a_redacted_run_has_no_key_to_test_guesses_against(store):
    result = run(desk(store, []).run("4111", run_id="r"))
    [key] = {call.payload["key"] for call in result.trace.calls("pay")}
    export = ["runs", "export", "r", "--store", store]
    assert key in covey_in_process(*export).stdout
    redacted = covey_in_process(*export, "--redact").stdout
    assert '"pay"' in redacted and key not in redacted and "4111" not in redacted
