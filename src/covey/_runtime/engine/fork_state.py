"""A fork's own copies of shared state and memory, so that it changes nothing that others see.

A copy is made at first use, from what the parent read, or else from the store as it is now. It is
kept under the fork's id and goes with the fork. In the store its revisions count from 0, so the
original's revision is added to what is read and taken from what is expected.
"""

from collections.abc import Callable, Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from covey._runtime.definitions.memory import Block, Grant
from covey._runtime.engine.recorder import Recorder
from covey._runtime.journal.entries import Decided
from covey._runtime.journal.journal import Journal
from covey._runtime.storage import operations as op

# Starts the key of the entry that has what a copy began with.
COPY = "copy "
# Turns the result of an operation on a copy into what the original's would have been.
_Mend = Callable[[Any], Any]


def names_read_by(query: op.Operation[Any]) -> tuple[str, ...]:
    """They are the keys of the `state_update` events that write the same things."""
    if isinstance(query, op.ReadBlocks):
        return tuple(map(_name_of_block, query.grants))
    return (_name_of_state(query),) if isinstance(query, op.ReadState) else ()


def _name_of_block(grant: Grant) -> str:
    return f"memory.{grant.holder}.{grant.label}"


def _name_of_state(at: op.ReadState | op.WriteState) -> str:
    return f"{'' if at.holder == 'store' else 'conversation:'}{at.group}.{at.name}"


class PrivateCopies:
    """`kept` has the ids of the parent's events that the fork began with."""

    def __init__(
        self, recorder: Recorder, run_id: str, parent: Journal, kept: Collection[str]
    ) -> None:
        self._recorder = recorder
        self._place = f"run:{run_id}"
        self._parent = parent
        self._kept = kept
        self._read_at: dict[str, tuple[str, ...]] = {}

    def note_read(self, key: str, names: tuple[str, ...]) -> None:
        """A parent of format 1 did not record what a step read, but its step had the same key."""
        self._read_at[key] = names

    async def redirect(self, operation: op.Operation[Any]) -> tuple[op.Operation[Any], _Mend]:
        """The same operation on the fork's copies."""
        if isinstance(operation, op.ReadState | op.WriteState):
            return await self._on_state(operation)
        if isinstance(operation, op.WriteBlock):
            grant, base = await self._block(operation.grant, operation.place)
            expected = None if operation.expected is None else operation.expected - base
            write = replace(operation, grant=grant, place=self._place, expected=expected)
            return write, lambda written: replace(written, revision=written.revision + base)
        assert isinstance(operation, op.ReadBlocks | op.SearchBlocks)
        copies = [await self._block(grant, operation.place) for grant in operation.grants]
        on_copies = replace(operation, grants=[grant for grant, _ in copies])
        if isinstance(operation, op.SearchBlocks):
            return on_copies, lambda hits: hits
        return on_copies, lambda blocks: [
            replace(block, revision=block.revision + base)
            for block, (_, base) in zip(blocks, copies, strict=True)
        ]

    async def _on_state(self, at: op.ReadState | op.WriteState) -> tuple[op.Operation[Any], _Mend]:
        name = _name_of_state(at)
        if (original := self._original(name)) is None:
            seen = self._seen_by_parent(name, lambda value: value[0])
            live = op.ReadState(at.group, at.holder, at.name)
            original = self._original(name, seen or list(await self._recorder.read(live)))
        base, value = original
        own = replace(at, holder=self._place, name=name)
        if isinstance(own, op.ReadState):
            return own, lambda found: (found[0] + base, found[1] if found[0] else value)
        expected = None if own.expected is None else own.expected - base
        return replace(own, expected=expected), lambda revision: revision and revision + base

    async def _block(self, grant: Grant, place: str) -> tuple[Grant, int]:
        """Until its first write, a block has its definition's content, and so does the copy."""
        name = _name_of_block(grant)
        if (original := self._original(name)) is None:
            seen = self._seen_by_parent(name, lambda value: value["revision"])
            block = seen and msgspec.convert(seen, Block)
            if not block or len(block.content) < block.size:  # it read only an archive's end
                (block,) = await self._recorder.read(op.ReadBlocks([grant], place, -1))
            original = self._original(name, self._before_later_appends(name, block))
        base, content = original
        if grant.memory_type == "archival":  # whose definition has blank lines between passages
            content = content.replace("\n", "\n\n")
        return replace(grant, place=self._place, initial=content if base else grant.initial), base

    def _original(self, name: str, found: list[Any] | None = None) -> Any:
        """The revision and the value that a copy began with. The first that is found counts."""
        key, ended = COPY + name, self._recorder.journal.ended
        if key not in ended and found is not None:
            self._recorder.add(Decided(key, (), found))
        return entry.value if type(entry := ended.get(key)) is Decided else None

    def _writes(self, name: str, *, kept: bool) -> list[dict[str, Any]]:
        return [
            event.payload
            for event in self._parent.events.values()
            if event.kind == "state_update"
            and event.payload["key"] == name
            and (event.event_id in self._kept) == kept
        ]

    def _seen_by_parent(self, name: str, revision_of: Callable[[Any], int]) -> Any:
        """Its first read that had all of the writes that the fork has kept."""
        writes = self._writes(name, kept=True)
        least = max((write["revision"] for write in writes), default=0)
        for entry in self._parent.ended.values():
            if type(entry) is not Decided:
                continue
            if name in (read := entry.read or self._read_at.get(entry.key, ())):
                is_block = name.startswith("memory.") and isinstance(entry.value[0], dict)
                value = entry.value[read.index(name)] if is_block else entry.value
                if revision_of(value) >= least:
                    return value
        return [least, writes[-1]["value"]] if writes and "action" not in writes[-1] else None

    def _before_later_appends(self, name: str, block: Block) -> list[Any]:
        """The fork makes those itself, and must not find them there already."""
        revision, content = block.revision, block.content
        for write in reversed(self._writes(name, kept=False)):
            if (write["revision"], write["action"]) == (revision, "append"):
                content = content.removesuffix(write["value"]).removesuffix("\n")
                revision -= 1
        return [revision, content]
