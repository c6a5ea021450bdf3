"""One Jupyter kernel in a folder of its own, and the limits on each cell that it runs."""

import asyncio
import contextlib
import json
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
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import psutil  # type: ignore[import-untyped]
import zmq
import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import write_connection_file

from covey._errors import Failure
from covey.notebook._job import Job
from covey.notebook._sandbox import PYTHON, confined, environment

T = TypeVar("T")

MAX_OUTPUT_BYTES = 4_000_000
MAX_DISK_BYTES = 1_000_000_000
MAX_PROCESSES = 32
_MAX_MESSAGE_BYTES = 64_000_000
_MAX_EXPORTED = 200
_START_SECONDS = 60
_POLL_SECONDS = 0.2
_CHECKPOINT = "checkpoint"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OUTPUT_FIELDS = {
    "stream": ("name", "text"),
    "display_data": ("data", "metadata"),
    "execute_result": ("data", "metadata", "execution_count"),
}

# Matplotlib's list of fonts, which is slow to make, by whether the kernel is in the sandbox.
_font_lists: dict[bool, dict[str, bytes]] = {}


class Execution(msgspec.Struct):
    """A cell's outputs, in the notebook format. After an `error`, discard the kernel."""

    outputs: list[dict[str, Any]] = []
    error: str | None = None


class KernelError(Exception):
    """A request of covey's own failed. If it is `fatal`, discard the kernel."""

    def __init__(self, message: str, *, fatal: bool) -> None:
        super().__init__(message)
        self.fatal = fatal


class _LimitExceeded(Exception):
    """The kernel died, or passed a limit on time, memory, processes, files or output."""


class Kernel:
    """A kernel in a new temporary folder, where the notebook's relative paths find the data."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folder = tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True)
        self.root = Path(self._folder.name).resolve()
        self._home = self.root / "home"
        climbs = max((Path(each.relative).parts.count("..") for each in job.sources), default=0)
        self.work = self.root.joinpath(*["covey-work"] * (climbs + 1))
        self._process: subprocess.Popen[bytes] | None = None
        self._client: AsyncKernelClient | None = None
        self._began = self._checked = self._seconds = 0.0
        # Each place at which a cell finds data, and what was there before any cell ran.
        self._inputs: dict[Path, object] = {}
        self._not_counted: set[Path] = set()

    async def start(self) -> None:
        """Start the process, and wait until it answers.

        Raises:
            Failure: It does not, with the code "KERNEL".
        """
        job, home = self._job, self._home
        home.mkdir()
        self.work.mkdir(parents=True)
        self._place_data()
        shutil.copytree(Path(__file__).with_name("_inside"), home / "covey_inside")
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
        code = (
            f"import sys; sys.path.append({str(home)!r}); from covey_inside.launch import launch; "
            f"launch{file, job.memory_mb * 2**20, MAX_DISK_BYTES, job.sandbox}"
        )
        command, variables = [PYTHON, "-c", code], environment(home)
        if job.sandbox:
            named = (each.relative for each in job.sources if Path(each.relative).is_absolute())
            command = confined(command, self.root, [*(each.path for each in job.sources), *named])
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
                await self._wait_until_subscribed(client)
                if job.sandbox not in _font_lists:
                    await self._list_fonts(client, fonts)
            except _LimitExceeded as error:
                log.seek(0)
                said = log.read(100_000).decode(errors="replace").strip()[-400:]
                raise Failure(f"the kernel did not start. {error} {said}", "KERNEL") from None

    def _place_data(self) -> None:
        for source in self._job.sources:
            if Path(source.relative).is_absolute():  # as a person's own cell may name it
                continue
            place = Path(os.path.normpath(self.work / source.relative))
            place.parent.mkdir(parents=True, exist_ok=True)
            if self._job.sandbox:
                place.symlink_to(source.path)
            else:  # nothing would stop a cell from writing through a link
                shutil.copyfile(source.path, place)
            self._inputs[place] = _identity(place)

    async def _wait_until_subscribed(self, client: AsyncKernelClient) -> None:
        """Wait for a first message. Output sent before we subscribe is lost."""
        self._begin(_START_SECONDS)
        while True:
            self._check()
            client.kernel_info()
            with contextlib.suppress(queue.Empty):
                await client.get_iopub_msg(timeout=_POLL_SECONDS)
                return

    async def _list_fonts(self, client: AsyncKernelClient, folder: Path) -> None:
        """Cache Matplotlib's font list for later kernels.

        This runs before any cell does, so that model-written code cannot tamper with the list.
        """
        request = client.execute("__import__('matplotlib.font_manager')", silent=True)
        self._begin(_START_SECONDS)
        await self._receive(client.get_shell_msg, request)
        _font_lists[self._job.sandbox] = {f.name: f.read_bytes() for f in folder.glob("*.json")}

    def _begin(self, seconds: float) -> None:
        self._began = self._checked = time.monotonic()
        self._seconds = seconds

    async def execute(self, code: str) -> Execution:
        """Run a cell under the limits.

        Args:
            code: The cell.

        Returns:
            What it showed, and its error if it raised, passed a limit or changed a data file.
        """
        done, _ = await self._request(code)
        for place, identity in self._inputs.items():
            if done.error is None and _identity(place) != identity:
                done.error = f"The cell changed {place.name}, which is an input. Use another name."
        return done

    async def ask(self, function: str, returns: type[T], /, **arguments: Any) -> T:
        """Call a function of `_inside.requests` in the kernel.

        Args:
            function: Its name there.
            returns: The type of its result. Cells can reach that code, so the result is checked.
            **arguments: Its arguments, as plain data.

        Returns:
            Its result.

        Raises:
            KernelError: It raised, or passed a limit.
        """
        request = json.dumps([function, arguments])
        call = f"__import__('covey_inside.requests').requests.answer({request!r})"
        done, reply = await self._request("", silent=True, user_expressions={"answer": call})
        if done.error is not None:
            raise KernelError(done.error, fatal=True)
        try:
            answer = reply["user_expressions"]["answer"]
            if answer["status"] != "ok":
                raise KernelError(f"{answer['ename']}: {answer['evalue']}", fatal=False)
            return msgspec.convert(answer["data"]["application/json"]["value"], returns)
        except (KeyError, TypeError, ValueError) as error:
            raise KernelError(f"{error!r:.200}", fatal=True) from None

    async def save(self) -> tuple[BinaryIO, set[str]]:
        """Make a checkpoint.

        Returns:
            An open file that has no name and outlives this kernel, and the variables left out.

        Raises:
            KernelError: It could not be made.
        """
        inputs = list(map(str, self._inputs))
        with self._checkpoint_file() as path:
            left_out = await self.ask(
                "save", set[str], path=str(path), folder=str(self.work), inputs=inputs
            )
            try:  # a cell's thread could have put a link there
                opened = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                return os.fdopen(opened, "rb"), left_out
            except OSError as error:
                raise KernelError(str(error), fatal=True) from None

    async def restore(self, checkpoint: BinaryIO, old_root: str) -> None:
        """Take on the state of a checkpoint, before any cell has run.

        Args:
            checkpoint: A file that `save` gave.
            old_root: The `root` of the kernel that gave it.

        Raises:
            KernelError: It could not be loaded.
        """
        with self._checkpoint_file() as path:
            try:
                checkpoint.seek(0)
                with path.open("xb") as copy:
                    shutil.copyfileobj(checkpoint, copy)
            except OSError as error:
                raise KernelError(str(error), fatal=True) from None
            places = {"folder": str(self.work), "old_root": old_root, "root": str(self.root)}
            await self.ask("restore", type(None), path=str(path), **places)

    @contextlib.contextmanager
    def _checkpoint_file(self) -> Iterator[Path]:
        """A path for a checkpoint, which does not count against the cells' disk limit."""
        self._not_counted.add(path := self.root / _CHECKPOINT)
        try:
            yield path
        finally:
            self._not_counted.clear()
            with contextlib.suppress(OSError):
                path.unlink()

    async def _request(self, code: str, **options: Any) -> tuple[Execution, dict[str, Any]]:
        assert self._client is not None
        request = self._client.execute(code, allow_stdin=False, **options)
        done, size, reply = Execution(), 0, {}
        # covey's own requests may import libraries or move large tables, whatever a cell may take.
        self._begin(max(self._job.cell_timeout, _START_SECONDS * (not code)))
        try:
            while True:
                message = await self._receive(self._client.get_iopub_msg, request)
                content = message["content"]
                if content.get("execution_state") == "idle":
                    break
                if (size := size + len(msgspec.json.encode(content))) > MAX_OUTPUT_BYTES:
                    raise _LimitExceeded(
                        f"Its output passed the limit of {MAX_OUTPUT_BYTES:,} bytes."
                    )
                _collect(done.outputs, message["msg_type"], content)
            reply = (await self._receive(self._client.get_shell_msg, request))["content"]
            self._check()
            if reply["status"] != "ok":
                lines = _COLOUR.sub("", "\n".join(reply.get("traceback", ())))
                done.error = f"{reply.get('ename')}: {reply.get('evalue')}\n{lines}"
        except _LimitExceeded as error:
            done.error = f"The cell was stopped. {error}"
        except (KeyError, TypeError, ValueError) as error:  # the cell can reach its kernel's code
            done.error = f"The cell left the kernel unable to answer properly ({error!r:.200})."
        return done, reply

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
            raise _LimitExceeded(f"The kernel died with status {status}.")
        if time.monotonic() > self._began + self._seconds:
            raise _LimitExceeded(f"It ran past the limit of {self._seconds:g} s.")
        with contextlib.suppress(psutil.Error):  # it died this moment, which the next check sees
            children = (first := psutil.Process(self._process.pid)).children(recursive=True)
            if len(children) > MAX_PROCESSES:
                raise _LimitExceeded(f"It passed the limit of {MAX_PROCESSES} processes.")
            # Where address space cannot be limited, as on macOS, this is the only limit.
            if max(p.memory_info().rss for p in (first, *children)) > self._job.memory_mb * 2**20:
                raise _LimitExceeded(
                    f"It passed the limit of {self._job.memory_mb:,} MB of memory."
                )
        if sum(size for _, size, _ in self._files(self.root)) > MAX_DISK_BYTES:
            raise _LimitExceeded(f"Its files passed the limit of {MAX_DISK_BYTES:,} bytes.")

    def artifacts(self) -> dict[str, int]:
        """List the files that cells have written in their folder.

        Returns:
            The size of each, by its path from the folder.
        """
        return dict(sorted((str(path), size) for path, size, _ in self._files(self.work)))

    def export(self, folder: Path, due: Collection[str]) -> int:
        """Copy those files out.

        Args:
            folder: Where to.
            due: Files that are copied however many others there are.

        Returns:
            How many were copied.
        """
        count = 0
        for path, _, inside in self._files(self.work):
            if count >= _MAX_EXPORTED and str(path) not in due:
                continue
            opened = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=inside)
            with os.fdopen(opened, "rb") as source:
                _copy_if_changed(source, folder / path)
            count += 1
        return count

    def _files(self, under: Path) -> Iterator[tuple[Path, int, int]]:
        """Each regular file, with its size and a descriptor of its folder.

        This runs outside the sandbox, where a symbolic link could lead to any of the user's files,
        and a cell's thread could create one at any moment. So it walks by descriptors from `root`,
        which cells cannot replace.
        """
        for folder, _, names, inside in os.fwalk(self.root):
            for name in names if Path(folder).is_relative_to(under) else ():
                try:
                    found = os.stat(name, dir_fd=inside, follow_symlinks=False)
                except OSError:  # a running cell has removed it
                    continue
                path = Path(folder, name)
                if stat.S_ISREG(found.st_mode) and not (
                    path in self._inputs or path in self._not_counted
                ):
                    yield path.relative_to(under), found.st_size, inside

    def close(self) -> None:
        """End the process and all that it started, and remove the folder."""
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


def _copy_if_changed(source: BinaryIO, target: Path) -> None:
    new = os.fstat(source.fileno())
    old = target.stat() if target.exists() else None
    if old is None or (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        os.utime(target, ns=(new.st_atime_ns, new.st_mtime_ns))


def _identity(path: Path) -> object:
    try:
        found = path.lstat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _collect(outputs: list[dict[str, Any]], kind: str, content: dict[str, Any]) -> None:
    if kind == "clear_output":
        outputs.clear()
    elif kind == "stream" and outputs and outputs[-1].get("name") == content["name"]:
        outputs[-1]["text"] += content["text"]
    elif kind in _OUTPUT_FIELDS:
        outputs.append({"output_type": kind} | {key: content[key] for key in _OUTPUT_FIELDS[kind]})
