"""Saving the kernel's state, so that a new kernel can have it without running slow cells again.

A checkpoint has the variables, the folder's files, the imports, and the settings that analyses
commonly change. It is a pickle that cells could have written, so only a kernel ever loads it.
"""

import contextlib
import importlib
import inspect
import io
import os
import pickle
import random
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import cloudpickle

_IPYTHONS_OWN = re.compile(r"In|Out|exit|quit|get_ipython|_+|_i*\d*|_[iod]h|__\w+__")


def save(path: str, folder: str, inputs: list[str]) -> list[str]:
    """Write a checkpoint.

    Args:
        path: Where to.
        folder: The folder whose files belong to it.
        inputs: The data files, which every kernel is given anyway.

    Returns:
        The variables that are left out as they cannot be pickled, such as a generator.
    """
    variables = {
        name: value
        for name, value in kernel_globals().items()
        if not (_IPYTHONS_OWN.fullmatch(name) or (name == "open" and callable(value)))
    }
    # `import a.b` binds only a, which would come back without b.
    packages = {v.__name__.partition(".")[0] for v in variables.values() if inspect.ismodule(v)}
    modules = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    left_out = []
    with Path(path).open("wb") as file:
        for each in Path(folder).rglob("*"):
            if not (each.is_symlink() or str(each) in inputs) and (each.is_dir() or each.is_file()):
                content = None if each.is_dir() else each.read_bytes()
                pickle.dump((str(each.relative_to(folder)), content), file)
        pickle.dump(None, file)
        pickle.dump((sys.path, modules), file)
        start = file.tell()
        try:
            _Pickler(file).dump((variables, _settings()))
        except Exception:  # an object's own code decides what pickling it raises
            left_out = [name for name, value in variables.items() if not _can_pickle(value)]
            file.seek(start)
            file.truncate()
            kept = {name: value for name, value in variables.items() if name not in left_out}
            _Pickler(file).dump((kept, _settings()))
    return left_out


def restore(path: str, folder: str, old_root: str, root: str) -> None:
    """Take on the state of a checkpoint, in a kernel that has run no cell.

    Args:
        path: The checkpoint.
        folder: Where its files go.
        old_root: The temporary folder of the kernel that saved it.
        root: This kernel's.
    """
    with Path(path).open("rb") as file:
        while entry := pickle.load(file):
            target = Path(folder, entry[0])
            (target if entry[1] is None else target.parent).mkdir(parents=True, exist_ok=True)
            if entry[1] is not None:
                target.write_bytes(entry[1])
        search_path, modules = pickle.load(file)
        sys.path[:] = [str(each).replace(old_root, root) for each in search_path]
        with warnings.catch_warnings(action="ignore"):
            for name in modules:
                with contextlib.suppress(Exception):  # some are entries that no import makes
                    importlib.import_module(name)
        variables, settings = pickle.load(file)
    kernel_globals().update(variables)
    _apply(settings, old_root, root)


def kernel_globals() -> dict[str, Any]:
    """The namespace in which cells run."""
    return vars(sys.modules["__main__"])


class _LiveGlobals:
    """Unpickles as the kernel's real globals, so functions see what later cells assign."""

    def __reduce__(self) -> tuple[Any, ...]:
        return kernel_globals, ()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.globals_ref[id(kernel_globals())] = _LiveGlobals()

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would make a StringIO of an open file, without its position.
        if isinstance(value, io.TextIOWrapper):
            raise pickle.PicklingError("a file")
        return super().reducer_override(value)


def _can_pickle(value: Any) -> bool:
    try:
        with Path(os.devnull).open("wb") as nowhere:
            _Pickler(nowhere).dump(value)
    except Exception:
        return False
    return True


def _settings() -> dict[str, Any]:
    import matplotlib
    import numpy as np
    import pandas as pd

    described = pd.describe_option("display|mode|future", _print_desc=False)
    with warnings.catch_warnings(action="ignore"):  # reading a deprecated option warns
        names = re.findall(r"^\w+\.[\w.]+(?= )", described, re.MULTILINE)
        options = {name: pd.get_option(name) for name in names}
    sklearn = sys.modules.get("sklearn")
    return {
        "random": random.getstate(),
        "numpy": (np.random.get_state(), np.get_printoptions(), np.geterr()),
        "pandas": options,
        "matplotlib": {key: v for key, v in dict.items(matplotlib.rcParams) if key != "backend"},
        "sklearn": sklearn.get_config() if sklearn else None,
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
        "folder": str(Path.cwd()),
    }


def _apply(settings: dict[str, Any], old_root: str, root: str) -> None:
    import matplotlib
    import numpy as np
    import pandas as pd

    random.setstate(settings["random"])
    state, printing, errors = settings["numpy"]
    np.random.set_state(state)
    np.set_printoptions(**printing)
    np.seterr(**errors)
    with warnings.catch_warnings(action="ignore"):
        for name, value in settings["pandas"].items():
            if pd.get_option(name) != value:
                pd.set_option(name, value)
        matplotlib.rcParams.update(settings["matplotlib"])
    if settings["sklearn"]:
        importlib.import_module("sklearn").set_config(**settings["sklearn"])
    warnings.resetwarnings()
    warnings.filters.extend(settings["warnings"])  # type: ignore[attr-defined]
    os.environ.update({k: v.replace(old_root, root) for k, v in settings["environment"].items()})
    os.chdir(settings["folder"].replace(old_root, root))
