"""What people have arranged outside a group's definition: paused members and shared blocks.

A run reads it once, as it starts, so that a replay meets what the run met.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from covey._errors import UsageError, suggest
from covey._runtime.block_store import decode_grant
from covey._runtime.blocks import Grant
from covey._runtime.entries import Decided
from covey._runtime.store import Store
from covey._runtime.team import Team

if TYPE_CHECKING:
    from covey._runtime.run import Run


class Standing(msgspec.Struct, frozen=True):
    # Members by group, and blocks by the agent that they are shared with.
    paused: dict[str, list[str]] = {}
    shares: dict[str, list[Grant]] = {}


NOTHING = Standing()


class ReadStanding(msgspec.Struct, frozen=True):
    names: list[str]

    def apply(self, store: Store) -> Standing:
        found = Standing()
        for name, member, grant in store.query(
            "SELECT team, member, NULL FROM pauses UNION ALL SELECT agent, NULL, spec FROM shares"
        ):
            if name in self.names and grant is None:
                found.paused.setdefault(name, []).append(member)
            elif name in self.names:
                found.shares.setdefault(name, []).append(decode_grant(grant))
        return found


class SetPaused(msgspec.Struct, frozen=True):
    team: str
    member: str
    paused: bool

    def apply(self, store: Store) -> None:
        if self.paused:
            store.query("INSERT OR IGNORE INTO pauses VALUES (?, ?)", self.team, self.member)
        else:
            store.query("DELETE FROM pauses WHERE team = ? AND member = ?", self.team, self.member)


async def standing_of(run: Run) -> Standing:
    """Call it before the run's start is journaled. Nothing arranged takes no entry."""
    journal = run.journal
    if isinstance(entry := journal.ended.get("standing"), Decided):
        return msgspec.convert(entry.value, Standing)
    if "start" in journal.ended:
        return NOTHING
    found = await run.world.read(ReadStanding([run.team.name, *run.team._everyone]))
    if found != NOTHING:
        journal.add(Decided("standing", (), msgspec.to_builtins(found)))
    return found


def set_paused(store: Store, team: Team, member: str, paused: bool) -> None:
    if member not in team._by_name:
        hint = suggest(member, team._by_name)
        raise UsageError(f'group "{team.name}": no member "{member}". {hint}')
    if not (paused or team._by_name[member].active):
        raise UsageError(f'"{member}" has active = false in its definition. Change it there.')
    store.apply(SetPaused(team.name, member, paused))
