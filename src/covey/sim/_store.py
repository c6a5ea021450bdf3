"""A store in memory at whose journal writes the process can be killed."""

import asyncio
from hashlib import blake2b
from typing import Any

from covey._runtime.locks import Locks
from covey._runtime.store import Store, StoreError
from covey.sim._faults import Dice


class Killed(BaseException):
    """Stops the loop, as SIGKILL stops a process."""


def _die() -> None:
    raise Killed


class SimStore(Store):
    """One serves many seeds, because making the tables costs as much as a run."""

    def __init__(self) -> None:
        self.dead = False
        # Whether anything but the table of runs has been written.
        self.shared_data = False
        super().__init__()
        listed = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE '%fts%'"
        self._tables = [name for (name,) in self.query(listed)]
        self.reset(Dice())

    def reset(self, dice: Dice) -> None:
        self.restart()
        self._dice = dice
        self._hash = blake2b(digest_size=8)
        self._journals.clear()
        for table in self._tables if self.shared_data else ("runs", "sqlite_sequence"):
            self.query(f"DELETE FROM {table}")
        self.shared_data = False

    def restart(self) -> None:
        self.dead = False
        self.locks = Locks()

    def digest(self) -> bytes:
        """Of every journal write since `reset`, with its virtual time."""
        return self._hash.digest()

    def query(self, sql: str, *values: Any) -> list[Any]:
        if self.dead and not self._db.in_transaction:
            raise StoreError("the process is dead")
        return super().query(sql, *values)

    def append_journal(self, run: int, entries: bytes) -> None:
        loop = asyncio._get_running_loop()
        fault = None if self.dead or loop is None else self._dice.roll("process", "journal")
        if fault and loop:
            self._dice.fire(fault)
            self.dead = True
            loop.call_soon(_die)
        if self.dead and not (fault and fault.name == "process.kill_after"):
            raise StoreError("the process is dead")
        self._hash.update(entries)
        super().append_journal(run, entries)
