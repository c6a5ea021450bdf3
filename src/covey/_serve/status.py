"""How a project's groups and agents stand, as plain data."""

from collections import defaultdict
from typing import Any

import msgspec

from covey._config.project import Project
from covey._runtime import records
from covey._runtime.group import Group
from covey._runtime.journal import Journal
from covey._runtime.limits import Usage
from covey._runtime.member import Member, Participant
from covey._runtime.shared import ReadLastingState
from covey._runtime.standing import ReadStanding
from covey._runtime.store import Store
from covey._serve.inbox import backlog


def _kind(agent: Participant) -> str:
    if agent._models:
        return agent._models[0].name
    return "group" if isinstance(agent, Group) else "remote" if agent._is_remote else "function"


def _state(store: Store, group: Group, member: Member) -> str:
    paused = store.apply(ReadStanding([group.name])).paused.get(group.name, ())
    return "inactive" if not member.active else "paused" if member.name in paused else "active"


def list_groups(project: Project) -> list[dict[str, Any]]:
    return [
        {
            "name": group.name,
            "pattern": group._pattern_name,
            "members": [member.name for member in group.members],
            "description": group.description,
        }
        for group in project.groups.values()
    ]


def list_agents(project: Project) -> list[dict[str, Any]]:
    store = project.open_store(create=False)
    return [
        {
            "name": agent.name,
            "model": _kind(agent),
            "groups": {
                group.name: _state(store, group, member)
                for group in project.groups.values()
                for member in group.members
                if member.agent is agent
            },
            "tools": list(agent._tools),
            "memory": [block.label for block in agent._memory],
        }
        for agent in project.every_agent()
    ]


def group_status(project: Project, name: str, *, recent: int) -> dict[str, Any]:
    """Usage is over the `recent` runs, so that this is as quick in a year as today."""
    store, group = project.open_store(create=False), project.group(name)
    runs = records.list_runs(store, team=name, limit=recent)
    usage: defaultdict[str, Usage] = defaultdict(Usage)
    for record in runs:
        for agent, used in Journal.read(store, record.number).usage.items():
            usage[agent] += used
    return {
        "name": name,
        "pattern": group._pattern_name,
        "description": group.description,
        "members": [
            {
                "name": member.name,
                "role": member.role,
                "state": _state(store, group, member),
                "model": _kind(member.agent),
                "capabilities": [*filter(None, [member.domain]), *member.capabilities],
            }
            for member in group.members
        ],
        "state": store.apply(ReadLastingState(name)),
        "sources": [
            dict(zip(("name", "queued", "dropped"), (key, *backlog(store, key)), strict=True))
            for key, source in project.sources.items()
            if source.target == name
        ],
        "runs": [
            {
                "run_id": record.id,
                "status": records.status_of(store, record),
                "started": record.created,
                "message": record.opening.message,
            }
            for record in runs
        ],
        "usage": {agent: msgspec.structs.asdict(used) for agent, used in usage.items()},
    }
