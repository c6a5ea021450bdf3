"""One connection to PostgreSQL: its statements, and its errors as covey's."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from covey._errors import UsageError
from covey._runtime.storage.base import StoreError, StoreLocked, StoreUnavailable
from covey._runtime.storage.places import PostgresAddress, without_secrets
from covey._runtime.storage.tables.database import Database, marks

# A server that is cut off must notice in seconds, not after TCP's quarter of an hour.
_NETWORK = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
    "application_name": "covey",
}
# A process that is paused inside a transaction must not keep others from its runs.
_SESSION = """
SET search_path = covey; SET lock_timeout = '1s'; SET idle_in_transaction_session_timeout = '4s';
SET synchronous_commit = on; SET default_transaction_isolation = 'read committed'
"""
# SQLSTATEs, by how they begin.
_LOCKED = ("40", "55P03", "23503")  # the last: a run was deleted as its events were written
_PASSING = ("08", "25", "53", "57", "58")
_GONE = ("42P01", "3F000")

# PostgreSQL's text cannot hold U+0000. U+FFFF, which is no character, marks an escape.
_ESCAPE = "\uffff"


class Connection(Database):
    """One thread uses it at a time. Outside BEGIN, each statement is a transaction."""

    id_prefix = "left(id, strpos(id, ':'))"
    # Only a row that has the fact's name is parsed.
    quotes_conversation = (
        "CASE WHEN position('\"sleeptime\":'::bytea IN opening) = 0 THEN FALSE ELSE jsonb_exists("
        "replace(convert_from(opening, 'UTF8'), '\\u0000', '\\uffff0')::jsonb "
        "#> '{facts,sleeptime,conversations}', ?1) END"
    )

    def __init__(self, address: PostgresAddress) -> None:
        self._address = address
        try:
            options: Any = {**_NETWORK, **conninfo_to_dict(address.url), "client_encoding": "UTF8"}
            self._raw = psycopg.connect(
                autocommit=True, cursor_factory=psycopg.RawCursor, **options
            )
        except psycopg.ProgrammingError as error:
            raise UsageError(f"{self._describe(error)}. Percent-encode any password.") from None
        except psycopg.Error as error:
            raise StoreUnavailable(self._describe(error)) from None
        self._cursor = self._raw.cursor()
        self.script(_SESSION)

    @property
    def is_broken(self) -> bool:
        return self._raw.closed

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            # Statements with long lists are all different, and would push out those that repeat.
            cursor = self._cursor.execute(
                _numbered(sql), _escaped(values), prepare=None if len(values) < 20 else False
            )
            return [_unescaped(row) for row in cursor.fetchall()] if cursor.rownumber == 0 else []
        except psycopg.Error as error:
            raise self._translated(error) from None

    def script(self, statements: str) -> Any:
        """Run several statements in one round trip. Gives the last one's first value, if any."""
        try:
            cursor = self._cursor.execute(statements, prepare=False)
            while cursor.nextset():
                pass
            return next(iter(cursor.fetchone() or ()), None) if cursor.rownumber == 0 else None
        except psycopg.Error as error:
            raise self._translated(error) from None

    def copy_in(self, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            with self._cursor.copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(_escaped(row))
        except psycopg.Error as error:
            raise self._translated(error) from None

    def roll_back(self) -> None:
        """If that fails, the connection is closed, which comes to the same."""
        try:
            self._raw.rollback()
        except psycopg.Error:
            self.close()

    def close(self) -> None:
        self._raw.close()

    def search_passages(
        self, blocks: Sequence[int], words: Sequence[str], limit: int
    ) -> list[tuple[int, str]]:
        return self.query(
            "SELECT block, text FROM passages, to_tsquery('covey.words', ?) AS wanted "
            f"WHERE words @@ wanted AND block IN {marks(blocks)} "
            "ORDER BY ts_rank(words, wanted, 1) DESC, id DESC LIMIT ?",
            *(" | ".join(f"'{word}'" for word in words), *blocks, limit),
        )

    def purge_search_index(self) -> None:
        """Autovacuum does, as for every deleted row."""

    def _describe(self, error: psycopg.Error) -> str:
        said = error.diag.message_primary or " ".join(str(error).split("\n")[0].split())
        return f"{self._address}: {without_secrets(said, self._address)}"

    def _translated(self, error: psycopg.Error) -> StoreError:
        code = error.sqlstate or ""
        if code.startswith(_LOCKED):
            return StoreLocked(f"{self._address}: another process has it locked")
        if code.startswith(_PASSING) or self.is_broken:
            return StoreUnavailable(self._describe(error))
        return store_is_gone(self._address) if code in _GONE else StoreError(self._describe(error))


def store_is_gone(address: PostgresAddress) -> StoreError:
    return StoreError(
        f"{address}: covey's tables were dropped or replaced while this process was using them, "
        "so they no longer say what has been done. Put them back if you can, and restart."
    )


@functools.lru_cache(maxsize=512)
def _numbered(sql: str) -> str:
    count = itertools.count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(count)}", sql)


def _escaped(values: Sequence[Any]) -> list[Any]:
    return [
        value.replace(_ESCAPE, f"{_ESCAPE}1").replace("\0", f"{_ESCAPE}0")
        if type(value) is str
        else value
        for value in values
    ]


def _unescaped(row: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value.replace(f"{_ESCAPE}0", "\0").replace(f"{_ESCAPE}1", _ESCAPE)
        if type(value) is str
        else value
        for value in row
    )
