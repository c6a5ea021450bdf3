"""A store that the first release wrote opens whole, and its runs go on with no effect repeated.

Leave `desk` as it is: its definition is part of what `models.db` holds.
"""

import asyncio
import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import released
from samples import ENDINGS, carry_on, sample
from support import COVEY, covey_command, covey_in_process, wait_until

import covey
from covey._runtime import FORMAT_VERSION, group_spec
from covey.testing import ScriptedModel, call

SAMPLES = Path(__file__).with_name("format-1")


def desk(store, paid, heard, hang=False):
    @covey.tool(side_effecting=True, key=["charge"])
    async def pay(charge: str) -> str:
        paid.append(charge)
        return f"paid {charge}"

    @covey.tool(side_effecting=True, approval=True)
    async def close() -> str:
        return "closed"

    @covey.tool
    async def wait() -> None:
        await asyncio.sleep(1000 * hang)

    def reply(request):
        heard.append(request)
        charge = [m.text for m in request.messages if m.role == "user"][-1]
        last = {"waiting": [call("close")], "cut": [call("wait")]}.get(charge, [])
        steps = [call("pay", charge=charge), call("memory_append", label="log", text=charge), *last]
        return [*steps, f"done: {charge}"][request.index]

    clerk = covey.Agent("clerk", model=ScriptedModel(reply), tools=[pay, close, wait])
    once = {"pay": {"arguments": ["charge"], "scope": "store"}}
    return covey.Group(
        "desk",
        covey.RoundRobin(),
        [clerk, covey.Agent("spare", model=ScriptedModel(["spare"]))],
        contract=covey.Contract(at_most_once=once, enforce=True),
        memory=[covey.Memory("log", memory_type="archival")],
        store=store,
    )


def test_runs_of_models_go_on(tmp_path):
    paid, heard = [], []
    group = desk(shutil.copy(SAMPLES / "models.db", tmp_path), paid, heard)

    async def finish():
        assert (await group.result("completed")).output == "done: Zoë"
        assert (await group.approve("waiting")).output == "done: waiting"
        assert (await group.resume("interrupted")).output == "done: cut"
        assert len(heard) == 2
        assert (await group.run("Zoë", conversation="c")).responses[0].agent == "clerk"

    asyncio.run(finish())
    assert paid == []
    assert "done: Zoë" in [message.text for message in heard[-1].messages]
    assert group.memory.read("log").content.split() == ["Zoë", "waiting", "cut", "Zoë"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(shutil.copy(SAMPLES / "ledger.txt", tmp_path)))
    return Path(shutil.copy(SAMPLES / "state.db", tmp_path))


def dump(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def test_every_definition_has_the_digest_that_it_had():
    digests = [group_spec(group).digest for group in released.every_pattern()]
    assert digests == sample("definitions")


def test_every_run_reads_as_it_did(store):
    for run_id, was in sample("results").items():
        group = released.GROUPS.get("reworded" if run_id == "cancelled" else run_id, released.desk)
        result = asyncio.run(group(store=store).result(run_id))
        now = result.to_dict() | {"events": [event.to_dict() for event in result.trace.events]}
        assert json.loads(json.dumps(now)) == was
    assert dump(store)[0] == FORMAT_VERSION


@pytest.mark.parametrize("run_id", ENDINGS)
def test_a_run_goes_on_and_repeats_nothing(run_id, store):
    before, group = released.ledger(), released.GROUPS.get(run_id, released.desk)(store=store)
    assert asyncio.run(carry_on(group, run_id)).status == "completed"
    assert released.ledger() == before + ENDINGS[run_id]


def test_what_was_cancelled_or_deleted_stays_so(store):
    assert asyncio.run(released.reworded(store=store).resume("cancelled")).error.code == "CANCELLED"
    with pytest.raises(covey.UsageError, match="was deleted"):
        asyncio.run(released.desk(store=store).run("deleted", run_id="deleted"))


def test_history_state_memory_pauses_and_claims_last(store):
    group = released.desk(store=store)
    output = asyncio.run(group.run("new", conversation="c")).output
    assert (output["count"], output["history"][0]) == (11, "completed")
    assert group.memory.read("log").content.split()[::10] == ["completed", "new"]
    assert {"spare": "read_only"} in group.memory.shares()
    assert asyncio.run(group.run("deleted")).error.code == "CONTRACT"


def test_a_source_goes_on_from_its_cursor(store, tmp_path):
    before = released.ledger()
    (tmp_path / "covey.toml").write_text(released.PROJECT)
    (tmp_path / "lines.txt").write_text("line 1\nkilled line\nline 3\nline 4\n")
    shutil.copy(released.__file__, tmp_path)
    command = [*COVEY, "serve", "--no-http", "--store", "state.db"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: "line 4" in released.ledger())
        finally:
            server.terminate()
    assert released.ledger() == [*before, "line 3", "line 4"]
    waiting = ["runs", "list", "--group", "feed", "--status", "waiting", "--store", store]
    assert "killed line" in covey_in_process(*waiting).stdout


# For each number that it reads, a fork opens the store and is killed at that SQL statement.
KILLED_IN_THE_UPGRADE = """
import os, sqlite3, sys, covey
connect = sqlite3.connect
def count(statement):
    global left
    if (left := left - 1) == 0:
        os.kill(os.getpid(), 9)
def traced(*arguments, **options):
    (db := connect(*arguments, **options)).set_trace_callback(count)
    return db
sqlite3.connect = traced
echo = covey.agent(lambda ctx, message: message, name="a")
for left in map(int, sys.stdin):
    if os.fork() == 0:
        covey.Group("g", covey.RoundRobin(), [echo], store=sys.argv[1]).memory.blocks()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_kill_anywhere_in_the_upgrade_leaves_the_old_format_whole(store):
    before, kills = dump(store), 0
    command = [sys.executable, "-c", KILLED_IN_THE_UPGRADE, store]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as opener:
        while dump(store)[0] == 1:
            assert dump(store) == before
            print(kills := kills + 1, file=opener.stdin, flush=True)
            assert int(opener.stdout.readline()) == -signal.SIGKILL
    assert kills > 20


# A process of format 1 holds this byte of the lock file while it drives the run "killed".
AN_OLDER_DRIVER = """
import fcntl, hashlib, sys
byte = int.from_bytes(hashlib.blake2b(b"run:killed", digest_size=7).digest())
fcntl.lockf(file := open(sys.argv[1] + "-locks", "w"), fcntl.LOCK_EX, 1, byte)
print(flush=True)
input()
"""


def test_it_is_not_upgraded_under_an_older_process_and_that_starts_no_run_afterwards(store):
    before, command = dump(store), [sys.executable, "-c", AN_OLDER_DRIVER, store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as older:
        older.stdout.readline()
        refused = covey_command("runs", "list", "--store", store)
        older.communicate(b"\n")
    assert (refused.returncode, "an older covey" in refused.stderr) == (2, True)
    assert dump(store) == before
    assert covey_command("runs", "list", "--store", store).returncode == 0
    old_insert = (
        "INSERT INTO runs (id, team, conversation, status, created, updated, opening) "
        "VALUES ('r', 'g', NULL, 'running', 0, 0, '{}')"
    )
    refused = pytest.raises(sqlite3.Error, match="Upgrade this one too")
    with contextlib.closing(sqlite3.connect(store)) as db, refused:
        db.execute(old_insert)


def test_a_fork_starts_from_the_state_that_its_parent_read(store):
    group, ledger = released.desk(store=store), released.ledger()
    for at in (None, "1", "5"):
        assert asyncio.run(group.fork("completed", at=at)).output == {"count": 1, "history": []}
    assert released.ledger() == ledger
