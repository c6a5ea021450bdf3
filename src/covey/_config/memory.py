"""The `memory` key of an agent and the `shared_memory` key of a group."""

from covey._config.table import NOT_USED, Table
from covey._runtime import Memory

_KINDS: dict[str, type] = {
    "permission": str,
    "memory_type": str,
    "description": str,
    "char_limit": int,
    "scope": str,
    "shared": bool,
    "access": dict,
}
_UNUSED = {
    "pinned": "is not used by covey: core and working blocks always stand in the prompt",
    "id": NOT_USED,
}


def block_tables(owner: Table, key: str) -> dict[str, Table]:
    blocks = owner.table(key)
    return {label: blocks.table(label) for label in blocks.data}


def make_block(label: str, table: Table) -> Memory:
    table.allow(["content", "content_path", *_KINDS], _UNUSED)
    options = {key: table.get(key, kind, None) for key, kind in _KINDS.items() if key in table}
    with table.locating_errors():
        return Memory(label, table.text_or_file("content"), **options)  # type: ignore[arg-type]
