"""The walls round model-written code: bubblewrap, and an environment with nothing of the user's."""

import os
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
# Started as ../venv/bin/python, it names a way through a folder that the sandbox does not have.
PYTHON = os.path.normpath(sys.executable)


def confined(command: list[str], writable: Path, readable: Iterable[str]) -> list[str]:
    """`command` with no network, no sight of other processes, and one folder to write in."""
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
    """Built from nothing, so that no key can be in it."""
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
        why = f"bubblewrap cannot make one here ({trial.stderr.strip():.200})"
    except FileNotFoundError:
        why = "bubblewrap is not installed (on Debian: apt install bubblewrap)"
    except subprocess.TimeoutExpired:
        why = "bubblewrap did not answer"
    raise UsageError(
        f"Model-written code needs a sandbox, and {why}. To run it with all your own rights "
        "instead, pass --no-sandbox (in Python, sandbox=False)."
    )
