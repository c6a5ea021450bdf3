"""Getting a kernel into the state that some cells leave, by running as few as possible."""

import dataclasses
import re
import time
from collections.abc import Callable, Sequence
from typing import BinaryIO

from covey._errors import Failure
from covey.notebook._cells import headline
from covey.notebook._data import has_changed
from covey.notebook._job import Job
from covey.notebook._kernel import Execution, Kernel, KernelError

# Below this, running the cells again costs about as much as starting a kernel does.
_WORTH_SAVING_SECONDS = 2
_MAX_CHECKPOINTS = 4
_NAME_ERROR = re.compile(r"NameError: name '(\w+)'")


@dataclasses.dataclass
class _Checkpoint:
    code: list[str]
    file: BinaryIO
    root: str
    left_out: set[str]


class KernelCache:
    """Owns the one live kernel, and checkpoints of earlier states.

    `_holds` is the code whose state the kernel has, or None if that is not known, as after a
    failed cell. A kernel in any other state than the one asked for is never used again: a new one
    starts from the latest checkpoint that fits, and runs the cells after it.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._kernel: Kernel | None = None
        self._holds: list[str] | None = None
        self._checkpoints: list[_Checkpoint] = []
        # Variables that the cells made and this kernel lacks, as its checkpoint left them out.
        self._left_out: set[str] = set()
        self._unsaved_seconds = self._saving_seconds = 0.0

    @property
    def kernel(self) -> Kernel | None:
        """The live kernel, if its state is that of cells that succeeded."""
        return None if self._holds is None else self._kernel

    async def execute(
        self, before: list[str], code: str, say: Callable[[str], None], *, save: bool
    ) -> Execution:
        """Run a cell in the state that other cells leave.

        Args:
            before: Those cells' code.
            code: The cell.
            say: Takes a note on progress.
            save: Whether to make a checkpoint first, if the state was slow to make.

        Returns:
            What it did. If it succeeded, `kernel` has the new state.

        Raises:
            Failure: A kernel cannot start, the data has changed, or `before` no longer runs.
        """
        if self._holds != before:
            await self._rebuild(before, say, self._checkpoints)
        if save and self._unsaved_seconds >= max(_WORTH_SAVING_SECONDS, 2 * self._saving_seconds):
            await self._save(before, say)
        done = await self._run(code)
        if (lacked := _NAME_ERROR.match(done.error or "")) and lacked[1] in self._left_out:
            usable = [each for each in self._checkpoints if lacked[1] not in each.left_out]
            await self._rebuild(before, say, usable)
            done = await self._run(code)
        return done

    async def fresh(self) -> Kernel:
        """Replace the kernel by one that has run nothing.

        Returns:
            The new kernel.

        Raises:
            Failure: It cannot start ("KERNEL"), or the data has changed ("BAD_DATA").
        """
        self.discard()
        for source in filter(has_changed, self._job.sources):
            reason = f"{source.path} has changed since the run began. Start a new run."
            raise Failure(reason, "BAD_DATA")
        self._kernel = Kernel(self._job)
        await self._kernel.start()
        self._left_out, self._unsaved_seconds = set(), 0
        return self._kernel

    def discard(self) -> None:
        """End the kernel, whose state is not wanted."""
        if self._kernel is not None:
            self._kernel.close()
        self._kernel = self._holds = None

    def close(self) -> None:
        """End the kernel, and drop the checkpoints."""
        self.discard()
        while self._checkpoints:
            self._checkpoints.pop().file.close()

    async def _run(self, code: str) -> Execution:
        assert self._kernel is not None and self._holds is not None
        before, self._holds, began = self._holds, None, time.monotonic()
        done = await self._kernel.execute(code)
        self._unsaved_seconds += time.monotonic() - began
        if done.error is None:
            self._holds = [*before, code]
        else:
            self.discard()
        return done

    async def _rebuild(
        self, code: list[str], say: Callable[[str], None], checkpoints: Sequence[_Checkpoint]
    ) -> None:
        fitting = (each for each in checkpoints if each.code == code[: len(each.code)])
        if best := max(fitting, key=lambda each: len(each.code), default=None):
            say(f"Restoring the kernel from its checkpoint after cell {len(best.code)}.")
            kernel = await self.fresh()
            try:
                await kernel.restore(best.file, best.root)
            except KernelError as error:
                problem: str | None = headline(str(error))
                self._checkpoints.remove(best)
                best.file.close()
            else:
                self._holds, self._left_out = best.code, best.left_out
                if (problem := await self._run_rest(code)) is None:
                    return
            say(f"The checkpoint could not be used: {problem}")
        if code:
            say(f"Rebuilding the kernel from {len(code)} cells.")
        await self.fresh()
        self._holds = []
        if problem := await self._run_rest(code):
            raise Failure(problem, "NOT_REPRODUCIBLE")

    async def _run_rest(self, code: list[str]) -> str | None:
        assert self._holds is not None
        for index in range(len(self._holds), len(code)):
            if error := (await self._run(code[index])).error:
                return no_longer_runs(index + 1, error)
        return None

    async def _save(self, code: list[str], say: Callable[[str], None]) -> None:
        assert self._kernel is not None
        began, self._holds = time.monotonic(), None
        try:
            file, left_out = await self._kernel.save()
        except KernelError as error:
            say(f"No checkpoint could be made: {headline(str(error))}")
            if error.fatal:
                self._saving_seconds = float("inf")  # another try would lose the kernel again
                await self._rebuild(code, say, self._checkpoints)
                return
        else:
            root = str(self._kernel.root)
            self._checkpoints.append(_Checkpoint(code, file, root, self._left_out | left_out))
            if len(self._checkpoints) > _MAX_CHECKPOINTS:
                self._checkpoints.pop(0).file.close()
        self._holds = code
        self._unsaved_seconds, self._saving_seconds = 0, time.monotonic() - began


def no_longer_runs(number: int, error: str) -> str:
    """Say that a cell which was accepted now fails.

    Args:
        number: The code cell, counted from 1.
        error: How it fails.

    Returns:
        The reason for ending the run.
    """
    return f"code cell {number} ran once, but fails in a fresh kernel: {headline(error)}"
