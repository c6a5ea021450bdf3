"""One Jupyter kernel in a folder of its own, and the limits on each cell that it runs."""

import asyncio
import contextlib
import itertools
import os
import queue
import re
import secrets
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil  # type: ignore[import-untyped]
import zmq
import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import write_connection_file

from covey._errors import Failure
from covey.notebook._job import Job
from covey.notebook._sandbox import PYTHON, confined, environment

MAX_OUTPUT_BYTES = 4_000_000
MAX_DISK_BYTES = 1_000_000_000
MAX_PROCESSES = 32
_MAX_MESSAGE_BYTES = 64_000_000
_MAX_EXPORTED = 200
_START_SECONDS = 60
_POLL_SECONDS = 0.2
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUT_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
}

# Matplotlib's list of fonts, which is slow to make, by whether the kernel is in the sandbox.
_font_lists: dict[bool, dict[str, bytes]] = {}


class Execution(msgspec.Struct):
    """`outputs` are in the notebook format. After an `error`, the kernel is not to be trusted."""

    outputs: list[dict[str, Any]] = []
    variables: dict[str, str] = {}
    error: str | None = None


class _Overrun(Exception):
    pass


class Kernel:
    """Its folder is new, and has links to the data where the notebook's own folder has the data."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True)
        self._root = Path(self._folder.name).resolve()
        self._home = self._root / "home"
        climbs = max(Path(source.relative).parts.count("..") for source in job.sources)
        self.work = self._root.joinpath(*["covey-work"] * (climbs + 1))
        self._process: subprocess.Popen[bytes] | None = None
        self._client: AsyncKernelClient | None = None
        self._began = self._checked = self._seconds = 0.0

    async def start(self) -> None:
        job, home = self._job, self._home
        home.mkdir()
        self.work.mkdir(parents=True)
        for source in job.sources:
            link = Path(os.path.normpath(self.work / source.relative))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source.path)
        shutil.copy(Path(__file__).with_name("_inside.py"), home / "covey_inside.py")
        fonts = home / "matplotlib"
        fonts.mkdir()
        for name, listed in _font_lists.get(job.sandbox, {}).items():
            (fonts / name).write_bytes(listed)
        # With no network there is no loopback either, so the channels are Unix sockets.
        file, connection = write_connection_file(
            str(home / "kernel.json"),
            ip=str(home / "k"),
            transport="ipc",
            key=secrets.token_hex().encode(),
        )
        launch = f"covey_inside.launch{file, job.memory_mb * 2**20, MAX_DISK_BYTES, job.sandbox}"
        code = f"import sys; sys.path.append({str(home)!r}); import covey_inside; {launch}"
        command, variables = [PYTHON, "-c", code], environment(home)
        if job.sandbox:
            command = confined(command, self._root, [source.path for source in job.sources])
        else:
            variables["JPY_PARENT_PID"] = str(os.getpid())  # so that it ends when covey is killed
        with (home / "log").open("w+b") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.work,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            context = zmq.asyncio.Context()
            context.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
            context.setsockopt(zmq.RCVHWM, 8)
            self._client = client = AsyncKernelClient(context=context)
            client.load_connection_info(connection)
            client.start_channels(stdin=False, hb=False, control=False)
            try:
                await self._until_heard(client)
                if job.sandbox not in _font_lists:
                    await self._list_fonts(client, fonts)
            except _Overrun as error:
                log.seek(0)
                said = log.read(100_000).decode(errors="replace").strip()[-400:]
                raise Failure(f"the kernel did not start. {error} {said}", "KERNEL") from None

    async def _until_heard(self, client: AsyncKernelClient) -> None:
        """Output is published, and what is published before we have subscribed is lost."""
        self._begin(_START_SECONDS)
        while True:
            self._check()
            client.kernel_info()
            with contextlib.suppress(queue.Empty):
                await client.get_iopub_msg(timeout=_POLL_SECONDS)
                return

    async def _list_fonts(self, client: AsyncKernelClient, folder: Path) -> None:
        """Before any of the model's code has run, so that none of it reaches the next kernel."""
        request = client.execute("__import__('matplotlib.font_manager')", silent=True)
        self._begin(_START_SECONDS)
        await self._receive(client.get_shell_msg, request)
        _font_lists[self._job.sandbox] = {f.name: f.read_bytes() for f in folder.glob("*.json")}

    def _begin(self, seconds: float) -> None:
        self._began = self._checked = time.monotonic()
        self._seconds = seconds

    async def execute(self, code: str, wanted: Sequence[str] = ()) -> Execution:
        assert self._client is not None
        probe = f"__import__('covey_inside').Variables(globals(), {list(wanted)!r})"
        request = self._client.execute(code, user_expressions={"v": probe}, allow_stdin=False)
        done, size = Execution(), 0
        self._begin(self._job.cell_timeout)
        try:
            while True:
                message = await self._receive(self._client.get_iopub_msg, request)
                content = message["content"]
                if content.get("execution_state") == "idle":
                    break
                if (size := size + len(msgspec.json.encode(content))) > MAX_OUTPUT_BYTES:
                    raise _Overrun(f"Its output passed the limit of {MAX_OUTPUT_BYTES:,} bytes.")
                _collect(done.outputs, message["msg_type"], content)
            reply = (await self._receive(self._client.get_shell_msg, request))["content"]
            self._check()
            if reply["status"] == "ok":
                found = reply["user_expressions"]["v"]["data"]["application/json"]
                done.variables = msgspec.convert(found, dict[str, str])
            else:
                lines = _COLOUR.sub("", "\n".join(reply.get("traceback", ())))
                done.error = f"{reply.get('ename')}: {reply.get('evalue')}\n{lines}"
        except _Overrun as error:
            done.error = f"The cell was stopped. {error}"
        except (KeyError, TypeError, ValueError) as error:  # the cell can reach its kernel's code
            done.error = f"The cell left the kernel unable to answer properly ({error!r:.200})."
        return done

    async def _receive(self, channel: Any, request: str) -> dict[str, Any]:
        while True:
            if time.monotonic() > self._checked + _POLL_SECONDS:
                self._check()
                self._checked = time.monotonic()
            await asyncio.sleep(0)  # a flood of output must not hold the loop
            with contextlib.suppress(queue.Empty):
                message: dict[str, Any] = await channel(timeout=_POLL_SECONDS)
                if message["parent_header"].get("msg_id") == request:
                    return message

    def _check(self) -> None:
        assert self._process is not None
        if (status := self._process.poll()) is not None:
            raise _Overrun(f"The kernel died with status {status}.")
        if time.monotonic() > self._began + self._seconds:
            raise _Overrun(f"It ran past the limit of {self._seconds:g} s.")
        with contextlib.suppress(psutil.Error):  # it died this moment, which the next check sees
            if len(psutil.Process(self._process.pid).children(recursive=True)) > MAX_PROCESSES:
                raise _Overrun(f"It passed the limit of {MAX_PROCESSES} processes.")
        if sum(size for _, size, _ in self._files(self._root)) > MAX_DISK_BYTES:
            raise _Overrun(f"Its files passed the limit of {MAX_DISK_BYTES:,} bytes.")

    def artifacts(self) -> dict[str, int]:
        """The files that cells have written in their folder, with their sizes."""
        return dict(sorted((str(path), size) for path, size, _ in self._files(self.work)))

    def export(self, folder: Path) -> int:
        """Copy those files out, and count them."""
        count = 0
        for path, _, inside in itertools.islice(self._files(self.work), _MAX_EXPORTED):
            opened = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=inside)
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(opened, "rb") as source, (folder / path).open("wb") as target:
                shutil.copyfileobj(source, target)
            count += 1
        return count

    def _files(self, under: Path) -> Iterator[tuple[Path, int, int]]:
        """Each plain file, its size, and a descriptor of its folder.

        Out here a link could lead to anything of the user's, and a cell's thread could put one
        in at any moment. So the walk goes by descriptors, from the one folder that cannot move.
        """
        for folder, _, names, inside in os.fwalk(self._root):
            for name in names if Path(folder).is_relative_to(under) else ():
                try:
                    found = os.stat(name, dir_fd=inside, follow_symlinks=False)
                except OSError:  # a running cell has removed it
                    continue
                if stat.S_ISREG(found.st_mode):
                    yield Path(folder, name).relative_to(under), found.st_size, inside

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
        if self._client is not None:
            self._client.shell_channel.stop()
            self._client.iopub_channel.stop()
            self._client.context.destroy(linger=0)
            self._client = None
        self._folder.cleanup()


def _collect(outputs: list[dict[str, Any]], kind: str, content: dict[str, Any]) -> None:
    if kind == "clear_output":
        outputs.clear()
    elif kind == "stream" and outputs and outputs[-1].get("name") == content["name"]:
        outputs[-1]["text"] += content["text"]
    elif kind in _OUTPUT_FIELDS:
        outputs.append({"output_type": kind} | {key: content[key] for key in _OUTPUT_FIELDS[kind]})
