"""What a memory block is: its definition, its permissions, and a reading of it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from covey._errors import UsageError, require_choice, require_number, suggest
from covey._runtime.definitions.plain import as_text
from covey._stored_names import stored_as

Change = Literal["append", "replace", "delete"]

ALLOWS: dict[str, tuple[Change, ...]] = {
    "read_only": (),
    "partner": ("append", "replace"),
    "human": ("append", "replace"),
    "append": ("append",),
    "read_write": ("append", "replace"),
    "admin": ("append", "replace", "delete"),
}
NEEDS_APPROVAL = ("partner", "human")
MEMORY_TYPES = ("core", "working", "archival")

_LABEL = re.compile(r"[\w-]{1,64}")
_FACT_SCOPE = re.compile(r"fact:\S+")
_PROMPT_CHARS, _ARCHIVE_CHARS = 5000, 10_000_000


def _spelled(what: str, value: object, choices: Sequence[str]) -> str:
    """`read_write` and `ReadWrite` are one value."""
    letters = re.sub(r"[\W_]", "", str(value)).casefold()
    for choice in choices:
        if choice.replace("_", "") == letters:
            return choice
    raise UsageError(f'{what} cannot be "{value}". {suggest(value, choices)}')


def permission_named(value: object) -> str:
    return _spelled("permission", value, list(ALLOWS))


@stored_as("Memory")
@dataclasses.dataclass
class Memory:
    """A block of text that outlives a run. Give it to an agent or a group, as `memory=[...]`.

    Args:
        label: Its name: up to 64 letters, digits, "_" and "-".
        content: What it holds until it is first written.
        permission: read_only, partner, human, append, read_write or admin.
        memory_type: "core" and "working" blocks are put in the prompt; "archival" ones are
            searched.
        description: Tells the model what the block is for.
        char_limit: By default 5,000, or 10,000,000 if archival.
        scope: With "conversation", each conversation has a copy of its own. With "fact:customer",
            each value of the fact "customer" has a copy, and a run without that fact gets a
            temporary one.
        shared: All agents that declare this label as shared have one block between them.
        access: In a group's block, overrides `permission` for members, by name.

    Raises:
        UsageError: A value is none of these, or `content` is over `char_limit`.

    Examples:
        >>> Memory("profile", "Nothing is known yet.", scope="conversation").permission
        'read_write'
    """

    label: str
    content: str = ""
    _: dataclasses.KW_ONLY
    permission: str = "read_write"
    memory_type: str = "core"
    description: str = ""
    char_limit: int | None = None
    scope: str = "owner"
    shared: bool = False
    access: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or not _LABEL.fullmatch(self.label):
            raise UsageError(f'A label has up to 64 letters, digits, "_" and "-": {self.label!r}.')
        if not isinstance(self.content, str):
            raise UsageError(f"{self.label}: content must be text.")
        self.permission = permission_named(self.permission)
        self.memory_type = _spelled("memory_type", self.memory_type, MEMORY_TYPES)
        if not _FACT_SCOPE.fullmatch(str(self.scope)):
            require_choice("scope", self.scope, ("owner", "conversation", "fact:NAME"))
        if self.access is not None:
            self.access = {name: permission_named(given) for name, given in self.access.items()}
        if self.char_limit is not None:
            require_number("char_limit", self.char_limit, least=1, whole=True)
            if len(self.content) > self.char_limit:
                raise UsageError(
                    f"{self.label}: its content has {len(self.content):,} characters, and "
                    f"char_limit is {self.char_limit:,}. Raise the limit."
                )


def as_memory(owner: str, given: Sequence[Any]) -> tuple[Memory, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(b, Memory) for b in given):
        raise UsageError(f'{owner}: memory is a list of blocks: [covey.Memory("notes")].')
    labels = [block.label for block in given]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise UsageError(f'{owner}: two memory blocks are labelled "{twice}". Rename one.')
    return tuple(given)


class Grant(msgspec.Struct, frozen=True, omit_defaults=True):
    """A block's definition, with the permission that one agent has on it. A stored format."""

    # With the label, the block's key: "agent:NAME", "group:NAME" or "shared".
    holder: str
    owner: str
    label: str
    permission: str
    memory_type: str
    description: str
    char_limit: int
    per_conversation: bool
    initial: str
    # If each value of a fact has a copy: that fact, and once it is known, the place of the copy.
    fact: str = ""
    place: str = ""

    def place_for(self, conversation_place: str) -> str:
        """Where the copy is. A block that has only one has no place."""
        return self.place or (conversation_place if self.per_conversation else "")

    def for_facts(self, facts: Mapping[str, Any], otherwise: str) -> "Grant":
        """With the place of the copy that these facts have, or else with that place."""
        if not self.fact:
            return self
        value = as_text(facts.get(self.fact))
        place = f"fact:{as_text([self.fact, value])}" if value.strip() else otherwise
        return msgspec.structs.replace(self, place=place)


def grant_for(block: Memory, holder: str, owner: str) -> Grant:
    usual = _ARCHIVE_CHARS if block.memory_type == "archival" else _PROMPT_CHARS
    return Grant(
        holder=holder,
        owner=owner,
        label=block.label,
        permission=block.permission,
        memory_type=block.memory_type,
        description=block.description,
        char_limit=block.char_limit or max(usual, len(block.content)),
        per_conversation=block.scope == "conversation",
        initial=block.content,
        fact=block.scope.partition(":")[2],
    )


class Block(msgspec.Struct, frozen=True):
    """A block as it was when it was read. Revision 0 means that it was never written."""

    label: str
    owner: str
    content: str
    revision: int
    permission: str
    memory_type: str
    description: str
    size: int
    char_limit: int
    conversation: str | None = None


class Hit(msgspec.Struct, frozen=True):
    """A passage that a search found."""

    label: str
    text: str


class Write(msgspec.Struct, frozen=True):
    """One entry in a block's history. `text` is what was added or put in."""

    revision: int
    action: str
    agent: str
    run_id: str
    time: float
    text: str
