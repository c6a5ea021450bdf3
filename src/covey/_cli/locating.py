"""Finding the group and the store that a command means, from its options or from a stored run."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from covey._adopt.member import Adopted, adopt, can_adopt, own_name
from covey._adopt.models import TheirModel
from covey._agents.model import Model
from covey._config.models import Override, overridden
from covey._config.project import DEFAULT_STORE, Project, find_config, store_of, temporal_of
from covey._config.table import Table, shown
from covey._errors import UsageError, describe
from covey._importing import import_object
from covey._patterns.pipeline import Pipeline
from covey._runtime import (
    Group,
    Participant,
    RunRecord,
    RunService,
    StorePlace,
    TemporalAddress,
    Tool,
    group_spec,
    open_service,
    spec_of,
    temporal_address,
)
from covey._threads import blocking

_log = logging.getLogger("covey")

# What the runs of `covey notebook` store as their group.
NOTEBOOK = "covey:notebook"

_KEYS_OF_FRAMEWORKS = tuple(
    f"{provider}_API_KEY"
    for provider in ("OPENAI", "ANTHROPIC", "GOOGLE", "GROQ", "MISTRAL", "OPENROUTER", "DEEPSEEK")
)


@dataclasses.dataclass
class Located:
    group: Group
    # What it takes to find the group again, with paths relative to the store so both can move.
    origin: dict[str, str]
    # Where its modules are looked for.
    folder: Path

    def make_deps(self, reference: str | None) -> Any:
        """The reference goes into the run's origin, so that resuming makes them again."""
        if reference:
            self.origin["deps"] = reference
        return make_deps(
            reference, self.folder, in_workers=temporal_address(self.group) is not None
        )


def make_deps(reference: str | None, folder: Path, *, in_workers: bool = False) -> Any:
    if reference and in_workers:
        raise UsageError("On Temporal, tools run in the workers. Use `covey worker --deps`.")
    found = import_object(reference, folder) if reference else None
    try:
        return found() if callable(found) else found
    except Exception as error:
        raise UsageError(f"--deps {reference}: {describe(error)}") from error


def store_path(config: Path | None = None, store: StorePlace | None = None) -> StorePlace:
    if store is not None:
        return store
    file = find_config(config)
    return store_of(Table.read(file)) if file else DEFAULT_STORE.absolute()


def open_runs(config: Path | None = None, store: StorePlace | None = None) -> RunService:
    """The runs of a store that exists. Looking at runs never makes one."""
    file = None if store else find_config(config)
    if file and (place := temporal_of(Table.read(file))):
        return open_service(TemporalAddress.parse(place))
    path = store_path(config, store)
    if not isinstance(path, Path):
        return open_service(path)
    if path.is_dir():
        raise UsageError(f"{shown(path)}: is a folder. Name a file.")
    if not path.is_file():
        raise UsageError(
            f"{shown(path)}: there is no store yet. Run a group first, or name one with --store."
        )
    return open_service(path)


def locate_group(
    name: str,
    config: Path | None = None,
    store: StorePlace | None = None,
    model: str | None = None,
    base_url: str | None = None,
    *,
    folder: Path | None = None,
    among: str | None = None,
    side_effecting: Sequence[str] = (),
) -> Located:
    """If `name` is that of a list of groups in Python, `among` is the name of the one meant."""
    override = Override(model, base_url)
    if name == NOTEBOOK:
        from covey._cli.notebook_group import configured_group

        file, folder = find_config(config), Path.cwd()
        group, source = (
            _with_model(configured_group(file, override), override),
            {"config": file} if file else {},
        )
        group.store = store_path(config, store)
    elif ":" in name and " " not in name:
        folder = folder or Path.cwd()
        group = _python_group(name, folder, among, side_effecting)
        return locate_in_python(group, name, folder, config, store, override, side_effecting)
    else:
        module = name.removesuffix(".py")
        if not find_config(config) and module in (file.stem for file in Path().glob("*.py")):
            raise UsageError(
                f"To use a group or an agent in {module}.py, name its variable too, as in "
                f"{module}:group."
            )
        refuse_side_effecting(side_effecting)
        project = Project.read(config, override=override, store=store)
        group, source = project.group(name), {"config": project.file}
        folder = project.file.parent
    return _located(group, name, source, folder, override)


def locate_in_python(
    group: Group,
    reference: str,
    folder: Path,
    config: Path | None,
    store: StorePlace | None,
    override: Override,
    side_effecting: Sequence[str] = (),
) -> Located:
    """For a group that `reference` has led to. It gets the command's store, unless it has one."""
    if store is not None or not (group.store or temporal_address(group)):
        group.store = store_path(config, store)
    found = _located(_with_model(group, override), reference, {"folder": folder}, folder, override)
    if side_effecting:  # so that whoever resumes the run guards the same tools
        found.origin["side_effecting"] = ",".join(side_effecting)
    return found


def refuse_side_effecting(names: Sequence[str]) -> None:
    if names:
        raise UsageError(
            "--side-effecting is for another framework's agent, named as module:name. For a "
            "group, say it where the tool or the adopted agent is defined."
        )


@contextlib.contextmanager
def without_needing_keys() -> Iterator[None]:
    """For a simulation. Frameworks want a key as soon as an agent is made, and it is never sent."""
    missing = [name for name in _KEYS_OF_FRAMEWORKS if not os.environ.get(name)]
    os.environ.update(dict.fromkeys(missing, "simulated"))
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)


def _located(
    group: Group, name: str, source: dict[str, Path], folder: Path, override: Override
) -> Located:
    model, base_url = override.model, override.base_url
    models = (each for agent in group_spec(group).everyone.values() for each in agent.models)
    if (model or base_url) and not any(isinstance(each, Model) for each in models):
        flag = "--model" if model else "--base-url"
        _log.warning('%s does nothing: no member of "%s" has a real model.', flag, group.name)
    origin = {}
    if isinstance(group.store, Path):  # elsewhere, another machine's paths would mean nothing
        home = group.store.parent.resolve()
        origin = {key: os.path.relpath(path.resolve(), home) for key, path in source.items()}
    chosen = {"group": name, "model": model, "base_url": base_url}
    return Located(group, origin | {key: value for key, value in chosen.items() if value}, folder)


def _is_factory(found: Any) -> bool:
    """Whether to call `found` for the group. A tool that was named by mistake must not run."""
    if not callable(found) or isinstance(found, Tool | Participant):
        return False
    if inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(found.__call__):
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return False
    return True


def python_groups(reference: str, folder: Path, side_effecting: Sequence[str] = ()) -> list[Group]:
    """It may name a group, a list of groups, an agent, or a function that makes one of those."""
    found = import_object(reference, folder)
    if _is_factory(found):
        found = found()
    if can_adopt(found):
        name = own_name(found) or reference.rpartition(":")[2]
        found = adopt(found, name=name, side_effecting=side_effecting)
        if not side_effecting and (tools := spec_of(found).tools):
            _log.warning(
                "A crash or a fork may call any of %s's tools again: %s. Name each one that "
                "changes the world with --side-effecting.",
                *(name, ", ".join(tools)),
            )
    else:
        refuse_side_effecting(side_effecting)
    if isinstance(found, Adopted):
        found = Group(found.name, Pipeline([found.name]), [found])
    groups = list(found) if isinstance(found, list | tuple) and found else [found]
    if not all(isinstance(group, Group) for group in groups):
        raise UsageError(
            f"{reference} is {found!r:.80}, not a covey.Group or an agent to adopt. Name one of "
            "those, or a function with no arguments that returns one."
        )
    return groups


def _python_group(
    reference: str, folder: Path, among: str | None, side_effecting: Sequence[str]
) -> Group:
    groups = python_groups(reference, folder, side_effecting)
    meant = groups if len(groups) == 1 else [group for group in groups if group.name == among]
    if not meant:
        raise UsageError(f"{reference} is a list of groups. Name just one.")
    return meant[0]


def _with_model(group: Group, override: Override) -> Group:
    for agent in group_spec(group).everyone.values():
        if agent.models and not isinstance(agent.models[0], TheirModel):
            first, *fallbacks = agent.models
            agent.models = (overridden(first, override) or first, *fallbacks)
    return group


def is_from_an_older_notebook(runs: RunService, record: RunRecord) -> bool:
    """Its group's definition then differs from today's through no doing of the user's."""
    if record.opening.origin.get("group") != NOTEBOOK:
        return False
    from covey.notebook._analyse import is_of_version_1

    return is_of_version_1(blocking(runs.get(record.id)).result())


def locate_run(
    runs: RunService, record: RunRecord, config: Path | None = None, group: str | None = None
) -> Located:
    """The group that a recorded run belongs to, found the way it was found then."""
    origin = record.opening.origin
    home = Path.cwd()
    if isinstance(runs.place, Path):
        home = runs.place.parent.resolve()
    else:  # a run that was copied from a file names paths relative to that
        origin = {key: value for key, value in origin.items() if key not in ("config", "folder")}
    if not (group or "group" in origin or find_config(config)):
        raise UsageError(
            f'Run "{record.id}" began in a program. Resume it there, or pass --group module:name.'
        )
    if config is None and "config" in origin:
        config = (home / origin["config"]).resolve()
    return locate_group(
        group or origin.get("group", record.group),
        config,
        runs.place,
        origin.get("model"),
        origin.get("base_url"),
        folder=home / origin["folder"] if "folder" in origin and not group else None,
        among=record.group,
        side_effecting=origin["side_effecting"].split(",") if "side_effecting" in origin else (),
    )
