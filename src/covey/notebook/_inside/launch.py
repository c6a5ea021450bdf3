"""Starting the kernel under its limits."""

import os
import re
import resource
import sys
from pathlib import Path

_TASKS = 256


def launch(connection_file: str, memory_bytes: int, file_bytes: int, confined: bool) -> None:
    """Limit this process, and serve as a Jupyter kernel until it is killed.

    Args:
        connection_file: Jupyter's description of the channels.
        memory_bytes: The most address space for each process.
        file_bytes: The largest file that may be written.
        confined: Whether this is the sandbox, in which every limit must hold.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limits = {resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_FSIZE: file_bytes}
    if confined and _tasks_are_counted_apart():
        limits[resource.RLIMIT_NPROC] = _TASKS
    for kind, wanted in limits.items():
        allowed = resource.getrlimit(kind)[1]
        limit = wanted if allowed == resource.RLIM_INFINITY else min(wanted, allowed)
        try:
            resource.setrlimit(kind, (limit, limit))
        except (ValueError, OSError):
            # macOS refuses to limit address space. covey also watches the memory from outside.
            if confined or kind != resource.RLIMIT_AS:
                raise
    # No debugger is ever attached, and the kernel starts sooner if it finds none.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    from ipykernel.kernelapp import IPKernelApp

    IPKernelApp.launch_instance(["-f", connection_file, "--HistoryManager.enabled=False"])


def _tasks_are_counted_apart() -> bool:
    """Before Linux 5.14, or with no user namespace, all the user's other programs would count."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    users = Path("/proc/self/uid_map")
    return version >= (5, 14) and users.exists() and users.read_text().split()[2:] == ["1"]
