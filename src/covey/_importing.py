"""Finding a user's Python object by its "module:name"."""

import importlib
import os
import site
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from covey._errors import UsageError, describe, suggest

LIBRARY_FOLDERS = tuple(
    folder + os.sep
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)

# Two projects in one process may each have a "tools" module.
_folder_of: dict[str, Path] = {}


def is_coveys_own(module: str) -> bool:
    return module.partition(".")[0] == __name__.partition(".")[0]


def is_users_module(space: dict[str, Any]) -> bool:
    """Whether these are the globals of a notebook, or of a file that is no library's or covey's."""
    name, file = space.get("__name__", ""), space.get("__file__")
    if is_coveys_own(name):
        return False
    return (
        not file.startswith(LIBRARY_FOLDERS)
        if file
        else name not in ("", *sys.builtin_module_names)
    )


def import_object(reference: str, folder: Path) -> Any:
    """The module is looked for in `folder` first. It may also be given as a path to a file."""
    module_name, _, attribute = reference.rpartition(":")
    if not module_name or not attribute:
        raise UsageError(f'"{reference}" must be "module:name", such as "tools:{reference}".')
    if "\0" in reference:
        raise UsageError(f"{reference!r:.80} has a null character. Remove it.")
    if module_name.endswith(".py"):
        file = folder / module_name
        folder, module_name = file.parent, file.stem
    found: Any = _import_module(module_name, folder.resolve())
    for part in attribute.split("."):
        if not hasattr(found, part):
            known = [name for name in dir(found) if not name.startswith("_")]
            raise UsageError(f'{module_name} has no "{part}". {suggest(part, known)}')
        found = getattr(found, part)
    return found


def _import_module(name: str, folder: Path) -> Any:
    top = name.partition(".")[0]
    # Unlike a Path's methods, these say no to a name that no file could have.
    if os.path.isfile(folder / f"{top}.py") or os.path.isdir(folder / top):  # noqa: PTH112, PTH113
        if _folder_of.get(top, folder) != folder:
            for loaded in [module for module in sys.modules if module.partition(".")[0] == top]:
                del sys.modules[loaded]
        _folder_of[top] = folder
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
        importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            beside = suggest(top, sorted(file.stem for file in folder.glob("*.py")))
            raise UsageError(f'no module "{name}" in {folder}. {beside}') from None
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(str(folder))]
        place = f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else name
        raise UsageError(f"{place}: {describe(error)}") from error
