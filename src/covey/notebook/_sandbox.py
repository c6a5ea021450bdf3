"""What confines model-written code: bubblewrap, and an environment with nothing of the user's."""

import contextlib
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from covey._errors import UsageError

# What Python and its libraries need. The rest of /etc, and every home folder, stays unseen.
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/etc/localtime"),
)
_MAX_THREADS = 4
# A module from each large library that nearly every kernel imports.
_SLOW_IMPORTS = ("ipykernel.kernelapp", "pandas.core.frame", "matplotlib.pyplot", "sklearn.base")
_SETTINGS = Path("/proc/sys")
# What bubblewrap says when it may not make a namespace, or has no rights in the one that it made.
_NO_NAMESPACES = re.compile(r"namespace|[ug]id[ _]map|RTM_NEW|setgroups")
# Normalised: a path such as ../venv/bin/python goes through a folder that the sandbox lacks.
PYTHON = os.path.normpath(sys.executable)


def confined(command: list[str], writable: Path, readable: Iterable[str]) -> list[str]:
    """Wrap a command, so that it has no network and no sight of other processes.

    Args:
        command: The program and its arguments.
        writable: The one folder that it may write in.
        readable: What it may read, besides Python and the system's programs and libraries.

    Returns:
        The command line for bubblewrap.
    """
    # A virtual environment's interpreter is a link, perhaps through a linked folder.
    interpreter = Path(PYTHON)
    linked = (
        interpreter.parent / interpreter.readlink() if interpreter.is_symlink() else interpreter
    )
    python: list[str | Path] = [
        sys.prefix,
        sys.base_prefix,
        *_libraries(),
        linked,
        interpreter.resolve(),
    ]
    line = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
    line += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    mounted: list[Path] = []
    for path in (Path(os.path.normpath(each)) for each in (*_SYSTEM, *python, *readable)):
        if not any(path.is_relative_to(outer) for outer in mounted):
            mounted.append(path)
            line += ["--ro-bind-try", str(path), str(path)]
    line += ["--bind", str(writable), str(writable)]
    for made in ("/proc", "/dev", "/"):
        line += ["--remount-ro", made]
    return [*line, "--", *command]


def _libraries() -> list[str]:
    return [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]


def environment(home: Path) -> dict[str, str]:
    """Build a kernel's environment from nothing, so that no key can be in it.

    Args:
        home: The kernel's home folder.

    Returns:
        The variables.
    """
    threads = str(min(os.cpu_count() or 1, _MAX_THREADS))
    return {
        "PATH": f"{Path(PYTHON).parent}:/usr/bin:/bin",
        "HOME": str(home),
        "TMPDIR": str(home),
        "MPLCONFIGDIR": str(home / "matplotlib"),
        "LANG": "C.UTF-8",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",
        # The memory limit is on address space, of which threads and pools reserve a great deal.
        "OMP_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "MALLOC_ARENA_MAX": "2",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "JOBLIB_MULTIPROCESSING": "0",  # it would need a writable /dev/shm
    }


def require_sandbox(scratch: Path) -> None:
    """Check that the sandbox can be made.

    Args:
        scratch: A folder to try it in.

    Raises:
        UsageError: It cannot. The message has the cause and the fix.
    """
    try:
        trial = subprocess.run(
            confined([PYTHON, "-S", "-c", ""], scratch, ()),
            env=environment(scratch),
            capture_output=True,
            text=True,
            timeout=30,
        )
        if trial.returncode == 0:
            return
        said = f"({trial.stderr.strip():.200})"
        why = f"bubblewrap cannot make one here {said}."
        if _NO_NAMESPACES.search(trial.stderr):
            why = f"bubblewrap is installed but may not make namespaces {said}. {_namespace_fix()}"
    except FileNotFoundError:
        why = "bubblewrap is not installed (on Debian: apt install bubblewrap)."
    except subprocess.TimeoutExpired:
        why = "bubblewrap did not answer."
    raise UsageError(
        f"Model-written code needs a sandbox, and {why} To run it without one, with access to "
        "your files and network, pass --no-sandbox (in Python, sandbox=False)."
    )


def cache_bytecode(scratch: Path, modules: Iterable[str] = _SLOW_IMPORTS) -> None:
    """Import modules once outside the sandbox, if Python has not compiled them yet.

    Some installers, such as uv, leave compiling to the first import. The sandbox cannot write the
    result, so without this every kernel would compile them again, which takes seconds.

    Args:
        scratch: A folder to run in.
        modules: Submodules of installed packages. Those of missing packages are skipped.
    """
    missing = [] if sys.dont_write_bytecode else list(filter(_lacks_bytecode, modules))
    if missing:
        # A failure only costs time: the kernel imports them too, and reports any error.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [PYTHON, "-c", f"import {', '.join(missing)}"],
                cwd=scratch,
                env=environment(scratch),
                capture_output=True,
                timeout=120,
            )


def _lacks_bytecode(module: str) -> bool:
    package, *inner = module.split(".")
    spec = importlib.util.find_spec(package)  # asking for a submodule would import the package
    if spec is None or spec.origin is None:
        return False
    source = Path(spec.origin).parent.joinpath(*inner).with_suffix(".py")
    cached = source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
    return os.access(source.parent, os.W_OK) and not cached.exists()


def _namespace_fix() -> str:
    if _setting("user/max_user_namespaces") == "0":
        return "Allow them: sudo sysctl -w user.max_user_namespaces=15000."
    if _setting("kernel/unprivileged_userns_clone") == "0":
        return "Allow them: sudo sysctl -w kernel.unprivileged_userns_clone=1."
    program = Path(shutil.which("bwrap") or "/usr/bin/bwrap").resolve()
    profile = f"abi <abi/4.0>, profile bwrap {program} flags=(unconfined) {{ userns, }}"
    fix = (
        "Allow them for bubblewrap alone:\n"
        f"  echo '{profile}' | sudo tee /etc/apparmor.d/bwrap\n"
        "  sudo apparmor_parser -r /etc/apparmor.d/bwrap\n"
        "or for every program: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0\n"
    )
    if _setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
        return f"AppArmor forbids them, as it does from Ubuntu 24.04 on. {fix}"
    return (
        "In a container, its seccomp or AppArmor profile must allow them. From Ubuntu 24.04 on, "
        f"the host's AppArmor forbids them. {fix}"
    )


def _setting(name: str) -> str | None:
    try:
        return (_SETTINGS / name).read_text().strip()
    except OSError:
        return None
