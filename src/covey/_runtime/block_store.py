"""Operations on memory blocks. A block is kept as passages, so an append costs only its text."""

import re

import msgspec

from covey._runtime.blocks import Block, Change, Grant
from covey._runtime.store import Store

_MAX_QUERY_WORDS = 32
decode_grant = msgspec.json.Decoder(Grant).decode


def place_of(grant: Grant, place: str) -> str:
    """`place` is "conversation:ID", or "run:ID" for a run that has none."""
    return place if grant.per_conversation else ""


def _find(store: Store, grant: Grant, place: str) -> tuple[int, int, int] | None:
    rows = store.query(
        "SELECT id, revision, size FROM blocks WHERE place = ? AND holder = ? AND label = ?",
        *(place_of(grant, place), grant.holder, grant.label),
    )
    return rows[0] if rows else None


def _first_passages(grant: Grant) -> list[str]:
    parts = grant.initial.split("\n\n") if grant.memory_type == "archival" else [grant.initial]
    return [part for part in parts if part]


def _size(passages: list[str]) -> int:
    return len("\n".join(passages))


def _open(store: Store, grant: Grant, place: str) -> tuple[int, int, int]:
    """The block's id, revision and size. Until its first write, it follows its definition."""
    found, encoded = _find(store, grant, place), msgspec.json.encode(grant)
    if found and (
        found[1] or store.query("SELECT 1 FROM blocks WHERE id = ? AND spec = ?", found[0], encoded)
    ):
        return found
    first = _first_passages(grant)
    [(block,)] = store.query(
        "INSERT INTO blocks (place, holder, label, spec, revision, size) VALUES (?, ?, ?, ?, 0, ?) "
        "ON CONFLICT DO UPDATE SET spec = excluded.spec, size = excluded.size RETURNING id",
        *(place_of(grant, place), grant.holder, grant.label, encoded, _size(first)),
    )
    store.query("DELETE FROM passages WHERE block = ?", block)
    for text in first:
        store.query("INSERT INTO passages (block, text) VALUES (?, ?)", block, text)
    return block, 0, _size(first)


def _passages(store: Store, block: int, last: int = -1) -> list[str]:
    rows = store.query(
        "SELECT text FROM passages WHERE block = ? ORDER BY id DESC LIMIT ?", block, last
    )
    return [text for (text,) in reversed(rows)]


class ReadBlocks(msgspec.Struct, frozen=True):
    """Of an archival block only the last `archived` passages are given; with -1, all."""

    grants: list[Grant]
    place: str
    archived: int

    def apply(self, store: Store) -> list[Block]:
        with store.snapshot():
            return [self._read(store, grant) for grant in self.grants]

    def _read(self, store: Store, grant: Grant) -> Block:
        last = self.archived if grant.memory_type == "archival" else -1
        block, revision, size = _find(store, grant, self.place) or (0, 0, 0)
        if revision:
            passages = _passages(store, block, last)
        else:
            passages = _first_passages(grant)
            size = _size(passages)
            passages = passages if last < 0 else passages[max(0, len(passages) - last) :]
        kind, _, conversation = place_of(grant, self.place).partition(":")
        return Block(
            *(grant.label, grant.owner, "\n".join(passages), revision, grant.permission),
            *(grant.memory_type, grant.description, size, grant.char_limit),
            conversation if kind == "conversation" else None,
        )


class SearchBlocks(msgspec.Struct, frozen=True):
    """The best passages, each after its grant's index. Commit it: it indexes initial content."""

    grants: list[Grant]
    place: str
    query: str
    limit: int

    def apply(self, store: Store) -> list[tuple[int, str]]:
        # Quoting each word keeps the query text, whatever operators it seems to hold.
        words = re.findall(r"[^\W_]+", self.query)[:_MAX_QUERY_WORDS]
        if not words:
            return []
        index = {_open(store, grant, self.place)[0]: n for n, grant in enumerate(self.grants)}
        rows = store.query(
            "SELECT block, passages.text FROM passages_fts JOIN passages "
            "ON passages.id = passages_fts.rowid WHERE passages_fts MATCH ? "
            "AND block IN (SELECT value FROM json_each(?)) ORDER BY rank, passages.id DESC LIMIT ?",
            *(" OR ".join(f'"{word}"' for word in words), str(list(index)), self.limit),
        )
        return [(index[block], text) for block, text in rows]


class Written(msgspec.Struct, frozen=True):
    """The block's revision afterwards. With a `code`, the write was refused for `reason`."""

    revision: int
    code: str = ""
    reason: str = ""


class WriteBlock(msgspec.Struct, frozen=True):
    """With `old`, a replacement is of that text alone. With `expected`, only at that revision."""

    grant: Grant
    place: str
    action: Change
    text: str
    old: str
    expected: int | None
    agent: str
    run: str
    time: float

    def apply(self, store: Store) -> Written:
        block, revision, size = _open(store, self.grant, self.place)
        if self.expected not in (None, revision):
            reason = f"was changed meanwhile: it is at revision {revision}, not {self.expected}"
            return Written(revision, "STALE", f"{reason}. Make the change on what it holds now.")
        text, replaced, origin = self.text, None, self.place
        if self.action == "append":
            new_size = size + bool(size) + len(text)
        elif self.old:
            parts = self._parts(store, block)
            if (count := sum(part.count(self.old) for _, part in parts)) != 1:
                reason = f"holds the old text {count} times. Quote a part that it holds just once."
                return Written(revision, "NO_MATCH", reason)
            replaced, text = parts[0][0], parts[0][1].replace(self.old, text)
            new_size = size - len(self.old) + len(self.text)
        else:
            new_size = len(text)
        if new_size > max(self.grant.char_limit, size):
            reason = f"would have {new_size:,} characters, of at most {self.grant.char_limit:,}"
            return Written(revision, "TOO_LARGE", f"{reason}. Shorten it.")

        if replaced is not None:
            store.query("DELETE FROM passages WHERE id = ?", replaced)
        elif self.action != "append":
            store.query("DELETE FROM passages WHERE block = ?", block)
        if text:
            store.query(
                "INSERT INTO passages (id, block, text, appended_in) VALUES (?, ?, ?, ?)",
                *(replaced, block, text, origin if self.action == "append" else None),
            )
        store.query(
            "UPDATE blocks SET revision = ?, size = ?, spec = ? WHERE id = ?",
            *(revision + 1, new_size, msgspec.json.encode(self.grant), block),
        )
        store.query(
            "INSERT INTO block_writes VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(block, revision + 1, self.action, self.agent, self.run, self.time, self.text, origin),
        )
        return Written(revision + 1)

    def _parts(self, store: Store, block: int) -> list[tuple[int | None, str]]:
        """Where `old` may be: in one passage of an archive, or anywhere in another block."""
        if self.grant.memory_type != "archival":
            return [(None, "\n".join(_passages(store, block)))]
        found = "SELECT id, text FROM passages WHERE block = ? AND instr(text, ?)"
        return store.query(found, block, self.old)
