"""What a server serves: groups that share one store, from a covey.toml or from Python."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from covey._config.project import DEFAULT_STORE, Project
from covey._config.sources import Source
from covey._errors import UsageError, suggest
from covey._patterns.sleeptime.pattern import Sleeptime
from covey._runtime import Group, RunService, open_service, service_of, temporal_address

_log = logging.getLogger("covey")


@dataclasses.dataclass(frozen=True)
class Served:
    """The groups, and where their runs are kept.

    Attributes:
        groups: Those that clients are offered.
        sources: The data sources, by their full names.
        target: Gives a group, or for a source, an agent as a group of one.
        runs: Where the runs are.
        store: Where the server's queues and events are. It is `runs`, except on Temporal.
        origin_of: For a target, how the command finds it again.
    """

    groups: Mapping[str, Group]
    sources: Mapping[str, Source]
    target: Callable[[str], Group]
    runs: RunService
    store: RunService
    origin_of: Callable[[str], dict[str, str]]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([*self.groups, *(s.target for s in self.sources.values())]))

    @classmethod
    def of_project(cls, project: Project, origin: Mapping[str, str]) -> "Served":
        """`origin` has the command's options, which a later resume needs too."""
        runs = project.open_service(create=True)
        timed = [name for name, g in project.groups.items() if isinstance(g.pattern, Sleeptime)]
        local = [*map(project.group_table, timed), *(s.table for s in project.sources.values())]
        if project.temporal and local:
            raise local[0].error(
                "timers and data sources need SQLite or PostgreSQL, and this file is on Temporal. "
                "Move this to a file without [runtime], where a remote member can reach the rest."
            )
        if isinstance(project.store, Path):
            config = os.path.relpath(project.file.resolve(), project.store.parent.resolve())
            origin = {"config": config, **origin}
        store = open_service(project.store) if project.temporal else runs
        offered = project.groups, project.sources, project.group
        return cls(*offered, runs, store, lambda name: {**origin, "group": name})

    @classmethod
    def of_groups(
        cls, groups: Sequence[Group], origins: Mapping[str, dict[str, str]] | None = None
    ) -> "Served":
        """Raises `UsageError` unless they are groups, with different names and the same store."""
        is_list = isinstance(groups, list | tuple) and groups
        if not (is_list and all(isinstance(group, Group) for group in groups)):
            raise UsageError(f"Give a list of covey.Group to serve, not {groups!r:.80}.")
        first, by_name = groups[0], dict[str, Group]()
        for group in groups:
            if by_name.setdefault(group.name, group) is not group:
                raise UsageError(f'Two groups are named "{group.name}". Rename one.')
            if (group.store, temporal_address(group)) != (first.store, temporal_address(first)):
                raise UsageError(
                    f'The groups "{first.name}" and "{group.name}" keep their runs in different '
                    "places. Give them the same store, or serve them separately."
                )
            if temporal_address(group) and isinstance(group.pattern, Sleeptime):
                raise UsageError(f'group "{group.name}": a timer needs a store, not Temporal.')
        runs = store = service_of(first)
        if temporal_address(first):
            store = open_service(DEFAULT_STORE.absolute())
        elif first.store is None:
            _log.warning("These groups have no store, so their runs are lost when this stops.")

        def target(name: str) -> Group:
            if name not in by_name:
                raise UsageError(f'No group "{name}" is served here. {suggest(name, by_name)}')
            return by_name[name]

        return cls(by_name, {}, target, runs, store, lambda name: (origins or {}).get(name, {}))
