"""Reading and writing users' files, with errors that name the file and the fix."""

import gc
import os
import tempfile
from pathlib import Path
from typing import Any

from covey._errors import UsageError


def read_text(path: Path, *, max_bytes: int) -> str:
    """The text of a UTF-8 file, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path}: is larger than the limit of {max_bytes:,} bytes.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


def is_deeper_than(values: list[Any], limit: int) -> bool:
    """Whether any of these plain values has more than `limit` levels of lists and dicts."""
    for _ in range(limit):
        # The members of every list and dict of a level, at a tenth of the cost of a loop.
        values = gc.get_referents(*values)
    return any(isinstance(value, dict | list) for value in values)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a crash leaves the old content or the new."""
    data = content.encode() if isinstance(content, str) else content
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
