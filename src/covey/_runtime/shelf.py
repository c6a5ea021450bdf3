"""Memory from outside a run: listing, reading and sharing blocks, and their history."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from covey._errors import UsageError, suggest
from covey._runtime.block_store import ReadBlocks, decode_grant, place_of
from covey._runtime.blocks import Block, Grant, Write, permission_named
from covey._runtime.member import Participant
from covey._runtime.memory import declared_by
from covey._runtime.store import Store
from covey._runtime.team import Team


class ReadGrants(msgspec.Struct, frozen=True):
    """The stored blocks that last, and those of one place."""

    place: str

    def apply(self, store: Store) -> list[Grant]:
        stored = "SELECT spec FROM blocks WHERE place IN ('', ?) ORDER BY id"
        return [decode_grant(spec) for (spec,) in store.query(stored, self.place)]


class ReadWrites(msgspec.Struct, frozen=True):
    grant: Grant
    place: str

    def apply(self, store: Store) -> list[Write]:
        rows = store.query(
            "SELECT w.revision, action, agent, run, time, text FROM block_writes w JOIN blocks "
            "ON id = block WHERE place = ? AND holder = ? AND label = ? ORDER BY w.revision",
            *(place_of(self.grant, self.place), self.grant.holder, self.grant.label),
        )
        return [Write(*row) for row in rows]


class ReadShares(msgspec.Struct, frozen=True):
    grants: list[Grant]

    def apply(self, store: Store) -> list[dict[str, str]]:
        given = "SELECT agent, spec FROM shares WHERE holder = ? AND label = ?"
        rows = (store.query(given, grant.holder, grant.label) for grant in self.grants)
        return [{agent: decode_grant(spec).permission for agent, spec in each} for each in rows]


class Share(msgspec.Struct, frozen=True):
    grant: Grant
    to: str

    def apply(self, store: Store) -> None:
        store.query(
            "INSERT OR REPLACE INTO shares VALUES (?, ?, ?, ?)",
            *(self.to, self.grant.holder, self.grant.label, msgspec.json.encode(self.grant)),
        )


class Unshare(Share, frozen=True):
    def apply(self, store: Store) -> None:
        if not store.query(
            "DELETE FROM shares WHERE agent = ? AND holder = ? AND label = ? RETURNING 1",
            *(self.to, self.grant.holder, self.grant.label),
        ):
            raise UsageError(f'The block "{self.grant.label}" was not shared with "{self.to}".')


class Shelf:
    """`group.memory`: the blocks that are declared, and all others in the store.

    `owner` is needed only where two blocks have one label, and `conversation` only for a block
    that each conversation has a copy of.
    """

    def __init__(self, store: Store, everyone: Sequence[Participant]) -> None:
        self._store = store
        self._everyone = list(everyone)

    def blocks(self, *, conversation: str | None = None) -> list[Block]:
        """Every block, archival ones without content. `conversation` says whose copies."""
        grants = self._grants(conversation)
        return self._store.apply(ReadBlocks(grants, _place(conversation), 0))

    def read(
        self, label: str, *, owner: str | None = None, conversation: str | None = None
    ) -> Block:
        grant = self._copy(label, owner, conversation)
        return self._store.apply(ReadBlocks([grant], _place(conversation), -1))[0]

    def history(
        self, label: str, *, owner: str | None = None, conversation: str | None = None
    ) -> list[Write]:
        """Every write, the oldest first."""
        grant = self._copy(label, owner, conversation)
        return self._store.apply(ReadWrites(grant, _place(conversation)))

    def share(
        self, label: str, to: str, *, permission: str = "read_only", owner: str | None = None
    ) -> None:
        """Show a block to another agent, in every group of this store, from its next run on."""
        grant = replace(self._one(label, owner, None), permission=permission_named(permission))
        agents = [each.name for each in self._everyone if not isinstance(each, Team)]
        if agents and to not in agents:
            raise UsageError(f'no agent "{to}". {suggest(to, dict.fromkeys(agents))}')
        self._store.apply(Share(grant, to))

    def unshare(self, label: str, to: str, *, owner: str | None = None) -> None:
        self._store.apply(Unshare(self._one(label, owner, None), to))

    def shares(self, *, conversation: str | None = None) -> list[dict[str, str]]:
        """For each of `blocks`, the agents that `share` gave it to, with their permissions."""
        return self._store.apply(ReadShares(self._grants(conversation)))

    def _grants(self, conversation: str | None) -> list[Grant]:
        found: dict[tuple[str, str], Grant] = {}
        declared = [(a, g) for a in self._everyone for g in declared_by(a, self._everyone)]
        # Each sharer has its own permission; the owner's is the one to show.
        for _, grant in sorted(declared, key=lambda pair: pair[0].name != pair[1].owner):
            found.setdefault((grant.holder, grant.label), grant)
        for grant in self._store.apply(ReadGrants(_place(conversation))):
            found.setdefault((grant.holder, grant.label), grant)
        return list(found.values())

    def _one(self, label: str, owner: str | None, conversation: str | None) -> Grant:
        grants = self._grants(conversation)
        alike = [grant for grant in grants if grant.label == label]
        if not alike:
            labels = dict.fromkeys(grant.label for grant in grants)
            raise UsageError(f'no memory block "{label}". {suggest(label, labels)}')
        owned = [grant for grant in alike if owner in (None, grant.owner, grant.holder)]
        if len(owned) != 1:
            distinct = len({grant.owner for grant in alike}) == len(alike)
            owners = ", ".join(grant.owner if distinct else grant.holder for grant in alike)
            raise UsageError(f'Give the owner of the block "{label}" that you mean: {owners}.')
        return owned[0]

    def _copy(self, label: str, owner: str | None, conversation: str | None) -> Grant:
        grant = self._one(label, owner, conversation)
        if grant.per_conversation and conversation is None:
            raise UsageError(f'Each conversation has its own "{label}". Give the conversation.')
        return grant


def _place(conversation: str | None) -> str:
    return "" if conversation is None else f"conversation:{conversation}"
