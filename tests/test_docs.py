"""In the docs, Python runs offline, TOML loads, commands parse, and links lead somewhere."""

import functools
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomlkit
import typer.main
from support import covey_command, covey_in_process, skip_without_sandbox

from covey._cli.app import make_app

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language, slow=lambda page: False):
    found = [
        pytest.param(page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.slow] * slow(page))
        for page in PAGES
        if blocks(page, language)
    ]
    return pytest.mark.parametrize("page", found)


@functools.cache
def root_command():
    return typer.main.get_command(make_app())


@pages_with("python", slow=lambda page: page.name.startswith("lab-"))
def test_the_python_runs(page, tmp_path):
    if page.name == "notebook.md":
        skip_without_sandbox()
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    ran = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_readmes_simulation_prints_what_it_shows(tmp_path):
    page = ROOT / "README.md"
    (tmp_path / "desk.py").write_text(blocks(page, "python")[0])
    [line] = [block for block in blocks(page, "sh") if "--unprotected" in block]
    assert blocks(page, "text")[0] in covey_command(*shlex.split(line)[1:], cwd=tmp_path).stdout


@pages_with("toml")
def test_the_toml_loads_beside_the_starter_project(page, tmp_path):
    covey_in_process("init", cwd=tmp_path)
    for block in blocks(page, "toml"):
        (tmp_path / "covey.toml").write_text(
            tomlkit.dumps({"model": "ollama:qwen3"} | tomllib.loads(block))
        )
        listed = covey_in_process("group", "list", cwd=tmp_path)
        assert (listed.returncode, listed.stderr) == (0, ""), block


@pages_with("sh")
def test_the_commands_and_their_flags_exist(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("covey ")):
        command, words = root_command(), shlex.split(line, comments=True)[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("covey", words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def commands(command):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from commands(inner)


def test_every_argument_has_help_and_no_summary_is_cut_short():
    every = list(commands(root_command()))
    assert [(c.name, p.name) for c in every for p in c.params if not p.help] == []
    assert [c.name for c in every[1:] if c.get_short_help_str(60).endswith("...")] == []
