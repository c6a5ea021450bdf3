"""The commands on the examples' page, run as they stand."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import covey_command

EXAMPLES = Path(__file__).parent.parent / "examples"
PAGE = (EXAMPLES / "README.md").read_text()
COMMANDS = dict(re.findall(r"^## (\w+)\n.*?^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("name", sorted(p.name for p in EXAMPLES.iterdir() if p.is_dir()))
def test_an_example_runs(name, tmp_path):
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name)
    for line in COMMANDS[name].splitlines():
        ran = covey_command(*shlex.split(line, comments=True)[1:], cwd=folder)
        assert ran.returncode == int(line.partition("# exits")[2] or 0), ran.stdout + ran.stderr
    if name == "helpdesk":
        assert (folder / "refunds.txt").read_text() == "ch_2\n"
