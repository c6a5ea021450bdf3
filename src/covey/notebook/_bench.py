"""The notebook's cells and the kernel that holds their state. All of a run's I/O is here.

The kernel is only a cache of the accepted cells. Whenever it holds anything else, after a failed
cell, a dropped step, a crash or a resume, a new one is built from them.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import Failure
from covey._files import write_atomically
from covey._runtime.context import Context
from covey._runtime.tool import tool
from covey.notebook._data import digest_of
from covey.notebook._job import Job
from covey.notebook._kernel import Execution, Kernel

MAX_CELL_CHARACTERS = 8000
_TEXT_KEPT = 2000
_START_ALLOWANCE = 120
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|covey-\w{8}|ipykernel_\d+")


class Effect(msgspec.Struct, frozen=True, omit_defaults=True):
    """What running a cell did, in bounded size. This is what the journal keeps."""

    error: str | None = None
    text: str = ""
    plots: int = 0
    variables: dict[str, str] = {}
    files: dict[str, int] = {}
    digest: str = ""


class Cell(msgspec.Struct, frozen=True):
    """Code has an effect; prose has none."""

    source: str
    effect: Effect | None = None


class Saved(msgspec.Struct, frozen=True):
    """`changed` numbers the code cells whose output differed in the fresh kernel."""

    error: str | None = None
    changed: list[int] = []
    files: int = 0


def clip(text: str, size: int) -> str:
    if len(text) <= size:
        return text
    return f"{text[: size // 2]} [... {len(text) - size:,} characters ...] {text[-(size // 2) :]}"


class Bench:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.cells: list[Cell] = []
        self._kernel: Kernel | None = None
        self._holds: list[str] | None = None

    @property
    def code(self) -> list[str]:
        return [cell.source for cell in self.cells if cell.effect]

    async def run(self, ctx: Context, code: str, outputs: Sequence[str] = ()) -> Effect:
        """Run a cell after those accepted so far, and accept it if it succeeds."""
        run_cell = tool(self.run_cell, timeout=self._longest())
        effect = await ctx.call(run_cell, code=code, outputs=list(outputs))
        if effect.error is None:
            self.cells.append(Cell(code, effect))
        return effect

    async def save(self, ctx: Context, out: Path) -> Saved:
        return await ctx.call(tool(self.check_and_save, timeout=self._longest()), out=str(out))

    def close(self) -> None:
        if self._kernel is not None:
            self._kernel.close()
        self._kernel = self._holds = None

    def _longest(self) -> float:
        return _START_ALLOWANCE + (len(self.code) + 1) * self.job.cell_timeout

    async def _fresh_kernel(self) -> Kernel:
        self.close()
        for source in self.job.sources:
            if digest_of(Path(source.path)) != source.sha256:
                reason = f"{source.path} has changed since the run began. Start a new run."
                raise Failure(reason, "BAD_DATA")
        self._kernel = Kernel(self.job)
        await self._kernel.start()
        return self._kernel

    async def run_cell(self, ctx: Context, code: str, outputs: list[str]) -> Effect:
        kernel, accepted = self._kernel, self.code
        if kernel is None or self._holds != accepted:
            if accepted:
                ctx.progress(f"Rebuilding the kernel from {len(accepted)} cells.")
            kernel = await self._fresh_kernel()
            for number, earlier in enumerate(accepted, 1):
                if error := (await kernel.execute(earlier)).error:
                    raise Failure(_no_longer_runs(number, error), "NOT_REPRODUCIBLE")
        self._holds = None
        done = await kernel.execute(code, outputs)
        text = _text_of(done)
        if done.error is not None:
            self.close()
            return Effect(_storable(done.error), _storable(text))
        self._holds = [*accepted, code]
        files = sorted(kernel.artifacts().items(), key=lambda file: file[0] not in outputs)
        variables = list(done.variables.items())[:60]
        return Effect(
            text=_storable(text),
            plots=sum(map(_is_picture, done.outputs)),
            variables={_storable(name, 80): _storable(about) for name, about in variables},
            files={_storable(name, 200): size for name, size in files[:30]},
            digest=_digest(text),
        )

    async def check_and_save(self, out: str) -> Saved:
        """Run every cell in a fresh kernel. What is saved are the outputs of that run."""
        kernel = await self._fresh_kernel()
        cells: list[dict[str, Any]] = []
        changed, count = [], 0
        for number, cell in enumerate(self.cells):
            made = {"id": f"cell-{number}", "metadata": {}, "source": cell.source}
            if cell.effect is None:
                cells.append(made | {"cell_type": "markdown"})
                continue
            count += 1
            done = await kernel.execute(cell.source)
            if done.error is not None:
                return Saved(_no_longer_runs(count, done.error))
            if _digest(_text_of(done)) != cell.effect.digest:
                changed.append(count)
            ran = {"cell_type": "code", "execution_count": count, "outputs": done.outputs}
            cells.append(made | ran)
        write_atomically(Path(out), _notebook(cells))
        return Saved(None, changed, kernel.export(files_folder(Path(out))))


def files_folder(out: Path) -> Path:
    return out.with_name(f"{out.stem}_files")


def _notebook(cells: list[dict[str, Any]]) -> bytes:
    import nbformat

    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    notebook = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    nbformat.validate(notebook)
    return msgspec.json.format(msgspec.json.encode(notebook), indent=1) + b"\n"


def _no_longer_runs(number: int, error: str) -> str:
    return f"code cell {number} ran once, but fails in a fresh kernel: {headline(error)}"


def headline(error: str) -> str:
    return _storable(error.partition("\n")[0], 300)


def _is_picture(output: dict[str, Any]) -> bool:
    return any(kind.startswith("image/") for kind in output.get("data", ()))


def _text_of(done: Execution) -> str:
    texts = (each.get("text") or each.get("data", {}).get("text/plain") for each in done.outputs)
    return "\n".join(str(text).rstrip() for text in texts if text)


def _storable(text: str, size: int = _TEXT_KEPT) -> str:
    return clip(text, size).encode(errors="replace").decode()


def _digest(text: str) -> str:
    return hashlib.sha256(_ADDRESS.sub("", text).encode(errors="replace")).hexdigest()[:16]
