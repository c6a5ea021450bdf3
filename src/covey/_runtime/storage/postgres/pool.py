"""A process's connections to one database. Each job has a thread and a connection to itself."""

import asyncio
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from covey._runtime.storage.base import StoreLocked, StoreUnavailable
from covey._runtime.storage.places import PostgresAddress
from covey._runtime.storage.postgres.connection import Connection, store_is_gone
from covey._runtime.storage.postgres.schema import prepare
from covey._threads import Worker

T = TypeVar("T")

# Writers that wait for a lock must not keep readers waiting, nor anyone the heartbeat.
WRITERS, READERS = 8, 4
_RETRY_SECONDS = 0.05


class Pool:
    def __init__(self, address: PostgresAddress) -> None:
        self.address = address
        # What tells these tables from others made in their place.
        self.store_id: str | None = None
        self.writers = Worker("covey-store-writer", WRITERS)
        self.readers = Worker("covey-store-reader", READERS)
        self.heartbeat = Worker("covey-store-heartbeat")
        self._idle: list[Connection] = []
        self._out_of_reach: str | None = None
        self._next_try = 0.0
        weakref.finalize(self, _close, os.getpid(), self._idle)

    async def run(self, worker: Worker, work: Callable[[Connection], T], patience: float) -> T:
        """Do `work`, trying for `patience` seconds while another process has a lock."""
        give_up = time.monotonic() + patience
        while True:
            try:
                return await worker.run(lambda: self._on_a_connection(work))
            except StoreLocked:
                if time.monotonic() >= give_up:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _on_a_connection(self, work: Callable[[Connection], T]) -> T:
        try:
            db = self._idle.pop()
        except IndexError:
            return self._attempt(self._connect(), work)
        try:
            return self._attempt(db, work)
        except StoreUnavailable:
            if not db.is_broken:
                raise
        # It may have been dropped long ago, while it lay idle.
        return self._attempt(self._connect(), work)

    def _attempt(self, db: Connection, work: Callable[[Connection], T]) -> T:
        try:
            return work(db)
        except BaseException:
            db.roll_back()
            raise
        finally:
            if db.is_broken:
                _close(os.getpid(), self._idle)  # what broke one has as a rule broken all
            else:
                self._idle.append(db)

    def _connect(self) -> Connection:
        """While the database is out of reach, one thread at a time finds that out for all."""
        if (reason := self._out_of_reach) and time.monotonic() < self._next_try:
            raise StoreUnavailable(reason)
        self._next_try = math.inf
        try:
            db = Connection(self.address)
            self._out_of_reach = None
        except StoreUnavailable as error:
            self._out_of_reach = str(error)
            raise
        finally:
            self._next_try = time.monotonic() + _RETRY_SECONDS
        try:
            if self.store_id is None:
                self.store_id = prepare(db, self.address)
            self.require_same_store(db.value("SELECT id FROM store"))
        except BaseException:
            db.close()
            raise
        return db

    def require_same_store(self, store_id: str | None) -> None:
        if store_id != self.store_id:
            raise store_is_gone(self.address)


# Closing a connection in a forked child would end it for the parent too.
_inherited: list[object] = []


def _close(process: int, connections: list[Connection]) -> None:
    if process != os.getpid():
        _inherited.append(connections)
        return
    while True:
        try:
            connections.pop().close()
        except IndexError:
            return
