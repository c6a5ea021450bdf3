"""What tests of any part share."""

import os
import subprocess
import sys

from covey.testing import VirtualClock

COVEY = [sys.executable, "-m", "covey"]


def covey_command(*arguments, cwd=None, env=None, input="", timeout=120):
    """Run the real command in a real process."""
    return subprocess.run(
        [*COVEY, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run(coroutine):
    """Run on virtual time."""
    return VirtualClock().run(coroutine)
