"""A store in memory at whose journal writes the process can be killed."""

import asyncio
import contextlib
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from covey._runtime.locks import Locks
from covey._runtime.store import Store, StoreError
from covey.sim._faults import Dice


class Killed(BaseException):
    """Stops the loop, as SIGKILL stops a process."""


def _die() -> None:
    raise Killed


class SimStore(Store):
    """One serves many seeds. A seed that shares no data never reaches SQLite, which is slower."""

    def __init__(self) -> None:
        self.dead = False
        # Whether any table has been written. Until then, a query always has the same answer.
        self.shared_data = False
        self._while_empty: dict[tuple[str, tuple[Any, ...]], list[Any]] = {}
        self._runs: list[list[Any]] = []
        super().__init__()
        listed = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE '%fts%'"
        self._tables = [name for (name,) in self._db.execute(listed)]
        self.reset(Dice())

    def reset(self, dice: Dice) -> None:
        self.restart()
        self._dice = dice
        self._journals.clear()
        self._runs.clear()
        for table in self._tables if self.shared_data else ():
            self.query(f"DELETE FROM {table}")
        self.shared_data = False

    def restart(self) -> None:
        self.dead = False
        self.locks = Locks()

    def digest(self) -> bytes:
        """Of every journal write since `reset`, with its virtual time."""
        return sha256(b"".join(map(b"".join, self._journals.values()))).digest()[:8]

    def query(self, sql: str, *values: Any) -> list[Any]:
        self._require_alive()
        if self.shared_data or not sql.startswith("SELECT"):
            return super().query(sql, *values)
        if (sql, values) not in self._while_empty:
            self._while_empty[sql, values] = super().query(sql, *values)
        return list(self._while_empty[sql, values])

    def transaction(self, *, synced: bool = False) -> Any:
        """Without shared data there is nothing that a transaction could undo."""
        return super().transaction() if self.shared_data else contextlib.nullcontext()

    def _require_alive(self) -> None:
        if self.dead and not self._db.in_transaction:
            raise StoreError("the process is dead")

    def read_run(self, run_id: str) -> Sequence[Any] | None:
        self._require_alive()
        return next((row for row in self._runs if row[1] == run_id), None)

    def add_run(
        self, run_id: str, team: str, conversation: str | None, now: float, opening: bytes
    ) -> int:
        self._require_alive()
        number = len(self._runs) + 1
        self._runs.append([number, run_id, team, conversation, "running", now, now, opening, None])
        return number

    def update_run(
        self, number: int, status: str, now: float, opening: bytes, outcome: bytes | None
    ) -> bool:
        self._require_alive()
        row = self._runs[number - 1]
        row[4], row[6], row[7], row[8] = status, now, opening, outcome
        return True

    def append_journal(self, run: int, entries: bytes) -> None:
        loop = asyncio._get_running_loop()
        fault = None if self.dead or loop is None else self._dice.roll("process", "journal")
        if fault and loop:
            self._dice.fire(fault)
            self.dead = True
            loop.call_soon(_die)
        if self.dead and not (fault and fault.name == "process.kill_after"):
            raise StoreError("the process is dead")
        super().append_journal(run, entries)
