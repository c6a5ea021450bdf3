"""A covey.toml: its agents, its groups and where their state is kept."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey._config.agents import (
    AGENT_KEYS,
    UNUSED_AGENT_KEYS,
    AgentSource,
    agent_in,
    read_agent_file,
)
from covey._config.memory import block_tables, make_block
from covey._config.models import Override, model_table
from covey._config.patterns import make_contract, make_limits, make_liveness, make_pattern
from covey._config.serving import serve_settings
from covey._config.sources import Source, make_sources
from covey._config.table import NOT_USED, Table
from covey._errors import UsageError, suggest
from covey._patterns.pipeline import Pipeline
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._runtime import (
    Group,
    LanguageModel,
    Member,
    Participant,
    RunService,
    StorePlace,
    TemporalAddress,
    is_url,
    open_service,
    spec_of,
    store_place,
)

FILE_NAME = "covey.toml"
DEFAULT_STORE = Path(".covey", "state.db")

_TOP_KEYS = ("model", "limits", "store", "runtime", "serve", "agents", "agent", "groups")
_UNUSED_TOP_KEYS = dict.fromkeys(["user", "database", "context", "bluesky", "discord"], NOT_USED)
_UNUSED_TOP_KEYS["files"] = "is unpacked only by `covey group create --from`"
_GROUP_KEYS = (
    "name",
    "description",
    "capabilities",
    "pattern",
    "members",
    "contract",
    "limits",
    "liveness",
    "shared_memory",
    "data_sources",
)
_UNUSED_GROUP_KEYS = {"id": NOT_USED}
MEMBER_KEYS = ("name", "role", "domain", "active", "is_active", "capabilities")
_SOURCE_KEYS = ("agent_id", "config_path", "agent_config", "group")


def find_config(given: str | os.PathLike[str] | None = None) -> Path | None:
    """The file that was named, or else the nearest covey.toml from here upwards."""
    if given is not None:
        path = Path(given).absolute()
        return _first_in([path]) or path / FILE_NAME if path.is_dir() else path
    return _first_in([Path.cwd(), *Path.cwd().parents])


def _first_in(folders: list[Path]) -> Path | None:
    """Any covey.toml comes before a file with Pattern's name for it."""
    paths = (folder / name for name in (FILE_NAME, "constellation.toml") for folder in folders)
    return next((path for path in paths if path.is_file()), None)


def store_of(top: Table) -> StorePlace:
    if "store" not in top:
        return top.file.parent / DEFAULT_STORE
    with top.locating_errors():
        return store_place(text if is_url(text := top.text("store")) else top.path("store"))


def temporal_of(top: Table) -> str | None:
    """The file's Temporal service as `Group` takes it, "host:port/namespace/queue", if any."""
    runtime = top.table("runtime") if "runtime" in top else None
    if runtime is None or not runtime.data:
        return None
    runtime.allow(["temporal", "namespace", "task_queue"])
    if "store" in top:
        raise runtime.error('on Temporal there is no store file. Remove "store", or this table.')
    namespace = runtime.text("namespace") if "namespace" in runtime else ""
    queue = runtime.get("task_queue", str, TemporalAddress.task_queue)
    with runtime.locating_errors():
        TemporalAddress.parse(address := runtime.text("temporal"))
        TemporalAddress.parse(place := f"{address}/{namespace}/{queue}")
    return place


class Project:
    """The whole file is checked, so that a slip in any group is found before it is needed."""

    def __init__(
        self, top: Table, *, override: Override | None = None, store: StorePlace | None = None
    ) -> None:
        if "name" in top and not top.data.keys() & {"agents", "groups"}:  # one agent's own file
            top = Table({"agent": dict(agent_in(top).data)}, top.file)
        top.allow(_TOP_KEYS, _UNUSED_TOP_KEYS)
        self.top = top
        self._override = override or Override()
        self.default_model = model_table(top, top.data.get("model"), None)
        self.store = store or store_of(top)
        self.serve = serve_settings(top)
        # A store that is named, as with --store, is used in Temporal's place.
        self.temporal = None if store else temporal_of(top)
        self._home: dict[str, Any] = (
            {"temporal": self.temporal} if self.temporal else {"store": self.store}
        )
        older = [top.table("agent")] if "agent" in top else []
        self._agent_tables = _by_name([*top.tables("agents", "agent"), *older], "agents")
        self._group_tables = _by_name(top.tables("groups", "group"), "groups")
        self._built: dict[str, Participant] = {}
        self._defined: dict[Participant, AgentSource] = {}
        self._alone: dict[str, Group] = {}
        self._building: list[str] = []
        self._files: dict[Path, Table] = {}
        self.groups: dict[str, Group] = {}
        for table in self._agent_tables.values():
            table.allow([*AGENT_KEYS, "config_path"], UNUSED_AGENT_KEYS)
        self.agents = {
            name: self._agent(name, self._layers(table))
            for name, table in self._agent_tables.items()
        }
        self.groups = {name: self._group(name) for name in self._group_tables}
        self.sources = self._data_sources()
        self._check_watches()

    @classmethod
    def read(
        cls,
        config: str | os.PathLike[str] | None = None,
        *,
        override: Override | None = None,
        store: StorePlace | None = None,
    ) -> "Project":
        path = find_config(config)
        if path is None:
            raise UsageError(
                f"There is no {FILE_NAME} here or in a folder above. "
                "Make one with `covey init`, or name one with --config."
            )
        return cls(Table.read(path), override=override, store=store)

    @property
    def file(self) -> Path:
        return self.top.file

    def group(self, name: str) -> Group:
        """A group, or else an agent as a group of one."""
        if name in self.groups:
            return self.groups[name]
        if name not in self._alone:
            agent = next((each for each in self.every_agent() if each.name == name), None)
            if agent is None:
                raise self.top.error(f'no group "{name}". {suggest(name, self.groups)}')
            limits = make_limits(self.top)
            self._alone[name] = Group(name, Pipeline([name]), [agent], limits=limits, **self._home)
        return self._alone[name]

    def open_service(self, *, create: bool) -> RunService:
        """Without `create`, a file that is not there yet reads as an empty store."""
        if self.temporal:
            return open_service(TemporalAddress.parse(self.temporal))
        is_missing = isinstance(self.store, Path) and not self.store.exists()
        return open_service(None if is_missing and not create else self.store)

    def group_table(self, name: str) -> Table:
        if name not in self._group_tables:
            raise self.top.error(f'no group "{name}". {suggest(name, self._group_tables)}')
        return self._group_tables[name]

    def every_agent(self) -> list[Participant]:
        """Those in `[[agents]]` first."""
        return list(self._defined)

    def source_of(self, agent: Participant) -> AgentSource:
        return self._defined[agent]

    def _data_sources(self) -> dict[str, Source]:
        found = [s for name, table in self._group_tables.items() for s in make_sources(table, name)]
        found += [s for agent in self._defined.values() for s in agent.data_sources()]
        targets = [*self.groups, *(agent.name for agent in self._defined)]
        sources: dict[str, Source] = {}
        for source in found:
            if source.target not in targets:
                hint = suggest(source.target, targets)
                raise source.table.error(f'target: no group or agent "{source.target}". {hint}')
            if sources.setdefault(source.name, source).table.data != source.table.data:
                raise source.table.error("two sources have this name. Rename one.")
        return sources

    def _check_watches(self) -> None:
        """Only a warning, since a group written in Python may share the store."""
        known = [*self.groups, *(agent.name for agent in self._defined)]
        for name, group in self.groups.items():
            watches = group.pattern.watches if isinstance(group.pattern, Sleeptime) else None
            for watched in watches or ():
                if watched not in known:
                    hint = suggest(watched, self.groups)
                    self._group_tables[name].warn(f'watches: no group "{watched}" here. {hint}')

    def _group(self, name: str) -> Group:
        if name in self.groups:
            return self.groups[name]
        table = self._group_tables[name]
        if name in self._building:
            raise table.error(f"contains itself: {' -> '.join([*self._building, name])}.")
        self._building.append(name)
        table.allow(_GROUP_KEYS, _UNUSED_GROUP_KEYS)
        members = [self._member(member) for member in table.tables("members", "member")]
        self._building.pop()
        if not members:
            raise table.error("has no members. Add a [[groups.members]] table with a name.")
        pattern = make_pattern(table, members)
        with self.top.locating_errors():
            self.groups[name] = Group(
                name,
                pattern,
                members,
                description=table.get("description", str, ""),
                capabilities=table.texts("capabilities"),
                contract=make_contract(table),
                limits=make_limits(self.top, table),
                liveness=make_liveness(table),
                memory=[make_block(*b) for b in block_tables(table, "shared_memory").items()],
                **self._home,
            )
        return self.groups[name]

    def _member(self, table: Table) -> Member:
        table.allow([*MEMBER_KEYS, *_SOURCE_KEYS, *AGENT_KEYS], UNUSED_AGENT_KEYS)
        role, domain = _role(table)
        agent = self._participant(table)
        with table.locating_errors():
            return Member(
                agent,
                role=role,
                domain=domain,
                capabilities=table.texts("capabilities"),
                active=table.get("active", bool, table.get("is_active", bool, True)),
            )

    def _participant(self, member: Table) -> Participant:
        if "group" in member:
            inner = member.text("group")
            member.allow([*MEMBER_KEYS, "group"])
            if inner not in self._group_tables:
                raise member.error(f'no group "{inner}". {suggest(inner, self._group_tables)}')
            if member.get("name", str, inner) != inner:
                raise member.error(f'a group keeps its own name. Write name = "{inner}".')
            return self._group(inner)
        name = member.text("name")
        listed = self._listed_agent(member, name)
        own = {key: value for key, value in member.data.items() if key not in MEMBER_KEYS}
        own.pop("agent_id", None)
        if listed is None and not own:
            if name in self._group_tables and name != self._building[-1]:
                return self._group(name)
            if self._agent_tables and not member.data.keys() - {"name"}:
                known = [*self._agent_tables, *self._group_tables]
                raise member.error(f"no agent has that name. {suggest(name, known)}")
        layers = self._layers(listed) if listed else []
        if own or not layers:
            layers += self._layers(Table(own, member.file, member.place))
        return self._agent(name, layers)

    def _listed_agent(self, member: Table, name: str) -> Table | None:
        wanted = member.get("agent_id", str, "")
        for listed_name, table in self._agent_tables.items():
            if wanted and wanted in (listed_name, table.data.get("id")):
                return table
        if wanted and name not in self._agent_tables:
            member.warn(f'"agent_id" {NOT_USED}: no entry of [[agents]] has the id "{wanted}".')
        return self._agent_tables.get(name)

    def _layers(self, table: Table) -> list[Table]:
        layers = []
        if "config_path" in table:
            path = table.path("config_path")
            if path not in self._files:
                self._files[path] = read_agent_file(table)
            layers.append(self._files[path])
        if "agent_config" in table:
            layers.append(table.table("agent_config"))
            layers[-1].allow(AGENT_KEYS, UNUSED_AGENT_KEYS)
        return [*layers, table]

    def _agent(self, name: str, layers: list[Table]) -> Participant:
        """An agent that several groups define alike is one agent."""
        identity = repr([name, *((layer.file, layer.data) for layer in layers)])
        if identity not in self._built:
            source = AgentSource(name, layers)
            self._built[identity] = source.build(self.default_model, self._override)
            self._defined[self._built[identity]] = source
        return self._built[identity]


def _by_name(tables: list[Table], what: str) -> dict[str, Table]:
    named: dict[str, Table] = {}
    for table in tables:
        if "name" not in table:  # a misspelt key is the likelier cause
            table.allow([*AGENT_KEYS, *_GROUP_KEYS, *UNUSED_AGENT_KEYS, "config_path"])
        if named.setdefault(table.text("name"), table) is not table:
            raise table.error(f"two {what} have this name. Rename one.")
    return named


def _role(member: Table) -> tuple[Any, str | None]:
    role, domain = member.data.get("role", "regular"), member.get("domain", str, "")
    if isinstance(role, dict) and len(role) == 1:
        [role] = role
        details = member.table("role").table(role)
        details.allow(["domain"])
        domain = details.get("domain", str, "")
    return role.casefold() if isinstance(role, str) else role, domain or None


def load(
    group: str,
    config: str | os.PathLike[str] | None = None,
    *,
    models: LanguageModel | Mapping[str, LanguageModel] | None = None,
) -> Group:
    """Build a group from a covey.toml.

    Args:
        group: Its name. An agent's name gives a group of that one agent.
        config: The file, or its folder. Left out, the nearest covey.toml from here upwards, or
            else the nearest constellation.toml.
        models: For tests: a model, such as a `ScriptedModel`, in place of every agent's; or one for
            each of some agents, by name. Those agents then have no other model.

    Returns:
        The group, with the file's store.

    Raises:
        UsageError: There is no such file or group, or any part of the file is wrong.
    """
    project = Project.read(config, override=Override(stand_ins=models))
    driven = [agent.name for agent in project.every_agent() if spec_of(agent).models]
    for name in models if isinstance(models, Mapping) else ():
        if name not in driven:
            raise UsageError(f'models: no agent "{name}" has a model. {suggest(name, driven)}')
    return project.group(group)
