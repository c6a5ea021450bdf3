"""What tests of any part share."""

import asyncio
import contextlib
import functools
import gc
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import covey
from covey._cli.app import make_app
from covey.notebook._sandbox import require_sandbox
from covey.testing import ScriptedModel, VirtualClock, call

COVEY = [sys.executable, "-m", "covey"]


@functools.cache
def _why_no_sandbox():
    with tempfile.TemporaryDirectory() as scratch:
        try:
            require_sandbox(Path(scratch))
        except covey.UsageError as error:
            return str(error).partition(" To run")[0]
    return None


def skip_without_sandbox():
    # .ci/run installs bubblewrap, so there a sandbox that does not work is a failure.
    if not os.environ.get("COVEY_REQUIRE_SANDBOX") and (why := _why_no_sandbox()):
        pytest.skip(why)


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


def covey_in_process(*arguments, cwd="."):
    """Like `covey_command`, without the cost of a process. For commands that start no run."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    code = 0
    root, ours = logging.getLogger(), logging.getLogger("covey")
    handlers, level, thresholds = root.handlers[:], ours.level, gc.get_threshold()
    try:
        with (
            contextlib.chdir(cwd),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            make_app()(list(map(str, arguments)), prog_name="covey")
    except SystemExit as stop:
        code = stop.code
    except covey.CoveyError as error:
        code = 1 if isinstance(error, covey.Failure) else 2
        err.write(f"error: {error}\n")
    finally:
        root.handlers[:] = handlers
        ours.setLevel(level)
        gc.set_threshold(*thresholds)
        gc.unfreeze()
    printed = out.buffer.getvalue().decode()
    return subprocess.CompletedProcess(arguments, code, printed, err.getvalue())


def run(coroutine):
    """Run on virtual time."""
    return VirtualClock().run(coroutine)


def says(name, text=None, *, after=0, **options):
    """A function agent that answers `text`, or else its name and the message."""

    async def respond(ctx, message):
        if after:
            await ctx.sleep(after)
        return f"{name}({message})" if text is None else text

    return covey.agent(respond, name=name, **options)


def fails(name, **options):
    async def respond(ctx, message):
        raise RuntimeError(f"{name} broke")

    return covey.agent(respond, name=name, **options)


def hangs(name, **options):
    async def respond(ctx, message):
        await asyncio.Event().wait()

    return covey.agent(respond, name=name, **options)


def scripted(name, *replies, heard=None, delay=0, **options):
    """An agent on a scripted model that repeats its last reply. `heard` collects its requests."""

    def reply(request):
        if heard is not None:
            heard.append(request)
        return replies[min(request.index, len(replies) - 1)]

    return covey.Agent(name, model=ScriptedModel(reply, delay=delay, name=name), **options)


def alone(agent, **options):
    """A group with this one member."""
    return covey.Group("g", covey.Pipeline([agent.name]), [agent], **options)


def delegate(task, member=None):
    """A scripted leader's call of the supervisor pattern's tool."""
    return call("delegate", task=task, **({"member": member} if member else {}))


class Own:
    """A user's pattern, from a function."""

    def __init__(self, function):
        self.function = function

    async def run(self, ctx, message):
        return await self.function(ctx, message)


def wait_until(condition, seconds=120):
    """Poll until `condition()` is true, and return it. The ceiling is only there to end a hang."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)
    return value
