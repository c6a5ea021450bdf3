"""How a project's groups and agents stand, as plain data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec

from covey._config.project import Project
from covey._runtime import Group, GroupSpec, MemberSpec, RunService, Usage, group_spec, spec_of
from covey._runtime import operations as op


def _kind(agent: MemberSpec) -> str:
    if agent.models:
        return agent.models[0].name
    return "group" if isinstance(agent, GroupSpec) else "remote" if agent.is_remote else "function"


async def _states(service: RunService, group: Group) -> dict[str, str]:
    paused = (await service.apply(op.ReadOverrides([group.name]))).paused.get(group.name, ())
    return {
        m.name: "inactive" if not m.active else "paused" if m.name in paused else "active"
        for m in group.members
    }


def list_groups(groups: Mapping[str, Group]) -> list[dict[str, Any]]:
    return [
        {
            "name": group.name,
            "pattern": group_spec(group).pattern_name,
            "members": [member.name for member in group.members],
            "description": group.description,
        }
        for group in groups.values()
    ]


async def list_agents(project: Project) -> list[dict[str, Any]]:
    service = project.open_service(create=False)
    states = {name: await _states(service, group) for name, group in project.groups.items()}
    return [
        {
            "name": agent.name,
            "model": _kind(spec_of(agent)),
            "groups": {
                group.name: states[group.name][member.name]
                for group in project.groups.values()
                for member in group.members
                if member.agent is agent
            },
            "tools": list(spec_of(agent).tools),
            "memory": [block.label for block in spec_of(agent).memory],
        }
        for agent in project.every_agent()
    ]


async def group_status(project: Project, name: str, *, recent: int) -> dict[str, Any]:
    """Usage is over the `recent` runs, so that this is as quick in a year as today."""
    service, group = project.open_service(create=False), project.group(name)
    runs = await service.list_runs(group=name, limit=recent)
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    for record in runs:
        if stored := await service.read(record.id):
            for agent, used in stored.journal.usage.items():
                usage[agent] += used
    states = await _states(service, group)
    backlogs = {
        key: await service.apply(op.ReadBacklog(key))
        for key, source in project.sources.items()
        if source.target == name
    }
    return {
        "name": name,
        "pattern": group_spec(group).pattern_name,
        "description": group.description,
        "members": [
            {
                "name": member.name,
                "role": member.role,
                "state": states[member.name],
                "model": _kind(spec_of(member.agent)),
                "capabilities": [*filter(None, [member.domain]), *member.capabilities],
            }
            for member in group.members
        ],
        "state": await service.apply(op.ReadLastingState(name)),
        "sources": [
            {"name": key, "queued": queued, "dropped": dropped}
            for key, (queued, dropped) in backlogs.items()
        ],
        "runs": [
            {
                "run_id": record.id,
                "status": await service.status_of(record),
                "started": record.created,
                "message": record.opening.message,
            }
            for record in runs
        ],
        "usage": {agent: msgspec.structs.asdict(used) for agent, used in usage.items()},
    }
