"""What the tables need of a database, and the few things that each says in its own way."""

import abc
from collections.abc import Sequence
from typing import Any

# For LIMIT, where there is none.
ALL = 2**62


class Database(abc.ABC):
    """A connection, inside a transaction. A statement marks its values as `?`, or as `?1`."""

    @abc.abstractmethod
    def query(self, sql: str, *values: Any) -> list[Any]:
        """Run one statement and return its rows. Raises `StoreError`."""

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or `None` if there is no row."""
        rows = self.query(sql, *values)
        return rows[0][0] if rows else None

    # Ends a SELECT whose rows must not change before this transaction does.
    for_update = ""
    # The table of runs, for a look-up by number that does not read a row's message.
    runs_by_number = "runs"
    # Holds for a sleeptime intervention that quotes the conversation `?1`.
    quotes_conversation: str
    # A run's id up to and with its first colon, as the index on that has it.
    id_prefix: str

    @abc.abstractmethod
    def search_passages(
        self, blocks: Sequence[int], words: Sequence[str], limit: int
    ) -> list[tuple[int, str]]:
        """The passages that have any of the words, best first, each after its block."""

    @abc.abstractmethod
    def purge_search_index(self) -> None:
        """Drop what the index still has of deleted passages."""


def marks(values: Sequence[Any]) -> str:
    """The list after IN."""
    return f"({', '.join('?' * len(values)) or 'NULL'})"
