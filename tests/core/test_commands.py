import json
import subprocess
import sys

import pytest
from support import COVEY, covey_command, wait_until

CODE = """
import asyncio, threading, time
from pathlib import Path
import covey

@covey.tool(side_effecting=True, approval=True)
def pay(amount: int) -> int:
    with Path("paid").open("a") as file:
        print(amount, file=file)
    raise ConnectionError("reset")

@covey.agent(tools=[pay])
async def clerk(ctx, message):
    print("noise on standard output")
    amount = await ctx.ask_person("How much?")
    return await ctx.call(pay, amount=int(amount))

@covey.agent
async def echo(ctx, message):
    return f"{len(ctx.history)} earlier; {message}; {dict(ctx.facts)}"

@covey.agent
async def stuck(ctx, message):
    Path("began").touch()
    threading.Thread(target=time.sleep, args=(1000,)).start()
    await asyncio.sleep(1000)

@covey.agent
async def teller(ctx, message):
    return ctx.deps[await ctx.ask_person("Whose balance?")]

def accounts():
    return {"a1": 12.5}

def alone(agent, **options):
    return covey.Group(agent.name + "_group", covey.Pipeline([agent.name]), [agent], **options)

desk, parrot, hung = alone(clerk), alone(echo), alone(stuck)
bank = alone(teller)
brief = alone(stuck, limits=covey.Limits(turn_timeout=0.1))
lax = alone(echo, contract=covey.Contract(checks=[lambda trace: "never good enough"]))
"""


@pytest.fixture
def covey(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return lambda *arguments, **options: covey_command(*arguments, cwd=tmp_path, **options)


def test_deps_are_made_again_when_a_run_is_resumed(covey):
    assert (
        covey("run", "mine:bank", "go", "--run-id", "r", "--deps", "mine:accounts").returncode == 3
    )
    resumed = covey("runs", "resolve", "r", "--answer", "a1", "--json")
    assert json.loads(resumed.stdout)["output"] == 12.5


def test_the_store_stays_out_of_git(covey, tmp_path):
    covey("run", "mine:parrot", "private")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(["git", "status", "--short", "-uall"], cwd=tmp_path, text=True)
    assert (tmp_path / ".covey" / "state.db").exists() and ".covey" not in listed


def test_a_run_waits_for_people_across_processes(covey, tmp_path):
    first = covey("run", "mine:desk", "pay me", "--run-id", "r", "--json")
    assert (first.returncode, json.loads(first.stdout)["pending"][0]["kind"]) == (3, "question")
    assert covey("runs", "approve", "r").returncode == 2
    assert "covey runs approve r" in covey("runs", "resolve", "r", "--answer", "5").stdout
    assert "may or may not have happened" in covey("runs", "approve", "r").stdout
    last = covey("runs", "resolve", "r", "--done", "--result", "42", "--json")
    assert (last.returncode, json.loads(last.stdout)["output"]) == (0, 42)
    assert (tmp_path / "paid").read_text() == "5\n"
    assert "pay(amount=5) -> 42" in covey("runs", "show", "r").stdout


def test_another_process_cancels_a_run(covey, tmp_path):
    command = [*COVEY, "run", "mine:hung", "x", "--run-id", "r", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as running:
        wait_until((tmp_path / "began").exists)
        assert covey("runs", "cancel", "r").returncode == 0
        assert json.loads(running.communicate()[0])["error_code"] == "CANCELLED"


def test_the_command_abandons_what_hangs(covey):
    ran = covey("run", "mine:brief", "x")
    assert (ran.returncode, "TIMEOUT" in ran.stderr) == (1, True)


def test_a_broken_contract_exits_1(covey):
    ran = covey("run", "mine:lax", "x")
    assert (ran.returncode, "never good enough" in ran.stdout) == (1, True)


def test_chat_keeps_history_and_text_stays_text(covey):
    ran = covey("chat", "mine:parrot", "--fact", "id=007", input="one\n[red]two\x1b[2J\n")
    assert r"2 earlier; [red]two\x1b[2J; {'id': '007'}" in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "support", "x"], "covey init"),
        (["run", "mine:parot", "x"], 'Did you mean "parrot"?'),
        (["run", "mine:parrot", " "], "empty"),
        (["runs", "show", "r"], "no store yet"),
        (["runs", "list", "--store", "."], "is a folder"),
        (["init", "mine.py"], "mine.py: is a file"),
    ],
)
@pytest.mark.slow
def test_bad_usage_exits_2_with_the_fix_and_no_traceback(covey, arguments, said):
    ran = covey(*arguments)
    assert (ran.returncode, said in ran.stderr, "Traceback" in ran.stderr) == (2, True, False)


@pytest.mark.parametrize(
    "command",
    [
        "sim mine:parrot hi --junit .",
        "sim mine:parrot hi --out mine.py",
        "liveness --html mine.py/page.html",
        "lab run-benchmark --coord-method noop --out .",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_the_work(covey, command):
    ran = covey(*command.split())
    assert (ran.returncode, ran.stdout, "folder" in ran.stderr) == (2, "", True)


def test_the_notebooks_model_flag_replaces_a_projects_script(covey):
    covey("init")
    ran = covey("notebook", "absent.csv", "--goal=g", "--out=n.ipynb", "--model=ollama:qwen3")
    assert (ran.returncode, "absent.csv" in ran.stderr) == (2, True), ran.stderr


def test_the_demo_needs_no_key_and_pays_once(covey, tmp_path):
    ran = covey("demo", "--keep", "kept")
    assert ran.returncode == 0, ran.stderr
    assert (tmp_path / "kept" / "ledger.csv").read_text().count("refund,") == 1
    assert all(
        words in ran.stdout
        for words in ("scripted", "broke: order", "passed; digest", "answer only")
    )


def test_starting_up_imports_nothing_heavy():
    code = "import sys; from covey._cli.app import make_app; make_app(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "covey._cli.commands.run" in loaded
    assert not {"pydantic_ai", "pydantic", "numpy", "rich", "yaml", "jsonschema"} & set(loaded)


def test_a_members_exception_has_its_line_and_an_unused_flag_is_named(covey, tmp_path):
    with (tmp_path / "mine.py").open("a") as file:
        file.write("buggy = alone(covey.agent(lambda ctx, message: {}[message], name='bug'))")
    said = covey("run", "mine:buggy", "hi", "--base-url", "http://127.0.0.1:9").stderr
    assert f"raised at mine.py, line {len(CODE.splitlines()) + 1}" in said
    assert "--base-url does nothing" in said
