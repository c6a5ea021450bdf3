"""The notebook's cells as a run works on them. All of a run's I/O starts here."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from covey._errors import UsageError
from covey._runtime import Context, tool
from covey.notebook._cells import (
    Cell,
    CellResult,
    Output,
    as_json,
    digest_of_text,
    headline,
    storable,
    text_of,
)
from covey.notebook._deliverables import prediction_files
from covey.notebook._document import Draft, as_markdown, files_folder, has_one_of, write_notebook
from covey.notebook._job import Job
from covey.notebook._kernel import Kernel, KernelError
from covey.notebook._kernel_cache import KernelCache, no_longer_runs
from covey.notebook._numbers import unsupported_numbers

MAX_COLUMN_CHARACTERS = 40_000
_START_ALLOWANCE = 120

# From a run's id to what it has spent so far, in words.
Spending = Callable[[str], Awaitable[str]]


class Saved(msgspec.Struct, frozen=True):
    """How the final run went. Journals hold these field names.

    Attributes:
        error: Why no notebook was written, if none was.
        changed: The numbers of the code cells whose output differed from their first.
        files: How many files were copied out.
        unsupported: The numbers in the answer that no cell showed.
    """

    error: str | None = None
    changed: list[int] = []
    files: int = 0
    unsupported: list[str] = []

    @property
    def warnings(self) -> list[str]:
        """What a reader of the answer must know."""
        found = []
        if self.unsupported:
            found.append(
                f"no cell shows these numbers of the answer: {'; '.join(self.unsupported)}."
            )
        if self.changed:
            found.append(
                f"code cells {', '.join(map(str, self.changed))} gave other output the second "
                "time, so numbers in the prose may not match."
            )
        return found


class Session:
    """The accepted cells, and the means to run more.

    Cells run inside tools, so on resume their results come from the journal. The tools' names and
    arguments are how the journal finds them.

    Attributes:
        cells: Those accepted so far.
        opening: True until the opening cells have run: imports, loading, and an earlier notebook's.
        place: The stage and the step, for notes on progress.
        warnings: For the reader, gathered along the way.
    """

    def __init__(self, job: Job, goal: str, run_id: str, spending: Spending) -> None:
        self.job = job
        self.cells: list[Cell] = []
        self.opening = True
        self.place = ""
        self.warnings: list[str] = []
        self._goal, self._spending = goal, spending
        self._kernels = KernelCache(job)
        self._draft = Draft(Path(job.out), run_id)
        self._draft_outputs = self._draft.outputs()
        self._metadata = job.earlier.metadata if job.earlier else {}
        # The outputs of the cells that the latest tool ran; none if it was replayed.
        self._outputs: list[list[Output]] = []

    @property
    def code_cells(self) -> list[Cell]:
        """The accepted cells that have run."""
        return [cell for cell in self.cells if cell.result]

    def unsupported_in(self, prose: str) -> list[str]:
        """Check the numbers in some prose.

        Args:
            prose: A comment or an answer.

        Returns:
            Those that neither the goal nor any cell's output has.
        """
        return unsupported_numbers(prose, [self._goal, *(cell.quotable() for cell in self.cells)])

    async def run(
        self,
        ctx: Context,
        code: str,
        outputs: Sequence[str] = (),
        original: dict[str, Any] | None = None,
    ) -> CellResult:
        """Run a cell after those accepted so far, and accept it if it succeeds.

        Args:
            ctx: The pattern's context.
            code: The cell.
            outputs: The variables and files that must be described, if they exist.
            original: The cell as it is in the notebook being continued.

        Returns:
            What it did.

        Raises:
            Failure: No kernel with the accepted cells' state can be had.
        """
        self._outputs = []
        run_cell = tool(self._run_cell, name="run_cell", timeout=self._longest())
        result = await ctx.call(run_cell, code=code, outputs=list(outputs))
        if result.error is None:
            self.cells.append(Cell(code, result, self._outputs_of(0, code, result), original))
            self._keep_draft_current()
        return result

    async def replace(
        self, ctx: Context, number: int, code: str, outputs: Sequence[str]
    ) -> str | None:
        """Replace a code cell, and run it and all after it. If one fails, nothing changes.

        Args:
            ctx: The pattern's context.
            number: The code cell, counted from 1.
            code: Its new code.
            outputs: The variables and files that must be described, if they exist.

        Returns:
            Which cell failed and how, or None.

        Raises:
            Failure: No kernel with the earlier cells' state can be had.
        """
        self._outputs = []
        run_from = tool(self._run_from, name="run_from", timeout=self._longest())
        results = await ctx.call(run_from, number=number, code=code, outputs=list(outputs))
        if results[-1].error is not None:
            return f"Code cell {number + len(results) - 1} failed: {results[-1].error}"
        cells = self.code_cells[number - 1 :]
        cells[0].source = code
        for index, (cell, result) in enumerate(zip(cells, results, strict=True)):
            cell.result, cell.outputs = result, self._outputs_of(index, cell.source, result)
        self._keep_draft_current()
        return None

    async def save(self, ctx: Context) -> Saved:
        """Run every cell in a fresh kernel and, if the deliverables are there, write that run.

        Args:
            ctx: The pattern's context.

        Returns:
            How it went.

        Raises:
            Failure: The kernel cannot start, the data has changed, or nothing can be written.
        """
        check = tool(self._check_and_save, name="check_and_save", timeout=self._longest())
        return await ctx.call(check, out=self.job.out)

    def keep_unfinished(self, why: str) -> None:
        """Write the accepted cells, and the files that they made, as unfinished.

        Nothing is written before the roles have begun.

        Args:
            why: Why the notebook is unfinished.
        """
        if self.opening:
            return
        # If nothing can be written, the run's own error or the final write says so.
        with contextlib.suppress(UsageError, OSError):
            path = self._draft.write(as_json(self.cells), self._metadata, why)
            if kernel := self._kernels.kernel:
                kernel.export(files_folder(path), self.job.deliverables.files)

    def close(self) -> None:
        """End the kernel."""
        self._kernels.close()

    def _keep_draft_current(self) -> None:
        """Save the unfinished notebook now, unless the cell was only replayed.

        Later may be too late: the process may be killed, and a failed cell discards the kernel's
        files.
        """
        if self._outputs:
            self.keep_unfinished("the run is still going, or was killed.")

    def _outputs_of(self, index: int, code: str, result: CellResult) -> list[Output]:
        if self._outputs:
            return self._outputs[index]
        recorded = [{"output_type": "stream", "name": "stdout", "text": result.text}]
        return self._draft_outputs.get(code, recorded if result.text else [])

    def _longest(self) -> float:
        """A tool timeout that covers rebuilding the kernel twice and then running a cell."""
        return 3 * (_START_ALLOWANCE + (len(self.code_cells) + 4) * self.job.cell_timeout)

    async def _show_place(self, ctx: Context, place: str) -> None:
        if place:
            ctx.progress(f"{place}. So far: {await self._spending(ctx.run_id)}.")

    async def _run_cell(self, ctx: Context, code: str, outputs: list[str]) -> CellResult:
        await self._show_place(ctx, self.place)
        return await self._execute(ctx, self.code_cells, code, outputs)

    async def _run_from(
        self, ctx: Context, number: int, code: str, outputs: list[str]
    ) -> list[CellResult]:
        await self._show_place(ctx, self.place)
        cells, results = self.code_cells[: number - 1], []
        for source in [code, *(cell.source for cell in self.code_cells[number:])]:
            results.append(result := await self._execute(ctx, cells, source, outputs))
            if result.error is not None:
                break
            cells.append(Cell(source, result))
        return results

    async def _execute(
        self, ctx: Context, before: list[Cell], code: str, outputs: list[str]
    ) -> CellResult:
        earlier = [cell.source for cell in before]
        done = await self._kernels.execute(earlier, code, ctx.progress, save=not self.opening)
        self._outputs.append(done.outputs)
        error = done.error
        if kernel := self._kernels.kernel:
            try:
                result = CellResult.of(done.outputs, **await self._state_of(kernel, outputs))
            except KernelError as problem:
                error = f"The cell left the kernel unable to answer properly. {problem}"
            else:
                if not (error := self._overwritten_test(before, result)):
                    return result
        self._kernels.discard()
        return CellResult(storable(error or ""), storable(text_of(done.outputs)))

    async def _state_of(self, kernel: Kernel, outputs: list[str]) -> dict[str, Any]:
        due, tables = self.job.deliverables, self.job.tables
        found = await kernel.ask("describe", _Described, wanted=outputs, tables=list(tables))
        written = kernel.artifacts()
        wanted = {*outputs, *due.files, *prediction_files(due, written)}
        files = sorted(written.items(), key=lambda file: file[0] not in wanted)
        state: dict[str, Any] = {
            "variables": {storable(n, 80): storable(v) for n, v in [*found.variables.items()][:60]},
            "functions": [storable(each, 500) for each in found.functions[:60]],
            "columns": {
                storable(name, 80): storable(columns, MAX_COLUMN_CHARACTERS)
                for name, columns in [*found.columns.items()][:60]
            },
            "rows": {name: rows for name, rows in found.rows.items() if name in tables},
            "files": {storable(name, 300): size for name, size in files[: max(30, len(wanted))]},
            "faults": await self._faults(kernel),
        }
        if due.test is not None:
            at = {"name": due.test, "folder": str(kernel.work), "test_call": tables[due.test]}
            state["has_test_rows"] = await kernel.ask("has_test_rows", bool, **at)
        if self.opening and outputs:
            advice = await kernel.ask("inspect_table", tuple[list[str], list[str]], name=outputs[0])
            state["tidying"], state["doubts"] = advice
        return state

    async def _faults(self, kernel: Kernel) -> dict[str, str]:
        due, tables, faults = self.job.deliverables, self.job.tables, {}
        calls = {
            "test_call": tables.get(due.test or ""),
            "sample_call": tables.get(due.sample or ""),
        }
        for name in prediction_files(due, kernel.artifacts()):
            at = {"name": name, "folder": str(kernel.work), **calls}
            if fault := await kernel.ask("fault_of", str, **at):
                faults[name] = storable(fault)
        return faults

    def _overwritten_test(self, before: list[Cell], result: CellResult) -> str | None:
        had = before and before[-1].result and before[-1].result.has_test_rows
        due = self.job.deliverables
        predicted = prediction_files(due, result.files)
        scored = predicted and not result.faults and set(due.predictions) <= set(predicted)
        if self.opening or not had or result.has_test_rows or scored:
            return None
        return (
            f"The cell overwrote `{due.test}`, which is the input table to predict for and must "
            "keep all its rows until then. Give other rows another name, such as `holdout`."
        )

    async def _check_and_save(self, ctx: Context, out: str) -> Saved:
        await self._show_place(ctx, "Running the whole notebook in a fresh kernel")
        kernel, due = await self._kernels.fresh(), self.job.deliverables
        cells = [dataclasses.replace(cell) for cell in self.cells]
        changed, shown = [], [self._goal]
        for number, cell in enumerate((cell for cell in cells if cell.result), 1):
            done = await kernel.execute(cell.source)
            if done.error is not None:
                return Saved(no_longer_runs(number, done.error))
            text, cell.outputs = text_of(done.outputs), done.outputs
            if cell.result and digest_of_text(text) != cell.result.digest:
                changed.append(number)
            shown.append(cell.quotable(text))
        written = kernel.artifacts()
        problems = [f"{name} is not written." for name in due.files if not written.get(name)]
        try:
            problems += (await self._faults(kernel)).values()
        except KernelError as error:
            problems.append(headline(str(error)))
        if problems:
            return Saved(f"in a fresh kernel, {' '.join(problems)}")
        saved = Saved(None, changed, 0, unsupported_numbers(cells[-1].source, shown))
        notes = [*self.warnings, *saved.warnings]
        cells += [Cell(f"**Warning:** {as_markdown(note)}") for note in notes]
        notebook, path, earlier = as_json(cells), Path(out), self.job.earlier
        # The file has the new cells already if a process was killed just after writing them.
        if earlier and earlier.path == out and not has_one_of(path, earlier.cells, notebook):
            return Saved(f"{out} was edited during the run, so it is left as it is")
        files = kernel.export(files_folder(path), due.files)
        write_notebook(path, notebook, self._metadata)
        self._draft.remove()
        return msgspec.structs.replace(saved, files=files)


class _Described(msgspec.Struct):
    variables: dict[str, str]
    functions: list[str]
    columns: dict[str, str]
    rows: dict[str, int]
