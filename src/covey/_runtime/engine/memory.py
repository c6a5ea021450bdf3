"""Memory as a turn has it: which blocks it sees, and journaled reads and writes of them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._errors import Failure, UsageError, require_number, suggest
from covey._runtime.definitions.digests import digest
from covey._runtime.definitions.group import declared_blocks
from covey._runtime.definitions.memory import ALLOWS, NEEDS_APPROVAL, Block, Change, Grant, Hit
from covey._runtime.definitions.result import Pending
from covey._runtime.engine.state import MAX_CONFLICTS
from covey._runtime.engine.steps import Step
from covey._runtime.engine.turn import Turn
from covey._runtime.journal.effects import spell
from covey._runtime.journal.entries import Decided, Noted, Resolved
from covey._runtime.storage.operations import ReadBlocks, SearchBlocks, WriteBlock, Written
from covey._trace.graph import ToolCall


def visible_blocks(turn: Turn) -> dict[str, Grant]:
    """By label: its own blocks, its groups' from the innermost out, and those shared with it."""
    run, agent = turn.run.info, turn.info.agent
    if not (run.group.has_memory or run.overrides.shares):
        return {}
    everyone = list(run.group.everyone.values())
    grants = {(g.holder, g.label): g for g in declared_blocks(agent, everyone)}
    outer = turn.parent
    while outer is not None:
        if outer.info.is_pattern:
            group = outer.info.group
            for block, grant in zip(group.memory, declared_blocks(group, everyone), strict=True):
                permission = (block.access or {}).get(agent.name, block.permission)
                grants[grant.holder, grant.label] = replace(grant, permission=permission)
        outer = outer.parent
    if shares := run.overrides.shares.get(agent.name):
        # The definition in this group is newer than the one that was stored with the share.
        known = {(g.holder, g.label): g for a in everyone for g in declared_blocks(a, everyone)}
        for share in shares:
            key = share.holder, share.label
            defined = grants.get(key) or known.get(key, share)
            grants[key] = replace(defined, permission=share.permission)
    visible: dict[str, Grant] = {}
    for grant in grants.values():
        label = grant.label
        while label in visible:
            label = re.sub(r"[^\w-]", "_", grant.owner) + f".{label}"
        visible[label] = grant.for_facts(run.facts, turn.run.holder("run"))
    return visible


class TurnMemory:
    """`ctx.memory`: the blocks that one member can see. Each read and write is journaled.

    Examples:
        >>> async def remember(ctx, message):
        ...     await ctx.memory.append("notes", message)
        ...     return (await ctx.memory.read("notes")).content
    """

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._grants = visible_blocks(turn)
        self._place = turn.run.holder("conversation")

    @property
    def labels(self) -> list[str]:
        """The blocks that this member can see."""
        return list(self._grants)

    def allows(self, label: str) -> tuple[Change, ...]:
        """What this member may do to a block.

        Args:
            label: Which block.

        Returns:
            Some of "append", "replace" and "delete". A person may still have to approve.

        Raises:
            Failure: UNKNOWN_BLOCK.
        """
        return ALLOWS[self._grant(label).permission]

    async def read(self, label: str) -> Block:
        """Read a block as it is now.

        Args:
            label: Which block.

        Returns:
            Its `content`, `revision`, `owner` and `permission`.

        Raises:
            Failure: UNKNOWN_BLOCK.
        """
        return (await self.read_all([label]))[0]

    async def read_all(self, labels: Sequence[str], *, latest: int | None = None) -> list[Block]:
        """Read several blocks as they are at one moment.

        Args:
            labels: Which blocks.
            latest: Of an archival block, return only this many of its latest entries.

        Returns:
            The blocks, in the order given.

        Raises:
            Failure: UNKNOWN_BLOCK.
        """
        if latest is not None:
            require_number("latest", latest, whole=True)
        labels, archived = list(labels), -1 if latest is None else latest
        query = ReadBlocks([self._grant(label) for label in labels], self._place, archived)
        step = Step(self._turn, f"read memory {labels} {archived}")
        blocks = msgspec.convert(await step.read(query, msgspec.to_builtins), list[Block])
        return [replace(block, label=label) for label, block in zip(labels, blocks, strict=True)]

    async def search(self, query: str, *, label: str | None = None, limit: int = 5) -> list[Hit]:
        """Find the passages that best match some words.

        Args:
            query: The words. They are never read as a query language.
            label: One block to search. Left out, all.
            limit: The most passages to return.

        Returns:
            The passages, the best first.

        Raises:
            Failure: UNKNOWN_BLOCK.
        """
        require_number("limit", limit, least=1, whole=True)
        labels = self.labels if label is None else [label]
        operation = SearchBlocks([self._grant(each) for each in labels], self._place, query, limit)
        step = Step(self._turn, f"search memory {labels} {limit}", ascii(query))
        entry = await step.commit(operation, lambda found: Decided(step.key, step.after, found))
        return [Hit(labels[index], text) for index, text in entry.value]

    async def append(self, label: str, text: str) -> int:
        """Add a line at the end of a block, whatever others have added meanwhile.

        Args:
            label: Which block.
            text: The line.

        Returns:
            The block's new revision.

        Raises:
            Failure: UNKNOWN_BLOCK, FORBIDDEN, DENIED, TOO_LARGE, or BAD_ARGUMENTS if it is empty.
        """
        return await self._write(label, "append", text, "", None)

    async def replace(self, label: str, text: str, *, revision: int, old: str = "") -> int:
        """Replace a block's content, or a part of it, unless someone else has written first.

        Args:
            label: Which block.
            text: The new text.
            revision: The revision that was read.
            old: The part to replace, which the block must hold just once. Left out, all of it.

        Returns:
            The block's new revision.

        Raises:
            Failure: UNKNOWN_BLOCK, FORBIDDEN, DENIED, STALE, NO_MATCH or TOO_LARGE.
        """
        require_number("revision", revision, whole=True)
        return await self._write(label, "replace", text, old, revision)

    async def delete(self, label: str, *, revision: int) -> int:
        """Empty a block, unless someone else has written first. It needs the permission "admin".

        Args:
            label: Which block.
            revision: The revision that was read.

        Returns:
            The block's new revision.

        Raises:
            Failure: UNKNOWN_BLOCK, FORBIDDEN or STALE.
        """
        require_number("revision", revision, whole=True)
        return await self._write(label, "delete", "", "", revision)

    async def update(self, label: str, change: Callable[[str], str]) -> int:
        """Replace a block's content without losing anyone's write.

        Args:
            label: Which block.
            change: Takes the old content and returns the new. If another wrote first, it is called
                again.

        Returns:
            The block's new revision.

        Raises:
            Failure: UNKNOWN_BLOCK, FORBIDDEN, DENIED, TOO_LARGE, or STALE if it kept changing.
        """

        async def until_written() -> int:
            for _ in range(MAX_CONFLICTS):
                block = await self.read(label)
                try:
                    return await self.replace(label, change(block.content), revision=block.revision)
                except Failure as failure:
                    if failure.code != "STALE":
                        raise
            raise self._refusal(label, "kept changing under it.", "STALE")

        grant = self._grant(label)
        name = grant.holder, grant.label, grant.place_for(self._place)
        return await self._turn.run.recorder.updating(name, until_written())

    def _refusal(self, label: str, reason: str, code: str) -> Failure:
        return Failure(f'the block "{label}" {reason}', code, self._turn.info.actor)

    def _grant(self, label: str) -> Grant:
        if label not in self._grants:
            reason = f"is not one of its own. {suggest(label, self._grants)}"
            raise self._refusal(label, reason, "UNKNOWN_BLOCK")
        return self._grants[label]

    async def _write(
        self, label: str, action: Change, text: str, old: str, expected: int | None
    ) -> int:
        turn, grant = self._turn, self._grant(label)
        run, info = turn.run, turn.info
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UsageError(f'The block "{label}" holds valid text, not {text!r:.80}.')
        if action not in ALLOWS[grant.permission]:
            reason = f"is {grant.permission} for it, so it may not {action}."
            raise self._refusal(label, reason, "FORBIDDEN")
        if action == "append" and not text:
            raise self._refusal(label, "cannot take an empty line.", "BAD_ARGUMENTS")
        step = Step(turn, f"{action} memory {label}", ascii([text, old]), has_event=True)
        who = info.actor, info.run.id, run.clock.wall_time()
        write = WriteBlock(grant, self._place, action, text, old, expected, *who)
        if action != "append":
            return await self._commit(step, label, write, {})
        line = digest(ascii([info.task, grant.holder, grant.label, text]))
        return await run.recorder.exclusively(
            ("line", line), self._append(step, label, write, line)
        )

    async def _append(self, step: Step, label: str, write: WriteBlock, line: str) -> int:
        """Attempts at a task together add a line only as often as one of them asks to."""
        turn, attempt = self._turn, self._turn.info.event_id
        appends = turn.run.journal.appends.get(line, ())
        earlier = [event for event in appends if event.payload["attempt"] != attempt]
        count = turn.branch.count(line)
        if count <= len(earlier) and not step.recorded():
            return int(earlier[count - 1].payload["revision"])
        return await self._commit(step, label, write, {"line": line, "attempt": attempt})

    async def _commit(
        self, step: Step, label: str, write: WriteBlock, marks: dict[str, Any]
    ) -> int:
        if write.grant.permission in NEEDS_APPROVAL:
            answer = self._require_approval(step, label, write)
            marks = {**marks, "approved": True, **answer.signed}
            if (text := (answer.arguments or {}).get("text", write.text)) != write.text:
                write, marks["edited"] = replace(write, text=text), {"text": text}

        def record(written: Written) -> Noted | Decided:
            if written.code:
                return Decided(f"{step.key}.refused", step.after, [written.reason, written.code])
            payload = {
                "key": f"memory.{write.grant.holder}.{write.grant.label}",
                "value": write.text,
                "revision": written.revision,
                "action": write.action,
            }
            return Noted(step.key, step.event("state_update", payload | marks))

        entry = await step.commit(write, record, ".refused")
        if isinstance(entry, Decided):
            raise self._refusal(label, *entry.value)
        step.returns(entry.event)
        return int(entry.event.payload["revision"])

    def _require_approval(self, step: Step, label: str, write: WriteBlock) -> Resolved:
        tool = f"memory_{write.action}"
        arguments = {"label": label, "text": write.text} | ({"old": write.old} if write.old else {})
        text = f"{spell(ToolCall(tool, arguments))} needs approval."
        request = digest(f"approval|{step.key}", 4)
        answer = step.wait_for_person(
            Pending(request, "approval", write.agent, text, tool, arguments)
        )
        if not answer.yes:
            raise self._refusal(label, f"is unchanged, as {answer.denial_of('it')}", "DENIED")
        changes = answer.arguments or {}
        edited = {name for name, value in changes.items() if value != arguments.get(name)}
        if edited - {"text"} or not isinstance(changes.get("text", ""), str):
            reason = "is unchanged: a person edited the write, and only its text can be edited."
            raise self._refusal(label, reason, "DENIED")
        return answer
