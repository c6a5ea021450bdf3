"""The arguments and options that several commands share, and the reading of their values."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from covey._agents.model import Model
from covey._errors import UsageError
from covey._runtime import (
    MAX_TEXT_CHARS,
    store_place,
)

GroupArgument = Annotated[
    str,
    typer.Argument(
        metavar="GROUP", help="A group's name, or module:name for a group or an agent in Python."
    ),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN_ID", help="The run's id.")]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", help="The group file. [default: the nearest covey.toml]")
]
StoreOption = Annotated[
    Any,  # a `StorePlace`, or `None`. Typer takes no unions.
    typer.Option(
        "--store",
        parser=store_place,
        metavar="PATH|URL",
        help="The SQLite file, or postgresql://... [default: .covey/state.db]",
    ),
]
ModelOption = Annotated[
    str | None, typer.Option("--model", help="Use this model, as provider:name, for every agent.")
]
BaseUrlOption = Annotated[
    str | None, typer.Option("--base-url", help="The URL of the model's server.")
]
DepsOption = Annotated[
    str | None,
    typer.Option(
        "--deps",
        metavar="MODULE:NAME",
        help="The object that agents and tools get as ctx.deps, or a function that makes it.",
    ),
]
FactOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fact",
        metavar="NAME=TEXT",
        help="A trusted value for ctx.facts, or NAME:=JSON for other data. Repeat for more.",
    ),
]
ParamOption = Annotated[
    list[str] | None,
    typer.Option("--param", metavar="NAME=VALUE", help="A setting. Repeat for more."),
]
SideEffectingOption = Annotated[
    list[str] | None,
    typer.Option(
        "--side-effecting",
        metavar="TOOL",
        help="A tool of an adopted agent that changes the world. Repeat for more.",
    ),
]
GroupOption = Annotated[
    str | None,
    typer.Option(
        "--group",
        help="The run's group as module:name. Needed if your own program started the run.",
    ),
]


AllowChangedFlag = Annotated[
    bool,
    typer.Option("--allow-changed", help="Resume the run even if the group has changed since."),
]


def read_model(name: str | None, base_url: str | None) -> Model | None:
    """For a command with no file whose model --base-url could apply to."""
    if base_url and not name:
        raise UsageError("--base-url says where --model is served. Give both.")
    return Model(name, base_url=base_url) if name else None


def read_message(given: str) -> str:
    message = sys.stdin.read(MAX_TEXT_CHARS + 1) if given == "-" else given
    if given == "-" and len(message) > MAX_TEXT_CHARS:
        raise UsageError(
            f"Standard input has more than {MAX_TEXT_CHARS:,} characters, the limit for a message. "
            "Keep large data outside, and let a tool read it."
        )
    if not message.strip():
        raise UsageError("The message is empty.")
    return message


def read_facts(given: list[str] | None) -> dict[str, Any] | None:
    """A value stays text unless asked otherwise, so that an account "007" keeps its zeros."""
    facts: dict[str, Any] = {}
    for fact in given or ():
        name, equals, value = fact.partition("=")
        if not equals or not name.removesuffix(":"):
            raise UsageError(f'--fact takes NAME=TEXT, such as account=a-104, not "{fact}".')
        try:
            facts[name.removesuffix(":")] = json.loads(value) if name.endswith(":") else value
        except ValueError as error:
            raise UsageError(f"--fact {name}= takes JSON: {error}") from None
    return facts or None


def read_params(given: list[str] | None) -> dict[str, Any]:
    """A value is a number, true, false or other JSON if it can be, and otherwise text."""
    params: dict[str, Any] = {}
    for param in given or ():
        name, equals, value = param.partition("=")
        if not (name and equals):
            raise UsageError(f'--param takes NAME=VALUE, not "{param}".')
        try:
            params[name] = json.loads(re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", value))
        except ValueError:
            params[name] = value
    return params
