"""What is offered here is supported for good. Removing a line breaks a promise."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import typer.main

import covey
from covey._cli.app import make_app

REFERENCE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()
PINNED = Path(__file__).with_name("surface.txt")
INSIDE = [module.name for module in pkgutil.iter_modules(covey.__path__)]
MODULES = ["covey", *(f"covey.{name}" for name in INSIDE if not name.startswith("_"))]


def commands(command, path="covey"):
    if not hasattr(command, "commands"):
        yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


COMMANDS = dict(commands(typer.main.get_command(make_app())))


def surface():
    for module in MODULES:
        yield f"{module}: {' '.join(sorted(importlib.import_module(module).__all__))}"
    for path, command in sorted(COMMANDS.items()):
        flags = (flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        yield f"{path}: {' '.join(sorted(flag for flag in flags if flag[0] == '-'))}".strip()


def test_the_public_names_commands_and_flags_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_every_name_exists_and_is_in_the_reference(module):
    imported = importlib.import_module(module)
    for name in imported.__all__:
        assert hasattr(imported, name) and f"`{name}`" in REFERENCE, name


def test_every_command_is_in_the_reference():
    words = REFERENCE.replace(" ", "`")
    assert [path for path in COMMANDS if f"{path.split()[-1]}`" not in words] == []


def test_arguments_are_named_alike_in_every_usage_line():
    arguments = (p for command in COMMANDS.values() for p in command.params if p.opts[0][0] != "-")
    assert [p.name for p in arguments if not re.fullmatch("[A-Z_]+", p.metavar or "")] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
