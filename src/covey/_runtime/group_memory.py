"""Memory from outside a run: listing, reading, writing and sharing blocks, and their history."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from covey import _clock
from covey._errors import UsageError, suggest
from covey._runtime.definitions.group import GroupSpec, declared_blocks
from covey._runtime.definitions.member import MemberSpec
from covey._runtime.definitions.memory import Block, Change, Grant, Write, permission_named
from covey._runtime.service import RunService
from covey._runtime.storage import operations as op
from covey._threads import blocking

T = TypeVar("T")

# A place where nothing is ever written.
_NOBODY = "fact:"


class GroupMemory:
    """`group.memory`: the blocks that are declared, and all others in the store.

    Its methods are not async, and wait for the store.
    """

    def __init__(self, service: RunService, everyone: Sequence[MemberSpec]) -> None:
        self._service = service
        self._everyone = list(everyone)

    def blocks(
        self, *, conversation: str | None = None, facts: Mapping[str, Any] | None = None
    ) -> list[Block]:
        """List every block.

        Args:
            conversation: Selects the copies of blocks with the scope "conversation".
            facts: Selects the copies of blocks with a scope such as "fact:customer".

        Returns:
            The blocks, archival ones without their content.
        """
        grants = [grant.for_facts(facts or {}, _NOBODY) for grant in self._grants(conversation)]
        return self._apply(op.ReadBlocks(grants, _place(conversation), 0))

    def read(
        self,
        label: str,
        *,
        owner: str | None = None,
        conversation: str | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> Block:
        """Read one block.

        Args:
            label: Which block.
            owner: The block's owner, if two blocks have that label.
            conversation: Selects the copy, if the block's scope is "conversation".
            facts: Selects the copy, if the block's scope is a fact: `{"customer": "7"}`.

        Returns:
            The block, with all of its content.

        Raises:
            UsageError: There is no such block, or `owner`, `conversation` or `facts` is needed.
        """
        grant = self._copy(label, owner, conversation, facts)
        return self._apply(op.ReadBlocks([grant], _place(conversation), -1))[0]

    def write(
        self,
        label: str,
        text: str,
        *,
        append: bool = False,
        owner: str | None = None,
        conversation: str | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> int:
        """Write to a block, regardless of its permission.

        Args:
            label: Which block.
            text: The new content.
            append: Add it as an entry at the end, and keep what is there.
            owner: As for `read`.
            conversation: As for `read`.
            facts: As for `read`.

        Returns:
            The block's new revision.

        Raises:
            UsageError: The text is over the block's `char_limit`, or as for `read`.
        """
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UsageError(f'The block "{label}" holds valid text, not {text!r:.80}.')
        if append and not text:
            raise UsageError(f'The block "{label}" cannot take an empty line.')
        grant = self._copy(label, owner, conversation, facts)
        action: Change = "append" if append else "replace"
        where = grant, _place(conversation)
        written = self._apply(op.WriteBlock(*where, action, text, "", None, "", "", _clock.now()))
        if written.code:
            raise UsageError(f'The block "{label}" {written.reason}')
        return written.revision

    def history(
        self,
        label: str,
        *,
        owner: str | None = None,
        conversation: str | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> list[Write]:
        """List a block's writes.

        Args:
            label: Which block.
            owner: As for `read`.
            conversation: As for `read`.
            facts: As for `read`.

        Returns:
            Every write, the oldest first.

        Raises:
            UsageError: As for `read`.
        """
        grant = self._copy(label, owner, conversation, facts)
        return self._apply(op.ReadWrites(grant, _place(conversation)))

    def share(
        self, label: str, to: str, *, permission: str = "read_only", owner: str | None = None
    ) -> None:
        """Show a block to another agent, in every group of this store, from its next run on.

        Args:
            label: Which block.
            to: The agent's name.
            permission: What it may do with the block.
            owner: As for `read`.

        Raises:
            UsageError: There is no such block, agent or permission.
        """
        grant = replace(self._one(label, owner, None), permission=permission_named(permission))
        agents = [each.name for each in self._everyone if not isinstance(each, GroupSpec)]
        if agents and to not in agents:
            raise UsageError(f'no agent "{to}". {suggest(to, dict.fromkeys(agents))}')
        self._apply(op.Share(grant, to))

    def unshare(self, label: str, to: str, *, owner: str | None = None) -> None:
        """Undo `share`.

        Args:
            label: Which block.
            to: The agent's name.
            owner: As for `read`.

        Raises:
            UsageError: The block was not shared with that agent.
        """
        self._apply(op.Unshare(self._one(label, owner, None), to))

    def shares(self, *, conversation: str | None = None) -> list[dict[str, str]]:
        """List whom each block is shared with.

        Args:
            conversation: As for `blocks`.

        Returns:
            For each of `blocks`, the agents that `share` gave it to, with their permissions.
        """
        return self._apply(op.ReadShares(self._grants(conversation)))

    def _apply(self, operation: op.Operation[T]) -> T:
        return blocking(self._service.apply(operation))

    def _grants(self, conversation: str | None) -> list[Grant]:
        found: dict[tuple[str, str], Grant] = {}
        declared = [(a, g) for a in self._everyone for g in declared_blocks(a, self._everyone)]
        # Each sharer has its own permission; the owner's is the one to show.
        for _, grant in sorted(declared, key=lambda pair: pair[0].name != pair[1].owner):
            found.setdefault((grant.holder, grant.label), grant)
        for grant in self._apply(op.ReadGrants(_place(conversation))):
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

    def _copy(
        self,
        label: str,
        owner: str | None,
        conversation: str | None,
        facts: Mapping[str, Any] | None,
    ) -> Grant:
        grant = self._one(label, owner, conversation)
        if grant.per_conversation and conversation is None:
            raise UsageError(f'Each conversation has its own "{label}". Give the conversation.')
        grant = grant.for_facts(facts or {}, _NOBODY)
        if grant.place == _NOBODY:
            raise UsageError(
                f'Each {grant.fact} has its own "{label}". Give the fact "{grant.fact}".'
            )
        return grant


def _place(conversation: str | None) -> str:
    return "" if conversation is None else f"conversation:{conversation}"
