"""Reading and writing users' files, with errors that name the file and the fix."""

import contextlib
import contextvars
import gc
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from covey._errors import UsageError

# What comes along when a file is pasted from a page or a word processor.
_PASTED = {
    "\u201c": 'Use straight quotes (").',
    "\u2018": "Use straight quotes (').",
    "\u00a0": "Replace its no-break spaces with plain ones.",
    "```": "Remove any Markdown fence (```) around it.",
}
_OUTPUTS = contextvars.ContextVar[Mapping[str, Path] | None]("outputs", default=None)


def read_bytes(path: Path, *, max_bytes: int) -> bytes:
    for flag, output in (_OUTPUTS.get() or {}).items():
        if is_same_file(path, output):
            raise UsageError(
                f"{flag} {output}: is an input, and would be overwritten. Name another file."
            )
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except IsADirectoryError:
        raise UsageError(f"{path}: is a folder. Name a file.") from None
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path}: is larger than the limit of {max_bytes:,} bytes.")
    return data


def read_text(path: Path, *, max_bytes: int) -> str:
    """The text of a UTF-8 file, with or without a byte order mark."""
    data = read_bytes(path, max_bytes=max_bytes)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def pasting_fixes(text: str) -> list[str]:
    """What to try when this text does not parse."""
    return [fix for mark, fix in _PASTED.items() if mark in text]


def is_deeper_than(values: list[Any], limit: int) -> bool:
    """Whether any of these plain values has more than `limit` levels of lists and dicts."""
    for _ in range(limit):
        # The members of every list and dict of a level, at a tenth of the cost of a loop.
        if not (values := gc.get_referents(*values)):
            return False
    return any(isinstance(value, dict | list) for value in values)


def require_writable(path: Path) -> None:
    """Refuse a file that could not be written, before the work that it would hold is done."""
    nearest = next((each for each in (path, *path.parents) if os.access(each, os.F_OK)), None)
    if nearest is None:
        return
    if nearest == path:
        if path.is_dir():
            raise UsageError(f"{path}: is a folder. Name a file.")
    elif not nearest.is_dir():
        raise UsageError(f"{nearest}: is a file, and a folder is needed there. Name another.")
    elif not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{path}: cannot be written: {nearest} is read-only. Name another folder.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a crash leaves the old content or the new."""
    data = content.encode() if isinstance(content, str) else content
    require_writable(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(data)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".covey-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    except OSError as error:
        raise UsageError(f"{path}: cannot be written: {error.strerror}.") from None


def is_same_file(first: Path, second: Path) -> bool:
    """Through links too, and where the file system ignores case."""
    with contextlib.suppress(OSError, ValueError):
        return first.resolve() == second.resolve() or first.samefile(second)
    return False


@contextlib.contextmanager
def reserved_for_output(files: Mapping[str, Path]) -> Iterator[None]:
    """Inside, `read_bytes` refuses these files as they are now. The keys are their options."""
    token = _OUTPUTS.set({flag: path for flag, path in files.items() if path.exists()})
    try:
        yield
    finally:
        _OUTPUTS.reset(token)
