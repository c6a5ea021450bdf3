"""No output of a command may replace one of its inputs, a store, or another of its outputs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand

from covey._cli.locating import store_path
from covey._cli.output import OUTPUTS
from covey._config.project import find_config
from covey._errors import UsageError
from covey._files import is_same_file, reserved_for_output

_SQLITE = b"SQLite format 3\0"
# The files that belong to a store, by what is added to its name.
_OF_A_STORE = ("", "-wal", "-shm", "-journal", "-locks")
# `covey notebook --continue` adds to its notebook, and `--out` may name the same one.
_WRITTEN_IN_PLACE = "continue_from"
# What the commands whose --out is a folder write there.
_IN_A_FOLDER = (".json", ".jsonl", ".csv", ".md", ".svg")
# These take a file or a name, so their type is text.
_MAY_NAME_A_FILE = ("contract", "scenario", "store")


class OutputCheckingCommand(TyperCommand):
    """Checks the files that `output_file` options name, before the command does anything.

    An input that only another file names is not known yet. It is refused as it is read.
    """

    def invoke(self, ctx: Any) -> Any:
        outputs: dict[str, tuple[str, Path]] = ctx.meta.get(OUTPUTS, {})
        files = {flag: path for flag, path in outputs.values() if not _is_a_stream(path)}
        if not files:
            return super().invoke(ctx)
        names = [
            name
            for name, hint in get_type_hints(self.callback).items()
            if _takes_paths(hint) or name in _MAY_NAME_A_FILE
            if name not in (*outputs, _WRITTEN_IN_PLACE)
        ]
        taken = list(_inputs(ctx.params, names))
        for flag, path in files.items():
            if what := next((w for w, p in taken if is_same_file(p, path)), _protected_kind(path)):
                raise UsageError(
                    f"{flag} {path}: is {what}, and would be overwritten. Name another file."
                )
            folder = None if "out" in outputs else ctx.params.get("out")
            if (
                folder
                and path.suffix in _IN_A_FOLDER
                and Path(folder).resolve() in path.resolve().parents
            ):
                raise UsageError(
                    f"{flag} {path}: a result in --out would be overwritten. Name another file."
                )
            taken.append((f"named twice, also by {flag}", path))
        in_place = ctx.params.get(_WRITTEN_IN_PLACE)
        with reserved_for_output({} if in_place else files):
            return super().invoke(ctx)


def _takes_paths(hint: Any) -> bool:
    return hint is Path or any(map(_takes_paths, get_args(hint)))


def _is_a_stream(path: Path) -> bool:
    """Such as /dev/null, which any number of outputs may share."""
    return os.access(path, os.F_OK) and not path.is_file()


def _inputs(params: dict[str, Any], names: list[str]) -> Iterator[tuple[str, Path]]:
    config = Path(params["config"]) if params.get("config") else None
    with contextlib.suppress(UsageError):  # the command says so, if it needs the file
        if file := find_config(config):
            yield "the group file", file
        if isinstance(store := store_path(config, params.get("store")), Path):
            yield from (("the store", Path(f"{store.resolve()}{end}")) for end in _OF_A_STORE)
    for value in map(params.get, names):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, str | Path):
                yield "named twice, also as an input", Path(each)


def _protected_kind(path: Path) -> str | None:
    """What may be an input though no option names it: any code, and any group's store."""
    if path.suffix == ".py" and path.exists():
        return "Python code"
    for end in _OF_A_STORE:
        if (real := str(path.resolve())).endswith(end) and _is_sqlite(Path(real.removesuffix(end))):
            return "part of a store" if end else "a store"
    return None


def _is_sqlite(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE)) == _SQLITE
    return False
