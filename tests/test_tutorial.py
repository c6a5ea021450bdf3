"""The tutorial, followed word for word in an empty folder.

To follow it with another install, set COVEY_TUTORIAL_BIN to its folder of programs.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from ports import free_port
from support import covey_command

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
PROGRAMS = os.environ.get("COVEY_TUTORIAL_BIN", Path(sys.executable).parent)


def visit_the_console(command, **options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    serve = f"exec {command} --port {port}"
    with subprocess.Popen(serve, stdout=subprocess.PIPE, **options) as server:
        try:
            assert any("Serving" in line for line in server.stdout)
            assert (
                httpx2.get(f"{url}/console", follow_redirects=True, timeout=60).status_code == 200
            )
            assert httpx2.get(f"{url}/runs/second", timeout=60).json()["status"] == "completed"
        finally:
            server.terminate()


def test_each_step_does_what_the_page_says(tmp_path):
    env = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    options = {"shell": True, "cwd": tmp_path, "env": env, "text": True}
    desk, printed = tmp_path / "desk.py", ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        lines = block.splitlines()
        if language == "python":
            desk.write_text(block)
        elif language == "diff":
            assert lines[0][1:] in desk.read_text()
            desk.write_text(desk.read_text().replace(lines[0][1:], lines[1][1:]))
        elif language == "text":
            assert [line for line in lines if line not in printed] == [], printed
        elif language == "sh" and block.startswith("covey serve"):
            visit_the_console(lines[0], **options)
        elif language == "sh":
            printed = ""
            for line in lines:
                ran = subprocess.run(f"{line}\nexit $?", capture_output=True, **options)
                assert ran.returncode == int(line.partition("# exits")[2] or 0), ran
                printed += ran.stdout
    assert (tmp_path / "ledger.txt").read_text() == "refunded ch_1\n"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("desk", "as in desk:group"),
        ("desk.py", "as in desk:group"),
        ("desk:pay_all", "not a covey.Group"),
        ("desk:clerk", "not a covey.Group"),
        ("desk:helper", "not a covey.Group"),
    ],
)
def test_naming_the_wrong_thing_as_the_group_says_so_and_runs_nothing(name, advice, tmp_path):
    (tmp_path / "desk.py").write_text(
        "import covey\n"
        "@covey.tool(side_effecting=True)\n"
        "def pay_all(): open('ledger.txt', 'w').close()\n"
        "@covey.agent\n"
        "async def clerk(ctx, message): ...\n"
        "def helper(charge): ...\n"
    )
    ran = covey_command("run", name, "Refund ch_1", cwd=tmp_path)
    assert (ran.returncode, advice in ran.stderr) == (2, True), ran.stderr
    assert not (tmp_path / "ledger.txt").exists()
