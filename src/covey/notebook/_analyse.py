"""Setting up a notebook run: the group, and the facts that it is started with."""

import importlib.util
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._agents.llm import Agent
from covey._errors import UsageError, missing_extra
from covey._runtime.group import Group
from covey._runtime.limits import Limits
from covey._runtime.messages import LanguageModel
from covey._runtime.result import Result
from covey.notebook._data import read_sources
from covey.notebook._job import Job
from covey.notebook._sandbox import require_sandbox

FilePath = str | os.PathLike[str]
AnyModel = str | LanguageModel

# Enough for the six-stage plan with several steps in each stage, and their repairs.
LIMITS = Limits(max_turns=300)
_NEEDED = (
    "ipykernel",
    "jupyter_client",
    "matplotlib",
    "nbformat",
    "openpyxl",
    "pandas",
    "psutil",
    "pyarrow",
)


async def analyse(
    data: FilePath | Sequence[FilePath],
    *,
    goal: str,
    out: FilePath,
    model: AnyModel | Mapping[str, AnyModel],
    roles: Mapping[str, Mapping[str, Any]] | None = None,
    decimal: str | None = None,
    sandbox: bool = True,
    cell_timeout: float = 120,
    memory_mb: int = 4096,
    max_repairs: int = 3,
    max_replans: int = 2,
    limits: Limits = LIMITS,
    store: FilePath | None = None,
    run_id: str | None = None,
) -> Result:
    """Write the notebook `out`, which pursues `goal` on the data files. A file there is replaced.

    - `model`: one for every role, or one for each by the role's name.
    - `roles`: more roles, declared as for `RolePorts`, each `before` one of the states.
    - `decimal`: "." or ",", for a CSV file whose numbers could be read either way.
    - `max_repairs` is for each step, and `max_replans` for the whole run.
    - `store`, `run_id`: the same again resume the run.
    """
    group = make_group(model, roles or {}, limits, store)
    facts = make_facts(
        [Path(data)] if isinstance(data, str | os.PathLike) else [Path(each) for each in data],
        goal,
        Path(out),
        decimal,
        sandbox=sandbox,
        cell_timeout=cell_timeout,
        memory_mb=memory_mb,
        max_repairs=max_repairs,
        max_replans=max_replans,
    )
    return await group.run(goal, run_id=run_id, facts=facts)


def make_group(
    model: AnyModel | Mapping[str, AnyModel],
    roles: Mapping[str, Mapping[str, Any]],
    limits: Limits,
    store: FilePath | None,
) -> Group:
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise missing_extra("notebook", "A notebook")
    from covey.notebook._roles import make_pattern

    pattern = make_pattern(roles)
    models = model if isinstance(model, Mapping) else dict.fromkeys(pattern.roles, model)
    if models.keys() != pattern.roles.keys():
        raise UsageError(f"model must name exactly these roles: {', '.join(pattern.roles)}.")
    members = [Agent(role, model=models[role]) for role in pattern.roles]
    return Group("notebook", pattern, members, limits=limits, store=store)


def make_facts(
    data: Sequence[Path], goal: str, out: Path, decimal: str | None, **options: Any
) -> dict[str, Any]:
    """All that can be wrong with the input is found here, before a model is asked anything."""
    if not goal.strip():
        raise UsageError("The goal is empty.")
    if out.suffix != ".ipynb" or out.is_dir():
        raise UsageError(f"{out}: the notebook must be a file whose name ends in .ipynb.")
    folder = out.parent.resolve()
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UsageError(f"{out}: cannot be written, as {existing} is not a writable folder.")
    job = Job(sources=read_sources(data, folder, decimal), out=str(folder / out.name), **options)
    if job.sandbox:
        with tempfile.TemporaryDirectory() as scratch:
            require_sandbox(Path(scratch))
    return dict(msgspec.to_builtins(job))
