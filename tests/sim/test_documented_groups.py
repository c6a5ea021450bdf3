"""Every group in the docs and the examples is simulated, and has no finding.

A page's Python is run as a script, by this file as a program, which notes each group that is made
and what it is asked. A group that the page itself simulates is there to show a finding.
"""

import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomlkit
from support import covey_in_process, skip_without_sandbox
from test_docs import ROOT, blocks, pages_with

import covey
from covey._config.project import Project
from covey._runtime import group_spec
from covey.sim import simulate

SEEDS = int(os.environ.get("COVEY_SEEDS", 30))
EXAMPLES = ROOT / "examples"


def in_a_new_process(folder, *script):
    """Pages and projects have modules of the same names. Gives how many groups it met."""
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, __file__, *script]
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return int(ran.stdout.split()[-1])


def simulate_the_groups_of(script):
    made, asked, shown = [], {}, []

    def noting(owner, name, note):
        real = getattr(owner, name)

        def noted(group, *arguments, **options):
            note(group, *arguments, **options)
            return real(group, *arguments, **options)

        patch.setattr(owner, name, noted)

    def note_request(group, message, **options):
        same = {name: options.get(name) for name in ("conversation", "facts", "deps")}
        asked.setdefault(id(group), {"message": message, **same})

    with pytest.MonkeyPatch.context() as patch:
        noting(covey.Group, "__init__", lambda group, *_, **__: made.append(group))
        noting(covey.Group, "run", note_request)
        noting(covey.Group, "stream", note_request)
        noting(covey.sim, "simulate", lambda group, *_, **__: shown.append(group))
        runpy.run_path(script, run_name="__main__")
    for group in made:
        if group not in shown:
            report = simulate(group, **asked.get(id(group), {"message": "Hello"}), seeds=SEEDS)
            checks = [failure.check for failure in report.failures]
            # A page shows a deadline at work on a member of this name, who waits for ever.
            assert checks == ["deadlock"] * ("stuck" in group_spec(group).everyone), report
    return len(made)


@pytest.mark.timeout(600)
@pages_with("python")
@pytest.mark.slow
def test_the_groups_in_a_pages_python(page, tmp_path):
    script = "\n".join(blocks(page, "python"))
    if "Group(" not in script:
        pytest.skip("it makes no group")
    if page.name == "notebook.md":
        skip_without_sandbox()
    (tmp_path / "page.py").write_text(script)
    assert in_a_new_process(tmp_path, "page.py") > 0


def simulate_project(folder):
    names = list(Project.read(folder).groups)
    for name in names:
        report = simulate(covey.load(name, folder), "Refund ch_104", seeds=SEEDS)
        assert report.passed, report
    return len(names)


@pytest.mark.timeout(600)
@pages_with("toml")
@pytest.mark.slow
def test_the_groups_in_a_pages_toml(page, tmp_path):
    projects = [each for each in map(tomllib.loads, blocks(page, "toml")) if "groups" in each]
    if not projects:
        pytest.skip("it declares no group")
    covey_in_process("init", cwd=tmp_path)
    for project in projects:
        (tmp_path / "covey.toml").write_text(tomlkit.dumps({"model": "ollama:qwen3"} | project))
        assert in_a_new_process(tmp_path) > 0


@pytest.mark.timeout(600)
@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*/covey.toml")), ids=lambda p: p.parent.name)
def test_the_groups_of_an_example_project(file):
    assert in_a_new_process(file.parent) > 0


def test_each_example_that_makes_a_group_in_python_is_simulated_by_its_commands():
    """test_examples.py runs them."""
    commands = (EXAMPLES / "README.md").read_text()
    modules = [path.stem for path in EXAMPLES.glob("*/*.py") if "Group(" in path.read_text()]
    assert modules
    assert [name for name in modules if f"covey sim {name}:" not in commands] == []


if __name__ == "__main__":
    print(simulate_the_groups_of(sys.argv[1]) if sys.argv[1:] else simulate_project(Path.cwd()))
