"""Named locks that the operating system frees when the process that holds them dies."""

import contextlib
import hashlib
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

# A classic POSIX lock is lost when its process closes any descriptor of the file, as a tool that
# searches the project's folder does. Linux's open file description locks are not. The two kinds
# exclude each other.
LOCKS_SURVIVE_A_CLOSE = sys.platform == "linux"


def lock_range(
    file: int, kind: Literal["shared", "exclusive", "none"], start: int, length: int
) -> bool:
    """Set the lock on some bytes of a file, or with `length` 0 on all. False if it is held."""
    import fcntl

    try:
        if sys.platform == "linux":
            mode = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "none": fcntl.F_UNLCK}[
                kind
            ]
            request = struct.pack("hhqqi4x", mode, os.SEEK_SET, start, length, 0)
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
        else:
            mode = {"shared": fcntl.LOCK_SH, "exclusive": fcntl.LOCK_EX, "none": fcntl.LOCK_UN}[
                kind
            ]
            fcntl.lockf(file, mode | fcntl.LOCK_NB, length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def identity_of(file: Path | str | int) -> tuple[int, int] | None:
    """What tells a file from another that took its name. `None` if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (it takes a descriptor too)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


class Locks:
    """Each name is one byte of a lock file. Without a file, the locks are this process's alone."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._file: int | None = None
        self._close: Callable[[], object] = lambda: None
        self._held: set[str] = set()
        self._mutex = threading.Lock()

    def try_take(self, name: str) -> bool:
        with self._mutex:
            if name in self._held:
                return False
            if self._path and not lock_range(self._open(self._path), "exclusive", _byte(name), 1):
                return False
            self._held.add(name)
            return True

    def release(self, name: str) -> None:
        with self._mutex:
            if self._file is not None:
                lock_range(self._file, "none", _byte(name), 1)
            self._held.discard(name)

    def is_held(self, name: str) -> bool:
        """It takes the lock for an instant, so whoever is refused one should ask a few times."""
        with self._mutex:
            if name in self._held or self._path is None:
                return name in self._held
            file = self._open(self._path)
            is_free = lock_range(file, "shared", _byte(name), 1)
            lock_range(file, "none", _byte(name), 1)
            return not is_free

    @contextlib.contextmanager
    def all_taken(self) -> Iterator[bool]:
        """Hold every lock while inside. Gives false, and holds none, if someone has one."""
        with self._mutex:
            assert self._path is not None
            file = self._open(self._path)
            taken = not self._held and lock_range(file, "exclusive", 0, 0)
            try:
                yield taken
            finally:
                if taken:
                    lock_range(file, "none", 0, 0)

    def _open(self, path: Path) -> int:
        """If the file was deleted, others look at a new one, so the locks move there."""
        if self._file is None or identity_of(path) != identity_of(self._file):
            file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            self._close()
            self._file, self._close = file, weakref.finalize(self, os.close, file)
            for name in self._held:
                lock_range(file, "exclusive", _byte(name), 1)
        return self._file

    def leave_to_parent(self) -> None:
        """In a forked child, whose copy of the descriptor would keep a dead parent's locks."""
        self._close()
        self._file, self._held, self._mutex = None, set(), threading.Lock()


# One for each file in a process, since classic locks belong to the process.
_by_path = weakref.WeakValueDictionary[Path, Locks]()
_finding = threading.Lock()


def locks_at(path: Path) -> Locks:
    """The locks in this file. They last as long as someone keeps the object."""
    with _finding:
        return _by_path.setdefault(path.resolve(), Locks(path.resolve()))


def _after_fork() -> None:
    for locks in list(_by_path.values()):
        locks.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _byte(name: str) -> int:
    """Processes of every release must agree on this."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())
