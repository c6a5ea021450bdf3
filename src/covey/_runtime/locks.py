"""Named locks that the operating system frees when the process that holds them dies."""

import asyncio
import hashlib
import os
import threading
import time
from collections import deque
from pathlib import Path

_POLL_SECONDS = 0.02


class Locks:
    """Each name is one byte of a lock file. Without a file, the locks are this process's alone."""

    def __init__(self, path: Path | None = None) -> None:
        self._file = None if path is None else os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._held: set[str] = set()
        self._queues: dict[str, deque[object]] = {}
        self._mutex = threading.Lock()

    def try_take(self, name: str, *, patient: bool = False) -> bool:
        """`patient` outwaits another process that only takes the lock to see if it is free."""
        if patient and self._file is not None and name not in self._held:
            for _ in range(5):
                if self.try_take(name):
                    return True
                time.sleep(0.002)
        with self._mutex:
            if name in self._held:
                return False
            if self._file is not None:
                import fcntl

                try:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(name))
                except (BlockingIOError, PermissionError):
                    return False
            self._held.add(name)
            return True

    async def take(self, name: str) -> None:
        """Wait for the lock. Within a process, waiters get it in the order they came."""
        ticket = object()
        with self._mutex:
            queue = self._queues.setdefault(name, deque())
            queue.append(ticket)
        try:
            while not (queue[0] is ticket and self.try_take(name)):
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            with self._mutex:
                queue.remove(ticket)
                if not queue:
                    del self._queues[name]

    def release(self, name: str) -> None:
        with self._mutex:
            if self._file is not None:
                import fcntl

                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte_of(name))
            self._held.discard(name)

    def is_held(self, name: str) -> bool:
        if not self.try_take(name):
            return True
        self.release(name)
        return False


# Closing any descriptor of a file drops all of the process's locks on it, so each lock file is
# opened once and stays open.
_by_file: dict[tuple[int, int, int], Locks] = {}
_opening = threading.Lock()


def locks_at(path: Path) -> Locks:
    with _opening:
        if path.exists() and (known := _by_file.get(_identity(path))):
            return known
        locks = Locks(path)
        _by_file[_identity(path)] = locks
        return locks


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino


def _byte_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
