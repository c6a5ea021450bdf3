"""Memory as a turn has it: which blocks it sees, and journaled reads and writes of them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from covey._errors import Failure, UsageError, require_number, suggest
from covey._runtime.block_store import ReadBlocks, SearchBlocks, WriteBlock, Written
from covey._runtime.blocks import ALLOWS, NEEDS_APPROVAL, Block, Change, Grant, Hit
from covey._runtime.entries import Decided, Noted
from covey._runtime.member import Participant
from covey._runtime.result import Pending
from covey._runtime.team import Team
from covey._runtime.turn import Turn, digest
from covey._trace.graph import Event

if TYPE_CHECKING:
    from covey._runtime.run import Run

_MAX_CONFLICTS = 1000


def declared_by(owner: Participant, everyone: list[Participant]) -> list[Grant]:
    """A shared label is defined by the first agent that gives it content, or else the first."""
    grants = []
    for block in owner._memory:
        if isinstance(owner, Team):
            grants.append(block._grant(f"group:{owner.name}", owner.name))
        elif block.shared:
            alike = [
                (other, agent.name)
                for agent in (*everyone, owner)
                for other in agent._memory
                if other.shared and other.label == block.label and not isinstance(agent, Team)
            ]
            first, name = min(alike, key=lambda found: not found[0].content)
            grants.append(replace(first._grant("shared", name), permission=block.permission))
        else:
            grants.append(block._grant(f"agent:{owner.name}", owner.name))
    return grants


def has_memory(run: Run) -> bool:
    return run.team._has_memory or bool(run.standing.shares)


def _visible(turn: Turn) -> dict[str, Grant]:
    """Its own blocks, then its groups' from the innermost out, then those shared with it."""
    run, name = turn.run, turn.agent.name
    everyone = list(run.team._everyone.values())
    grants = {(g.holder, g.label): g for g in declared_by(turn.agent, everyone)}
    outer = turn.parent
    while outer is not None:
        if isinstance(team := outer.agent, Team):
            for block, grant in zip(team._memory, declared_by(team, everyone), strict=True):
                permission = (block.access or {}).get(name, block.permission)
                grants[grant.holder, grant.label] = replace(grant, permission=permission)
        outer = outer.parent
    shares = run.standing.shares.get(name, ())
    # The definition in this group is newer than the one that was stored with the share.
    known = {(g.holder, g.label): g for a in everyone if shares for g in declared_by(a, everyone)}
    for share in shares:
        key = share.holder, share.label
        grants[key] = replace(grants.get(key) or known.get(key, share), permission=share.permission)
    visible: dict[str, Grant] = {}
    for grant in grants.values():
        label = grant.label
        while label in visible:
            label = re.sub(r"[^\w-]", "_", grant.owner) + f".{label}"
        visible[label] = grant
    return visible


class TurnMemory:
    """`ctx.memory`. A refusal is a `Failure`.

    Its code is UNKNOWN_BLOCK, FORBIDDEN, DENIED, STALE, NO_MATCH or TOO_LARGE.
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._grants = _visible(turn)
        self._place = turn.run.holder("conversation") or f"run:{turn.run.record.id}"

    @property
    def labels(self) -> list[str]:
        """The blocks that this member can see."""
        return list(self._grants)

    async def read(self, label: str) -> Block:
        """A block's `content`, `revision`, `owner` and `permission`."""
        return (await self._read([label], -1))[0]

    async def search(self, query: str, *, label: str | None = None, limit: int = 5) -> list[Hit]:
        """The passages that best match the words of `query`, in one block or in all."""
        require_number("limit", limit, least=1, whole=True)
        labels = self.labels if label is None else [label]
        operation = SearchBlocks([self._grant(each) for each in labels], self._place, query, limit)
        run, after = self._turn.run, self._turn.enter().frontier
        key, _ = self._turn.step(f"search memory {labels} {limit}", ascii(query))
        if key not in run.journal.ended:
            await run.commit(operation, lambda found: Decided(key, after, found))
        entry = run.journal.ended[key]
        assert isinstance(entry, Decided)
        return [Hit(labels[index], text) for index, text in entry.value]

    async def append(self, label: str, text: str) -> int:
        """Add a line at the end, whatever others added meanwhile. Returns the new revision."""
        return await self._write(label, "append", text, "", None)

    async def replace(self, label: str, text: str, *, revision: int, old: str = "") -> int:
        """Put `text` in place of all of it, or of `old`, if the block is still at `revision`."""
        require_number("revision", revision, whole=True)
        return await self._write(label, "replace", text, old, revision)

    async def delete(self, label: str, *, revision: int) -> int:
        """Empty the block, if it is still at `revision`. This takes the permission "admin"."""
        require_number("revision", revision, whole=True)
        return await self._write(label, "delete", "", "", revision)

    async def update(self, label: str, change: Callable[[str], str]) -> int:
        """Store `change(content)`. If another wrote first, it is called again."""
        for _ in range(_MAX_CONFLICTS):
            block = await self.read(label)
            try:
                return await self.replace(label, change(block.content), revision=block.revision)
            except Failure as failure:
                if failure.code != "STALE":
                    raise
        raise self._refusal(label, "kept changing under it.", "STALE")

    def _refusal(self, label: str, reason: str, code: str) -> Failure:
        return Failure(f'the block "{label}" {reason}', code, self._turn.actor)

    def _grant(self, label: str) -> Grant:
        if label not in self._grants:
            reason = f"is not one of its own. {suggest(label, self._grants)}"
            raise self._refusal(label, reason, "UNKNOWN_BLOCK")
        return self._grants[label]

    async def _read(self, labels: list[str], archived: int) -> list[Block]:
        operation = ReadBlocks([self._grant(label) for label in labels], self._place, archived)
        run, branch = self._turn.run, self._turn.enter()
        key, _ = self._turn.step(f"read memory {labels} {archived}")
        entry = run.journal.ended.get(key)
        if not isinstance(entry, Decided):
            found = msgspec.to_builtins(await run.read(operation))
            run.journal.add(entry := Decided(key, branch.frontier, found))
        blocks = msgspec.convert(entry.value, list[Block])
        return [replace(block, label=label) for label, block in zip(labels, blocks, strict=True)]

    async def _write(
        self, label: str, action: Change, text: str, old: str, expected: int | None
    ) -> int:
        turn, grant = self._turn, self._grant(label)
        run, branch = turn.run, turn.enter()
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UsageError(f'The block "{label}" holds valid text, not {text!r:.80}.')
        if action not in ALLOWS[grant.permission]:
            reason = f"is {grant.permission} for it, so it may not {action}."
            raise self._refusal(label, reason, "FORBIDDEN")
        if action == "append" and not text:
            raise self._refusal(label, "cannot take an empty line.", "BAD_ARGUMENTS")
        key, event_id = turn.step(f"{action} memory {label}", ascii([text, old]), event=True)
        marks = {}
        if action == "append":
            line = digest(ascii([turn.task, grant.holder, grant.label, text]))
            marks = {"line": line, "attempt": turn.event_id}
            if (made := self._appended_before(line)) and key not in run.journal.ended:
                return int(made.payload["revision"])
        if grant.permission in NEEDS_APPROVAL:
            self._await_approval(key, label, action, text, old)
        after = branch.frontier

        def record(written: Written) -> Noted | Decided:
            if written.code:
                return Decided(f"{key}.refused", after, [written.reason, written.code])
            name = f"memory.{grant.holder}.{grant.label}"
            payload = {"key": name, "value": text, "revision": written.revision, "action": action}
            payload |= marks
            now = run.now()
            return Noted(
                key, Event(event_id, "state_update", turn.actor, None, after, None, payload, now)
            )

        ended = run.journal.ended
        if key not in ended and f"{key}.refused" not in ended:
            who = turn.actor, run.record.id, run.now()
            await run.commit(
                WriteBlock(grant, self._place, action, text, old, expected, *who), record
            )
        entry = ended.get(key) or ended[f"{key}.refused"]
        if isinstance(entry, Decided):
            raise self._refusal(label, *entry.value)
        assert isinstance(entry, Noted)
        branch.returned(entry.event, entry.event.depends_on)
        return int(entry.event.payload["revision"])

    def _appended_before(self, line: str) -> Event | None:
        """Attempts at a task together add a line only as often as one of them asks to."""
        turn = self._turn
        appends = turn.run.journal.appends.get(line, ())
        earlier = [event for event in appends if event.payload["attempt"] != turn.event_id]
        count = turn.branch.count(line)
        return earlier[count - 1] if count <= len(earlier) else None

    def _await_approval(self, key: str, label: str, action: Change, text: str, old: str) -> None:
        turn, request = self._turn, digest(f"approval|{key}", 4)
        verdict = turn.run.journal.resolutions.get(request)
        if verdict is None:
            arguments = {"label": label, "text": text} | ({"old": old} if old else {})
            spelled = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            tool = f"memory_{action}"
            asked = f"{tool}({spelled}) needs approval."
            turn.run.pending[request] = Pending(
                request, "approval", turn.actor, asked, tool, arguments
            )
            raise turn.enter().suspend()
        if not verdict.yes:
            why = f": {verdict.value}" if verdict.value else "."
            raise self._refusal(label, f"is unchanged, as a person denied it{why}", "DENIED")
