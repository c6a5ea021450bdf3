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
from covey._runtime import Group, LanguageModel, Limits, Result
from covey.notebook._data import read_sources
from covey.notebook._deliverables import deliverables_of
from covey.notebook._document import read_earlier, sources_of, variables_of
from covey.notebook._job import VERSION, VERSION_KEY, Job
from covey.notebook._sandbox import cache_bytecode, require_sandbox

FilePath = str | os.PathLike[str]
AnyModel = str | LanguageModel

# Enough for the six-stage plan with several steps in each stage, and their repairs.
LIMITS = Limits(max_turns=300)
_NEEDED = (
    "charset_normalizer",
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
    continue_from: FilePath | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sandbox: bool = True,
    cell_timeout: float = 120,
    memory_mb: int = 4096,
    max_repairs: int = 3,
    max_replans: int = 2,
    limits: Limits = LIMITS,
    store: FilePath | None = None,
    run_id: str | None = None,
) -> Result:
    """Have a Planner, a Worker and a Reflector write a Jupyter notebook that pursues a goal.

    Args:
        data: The data files. With `continue_from`, only those that it does not read already.
        goal: What to find out. A file that it names must be written, or the run fails.
        out: The notebook to write. A file there is replaced, but only by a finished notebook. A
            run that fails or is stopped writes NAME.unfinished.ipynb beside it.
        model: One model for all roles, or a dict with one for each: "planner", "worker",
            "reflector" and any in `roles`.
        roles: More roles, declared as for `RolePorts`, each `before` one of the states.
        continue_from: A notebook in the folder of `out`, or `out` itself, to add a follow-up to.
        decimal: "." or ",", for a CSV file whose numbers could be read either way.
        encoding: The text files' encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        sandbox: If false, the model's code can reach your files and network.
        cell_timeout: Seconds that a cell may take.
        memory_mb: The memory limit for each of the kernel's processes.
        max_repairs: How often a step may repair its cells.
        max_replans: How often the run may give up a step and plan again.
        limits: The run's limits.
        store: The SQLite file that keeps the run.
        run_id: A name for the run. Give the same one again, with the same store, to resume it.

    Returns:
        The run's result. Its output is the answer, then where the notebook is, then any warnings.

    Raises:
        UsageError: An argument or a file is wrong, or there is no sandbox. No model was asked.
    """
    group = make_group(model, roles or {}, limits, store)
    facts = make_facts(
        [Path(data)] if isinstance(data, str | os.PathLike) else [Path(each) for each in data],
        goal,
        Path(out),
        continue_from=None if continue_from is None else Path(continue_from),
        decimal=decimal,
        encoding=encoding,
        sandbox=sandbox,
        cell_timeout=cell_timeout,
        memory_mb=memory_mb,
        max_repairs=max_repairs,
        max_replans=max_replans,
    )
    if is_of_version_1(await stored_run(group, run_id)):
        return await group.run(goal, run_id=run_id, allow_changed=True)
    return await group.run(goal, run_id=run_id, facts=facts)


async def stored_run(group: Group, run_id: str | None) -> Result | None:
    """Look a run up.

    Args:
        group: The notebook's group.
        run_id: The id that the user gave, if any.

    Returns:
        What the run has come to, or None if there is no such run.
    """
    try:
        return await group.result(run_id) if run_id else None
    except UsageError:
        return None


def is_of_version_1(run: Result | None) -> bool:
    """Tell whether a stored run was begun by version 1 of the notebook.

    Its facts and its group's definition differ from today's because covey has changed. So it is
    resumed with its stored facts, and with `allow_changed`.

    Args:
        run: The run, if there is one.

    Returns:
        Whether it has begun its work without noting a version.
    """
    events = run.trace.events if run else ()
    noted = (each.detail("key") for each in events if each.kind == "state_update")
    begun = any(each.kind == "tool_call" for each in events)
    return begun and not any(key.endswith(VERSION_KEY) for key in noted)


def make_group(
    model: AnyModel | Mapping[str, AnyModel],
    roles: Mapping[str, Mapping[str, Any]],
    limits: Limits,
    store: FilePath | None,
) -> Group:
    """Make the group that writes notebooks.

    Args:
        model: One for every role, or one for each by the role's name.
        roles: The user's own roles.
        limits: The limits of its runs.
        store: The SQLite file that keeps them.

    Returns:
        The group. Run it with the goal as its message, and with `make_facts`.

    Raises:
        UsageError: The "notebook" extra is not installed, or the models do not fit the roles.
    """
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise missing_extra("notebook", "A notebook")
    from covey.notebook._roles import make_pattern

    async def spending(run_id: str) -> str:
        used = (await group.result(run_id)).total_usage
        cost = f"${used.cost:.4f}" if used.cost else "no known cost"
        return f"{used.tokens:,} tokens, {cost}"

    pattern = make_pattern(roles, spending)
    models = model if isinstance(model, Mapping) else dict.fromkeys(pattern.roles, model)
    if models.keys() != pattern.roles.keys():
        raise UsageError(f"model must name exactly these roles: {', '.join(pattern.roles)}.")
    members = [Agent(role, model=models[role]) for role in pattern.roles]
    group = Group("notebook", pattern, members, limits=limits, store=store)
    return group


def make_facts(
    data: Sequence[Path],
    goal: str,
    out: Path,
    *,
    continue_from: Path | None,
    decimal: str | None,
    encoding: str | None,
    **options: Any,
) -> dict[str, Any]:
    """Check a run's input, before a model is asked anything.

    Args:
        data: The data files.
        goal: The user's goal.
        out: The notebook to write.
        continue_from: The notebook to add to, if any.
        decimal: The decimal mark, if the user has named it.
        encoding: The encoding, if the user has named it.
        **options: The limits of the `Job`, and `sandbox`.

    Returns:
        The `Job`, as plain data.

    Raises:
        UsageError: Any of them is wrong, or there is no sandbox.
    """
    if not goal.strip():
        raise UsageError("The goal is empty. Say what the notebook should find out.")
    if not (data or continue_from):
        raise UsageError("Give at least one data file, or a notebook to --continue.")
    earlier = None if continue_from is None else read_earlier(continue_from)
    if out.suffix != ".ipynb" or out.is_dir():
        raise UsageError(f"{out}: the notebook must be a file whose name ends in .ipynb.")
    folder = out.parent.resolve()
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UsageError(f"{out}: cannot be written, as {existing} is not a writable folder.")
    if earlier and Path(earlier.path).parent != folder:
        raise UsageError(
            f"{out}: must be in the folder of {continue_from}, whose cells use relative paths."
        )
    loaded = sources_of(earlier) if earlier else []
    new = [path for path in data if str(path.resolve()) not in {each.path for each in loaded}]
    taken = variables_of(earlier) if earlier else set()
    sources = (*loaded, *read_sources(new, folder, decimal, encoding, taken))
    job = Job(
        sources=sources,
        out=str(folder / out.name),
        deliverables=deliverables_of(goal, sources),
        earlier=earlier,
        version=VERSION,
        **options,
    )
    if job.sandbox:
        with tempfile.TemporaryDirectory() as scratch:
            require_sandbox(Path(scratch))
            cache_bytecode(Path(scratch))
    # Through JSON, as a store gives facts back, so that the same ones again compare equal.
    return msgspec.json.decode(msgspec.json.encode(job), type=dict[str, Any])
