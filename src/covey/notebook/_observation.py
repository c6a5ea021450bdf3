"""What the roles are shown of an analysis.

A journal finds a reply by the message that it answered. So that stored runs replay, the parts of
version 1 keep their wording, and later versions add parts.
"""

import contextlib
from collections.abc import Iterable, Iterator

from covey._errors import UsageError
from covey._patterns.role_ports.pattern import State
from covey._runtime import File
from covey._stored_names import stored_as
from covey.notebook._cells import MAX_CELL_CHARACTERS, Cell, clip
from covey.notebook._plan import default_plan, suggested_kind
from covey.notebook._session import MAX_COLUMN_CHARACTERS
from covey.notebook._state import Analysis

# A title, its text, and the most characters of it to show.
_Part = tuple[str, str, int]
_VARIABLE_CHARACTERS = 400
_MOST_PLOTS, _MAX_PLOT_BYTES = 2, 500_000


@stored_as("features")
def features(state: State) -> list[str]:
    """Pick out the part of the observation that the Bayesian network conditions on.

    Args:
        state: The run's state.

    Returns:
        Labels, such as "error".
    """
    analysis: Analysis = state.data
    if analysis.bug is not None:
        return ["error", *["new version"] * bool(analysis.bug.new_version)]
    return ["outputs missing"] if analysis.in_a_step and analysis.missing() else []


@stored_as("observe")
def observe(state: State) -> str:
    """Write the message for the role that acts next.

    Args:
        state: The run's state.

    Returns:
        Markdown. Every part has a bound of its own, so a large one cannot crowd out the others.
    """
    analysis: Analysis = state.data
    latest, tables = analysis.latest, analysis.tables
    variables = (
        (name, clip(about, _VARIABLE_CHARACTERS))
        for name, about in latest.variables.items()
        if about not in tables.get(name, "")
    )
    data = [
        ("Goal", state.message, 2000),
        ("Data, already loaded (pd, np and plt are imported)", _listed(tables.items()), 5000),
        ("Progress", "\n".join(_progress(state, analysis)), 4000),
        ("Variables", _listed(variables), 3000),
        ("Files written", _listed((n, f"{size} bytes") for n, size in latest.files.items()), 600),
    ]
    if analysis.session.job.version > 1:
        data += _added_in_version_2(state, analysis, _joined(data))
    parts = [
        *data,
        ("The notebook ends", "\n\n".join(map(_shown, analysis.session.cells[2:][-6:])), 6000),
        ("The last attempt was given up", analysis.given_up, 600),
        ("The replacement was undone", analysis.failed_replacement, 2100),
    ]
    if bug := analysis.bug:
        parts += [
            ("This cell failed, and its effects were undone", bug.code, MAX_CELL_CHARACTERS),
            ("Error", bug.error, 2100),
            ("Analysis", bug.analysis, 600),
            ("New version, not yet run", bug.new_version, 2000),
        ]
    own = ("planner", "worker")
    if said := next((m for m in state.moves[-4:][::-1] if m.text and m.role not in own), None):
        parts.append((f"The {said.role} said", said.text, 800))
    return _joined(parts)


def plots(state: State) -> list[File]:
    """The pictures of the last cells that `observe` shows."""
    analysis: Analysis = state.data
    shown = [picture for cell in analysis.session.cells[2:][-6:] for picture in cell.plots]
    files = []
    for picture in shown[-_MOST_PLOTS:]:
        with contextlib.suppress(UsageError):  # a cell may call any bytes a PNG
            files.append(File(picture, "image/png", "plot.png"))
    return [file for file in files if file.size <= _MAX_PLOT_BYTES]


def _added_in_version_2(state: State, analysis: Analysis, so_far: str) -> list[_Part]:
    latest = analysis.latest
    parts = [
        ("Deliverables", "\n".join(_deliverables(analysis)), 2000),
        ("Doubts about the data", "\n".join([*analysis.doubts, *analysis.resized_inputs()]), 2000),
        ("All columns, by type", "\n".join(_columns(analysis, so_far)), MAX_COLUMN_CHARACTERS),
        ("Functions that cells defined", "\n".join(latest.functions), 4000),
    ]
    if state.name == "BEHAVIOR_COMPLETED":
        cells = [(n, c) for n, c in enumerate(analysis.session.code_cells, 1) if not c.original]
        size = max(200, 8000 // max(1, len(cells)))
        listed = "\n".join(f"# Code cell {n}\n{clip(cell.source, size)}" for n, cell in cells)
        parts.append(("Code cells that replace_cell can correct", listed, 10_000))
    return parts


def _deliverables(analysis: Analysis) -> Iterator[str]:
    due = analysis.session.job.deliverables
    if due.files:
        yield f"Write these files, under exactly these relative names: {', '.join(due.files)}"
    if due.test:
        yield f"`{due.test}` is the table to predict for. Keep all its rows under that name."
        yield from (f"{name} needs a row for each of them." for name in due.predictions)
    if due.sample:
        yield f"Predictions need exactly the columns of `{due.sample}`, with no index."
    yield from (f"Wrong now: {fault}" for fault in analysis.latest.faults.values())


def _columns(analysis: Analysis, so_far: str) -> Iterator[str]:
    """Those of each table whose description does not show them all."""
    listed: dict[str, str] = {}
    for name, columns in analysis.latest.columns.items():
        about = analysis.latest.variables.get(name, "")
        if not (about and f"{name}: {about}" in so_far and ", ..." not in about):
            same = listed.setdefault(columns, name)
            yield f"{name}: {columns if same == name else f'those of {same}'}"


def _joined(parts: Iterable[_Part]) -> str:
    return "\n\n".join(f"## {title}\n{clip(text, size)}" for title, text, size in parts if text)


def _listed(items: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{name}: {about}" for name, about in items)


def _shown(cell: Cell) -> str:
    if cell.result is None:
        return clip(cell.source, 400)
    return f"```python\n{clip(cell.source, 1200)}\n```\nOutput: {clip(cell.result.text, 1200)}"


def _progress(state: State, analysis: Analysis) -> Iterator[str]:
    yield f"State: {state.name}"
    if not analysis.stages:
        kind, due = (
            suggested_kind(state.message, analysis.session.job),
            analysis.session.job.deliverables,
        )
        yield f'Call complete_planning to take this "{kind}" plan, or plan stages of your own:'
        yield from (f"- {stage.title}: {stage.goal}" for stage in default_plan(kind, due))
        return
    yield "Stages: " + "; ".join(f"{s.title}{' (done)' * s.done}" for s in analysis.stages)
    if state.name == "IDLE" or all(stage.done for stage in analysis.stages):
        return
    stage = analysis.stage
    yield f"Stage: {stage.title}. {stage.goal} Outputs: {', '.join(stage.outputs)}"
    if stage.steps:
        yield "Its steps: " + "; ".join(f"{s.title}{' (done)' * s.done}" for s in stage.steps)
    if state.name == "STAGE_RUNNING":
        yield "Call complete_planning when its steps are planned. With none, it is done as one."
    elif not all(step.done for step in stage.steps):
        step = analysis.step
        yield f"Step: {step.title}. {step.goal} Outputs: {', '.join(step.outputs)}"
        if step.behaviours:
            yield f"Task {len(step.behaviours)}: {step.behaviours[-1].task}"
            yield f"Outputs still missing: {', '.join(analysis.missing()) or 'none'}"
            yield f"Repairs left: {analysis.session.job.max_repairs - step.repairs}"
