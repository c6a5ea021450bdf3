"""Correct code gives no finding. The real clock and real chance give one where they are used."""

import asyncio
import contextlib
import datetime
import logging
import os
import random
import secrets
import time
import uuid
from datetime import date
from random import random as draw
from time import sleep

import anyio
import pytest
from sim_corpus import TOOLS, check, checker, confirm, email, led_by, member, pay, pay_once, retried

import covey
from covey import Failure, Group, Pipeline
from covey.sim import simulate
from covey.testing import VirtualClock

SEEDS = int(os.environ.get("COVEY_SEEDS", 150))
SHARED_SLOTS, SHARED_LOCK = asyncio.Semaphore(2), asyncio.Lock()
CORRECT = {}


def correct(body):
    return CORRECT.setdefault(body.__name__, body)


async def settle(ctx, order):
    await ctx.call(check, order=order)
    return await ctx.call(pay, order=order)


@correct
async def a_modules_semaphore(ctx, message):
    async def one(order):
        async with SHARED_SLOTS:
            await settle(ctx, order)

    await ctx.gather(*map(one, "abcd"))


@correct
async def a_lock_around_a_read_and_a_write(ctx, message):
    async def one(order):
        async with SHARED_LOCK:
            seen = await ctx.get_state("seen", [])
            await ctx.call(check, order=order)
            await ctx.set_state("seen", sorted({*seen, order}))

    await asyncio.gather(*map(one, "abc"))


@correct
async def a_queue_with_workers(ctx, message):
    queue = asyncio.Queue(maxsize=1)

    async def work():
        while True:
            await settle(ctx, await queue.get())
            queue.task_done()

    async with asyncio.TaskGroup() as group:
        workers = [group.create_task(work()) for _ in range(2)]
        for order in "abcd":
            await queue.put(order)
        await queue.join()
        for worker in workers:
            worker.cancel()


@correct
async def a_task_group(ctx, message):
    async with asyncio.TaskGroup() as group:
        for order in "abcd":
            group.create_task(settle(ctx, order))


@correct
async def results_as_they_complete(ctx, message):
    return sorted([await one for one in asyncio.as_completed([settle(ctx, o) for o in "abc"])])


@correct
async def a_wait_for_the_first_error(ctx, message):
    tasks = [asyncio.create_task(settle(ctx, order)) for order in "abc"]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    for task in pending:
        task.cancel()
    return [task.result() for task in done]


@correct
async def a_timeout_and_a_condition(ctx, message):
    ready, found = asyncio.Condition(), []

    async def produce():
        answer = None
        with contextlib.suppress(TimeoutError, Failure):
            async with asyncio.timeout(5):
                answer = await ctx.call(check, order="a")
        async with ready:
            found.append(answer)
            ready.notify_all()

    async def consume():
        async with ready:
            await ready.wait_for(lambda: found)
        await ctx.call(pay_once, order="a")

    await ctx.gather(consume(), produce())


@correct
async def anyio_as_other_frameworks_use_it(ctx, message):
    limiter = anyio.CapacityLimiter(2)
    send, receive = anyio.create_memory_object_stream(3)

    async def one(order):
        async with limiter:
            with anyio.move_on_after(30):
                await send.send(await settle(ctx, order))

    with send, receive:
        async with anyio.create_task_group() as group:
            for order in "abc":
                group.start_soon(one, order)


@correct
async def the_same_effect_twice_on_purpose(ctx, message):
    for _ in range(2):
        await ctx.call(email, text="Reminder")
        await ctx.call(check, order="a")


@correct
async def as_many_as_chance_says(ctx, message):
    for _ in range(1 + (ctx.random() < 0.5)):
        await ctx.call(email, text="Reminder")
    await ctx.call(check, order="a")


@correct
async def an_alert_and_a_count_for_each_failure(ctx, message):
    for _ in range(3):
        try:
            return await ctx.call(check, order="a")
        except Failure:
            await ctx.call(email, text="The check failed")
            await ctx.update_state("failures", lambda count: count + 1, 0)
    return "gave up"


@correct
async def another_message_when_it_goes_wrong(ctx, message):
    await ctx.call(email, text="We have your order")
    with contextlib.suppress(Failure):
        return await ctx.call(confirm, order="a")
    return await ctx.call(email, text="It will be late")


@correct
async def a_status_and_a_time_are_set_again(ctx, message):
    await ctx.set_state("status", "working")
    await ctx.update_state("last_seen", lambda seen: max(seen, ctx.now()), 0)
    await ctx.call(check, order="a")
    await ctx.set_state("status", "done")


@correct
async def recorded_chance_and_a_librarys_clock(ctx, message):
    logging.makeLogRecord({"msg": "stamped by the library"})
    started, ticket = ctx.decide(time.time), ctx.decide(lambda: uuid.uuid4().hex)
    await ctx.call(check, order=f"{ticket} {started} {random.Random(7).random()}")
    return time.strftime("%Y", time.gmtime(ctx.now()))


@pytest.mark.timeout(20 + SEEDS // 5)
@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_gives_no_finding(name):
    report = simulate(retried(CORRECT[name]), "x", seeds=SEEDS)
    assert (report.passed, report.completed > SEEDS / 3) == (True, True), report


def test_a_repeat_that_is_meant_can_be_allowed(tmp_path):
    async def clerk(ctx, message):
        await ctx.update_state("attempts", lambda count: count + 1, 0)
        await ctx.memory.append("log", f"began at {ctx.now()}")
        for _ in range(2):
            await ctx.call(pay, order="deposit")
            with contextlib.suppress(Failure):
                return await ctx.call(confirm, order="a")
            await ctx.call(email, text=f"Give the deposit back, as of {ctx.now()}")
        raise Failure("no luck")

    def found(*allowed):
        group = retried(clerk, memory=[covey.Memory("log")])
        report = simulate(group, "x", exhaustive=1, faults=["tool.error"], may_repeat=allowed)
        assert all(name in str(report).rpartition("Not checked")[2] for name in allowed)
        return {
            name
            for f in report.failures
            for name in ('attempts"', "log", "pay")
            if name in f.message
        }

    assert found() == {'attempts"', "log", "pay"}
    assert found("pay") == {'attempts"', "log"}
    assert found("attempts", "log", "pay") == set()


def test_runs_side_by_side_may_fill_one_cache_and_note_who_came_last():
    async def desk(ctx, order):
        await ctx.get_state("latest")
        if await ctx.get_state("rates") is None:
            rates = await ctx.call(check, order="rates")
            await ctx.set_state("rates", {"rates": rates, "read": ctx.now()})
        await ctx.set_state("latest", order)
        await ctx.call(pay_once, order=order)

    report = simulate(led_by(desk), ["o1", "o2"], together=True, seeds=SEEDS)
    assert report.passed, report


def test_a_lost_update_between_plain_tasks_is_found():
    async def clerk(ctx, message):
        async def one(order):
            seen = await ctx.get_state("seen", [])
            await ctx.call(check, order=order)
            await ctx.set_state("seen", [*seen, order])

        await asyncio.gather(*map(one, "ab"))

    assert simulate(retried(clerk), "x", seeds=1).failures[0].check == "lost_update"


SLIPS = {
    "time.sleep": (lambda: time.sleep(3600), "ctx.sleep"),
    "time.sleep, imported": (lambda: sleep(3600), "ctx.sleep"),
    "time.time": (lambda: time.time(), "ctx.now"),
    "time.monotonic": (lambda: time.monotonic(), "ctx.now"),
    "time.strftime": (lambda: time.strftime("%Y"), "ctx.now"),
    "datetime.now": (lambda: datetime.datetime.now(datetime.UTC), "ctx.now"),
    "date.today": (lambda: date.today(), "ctx.now"),
    "random.random": (lambda: draw(), "ctx.random"),
    "random.shuffle": (lambda: random.shuffle([1, 2]), "ctx.random"),
    "random.Random": (lambda: random.Random().random(), "ctx.random"),
    "uuid.uuid4": (lambda: uuid.uuid4(), "ctx.decide"),
    "uuid.uuid4, stored": (lambda make=uuid.uuid4: make(), "ctx.decide"),
    "secrets.token_hex": (lambda: secrets.token_hex(), "ctx.decide"),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_mistake_is_caught_on_a_path_that_only_a_fault_opens(name):
    slip, instead = SLIPS[name]

    async def clerk(ctx, message):
        try:
            await ctx.call(check, order="a")
        except Failure:
            slip()  # what it gives goes nowhere, so no second run could tell

    [failure] = simulate(retried(clerk), "x", exhaustive=1, faults=["tool.error"]).failures
    place = f"test_ordinary_code.py:{slip.__code__.co_firstlineno}"
    assert failure.message.startswith(f"clerk called {name.partition(',')[0]} at {place}")
    assert (failure.check, instead in failure.message) == ("nondeterminism", True)


def test_a_generator_with_a_seed_is_no_slip():
    async def clerk(ctx, message):
        return random.Random(7).random(), random.Random(x=message).random()

    assert simulate(retried(clerk), "x", seeds=5).passed


def test_a_library_may_make_up_ids_and_they_repeat():
    # As if it were installed: its code has no file of its own, and its module is a library's.
    library = {"__name__": "framework", "__file__": anyio.__file__}
    source = (
        "import random, uuid\n"
        "from uuid import uuid4\n"
        "def new_id(): return uuid4().hex + uuid.uuid4().hex + str(random.random())"
    )
    exec(source, library)

    async def clerk(ctx, message):
        return library["new_id"]()

    assert simulate(retried(clerk), "x", seeds=5).passed


def test_a_pure_tool_and_a_fake_may_read_the_clock():
    @covey.tool(pure=True)
    def stamp() -> float:
        return time.time()

    @covey.agent(tools=[stamp, *TOOLS])
    async def clerk(ctx, message):
        return await ctx.call(stamp), await ctx.call(check, order="a")

    fakes = {check: lambda: str(time.time() > 0)}
    assert simulate(Group("g", Pipeline(["clerk"]), [clerk]), "x", seeds=20, fakes=fakes).passed


def test_the_real_functions_are_back_afterwards():
    def functions():
        return (
            time.time,
            sleep,
            draw,
            uuid.uuid4,
            vars(datetime.datetime)["now"],
            asyncio.as_completed,
        )

    before = functions()
    simulate(led_by(a_modules_semaphore, checker, member(settle)), "x", seeds=2)
    assert functions() == before
    assert abs(datetime.datetime.now().timestamp() - time.time()) < 60


def test_the_virtual_loop_takes_a_task_factory():
    made = []

    def factory(loop, coroutine, **options):
        made.append(task := asyncio.Task(coroutine, loop=loop, **options))
        return task

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        return await asyncio.create_task(asyncio.sleep(60, "woke"), name="nap")

    assert (VirtualClock().run(main()), made[0].get_name()) == ("woke", "nap")
