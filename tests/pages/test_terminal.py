"""Users' text stays text in the terminal, whichever way it gets there."""

import json
import re

import pytest
from support import covey_command

from covey._cli.output import print_table

TEXT = "[red]a[/][/] :smile: \x1b[2J\x1b]0;b\x07\x9b\u202e\rc"
SHOWN = r"[red]a[/][/] :smile: \x1b[2J\x1b]0;b\x07\x9b\u202e"
PROJECT = f"""
import covey
from covey.testing import ScriptedModel, call

@covey.tool
def look(text: str) -> str:
    raise ValueError(text)

script = [call("look", text={TEXT!r}), {TEXT!r}]
agent = covey.Agent("[bold]", model=ScriptedModel(script), tools=[look])
group = covey.Group("[/]", covey.Pipeline(["[bold]"]), [agent], store="s.db")

class Broken(covey.liveness.PhiAccrual):
    def phi(self, peer, *, now):
        raise RuntimeError({TEXT!r})
"""


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """What a command writes to a terminal, without covey's own colours."""
    folder = tmp_path_factory.mktemp("terminal")
    (folder / "project.py").write_text(PROJECT)

    def command(*arguments):
        done = covey_command(*arguments, cwd=folder, env={"FORCE_COLOR": "1", "COLUMNS": "500"})
        text = re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)
        assert not re.search("[\x1b\x07\x9b\u202e]", text), text
        return text

    return command


def test_in_a_run_its_log_its_tables_and_its_json(shown):
    live = shown("run", "project:group", TEXT, "--run-id", TEXT, "--verbose")
    assert f"[[bold]] {SHOWN}" in live
    assert f"\nValueError: {SHOWN}" in live
    assert shown("runs", "list", "--store", "s.db").count(SHOWN[:30]) == 2
    assert f"answers: {SHOWN}" in shown("runs", "show", TEXT, "--store", "s.db")
    assert json.loads(shown("runs", "show", TEXT, "--store", "s.db", "--json"))["output"] == TEXT


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["check", TEXT], f"error: {SHOWN}"),
        (["runs", "list", "\x1b[2J"], "unexpected extra argument"),
        (["liveness", "--detector", "project:Broken"], f"RuntimeError: {SHOWN}"),
    ],
)
def test_in_errors(shown, arguments, expected):
    assert expected in shown(*arguments)


def test_in_a_long_table(capsys):
    print_table(["n", "text"], ([n, f"{TEXT}\nforged"] for n in range(1000)))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[0], lines[8]) == (1001, "n    text", rf"7    {SHOWN}\rc forged")


def test_an_argument_that_is_not_utf8_is_named(shown):
    shown("run", "project:group", "hello")
    assert shown("runs", "show", "\udcff", "--store", "s.db").startswith(r'error: "\udcff" is not')


def test_a_terminal_without_a_letter_is_given_its_code(tmp_path):
    rest = 'pattern = "round_robin"\nmembers = [{ name = "a", model = "ollama:qwen3" }]'
    (tmp_path / "covey.toml").write_text('[[groups]]\nname = "caf\\u00e9"\n' + rest)
    listed = covey_command("group", "list", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert r"caf\xe9" in listed.stdout, listed.stderr
