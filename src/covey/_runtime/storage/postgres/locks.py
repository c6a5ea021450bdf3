"""Named locks that lapse when their process has not been heard from for a while.

A lock on the connection would not do: the kernel keeps a paused process's connections open. The
heartbeat comes from the event loop that took the lock, so a loop that hangs loses its locks too.
"""

import asyncio
import contextlib
import contextvars
import secrets
import threading
from collections.abc import Sequence

from covey._runtime.storage.base import PATIENCE, StoreError
from covey._runtime.storage.postgres.connection import Connection
from covey._runtime.storage.postgres.pool import Pool

EXPIRY_SECONDS = 10
_BEAT_SECONDS = 1
# While the database was down, nobody could be heard.
_IS_ALIVE = f"greatest(seen, pg_postmaster_start_time()) > now() - interval '{EXPIRY_SECONDS} s'"
_BEAT = "INSERT INTO processes VALUES (?, now()) ON CONFLICT (id) DO UPDATE SET seen = now()"
_OF_OTHERS = f"SELECT name FROM locks JOIN processes ON id = process WHERE {_IS_ALIVE} AND id != ?"
_TAKE = (
    "INSERT INTO locks VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET process = ?2 "
    "WHERE locks.process = ?2 "
    f"OR NOT EXISTS (SELECT 1 FROM processes WHERE id = locks.process AND {_IS_ALIVE}) RETURNING 1"
)


class Locks:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._id = secrets.token_hex(8)
        self._mutex = threading.Lock()
        # Those that this process has or is asking for, each with the loop that asked.
        self._held: dict[str, asyncio.AbstractEventLoop | None] = {}
        # Those that it has given up, and that the database may still have in its name.
        self._to_release: set[str] = set()
        self._beating: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
        self._last_beat = -float("inf")

    async def try_take(self, name: str, patience: float) -> bool:
        loop, taken = asyncio.get_running_loop(), False
        with self._mutex:
            if name in self._held:
                return False
            self._held[name] = loop
        needs_beat = loop.time() - self._last_beat > 2 * _BEAT_SECONDS

        def take(db: Connection) -> bool:
            if needs_beat:
                self._beat(db)
            return bool(db.query(_TAKE, name, self._id))

        try:
            taken = await self._pool.run(self._pool.writers, take, patience)
        except BaseException:  # it may have been taken all the same
            self._to_release.add(name)
            raise
        finally:
            if not taken:
                del self._held[name]
            if loop not in self._beating and (taken or self._to_release):
                beating = self._keep_beating(loop)
                self._beating[loop] = loop.create_task(beating, context=contextvars.Context())
        return taken

    async def release(self, name: str) -> None:
        """If the database cannot be told now, a later heartbeat tells it."""
        self._to_release.add(name)
        try:
            with contextlib.suppress(StoreError):
                await self._pool.run(self._pool.writers, lambda db: self._free(db, name), 0)
        finally:
            del self._held[name]

    def _free(self, db: Connection, name: str) -> None:
        db.query("DELETE FROM locks WHERE name = ? AND process = ?", name, self._id)
        self._to_release.discard(name)

    def _beat(self, db: Connection) -> None:
        db.query(_BEAT, self._id)

    def _beat_and_release(self, db: Connection) -> None:
        self._beat(db)
        for name in list(self._to_release):
            with self._mutex:  # it is kept from this process's other takers meanwhile
                if name in self._held:
                    continue
                self._held[name] = None
            try:
                self._free(db, name)
            finally:
                del self._held[name]

    async def _keep_beating(self, loop: asyncio.AbstractEventLoop) -> None:
        pool = self._pool
        try:
            with contextlib.suppress(StoreError):
                await pool.run(pool.heartbeat, _delete_dead_processes, 0)
            while self._to_release or loop in list(self._held.values()):
                with contextlib.suppress(StoreError):
                    await pool.run(pool.heartbeat, self._beat_and_release, 0)
                    self._last_beat = loop.time()
                await asyncio.sleep(_BEAT_SECONDS)
        finally:
            del self._beating[loop]

    async def held_among(self, names: Sequence[str]) -> set[str]:
        """By anyone. One that this process holds counts, even if its heartbeat is late."""
        own = {name for name in names if name in self._held}
        if len(own) == len(names):
            return own
        asked = [_OF_OTHERS, self._id]
        if len(names) == 1:
            asked = [f"{_OF_OTHERS} AND name = ?", self._id, *names]
        rows = await self._pool.run(self._pool.readers, lambda db: db.query(*asked), PATIENCE)
        return own | {name for (name,) in rows}.intersection(names)

    async def is_own(self, name: str) -> bool:
        own = "SELECT 1 FROM locks WHERE name = ? AND process = ?"
        return await self._pool.run(
            self._pool.readers, lambda db: bool(db.query(own, name, self._id)), 0
        )


def _delete_dead_processes(db: Connection) -> None:
    db.query("DELETE FROM processes WHERE seen < now() - interval '1 day'")
