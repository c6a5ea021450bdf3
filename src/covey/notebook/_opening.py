"""The cells that are there before any role acts: the title and the data, or an earlier notebook."""

import re

from covey._errors import Failure
from covey._runtime import Context
from covey.notebook._cells import Cell, CellResult, clip, headline
from covey.notebook._document import as_markdown
from covey.notebook._inside.describe import ENDS_IN_A_TOTAL
from covey.notebook._job import Earlier, Source
from covey.notebook._state import Analysis

_LIBRARIES = "import matplotlib.pyplot as plt\nimport numpy as np\nimport pandas as pd"
_IMPORTS = f"import random\n\n{_LIBRARIES}\n\nrandom.seed(0)\nnp.random.seed(0)"
_MAX_DOUBTS = 10


async def open_notebook(ctx: Context, analysis: Analysis, goal: str) -> None:
    """Add and run the opening cells.

    Args:
        ctx: The pattern's context.
        analysis: One that has no cell yet.
        goal: The user's goal.

    Raises:
        Failure: "BAD_DATA" if a table or an earlier cell fails, or "KERNEL".
    """
    session, imports = analysis.session, _IMPORTS
    if earlier := session.job.earlier:
        await _run_earlier(ctx, analysis, earlier)
        session.cells.append(Cell(f"## Follow-up: {as_markdown(goal)}"))
        code = "\n".join(cell.source for cell in session.code_cells)
        has_all = all(re.search(f"^{line}$", code, re.M) for line in _LIBRARIES.splitlines())
        imports = "" if has_all else _LIBRARIES
    else:
        session.cells.append(Cell(f"# {as_markdown(goal)}"))
    if imports and (error := (await session.run(ctx, imports)).error):
        raise Failure(f"the kernel cannot import its libraries: {headline(error)}", "KERNEL")
    for source in session.job.sources:
        for name in () if source.loaded else source.tables:
            await _load(ctx, analysis, source, name)
    analysis.loaded_rows = analysis.latest.rows
    session.opening = False


async def _run_earlier(ctx: Context, analysis: Analysis, earlier: Earlier) -> None:
    session = analysis.session
    for source in session.job.sources:
        ctx.progress(f"The cells may read {source.path}")
    for place, cell in enumerate(earlier.cells, 1):
        source, tags = cell["source"], cell["metadata"].get("tags", ())
        if cell["cell_type"] != "code" or not source.strip() or "skip-execution" in tags:
            session.cells.append(Cell(source, original=cell))
        elif error := (await session.run(ctx, source, original=cell)).error:
            raise Failure(
                f"{earlier.path}: cell {place} ({source.strip().splitlines()[0]:.60}) fails: "
                f'{headline(error)}. Correct it, or tag it "skip-execution". If it reads a file '
                "that it cannot find, give that file as data.",
                "BAD_DATA",
            )


async def _load(ctx: Context, analysis: Analysis, source: Source, name: str) -> None:
    async def run(code: str) -> CellResult:
        result = await analysis.session.run(ctx, f"{code}\n{name}.head()", [name])
        if result.error:
            reason = f"{source.relative}: cannot be read: {headline(result.error)}"
            raise Failure(reason, "BAD_DATA")
        return result

    result = await run(f"{name} = {source.tables[name]}")
    if result.variables[name].endswith(ENDS_IN_A_TOTAL):
        result = await run(f"{name} = {name}.iloc[:-1]  # the last row is a total, not data")
    if analysis.session.job.version > 1:
        if result.tidying:
            why = "# Remove differences that nobody can see, such as stray spaces."
            result = await run("\n".join([why, *result.tidying]))
        doubts = [f"{source.relative}: {doubt}" for doubt in result.doubts[:_MAX_DOUBTS]]
        if more := result.doubts[_MAX_DOUBTS:]:
            doubts.append(f"{source.relative}: {len(more)} more columns have such doubts.")
        for doubt in doubts:
            ctx.progress(doubt)
        if doubts:
            analysis.session.cells.append(Cell("\n".join(f"- {as_markdown(d)}" for d in doubts)))
        analysis.doubts += doubts
    analysis.tables[name] = f"{result.variables[name]}\n{clip(result.text, 1000)}"
