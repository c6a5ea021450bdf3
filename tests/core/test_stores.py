"""One suite for every store that processes can share, and what only PostgreSQL can meet."""

import asyncio
import contextlib
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from ports import free_port
from postgres_server import PASSWORD
from support import Own, covey_command, covey_in_process, says

import covey
from covey._config.project import Project
from covey._runtime import StoreUnavailable, open_service, service_of, store_place
from covey._runtime import operations as op
from covey.types import StoreError

ledger = Counter()


@pytest.fixture(autouse=True)
def _clear_ledger():
    ledger.clear()


@covey.tool(side_effecting=True)
async def refund(charge: str) -> str:
    ledger[charge] += 1
    return "refunded"


@covey.tool(side_effecting=True, approval=True)
async def wire(charge: str) -> str:
    ledger[charge] += 1
    return "wired"


@covey.agent(tools=[refund, wire], memory=[covey.Memory("notes", memory_type="archival")])
async def clerk(ctx, message):
    verb, _, rest = message.partition(" ")
    if verb in ("refund", "wire"):
        return await ctx.call(verb, charge=rest)
    if verb == "note":
        await ctx.memory.append("notes", rest)
    if verb == "find":
        return [hit.text for hit in await ctx.memory.search(rest)]
    if verb == "recall":
        return [each.text for each in ctx.history]
    if verb == "count":
        await asyncio.sleep(0.01)
        return len(ctx.history) // 2
    return message


def desk(store, **options):
    """Each call gives what another process would have: a group with a service of its own."""
    return covey.Group("desk", covey.RoundRobin(), [clerk], store=store, **options)


async def at_once(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def test_any_text_comes_back_as_it_went_in(store):
    odd = "a\0b \uffff0 \\u0000 '; DROP TABLE runs; -- ?1 $1 %s 𝄞"
    options = {"run_id": odd, "conversation": odd, "facts": {odd: odd}}
    assert asyncio.run(desk(store).run(odd, **options)).output == odd
    assert asyncio.run(desk(store).result(odd)).output == odd
    assert asyncio.run(desk(store).run("recall", conversation=odd)).output == [odd, odd]
    assert desk(store).forget(odd).runs == 2


def test_only_one_of_many_answers_to_a_request_is_accepted(store):
    async def main():
        [request] = (await desk(store).run("wire 1", run_id="r")).pending
        return await at_once(desk(store).approve("r", request.id) for _ in range(8))

    outcomes = Counter(type(each).__name__ for each in asyncio.run(main()))
    assert (outcomes, ledger) == ({"Result": 1, "UsageError": 7}, {"1": 1})


def test_a_conversations_runs_take_turns(store):
    runs = asyncio.run(at_once(desk(store).run("count", conversation="c") for _ in range(12)))
    assert sorted(run.output for run in runs) == list(range(12))


def test_within_a_process_a_conversations_runs_go_in_the_order_they_came(store):
    group = desk(store)
    runs = asyncio.run(at_once(group.run("count", conversation="c") for _ in range(20)))
    assert [run.output for run in runs] == list(range(20))


def test_the_log_of_a_sqlite_store_stays_small(tmp_path):
    async def main():
        for _ in range(60):
            await group.run("x" * 100_000)

    group = desk(tmp_path / "state.db")
    asyncio.run(main())
    assert (tmp_path / "state.db-wal").stat().st_size < 2_000_000 < group.store.stat().st_size


WRITER = """
import asyncio, pathlib, sys
from covey._runtime import open_service, operations as op
from covey._runtime.storage.sqlite import file

async def main(store):
    for n in range(25_000):
        await store.apply(op.WriteState("g", "store", f"{sys.argv[2]} {n % 200}", n))

file._LOG_BYTES = 30_000
asyncio.run(main(open_service(pathlib.Path(sys.argv[1]))))
"""


@pytest.mark.slow
def test_no_commit_is_lost_while_processes_fold_a_sqlite_log_in_turn():
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if Path("/dev/shm").is_dir() else None
    ) as folder:
        file = Path(folder, "state.db")
        writers = [subprocess.Popen([sys.executable, "-c", WRITER, file, name]) for name in "abcd"]
        assert [writer.wait() for writer in writers] == [0] * 4
        with contextlib.closing(sqlite3.connect(file)) as db:
            assert db.execute("SELECT sum(revision) FROM state").fetchall() == [(100_000,)]


def test_an_at_most_once_rule_holds_between_runs(store):
    rule = {"refund": {"arguments": ["charge"], "scope": "store"}}
    contract = covey.Contract(at_most_once=rule, enforce=True)
    calls = (desk(store, contract=contract).run(f"refund {n % 2}") for n in range(16))
    assert sum(run.status == "completed" for run in asyncio.run(at_once(calls))) == 2
    assert ledger == {"0": 1, "1": 1}


def test_no_update_of_shared_state_is_lost(store):
    async def count(ctx, message):
        return await ctx.update_state("n", lambda n: (n or 0) + 1)

    calls = (covey.Group("g", Own(count), [says("a")], store=store).run("go") for _ in range(16))
    assert sorted(run.output for run in asyncio.run(at_once(calls))) == list(range(1, 17))


def test_memory_is_searched_by_the_stems_of_its_words(store):
    for text in ("The printers were failing.", "Refund by card/bank only.", "Nothing else."):
        asyncio.run(desk(store).run(f"note {text}"))
    for query, found in (("printer fails", "The printers"), ("BANK?", "Refund"), ("' | !x", "")):
        texts = asyncio.run(desk(store).run(f"find {query}")).output
        assert [text[: len(found)] for text in texts] == [found] * bool(found)


def test_a_deleted_run_cannot_come_back(store):
    asyncio.run(desk(store).run("refund 1", run_id="r"))
    assert covey_in_process("runs", "delete", "r", "--store", store).returncode == 0
    with pytest.raises(covey.UsageError, match="was deleted"):
        asyncio.run(desk(store).run("refund 1", run_id="r"))
    assert ledger == {"1": 1}


def test_a_queue_keeps_each_conversation_in_order(store):
    async def main():
        service = open_service(store_place(store))
        for run_id, conversation in zip("abcde", ["x", "y", "x", None, "x"], strict=True):
            await service.apply(op.Enqueue(op.QueuedRun("q", run_id, conversation, "hi", {})))
        await desk(store).run("hi", run_id="a", conversation="x")
        ahead = [await service.apply(op.FindQueuedAhead("q", "x", each)) for each in "cez"]
        return ahead, await service.apply(op.ListNextQueued(["q"]))

    assert asyncio.run(main()) == ([None, "c", "e"], list("abcd"))


def test_several_processes_can_create_one_store_at_once(store):
    program = "import asyncio, sys, covey; a = covey.agent(lambda ctx, m: m, name='a');"
    program += "print(flush=True); input();"
    program += "asyncio.run(covey.Group('g', covey.RoundRobin(), [a], store=sys.argv[1]).run('x'))"
    command = [sys.executable, "-c", program, store]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
    assert [process.returncode for process in processes] == [0] * 4
    assert len(asyncio.run(open_service(store_place(store)).list_runs(status="completed"))) == 4


def test_a_restart_of_the_database_pauses_a_run(own_postgres):
    @covey.agent(tools=[refund])
    async def steady(ctx, message):
        await ctx.call(refund, charge="before")
        own_postgres.crash()
        asyncio.get_running_loop().call_later(1, own_postgres.start)
        return await ctx.call(refund, charge="after")

    group = covey.Group("g", covey.RoundRobin(), [steady], store=own_postgres.url())
    assert asyncio.run(group.run("go")).output == "refunded"
    assert ledger == {"before": 1, "after": 1}
    assert service_of(group).store_failures > 0


@pytest.mark.parametrize("lost", range(1, 12))
def test_a_commit_whose_reply_is_lost_counts_once(postgres, monkeypatch, lost):
    from covey._runtime.storage.postgres.connection import Connection

    commits = iter(range(1, 1000))

    def losing_a_reply(method):
        def call(self, sql, *values):
            result = method(self, sql, *values)
            is_commit = sql == "COMMIT" or sql.startswith("WITH fenced")
            if is_commit and armed and next(commits) == lost:
                self.close()
                raise StoreUnavailable("the connection broke")
            return result

        return call

    async def count(ctx, message):
        armed.append(True)
        for charge in "12":
            await ctx.ask("clerk", f"note {charge}")
            await ctx.ask("clerk", f"refund {charge}")
            total = await ctx.update_state("n", lambda n: (n or 0) + 1)
        return total

    armed = []
    for name in ("query", "script"):
        monkeypatch.setattr(Connection, name, losing_a_reply(getattr(Connection, name)))
    group = covey.Group("g", Own(count), [clerk], store=postgres.empty_store())
    assert (asyncio.run(group.run("go")).output, ledger) == (2, {"1": 1, "2": 1})
    assert next(commits) > lost
    assert len(group.memory.history("notes")) == 2


def test_tables_that_were_dropped_are_not_a_new_store(postgres):
    group = desk(postgres.empty_store())
    asyncio.run(group.run("refund 1", run_id="r"))
    asyncio.run(desk(postgres.empty_store()).run("another process makes them anew"))
    with pytest.raises(StoreError, match="dropped or replaced"):
        asyncio.run(group.run("refund 1", run_id="r"))
    assert ledger == {"1": 1}


def test_another_programs_tables_and_a_newer_format_are_left_alone(postgres):
    asyncio.run(desk(url := postgres.empty_store()).run("hi"))
    postgres.sql("UPDATE covey.store SET format = 99")
    # The format is read when a process first opens the store, and this one may still have it open.
    assert "newer covey" in covey_command("runs", "list", "--store", url).stderr
    postgres.sql("DROP TABLE covey.store")
    assert "another program's" in covey_command("runs", "list", "--store", url).stderr


@pytest.mark.parametrize(
    "password", ["hunter2", "hun@ter2", "hun/ter2", "hun%ter2", "hun ter2", "hun&ter2"]
)
@pytest.mark.parametrize("form", ["covey:{}@{}/postgres", "{1}/postgres?password={0}"])
def test_a_password_is_never_printed(postgres, password, form):
    for place in (f"127.0.0.1:{postgres.port}", f"127.0.0.1:{free_port()}"):
        url = "postgresql://" + form.format(password, place)
        said = ""
        with pytest.raises(covey.CoveyError) as raised:
            said = f"{desk(url).store} {desk(url).store!r}"
            asyncio.run(desk(url).run("hi"))
        said += f"{raised.value} {raised.value.__cause__}"
        assert "hun" not in said and "ter2" not in said


@pytest.mark.parametrize(
    "meant",
    [
        "host=127.0.0.1 dbname=shop password=hunter2",
        "jdbc:postgresql://covey:hunter2@127.0.0.1/shop",
        '"postgresql://covey:hunter2@127.0.0.1/shop"',
        Path("postgresql://covey:hunter2@127.0.0.1/shop"),
        "${DATABASE_URL}",
    ],
)
def test_a_mistyped_database_url_is_not_taken_for_a_file(meant, tmp_path):
    (tmp_path / "covey.toml").write_text(f"store = '{meant}'")
    for read in (lambda: desk(meant), lambda: Project.read(tmp_path / "covey.toml")):
        with pytest.raises(covey.CoveyError, match="neither a file's path nor a URL") as raised:
            read()
        assert "hunter2" not in str(raised.value)


def test_a_url_may_have_spaces_around_it_and_a_path_may_look_odd():
    assert str(desk(" postgresql://127.0.0.1/shop\n").store) == "postgresql://127.0.0.1/shop"
    for path in ("/data/host=a/user=b c/runs.db", "/data/postgresql/$1.db"):
        assert desk(path).store == Path(path)


def test_a_command_names_the_store_without_its_password(postgres, tmp_path):
    shutil.copy(__file__, tmp_path / "mine.py")
    (tmp_path / "one.py").write_text("import mine\ngroup = mine.desk(None)")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(Path(__file__).parents[1])}}
    url = postgres.empty_store()
    waits = covey_command(
        "--verbose", "run", "one:group", "wire 1", "--run-id", "r", "--store", url, **options
    )
    assert waits.returncode == 3 and "--store 'postgresql://covey@127" in waits.stdout
    done = covey_command("runs", "approve", "r", "--store", url, **options)
    assert "wired" in done.stdout
    assert PASSWORD not in waits.stdout + waits.stderr + done.stdout + done.stderr


def test_a_copied_store_carries_on_where_the_file_stopped(postgres, tmp_path):
    file, url = tmp_path / "state.db", postgres.empty_store()
    rule = {"refund": {"arguments": ["charge"], "scope": "store"}}
    options = {"contract": covey.Contract(at_most_once=rule, enforce=True)}
    for run_id, message in enumerate(["refund 1", "note A red\0 door", "wire 2", "gone"]):
        asyncio.run(desk(file, **options).run(message, run_id=str(run_id), conversation="c"))
    covey_in_process("runs", "delete", "3", "--store", file)
    copied = covey_in_process("store", "copy", file, url)
    assert "Copied 3 runs" in copied.stdout and PASSWORD not in copied.stdout
    group = desk(url, **options)
    assert (
        asyncio.run(group.result("0")).trace.events
        == asyncio.run(desk(file).result("0")).trace.events
    )
    assert asyncio.run(group.approve("2")).output == "wired"
    assert asyncio.run(group.run("refund 1")).status == "failed"
    assert asyncio.run(group.run("find doors")).output == ["A red\0 door"]
    assert asyncio.run(group.run("recall", conversation="c")).output[0] == "refund 1"
    with pytest.raises(covey.UsageError, match="was deleted"):
        asyncio.run(group.run("gone", run_id="3"))
    assert ledger == {"1": 1, "2": 1}
    assert "has covey's data already" in covey_in_process("store", "copy", file, url).stderr


def test_a_store_that_is_in_use_is_not_copied(postgres, tmp_path):
    file, url = tmp_path / "state.db", postgres.empty_store()

    @covey.agent
    async def copier(ctx, message):
        return covey_command("store", "copy", file, url).stderr

    result = asyncio.run(covey.Group("g", covey.RoundRobin(), [copier], store=file).run("go"))
    assert "Stop that first" in result.output
